"""Finding the copies of a picture, so that they stay on one side of a split."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ROBOFLOW = re.compile(r"(.+)_[A-Za-z0-9]+\.rf\.[0-9a-f]{32}\.\w+")
_WIDTH = 128
_BLOCK = 1024
_ROUNDS = 4
_MOST_JOINED = 32


def source_names(paths: Sequence[Path]) -> np.ndarray:
    """[N] str: the NAME of each of Roboflow's ``NAME_jpg.rf.<32 hex>.jpg``, and "" for others."""
    matches = (_ROBOFLOW.fullmatch(Path(path).name) for path in paths)
    return np.array([match[1] if match else "" for match in matches], str)


def near_pairs(vectors: Any) -> np.ndarray:
    """[M, 2]: the rows that are near-copies."""
    if len(vectors) < 10:
        return np.empty((0, 2), np.int64)
    random = torch.Generator().manual_seed(0)
    width = vectors[:1].shape[1]
    onto = torch.randn(width, _WIDTH, generator=random) if width > _WIDTH else torch.eye(width)
    starts = range(0, len(vectors), _BLOCK)
    points = torch.cat([torch.as_tensor(vectors[s : s + _BLOCK]).float() @ onto for s in starts])
    found = []
    for _ in range(_ROUNDS if len(points) > _BLOCK else 1):
        for rows in _blocks(points, torch.arange(len(points)), random):
            block = points[rows] - points[rows].mean(0)
            near, which = torch.cdist(block, block).fill_diagonal_(torch.inf).topk(8, largest=False)
            reach = near[:, -1].clamp(max=near[:, -1].median()) * (0.3 if width > 16 else 0.0)
            row, rank = (near < torch.minimum(reach[:, None], reach[which])).nonzero().T
            found.append(torch.stack([rows[row], rows[which[row, rank]]], 1))
    return np.unique(np.sort(torch.cat(found).numpy(), 1), axis=0)


def _blocks(points: Tensor, rows: Tensor, random: torch.Generator) -> Iterator[Tensor]:
    if len(rows) <= _BLOCK:
        yield rows
        return
    along = points[rows] @ torch.randn(points.shape[1], generator=random)
    for half in rows[along.argsort(stable=True)].chunk(2):
        yield from _blocks(points, half, random)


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
