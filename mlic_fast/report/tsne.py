"""A t-SNE of a model's classifiers, and its layout in the report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from rich.cells import cell_len
from torch import Tensor

MAX_LABELS = 200
WIDTH, HEIGHT = 640, 600
_MARGIN = 24
_MAY_COVER_DOTS = 25  # the first names matter more than the dots under them
_CELL, _LINE = 6.6, 13  # the room that a narrow character of a name takes


class Dot(NamedTuple):
    x: float
    y: float
    anchor: str | None
    """The name's SVG ``text-anchor``, or None where it has no room."""


def classifier_tsne(classifiers: Tensor, *, seed: int = 0) -> Tensor:
    """Points [C, 2] for ``model.classifiers()`` [C, D]; those of like direction lie close."""
    from sklearn.manifold import TSNE

    if classifiers.ndim != 2:
        raise ValueError(f"classifiers must be [labels, width]; got {list(classifiers.shape)}")
    vectors = torch.nn.functional.normalize(classifiers.detach().cpu().double())
    distances = torch.cdist(vectors, vectors).fill_diagonal_(0)
    if len(vectors) < 2 or distances.max() < 1e-6:
        return torch.zeros(len(vectors), 2)
    tsne = TSNE(
        perplexity=float(np.clip((len(vectors) - 1) / 4, 1, 30)),
        metric="precomputed",
        init="random",
        max_iter=500,
        random_state=seed,
    )
    # Attention can leave classifiers nearly parallel, too close for the search of bandwidths.
    return torch.from_numpy(tsne.fit_transform((distances / distances.max()).numpy())).float()


def scatter(points: Tensor, names: Sequence[str]) -> list[Dot]:
    """Fit ``points`` [n, 2] into the picture, naming each dot while there is room."""
    centred = points - (points.amin(0) + points.amax(0)) / 2
    size = torch.tensor([WIDTH, HEIGHT])
    places = size / 2 + centred / centred.abs().amax(0).clamp(min=1e-9) * (size / 2 - _MARGIN)
    xs, ys = places.numpy().T
    taken: list[tuple[float, float, float]] = []  # left, right, y
    dots = []
    for rank, ((x, y), name) in enumerate(zip(places.tolist(), names, strict=True)):
        width = cell_len(name) * _CELL + 8
        level = xs[(abs(ys - y) < _LINE * 0.7) & (xs != x)]
        sides = [
            (((left - 3 < level) & (level < right + 3)).sum(), left, right, side)
            for side, left, right in (("start", x, x + width), ("end", x - width, x))
            if left >= 0 and right <= WIDTH
            if not any(left < b and right > a and abs(y - at) < _LINE for a, b, at in taken)
        ]
        anchor = None
        if sides:
            covered, left, right, side = min(sides, key=lambda each: each[0])
            if not covered or rank < _MAY_COVER_DOTS:
                taken.append((left - 4, right + 4, y))
                anchor = side
        dots.append(Dot(round(x, 1), round(y, 1), anchor))
    return dots
