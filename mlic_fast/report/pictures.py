"""The report's pictures: thumbnails, some under a heat map."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageOps
from scipy.special import expit
from torch import Tensor

from mlic_fast.data import load_image
from mlic_fast.inference import Evaluation, Run
from mlic_fast.inference.pictures import network_input
from mlic_fast.report.examples import Example
from mlic_fast.report.heat_maps import heat_map, heat_of
from mlic_fast.runs.evaluation import matrices_of

_SIDE = 256


@dataclass(frozen=True)
class Card:
    label: int
    probability: float
    file: str
    remark: str
    picture: str | None
    """A data URI, or None if the file cannot be read."""


def card(run: Run, scored: Evaluation, example: Example, logit: float, *, heat: bool) -> Card:
    path, row = scored.paths[example.image], slice(example.image, example.image + 1)
    probability, (_, targets) = float(expit(logit)), matrices_of(scored)
    present = (targets[row][0] == 1).nonzero().flatten().tolist()
    remark = _labelled([run.labels[label] for label in present])
    try:
        image = load_image(path, levels=run.preprocessing.levels)
    except ValueError:
        return Card(example.label, probability, path.name, remark, None)
    small = _small(image)
    if heat:
        evidence = _evidence(run, image, example.label).numpy()
        small = _under_heat(small, evidence)
        remark += "" if evidence.any() else "; no region speaks for it"
    return Card(example.label, probability, path.name, remark, _data_uri(small))


def _evidence(run: Run, image: Image.Image, label: int) -> Tensor:
    model, pixels = run.engine.model(), network_input(image, run.preprocessing)
    if not run.uses_fused or run.engine.fused is None or run.engine.change(run.preprocessing):
        return heat_map(model, torch.from_numpy(pixels[0]), label)
    patches = torch.from_numpy(run.engine.fused.mapper(torch.get_num_threads())(pixels))
    maps = run.engine.fused.finished(patches.permute(0, 3, 1, 2))
    return heat_of(model, maps, pixels.shape[2:], label)


def thumbnail(run: Run, path: Path) -> str | None:
    """A data URI, or None if the file cannot be read."""
    try:
        return _data_uri(_small(load_image(path, min_side=_SIDE, levels=run.preprocessing.levels)))
    except ValueError:
        return None


def _small(image: Image.Image) -> Image.Image:
    scale = _SIDE / max(image.size)
    return image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))


def _data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, comment=b"")  # the original's comment would be copied
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _labelled(names: list[str]) -> str:
    if not names:
        return "has none of the scored labels"
    more = f" and {len(names) - 4:,} more" if len(names) > 4 else ""
    return f"labelled {', '.join(names[:4])}{more}"


def _under_heat(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """The picture in grey, so that all colour is heat. The map is stretched back to its shape."""
    heat = np.asarray(Image.fromarray(heat).resize(image.size, Image.Resampling.BILINEAR))
    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    opacity = Image.fromarray((255 * (0.35 + 0.3 * heat)).astype(np.uint8))
    return Image.composite(colours, ImageOps.grayscale(image).convert("RGB"), opacity)
