"""From a model's backbone to an ONNX graph that is shown to give the same features."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast.data import Preprocessing
from mlic_fast.inference.engines.converted import INPUT, Converted, Facts
from mlic_fast.models import Model
from mlic_fast.models.backbones import copied, covered_share

TOLERANCE = 1e-4


class _Maps(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.backbone, self.run_backbone = copied(model.backbone), model.run_backbone

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.run_backbone(self.backbone, images)
        return tuple(m.permute(0, 2, 3, 1) for m in ([maps] if isinstance(maps, Tensor) else maps))


def convert(model: Model, preprocessing: Preprocessing, source: str) -> Converted:
    """Raises ValueError, with the reason, for a backbone that does not convert faithfully."""
    try:
        return _convert(model, preprocessing, source)
    except Exception as error:  # a backbone may use what the exporter lacks
        raise ValueError(f"the backbone does not convert to ONNX: {first_line(error)}") from error


def _convert(model: Model, preprocessing: Preprocessing, source: str) -> Converted:
    if type(model).forward_features is not Model.forward_features:
        raise ValueError(f"{model.name} has its own forward_features, which needs torch")
    if not any(True for _ in model.backbone.parameters()):
        raise ValueError("the model is one module, with no backbone apart from its head")
    network, images = _Maps(model).eval().requires_grad_(False), trial_images(preprocessing)
    network.to("cpu", torch.float32, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    # Exporting draws random numbers, which must not change those of a run that is training.
    with quietly(), torch.random.fork_rng(devices=[]):
        expected = network(images[1:2])
        program = torch.export.export(network, (torch.zeros_like(images[:1]),))
        graph = to_onnx(program, [INPUT], [f"map_{i}" for i in range(len(expected))])
    content = graph.model_proto.SerializeToString()
    size, widths = preprocessing.size, [m.shape[3] for m in expected]
    converted = Converted(content, Facts(source, size, widths, covered_share(model.backbone, size)))
    found = converted.session(1).run(None, {INPUT: images[1:2].numpy()})
    for ours, theirs in zip(map(torch.from_numpy, found), expected, strict=True):
        if not (ours - theirs).norm() <= TOLERANCE * theirs.norm():
            raise ValueError("the graph gives other features than torch")
    return converted


def to_onnx(
    program: torch.export.ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    opset: int | None = None,
) -> Any:
    """A ``torch.onnx.ONNXProgram``, without the file paths of this machine in its nodes."""
    converted: Any = torch.onnx.export(
        program, input_names=inputs, output_names=outputs, opset_version=opset, verbose=False
    )
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    return converted


def trial_images(steps: Preprocessing) -> Tensor:
    """Three mild images. Loud noise drives probabilities to 0 or 1, where any two models agree."""
    colours = torch.rand(3, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    pixels = F.interpolate(0.25 + colours / 2, steps.size, mode="bilinear")
    mean, std = torch.tensor([steps.mean, steps.std])[..., None, None]
    return (pixels - mean) / std


def first_line(error: Exception) -> str:
    """An exporter's reason for failing, without its pages of advice."""
    return str(error.__cause__ or error).strip().partition("\n")[0]


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters' warnings concern their own internals; a trial shows if the result is right."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
