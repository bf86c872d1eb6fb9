"""From a run folder to a `Run`. Nothing in the folder is ever run as code."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlic_fast import __version__
from mlic_fast._checks import check_count
from mlic_fast._json import plain
from mlic_fast._progress import Note
from mlic_fast.data import Preprocessing
from mlic_fast.inference import hardware
from mlic_fast.inference.decisions import stored_decisions
from mlic_fast.inference.engines import cache
from mlic_fast.inference.engines.choice import engine_named, scoring_type
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import BACKBONE, source_digest
from mlic_fast.inference.engines.engine import Engine, warn
from mlic_fast.inference.run import Run
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.metrics.tallying import band_of
from mlic_fast.models import MissingCode, Model, restore_model
from mlic_fast.models.backbones import OWN_MODULE, copied
from mlic_fast.runs import folder as files


def load(
    run_folder: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    backbone: nn.Module | None = None,
    model: nn.Module | None = None,
    half_precision: bool = False,
    engine: str = "auto",
) -> Run:
    """Open a run folder, on ``device`` or else on the GPU if there is one. Needs no network.

    A folder holds weights and no code. So a run that was trained with a module of your own needs
    one that is built in the same way: as ``backbone`` if it was one, or as ``model`` if it was
    the whole network. The stored weights go into a copy of it.

    With ``half_precision``, images are scored in the 16-bit type that the device computes
    natively. Where it has none, ``Run.autocast`` stays None. Outputs are float32 either way.

    ``engine`` runs the backbone: ``torch`` or ``onnx`` (ONNX Runtime) in float32, or the ``int8``
    that ``quantize`` stored. The last two run on the CPU. ``auto`` takes the fastest that the run
    allows.
    """
    if not isinstance(half_precision, bool):
        raise TypeError(f"half_precision must be True or False, got {half_precision!r}")
    for name, module in {"backbone": backbone, "model": model}.items():
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, got {type(module).__name__}")
    if backbone is not None and model is not None:
        raise ValueError("give either backbone or model")
    folder = Path(run_folder)
    return restore_run(
        folder,
        *read_run(folder),
        device,
        backbone=backbone,
        model=model,
        half_precision=half_precision,
        engine=engine,
        int8=read_int8(folder, engine),
    )


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the weights."""
    return files.read_description(folder), files.read_tensors(folder / files.WEIGHTS)


def read_int8(folder: Path, engine: str = "auto", note: Note = warn) -> Converted | None:
    """The run's int8 backbone, if it has one and ``engine`` would use it."""
    path, engine = folder / files.INT8, engine_named(engine)
    if engine == "int8" and not path.exists():
        raise ValueError(f"{folder} has no int8 backbone: mlic-fast quantize makes one")
    if engine not in ("auto", "int8") or not path.exists():
        return None
    try:
        return Converted.read(path)
    except ValueError as error:
        _without_int8(str(error), engine, note)
        return None


def stored_source(run: Run) -> str:
    """The `source_digest` of the run's folder, whose backbone must still be that of ``run``."""
    description, state_dict = read_run(run.folder)
    source = source_digest(description["model"], state_dict)
    if source != source_digest(description["model"], run.model.state_dict()):
        raise ValueError(f"the backbone is no longer the one in {run.folder}: load the run again")
    return source


def _without_int8(fault: str, engine: str, note: Note) -> None:
    if engine == "int8":
        raise ValueError(f"{fault}. mlic-fast quantize makes a new one")
    note(f"{fault}. The float weights are used until mlic-fast quantize makes a new one.")


def restore_run(
    folder: Path,
    description: dict[str, Any],
    state_dict: dict[str, Tensor],
    device: torch.device | str | None = None,
    *,
    backbone: nn.Module | None = None,
    model: nn.Module | None = None,
    half_precision: bool = False,
    engine: str = "auto",
    int8: Converted | None = None,
    note: Note = warn,
) -> Run:
    """``load``, once the files have been read."""
    name, place = _engine_and_device(engine, device, half_precision)
    try:
        config, recipe = description["model"], dict(description["recipe"])
        steps = Preprocessing(**{"levels": "full", **description["preprocessing"]})
        on_cpu = place.type == "cpu" and name != "torch" and "in_features" not in config
        source = source_digest(config, state_dict) if on_cpu else ""
        stale = on_cpu and int8 is not None and int8.facts.source != source
        converted = int8 if on_cpu and not stale else None
        half_scoring = on_cpu and converted is None and recipe.get("half_scoring", False)
        autocast = scoring_type(name, place, half_scoring)
        if half_precision:
            autocast = hardware.half_precision(place)
        given_code = backbone is not None or model is not None
        if on_cpu and converted is None and autocast is None and not given_code:
            converted = cache.cached(source, steps.size)
        build = partial(_placed_model, config, state_dict, backbone, model, device=place)
        rest = None if converted is None or given_code else _rest(config, state_dict, converted)
        used = name if on_cpu else "torch"
        runner = Engine(used, config, source, build, given_code, converted, rest, note)
        restored = runner.outline()
        run = Run(
            folder,
            restored,
            steps,
            recipe=recipe,
            summary=dict(description["summary"]),
            feature_shape=tuple(description["feature_shape"]) if "in_features" in config else None,
            autocast=autocast,
            engine=runner,
            **stored_decisions(description),
        )
        run.decision_rule()
        if "label_counts" in description:
            run.label_counts = torch.from_numpy(np.array(description["label_counts"], np.int64))
            band_of(run.label_counts, len(run.labels))
        for size in run.feature_shape or ():
            check_count("feature_shape", size, 1)
        if run.preprocessing.size < restored.min_image_size:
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
    if stale:
        _without_int8(f"{folder / files.INT8} was made from other weights", name, note)
    del run.model  # the engine holds it, and knows it to be unchanged until the user asks for it
    return run


def _engine_and_device(
    engine: str, device: torch.device | str | None, half_precision: bool
) -> tuple[str, torch.device]:
    name, usual = engine_named(engine), hardware.default_device()
    if engine not in ("onnx", "int8"):
        return name, usual if device is None else torch.device(device)
    if half_precision:
        raise ValueError(f"half precision needs the torch engine, not {engine}")
    if device is not None and torch.device(device).type != "cpu":
        raise ValueError(f"the {engine} engine runs on the CPU, not on {device}")
    return name, torch.device("cpu")


def _rest(
    config: Mapping[str, Any], state_dict: Mapping[str, Tensor], converted: Converted
) -> Model | None:
    """The model behind its backbone, if it can be built alone."""
    if str(config["backbone"]).startswith(OWN_MODULE):
        return None
    alone = {**config, "backbone": None, "in_features": converted.facts.widths}
    try:
        rest = restore_model(
            alone, {k: v for k, v in state_dict.items() if not k.startswith(BACKBONE)}
        )
    except (ValueError, TypeError):  # building the whole model will name any real fault
        return None
    hardware.place(rest, torch.device("cpu"))
    return rest


def _placed_model(*stored: Any, device: torch.device) -> Model:
    model = _model(*stored)
    hardware.place(model, device)
    return model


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
