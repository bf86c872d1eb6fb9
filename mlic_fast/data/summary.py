"""Figures that describe a label set."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlic_fast.data.labelset import LabelSet

_BLOCK_LABELS = 256


class Pair(NamedTuple):
    first: str
    second: str
    together: int
    overlap: float  # the images with both labels, as a share of those with either


def strongest_pairs(data: LabelSet, count: int) -> list[Pair]:
    """The pairs of labels that share the most of their images, strongest first.

    For the order, a pair counts as having five more images that it does not share. Otherwise two
    labels that occur once, in the same image, would lead every list.
    """
    by_image = data.positive_matrix().astype(np.int32)
    by_label = sparse.csr_array(by_image.T)
    counts = data.counts.numpy()
    found: list[tuple[float, int, int, int]] = []
    for start in range(0, len(counts), _BLOCK_LABELS):  # all of [C, C] may not fit in memory
        block = (by_label[start : start + _BLOCK_LABELS] @ by_image).tocoo()
        upper = block.row + start < block.col
        first, second, both = block.row[upper] + start, block.col[upper], block.data[upper]
        rank = -both / (counts[first] + counts[second] - both + 5)
        best = (
            np.flatnonzero(rank <= np.partition(rank, count)[count]) if len(rank) > count else ...
        )
        columns = (column[best].tolist() for column in (rank, first, second, both))
        found = sorted([*found, *zip(*columns, strict=True)])[:count]
    return [
        Pair(data.names[i], data.names[j], both, float(both / (counts[i] + counts[j] - both)))
        for _, i, j, both in found
    ]
