"""A run as one file that works without this package. ``docs/file-formats.md`` describes it."""

import dataclasses
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlic_fast import __version__
from mlic_fast._checks import check_flag
from mlic_fast._files import staged
from mlic_fast._json import to_json
from mlic_fast.inference.decisions import Probabilities
from mlic_fast.inference.engines.converted import INPUT, Converted
from mlic_fast.inference.engines.converting import (
    TOLERANCE,
    first_line,
    quietly,
    to_onnx,
    trial_images,
)
from mlic_fast.inference.engines.in_onnx import as_features, stacked
from mlic_fast.inference.loading import read_unchanged
from mlic_fast.inference.pictures import Picture, network_input
from mlic_fast.inference.run import Run
from mlic_fast.metrics.decisions import as_thresholds

FORMAT_VERSION = 1
DESCRIPTION_KEY = "mlic_fast"
"""Under this name the description is also stored inside the file."""
OUTPUT = "probabilities"
FEATURE_INPUT = "features"
_OWN_PICTURES = 8

Predictor = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class ExportResult:
    """What ``export`` wrote and measured.

    Attributes:
        files: The model, its description and any weights beside it.
        difference: The largest gap in a trial between the file's probabilities and the run's.
        int8: Whether the backbone was written in int8, and not in float32.
        own_pictures: How many of the run's pictures the trial had, beside three generated inputs.
    """

    files: list[Path]
    difference: float
    int8: bool = False
    own_pictures: int = 0


class _Probabilities(nn.Module):
    scale: Tensor | None
    shift: Tensor | None

    def __init__(self, model: nn.Module, run: Run) -> None:
        super().__init__()
        self.model, self.sigmoid, calibration = model, Probabilities(run.cuts), run.calibration
        self.register_buffer("scale", None if calibration is None else calibration.scale.float())
        self.register_buffer("shift", None if calibration is None else calibration.shift.float())

    def forward(self, images: Tensor) -> Tensor:
        return self._of(self.model(images))

    def _of(self, logits: Tensor) -> Tensor:
        if self.scale is not None and self.shift is not None:
            logits = logits * self.scale + self.shift
        return self.sigmoid(logits)


class _FromMaps(_Probabilities):
    """Takes the maps [B, h, w, D] of a converted backbone."""

    def forward(self, *maps: Tensor) -> Tensor:
        return self._of(self.model(as_features(maps)))


def export(
    run: Run, path: str | os.PathLike[str], *, overwrite: bool = False, int8: bool | None = None
) -> ExportResult:
    """Write ``run`` as ONNX (``.onnx``) or for ``torch.export.load`` (``.pt2``).

    The file maps preprocessed float32 images [B, 3, S, S], for any B, to probabilities [B, C];
    that of a run without a backbone takes features in their place.
    The labels, preprocessing and thresholds go beside it, under its name plus ``.json``. The
    file is loaded and tried first, and nothing is written unless it computes what it should.
    With ``int8``, it holds the backbone that ``quantize`` stored. By default an ONNX file does so
    if the run predicts with that backbone.
    """
    path = Path(path)
    if path.suffix not in (".onnx", ".pt2"):
        raise ValueError(f"{path} must end in .onnx (ONNX) or .pt2 (torch.export)")
    if int8 is not None:
        check_flag("int8", int8)
    if int8 and path.suffix != ".onnx":
        raise ValueError(f"int8 is written only as ONNX, so {path} must end in .onnx")
    description_path = path.with_name(f"{path.name}.json")
    for target in (path, description_path):
        if target.is_dir():
            raise ValueError(f"{target} is a folder")
        if target.exists() and not overwrite:
            raise ValueError(f"{target} already exists: name a new file, or give --overwrite")
    trial, predicted = _predicted(run)  # only a job shows whether the run still uses its int8
    int8 = run.uses_int8 and path.suffix == ".onnx" if int8 is None else int8
    backbone = _int8_backbone(run) if int8 else None
    path.parent.mkdir(parents=True, exist_ok=True)

    folded, images = run.engine.model().for_inference(), _trial_inputs(run)
    if backbone is None:
        model, inputs = _Probabilities(folded, run), tuple[Tensor, ...]([images])
    else:
        model = _FromMaps(folded.head, run)
        inputs = stacked([backbone.maps(image[None].numpy()) for image in images])
    model.eval().to("cpu", torch.float32, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    description = to_json(_description(run) | ({"int8": True} if int8 else {}), indent=2) + "\n"

    with staged(path.parent) as staging:
        with quietly():
            # Traced at a batch of 2, since torch treats a size of 1 as a constant.
            example = tuple(torch.zeros_like(x[:2]) for x in inputs)
            shapes = torch.export.ShapesCollection()
            for tensor in example:
                shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
            try:
                program = torch.export.export(model, example, dynamic_shapes=shapes)
                if path.suffix == ".pt2":
                    exported = _write_program(program, staging / path.name, description)
                else:
                    exported = _write_onnx(program, staging / path.name, description, backbone)
            except OSError as error:
                raise OSError(f"cannot write {path}: {error.strerror or error}") from error
            except Exception as error:  # a backbone may use what an exporter lacks
                reason = first_line(error)
                if folded.own_backbone:
                    reason += " (if your module calls len(x) on a batch, write x.shape[0])"
                raise ValueError(
                    f"cannot export {run.folder} as {path.suffix}: {reason}"
                ) from error
        with torch.no_grad():
            found = torch.cat([exported(images[:1]), exported(images)])
            fault = float((found - model(*inputs)[[0, 0, 1, 2]]).abs().max())
            difference = float((exported(trial) - predicted).abs().max())
        if not fault <= TOLERANCE:
            raise ValueError(
                f"the exported model differs from {run.folder} by {fault:.2g} in a "
                "probability, so nothing was written"
            )
        del exported  # Windows cannot move a file that is open
        (staging / description_path.name).write_text(description, encoding="utf-8")
        # Weights past ONNX's limit come as one more file.
        files = [path.with_name(file.name) for file in sorted(staging.iterdir())]
    return ExportResult(files, difference, int8, len(trial) - len(images))


def _trial_inputs(run: Run) -> Tensor:
    if run.feature_shape is None:
        return trial_images(run.preprocessing)
    return 0.1 * torch.randn(3, *run.feature_shape, generator=torch.Generator().manual_seed(0))


def _predicted(run: Run) -> tuple[Tensor, Tensor]:
    """Inputs for the file, and the probabilities that the run itself gives for them."""
    generated, steps = _trial_inputs(run), run.preprocessing
    if run.feature_shape is not None:
        return generated, run.probabilities(features=generated)
    mean, std = torch.tensor([steps.mean, steps.std])[..., None, None]
    pictures: list[Picture] = [
        *(generated * std + mean),
        *run._own_pictures(_OWN_PICTURES),
    ]
    inputs = [torch.from_numpy(network_input(each, steps)) for each in pictures]
    return torch.cat(inputs), run.probabilities(pictures)


def _int8_backbone(run: Run) -> Converted | None:
    run.check_takes_images()
    return run.engine.converted if run.uses_int8 else read_unchanged(run, "int8").int8


def _description(run: Run) -> dict[str, Any]:
    steps = dataclasses.asdict(run.preprocessing)
    takes: dict[str, Any] = {
        "preprocessing": {k: v for k, v in steps.items() if v not in (None, "full")}
    }
    if run.feature_shape is not None:
        takes = {"preprocessing": None, "feature_shape": run.feature_shape}
    return {
        "format_version": FORMAT_VERSION,
        "mlic_fast_version": __version__,
        "model": run.engine.config["name"],
        "input": INPUT if run.feature_shape is None else FEATURE_INPUT,
        "output": OUTPUT,
        **takes,
        "labels": run.labels,
        "thresholds": as_thresholds(run.cuts),
        **({"threshold_goals": run.threshold_goals} if run.threshold_goals else {}),
        **({} if run.calibration is None else {"calibrated": True}),
        **({"by_name": run.by_name} if run.by_name else {}),
    }


def _write_program(program: torch.export.ExportedProgram, path: Path, text: str) -> Predictor:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds the file paths of the machine that exports
    # torch's own writer aborts the process if the disk is full.
    torch.export.save(program, content := io.BytesIO(), extra_files={DESCRIPTION_KEY: text})
    path.write_bytes(content.getbuffer())
    return torch.export.load(path).module()


def _write_onnx(
    program: torch.export.ExportedProgram, path: Path, text: str, backbone: Converted | None
) -> Predictor:
    import onnx
    import onnxruntime

    from mlic_fast.inference.int8 import joining

    name = json.loads(text)["input"]
    if backbone is None:
        converted = to_onnx(program, [name], [OUTPUT])
    else:
        maps = [f"map_{stage}" for stage in range(len(backbone.facts.widths))]
        converted = to_onnx(program, maps, [OUTPUT], joining.opset_of(backbone))
    converted.rename_axes({converted.model.graph.inputs[0].shape[0]: "batch"})
    converted.model.metadata_props[DESCRIPTION_KEY] = text
    if backbone is None:
        converted.save(path, external_data=False)
    else:
        joining.join(backbone, whole := converted.model_proto, name)
        onnx.save(whole, path)
    # ONNX Runtime takes no name that is not UTF-8, but needs one to find weights in a second file.
    source = path.read_bytes() if len(list(path.parent.iterdir())) == 1 else path
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {name: images.numpy()})[0])
