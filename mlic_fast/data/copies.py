"""Finding the copies of a picture, so that they stay on one side of a split."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_ROBOFLOW = re.compile(r"(.+)_[A-Za-z0-9]+\.rf\.[0-9a-f]{32}\.\w+")
_MOST_JOINED = 32  # groups, by likeness alone

# A set of up to _WHOLE rows is searched whole. A larger one is cut into blocks, several times.
_WHOLE, _WHOLE_WIDTH = 5000, 512
_BLOCK, _BLOCK_WIDTH = 1024, 128
_ROUNDS = 4
_STRIP = 256  # rows whose distances are held at once

# A row's neighbours from the _NEAR-th to the _FAR-th show how near distinct rows come to it.
_NEAR, _FAR = 10, 32
_CHANCE = 0.01  # that a distinct row comes as near to a row as a copy must
_THUMBNAIL_SHARE, _FEATURE_SHARE = 0.4, 0.65  # of the distance to the _NEAR-th, at most


class Rows(Protocol):
    """[N, D] numbers, of which a slice is a tensor or an array."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Tensor | np.ndarray: ...


def source_names(paths: Sequence[Path]) -> np.ndarray:
    """[N] str: the NAME of each of Roboflow's ``NAME_jpg.rf.<32 hex>.jpg``, and "" for others."""
    matches = (_ROBOFLOW.fullmatch(Path(path).name) for path in paths)
    return np.array([match[1] if match else "" for match in matches], str)


def near_pairs(vectors: Rows, *, thumbnails: bool = False) -> np.ndarray:
    """[M, 2] int64: the pairs of rows that are near-copies, each with the lower row first.

    Two rows are copies if they are far nearer to each other than their other neighbours lead one
    to expect. So a set in which everything looks alike has few. None are found among under
    five rows, or of a picture that is there more than ten times.

    Args:
        vectors: Features of any width and scale. They are read once, in slices.
        thumbnails: Whether they are the vectors of `look_at`, which must be nearer still.
    """
    if len(vectors) < 5:
        return np.empty((0, 2), np.int64)
    random = torch.Generator().manual_seed(0)
    whole = len(vectors) <= _WHOLE
    points = _narrowed(vectors, _WHOLE_WIDTH if whole else _BLOCK_WIDTH, random)
    every = np.arange(len(points))
    cuts = (rows for _ in range(_ROUNDS) for rows in _blocks(points, random))
    share = _THUMBNAIL_SHARE if thumbnails else _FEATURE_SHARE
    pairs = [rows[_pairs(_whitened(points[rows]), share)] for rows in ([every] if whole else cuts)]
    return np.unique(np.sort(np.concatenate(pairs)), axis=0)


def _narrowed(vectors: Rows, width: int, random: torch.Generator) -> Tensor:
    """The rows in float32, projected at random if they are wider than this."""
    for start in range(0, len(vectors), _BLOCK):
        given = vectors[start : min(start + _BLOCK, len(vectors))]
        block = given if isinstance(given, Tensor) else torch.from_numpy(given.astype(np.float32))
        block = block.detach().cpu().float().nan_to_num(0, 0, 0)
        if not start:
            centre = block.median(0).values  # An offset would use up the digits.
            width = min(width, len(centre))
            onto = torch.randn(len(centre), width, generator=random) / len(centre)
            points = torch.empty(len(vectors), width)
        block = block - centre
        points[start : start + _BLOCK] = block @ onto if len(centre) > width else block
    return points


def _blocks(points: Tensor, random: torch.Generator) -> list[np.ndarray]:
    """Halve the rows across random directions, which seldom parts two that are near."""
    blocks = [np.arange(len(points))]
    while len(blocks[0]) > _BLOCK:
        along = (points @ torch.randn(points.shape[1], generator=random)).numpy()
        ordered = (rows[along[rows].argsort(kind="stable")] for rows in blocks)
        blocks = [half for rows in ordered for half in np.array_split(rows, 2)]
    return blocks


def _whitened(points: Tensor) -> Tensor:
    """Shrink the directions in which many rows vary together, such as the light or a label.

    Few rows are shrunk less, because each of them, with its copies, is such a direction.
    """
    points = points - points.mean(0)
    points /= points.abs().max().clamp(min=1e-30)
    spread = (points.T @ points).double()
    spread.diagonal().add_((0.005 + 2 / len(points)) * spread.trace() + 1e-9)
    root = torch.linalg.cholesky(spread).float()
    return torch.linalg.solve_triangular(root.T, points, upper=True, left=False)


def _pairs(points: Tensor, share: float) -> np.ndarray:
    """[M, 2]: the rows of one block that are each within the other's reach.

    All distances here are squared.
    """
    far = min(_FAR, len(points) - 1)
    near = min(_NEAR, far // 2)
    squares, found = points.square().sum(1), []
    for start in range(0, len(points), _STRIP):
        own = squares[start : start + _STRIP, None]
        strip = torch.addmm(squares, points[start : start + _STRIP], points.T, alpha=-2).add_(own)
        strip.clamp_(min=1e-5 * own + 1e-30).diagonal(start).fill_(math.inf)  # above the rounding
        distances = strip.numpy()
        ranked = np.sort(np.partition(distances, far - 1)[:, :far])[:, near - 1 :]
        # In d dimensions, the number of rows within a distance grows as its d-th power. These steps
        # are then alike and exponential, and their sum tells how wide a gap chance can leave.
        steps = np.diff(np.log(ranked)) @ np.arange(near, far, dtype=np.float32)
        ratio = np.exp(steps * (1 - (near / _CHANCE) ** (1 / (far - near)))).clip(max=share**2)
        places = np.flatnonzero(distances < (ratio * ranked[:, 0])[:, None])
        found.append((ranked[:, 0], ratio, places + start * len(points), distances.take(places)))
    usual, ratio, places, distances = map(np.concatenate, zip(*found, strict=True))
    # The rows of a rare label are far from all others, but no nearer to each other than is usual.
    reach = ratio * usual.clip(max=np.median(usual))
    pairs = np.stack(np.divmod(places, len(points)), 1)
    return pairs[distances < reach[pairs].min(1)]


def group_numbers(
    count: int, keys: Iterable[np.ndarray], pairs: Iterable[np.ndarray]
) -> np.ndarray:
    """[N] int64: the group of each row, numbered from 0 in the order of their first rows.

    Args:
        count: The number of rows.
        keys: [N] arrays of marks or strings. Rows with an equal key, but for "", are one group.
        pairs: [M, 2] arrays of rows that look alike, the surest array first. Each joins more
            groups, except where it would chain over 32 of them, or over half of all, into one.
    """
    groups = np.arange(count)
    for key in map(np.asarray, keys):
        rows = np.arange(count) if key.dtype.kind in "iu" else np.flatnonzero(key != "")
        _, first, same = np.unique(key[rows], return_index=True, return_inverse=True)
        groups = _components(count, groups[rows], groups[rows[first[same]]])[groups]
    known, total = np.unique(groups, return_inverse=True)[1], len(np.unique(groups))
    most, joined = min(_MOST_JOINED, max(total // 2, 2)), np.arange(total)
    for alike in pairs:
        ends = joined[known[np.asarray(alike, np.int64).reshape(-1, 2).T]]
        wider = _components(total, *ends)[joined]
        joined = _numbered(np.where(np.bincount(wider)[wider] <= most, wider, total + joined))
    return _numbered(joined[known])


def _components(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(left), bool), (left, right)), shape=(count, count))
    return connected_components(links, directed=False)[1].astype(np.int64)


def _numbered(groups: np.ndarray) -> np.ndarray:
    _, first, same = np.unique(groups, return_index=True, return_inverse=True)
    return first.argsort().argsort()[same].astype(np.int64)
