"""From a run folder to a `Run`. Nothing in the folder is ever run as code."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlic_fast import __version__, _upgrade
from mlic_fast._checks import check_amount, check_count
from mlic_fast._json import plain
from mlic_fast._progress import Note
from mlic_fast.data import Preprocessing
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.decisions import stored_decisions
from mlic_fast.inference.engines import fused, graph_cache
from mlic_fast.inference.engines.choice import CPU_ENGINES, engine_named
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.engine import BACKBONE, Engine, backbone_key, warn
from mlic_fast.inference.engines.fused import Fused
from mlic_fast.inference.familiar import Familiar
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
    """Open a run folder, on ``device`` or else on the GPU if one works. Needs no network.

    A folder holds weights and no code. So a run that was trained with a module of your own needs
    one that is built in the same way: as ``backbone`` if it was one, or as ``model`` if it was
    the whole network. The stored weights go into a copy of it.

    With ``half_precision``, images are scored in the 16-bit type that the device computes
    natively. Where it has none, ``Run.autocast`` stays None. Outputs are float32 either way.

    ``engine`` runs the backbone: ``torch`` or ``onnx`` (ONNX Runtime) in float32, the ``int8``
    that ``quantize`` stored, or the ``fused`` transformer. The last three run on the CPU. ``auto``
    takes the fastest that the run allows.
    """
    if not isinstance(half_precision, bool):
        raise TypeError(f"half_precision must be True or False, got {half_precision!r}")
    for name, module in {"backbone": backbone, "model": model}.items():
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, got {type(module).__name__}")
    if backbone is not None and model is not None:
        raise ValueError("give either backbone or model")
    stored = read_run(Path(run_folder), engine)
    return restore_run(
        stored, device, backbone=backbone, model=model, half_precision=half_precision, engine=engine
    )


class Stored(NamedTuple):
    """What a run folder holds. One process can read it for others, which may not see the folder."""

    folder: Path
    description: dict[str, Any]
    weights: dict[str, Tensor]
    int8: Converted | None
    familiar: Familiar | None = None


def read_run(folder: Path, engine: str = "auto", note: Note = warn) -> Stored:
    """The int8 backbone is left out if ``engine`` would not use it, or with a note if it is bad."""
    description, weights = (
        files.read_description(folder),
        files.read_tensors(folder / files.WEIGHTS),
    )
    path, engine = folder / files.INT8, engine_named(engine)
    if engine == "int8" and not path.exists():
        raise ValueError(f"{folder} has no int8 backbone: mlic-fast quantize makes one")
    stored = Stored(folder, description, weights, None, Familiar.read(folder, note))
    if engine not in ("auto", "int8", "fused") or not path.exists():
        return stored
    with _blaming(folder, description):
        key = backbone_key(description["model"], weights)
    try:
        int8 = Converted.read(path)
        source = int8.facts.source
        if source != key and source != _upgrade.int8_source(description, weights):
            raise ValueError(f"{path} was made from other weights")
    except ValueError as fault:
        if engine == "int8":
            raise ValueError(f"{fault}. mlic-fast quantize makes a new one") from fault
        note(f"{fault}. The float weights are used until mlic-fast quantize makes a new one.")
        return stored
    return stored._replace(int8=Converted(int8.graph, dataclasses.replace(int8.facts, source=key)))


def read_unchanged(run: Run, engine: str, note: Note = warn) -> Stored:
    """What the run's folder holds now, whose backbone must still be that of ``run``."""
    stored = read_run(run.folder, engine, note)
    config, now = stored.description["model"], run.engine.model().state_dict()
    if backbone_key(config, stored.weights) != backbone_key(config, now):
        raise ValueError(f"the backbone is no longer the one in {run.folder}: load the run again")
    return stored


def restore_run(
    stored: Stored,
    device: torch.device | str | None = None,
    *,
    backbone: nn.Module | None = None,
    model: nn.Module | None = None,
    half_precision: bool = False,
    engine: str = "auto",
    note: Note = warn,
) -> Run:
    """``load``, once the files have been read."""
    folder, description, weights, int8, familiar = stored
    name, place = _engine_and_device(engine, device, half_precision)
    autocast = hardware.half_precision(place) if half_precision else None
    given_code = backbone is not None or model is not None
    with _blaming(folder, description, given_code=given_code):
        config, steps = description["model"], Preprocessing(**description["preprocessing"])
        build = partial(_placed_model, config, weights, backbone, model, device=place)
        runner = Engine("torch", config, build, given_code, note=note)
        if name != "torch" and place.type == "cpu" and not (autocast or "in_features" in config):
            runner.name, runner.converted = name, int8
            _find_stand_in(runner, weights, description.get("fused"), steps.size)
        run = Run(
            folder,
            runner,
            steps,
            recipe=dict(description["recipe"]),
            summary=dict(description["summary"]),
            feature_shape=tuple(description["feature_shape"]) if "in_features" in config else None,
            autocast=autocast,
            rare_weight=description.get("rare_weight", 0.0),
            _familiar=familiar,
            **stored_decisions(description),
        )
        run.decision_rule()
        check_amount("rare_weight", run.rare_weight)
        if "label_counts" in description:
            run.label_counts = torch.from_numpy(np.array(description["label_counts"], np.int64))
            band_of(run.label_counts, len(run.labels))
        for size in run.feature_shape or ():
            check_count("feature_shape", size, 1)
        if steps.size < runner.outline().min_image_size:
            raise ValueError(f"size {steps.size} is too small for its model")
    if runner.name == "fused" and runner.fused is None:
        _fuse(run)
    return run


def _fuse(run: Run) -> None:
    """For a run that was stored without the fused transformer, and whose user now asks for it."""
    try:
        pictures = run._own_pictures(fused.CHECKED_PICTURES)
        run.engine.fused = Fused.checked(run.engine.model(), run.preprocessing, pictures)
        run.engine.converted = None
    except ValueError as error:
        run.engine.note(f"This run predicts as it did, as {error}.")


@contextmanager
def _blaming(
    folder: Path, description: Mapping[str, Any], *, given_code: bool = False
) -> Iterator[None]:
    """Turn whatever a wrong description leads to into one error that names its file."""
    try:
        yield
    except MissingCode as error:
        raise MissingCode(f"{folder}: {error}") from error
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        fault, writer = "is damaged", description.get("mlic_fast_version", __version__)
        if given_code:
            fault = "does not describe the module that was given"
        elif writer != __version__:
            fault += f", or needs mlic_fast {writer}, which wrote it, in place of {__version__}"
        raise ValueError(f"{folder / files.DESCRIPTION} {fault}: {why}") from error


def _engine_and_device(
    engine: str, device: torch.device | str | None, half_precision: bool
) -> tuple[str, torch.device]:
    """What the caller gives comes before ``MLIC_FAST_ENGINE``."""
    devices.follow_quota()
    name, place = engine_named(engine), torch.device(device) if device else devices.named_device()
    if name not in CPU_ENGINES:
        return name, place or devices.default_device()
    if not half_precision and (place is None or place.type == "cpu"):
        return name, torch.device("cpu")
    if engine == "auto":
        return name, place or devices.default_device()
    if half_precision:
        raise ValueError(f"half precision needs the torch engine, not {engine}")
    raise ValueError(f"the {engine} engine runs on the CPU, not on {place}")


def _find_stand_in(
    engine: Engine, weights: Mapping[str, Tensor], record: dict[str, Any] | None, size: int
) -> None:
    """With the fused transformer or a graph at hand, build the model behind it alone."""
    config, int8 = engine.config, engine.converted
    engine.key = backbone_key(config, weights) if int8 is None else int8.facts.source
    if engine.given_code or str(config["backbone"]).startswith(OWN_MODULE):
        return
    head = {name: tensor for name, tensor in weights.items() if not name.startswith(BACKBONE)}
    if record and fused.runs_under(engine.name):
        own = {name.removeprefix(BACKBONE): weights[name] for name in weights.keys() - head.keys()}
        engine.fused, engine.converted = Fused.stored(record, own), None
        widths = [own["pos_embed"].shape[2]]
    else:
        engine.converted = int8 or graph_cache.cached(engine.key, size)
        widths = engine.converted.facts.widths if engine.converted else []
    if widths and config["backbone"]:
        alone = {**config, "backbone": None, "in_features": widths}
        with suppress(ValueError, TypeError):  # building the whole model will name any real fault
            engine.headless = _placed_model(alone, head, None, None, device=torch.device("cpu"))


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
