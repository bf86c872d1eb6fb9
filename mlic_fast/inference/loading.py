"""From a run folder to a `Run`. Nothing in the folder is ever run as code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlic_fast import __version__
from mlic_fast._checks import check_count
from mlic_fast._json import plain
from mlic_fast.data import Preprocessing
from mlic_fast.inference import hardware
from mlic_fast.inference.run import Run
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.metrics.tallying import band_of
from mlic_fast.models import MissingCode, Model, restore_model
from mlic_fast.models.backbones import copied
from mlic_fast.runs import folder as files


def load(
    run_folder: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    backbone: nn.Module | None = None,
    model: nn.Module | None = None,
    half_precision: bool = False,
) -> Run:
    """Open a run folder, on ``device`` or else on the GPU if there is one. Needs no network.

    A folder holds weights and no code. So a run that was trained with a module of your own needs
    one that is built in the same way: as ``backbone`` if it was one, or as ``model`` if it was
    the whole network. The stored weights go into a copy of it.

    With ``half_precision``, images are scored in the 16-bit type that the device computes
    natively. Where it has none, ``Run.autocast`` stays None. Outputs are float32 either way.
    """
    if not isinstance(half_precision, bool):
        raise TypeError(f"half_precision must be True or False, got {half_precision!r}")
    for name, module in {"backbone": backbone, "model": model}.items():
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, got {type(module).__name__}")
    if backbone is not None and model is not None:
        raise ValueError("give either backbone or model")
    folder = Path(run_folder)
    stored = read_run(folder)
    return restore_run(
        folder, *stored, device, backbone=backbone, model=model, half_precision=half_precision
    )


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the weights."""
    return files.read_description(folder), files.read_tensors(folder / files.WEIGHTS)


def restore_run(
    folder: Path,
    description: dict[str, Any],
    state_dict: dict[str, Tensor],
    device: torch.device | str | None = None,
    *,
    backbone: nn.Module | None = None,
    model: nn.Module | None = None,
    half_precision: bool = False,
) -> Run:
    try:
        restored = _model(description["model"], state_dict, backbone, model)
        run = Run(
            folder,
            restored,
            Preprocessing(**description["preprocessing"]),
            torch.tensor(description["thresholds"], dtype=torch.float32),
            description["thresholds_tuned"],
            dict(description["recipe"]),
            dict(description["summary"]),
            None if restored.in_features is None else tuple(description["feature_shape"]),
        )
        run.decision_rule()
        if "label_counts" in description:
            run.label_counts = torch.from_numpy(np.array(description["label_counts"], np.int64))
            band_of(run.label_counts, len(run.labels))
        for size in run.feature_shape or ():
            check_count("feature_shape", size, 1)
        if run.preprocessing.size < run.model.min_image_size:
            raise ValueError(f"size {run.preprocessing.size} is too small for its model")
    except MissingCode as error:
        raise MissingCode(f"{folder}: {error}") from error
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        fault, writer = "is damaged", description.get("mlic_fast_version", __version__)
        if backbone is not None or model is not None:
            fault = "does not describe the module that was given"
        elif writer != __version__:
            fault += f", or needs mlic_fast {writer}, which wrote it, in place of {__version__}"
        raise ValueError(f"{folder / files.DESCRIPTION} {fault}: {why}") from error
    hardware.place(run.model, hardware.default_device() if device is None else torch.device(device))
    if half_precision:
        run.autocast = hardware.half_precision(run.device)
    return run


def _model(
    config: Mapping[str, Any],
    state_dict: Mapping[str, Tensor],
    backbone: nn.Module | None,
    given: nn.Module | None,
) -> Model:
    if given is None:
        if config["name"] == WholeNetwork.name:
            raise MissingCode(
                "its model is a module of your own, and a run folder holds no code: "
                "build one like it, and call mlic_fast.load(folder, model=module)"
            )
        return restore_model(config, state_dict, backbone=backbone)
    given = copied(given)
    model = given if isinstance(given, Model) else WholeNetwork(given, config["labels"])
    model.labels = list(config["labels"])
    built = plain(model.config)
    for key in ("name", "backbone", "options"):
        if built[key] != config[key]:
            raise ValueError(f"the run's {key} is {config[key]!r}, not {built[key]!r}")
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    return model.eval()
