"""Where each positive stands among its label's negatives, which is all that AP needs.

A first pass over the scores collects the positives. A second sorts each block's negatives, which
numpy does with SIMD, and counts those that reach each positive. The counts of all blocks add up,
so the result is exact, and no permutation of the scores is ever computed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from threading import Thread

import numpy as np
import torch
from torch import Tensor

from mlic_fast._labels import UNKNOWN
from mlic_fast.metrics.matrices import Rows, block_pairs, row_slices, to_numpy, widened

_STRIP = 1 << 19  # scores that a thread sorts and searches at a time
_TILE = 1 << 15  # scores transposed at a time: source and result both stay in the L2 cache


@dataclass(frozen=True)
class Ranking:
    """The P positives of all labels, label by label, and each label's from the best score down.

    Attributes:
        ptr: [C + 1]. Label c has the places from ``ptr[c]`` to ``ptr[c + 1]``.
        known: [C], each label's number of images with a known target.
        images: [P], each positive's row.
        scores: [P].
        above: [P], the number of the label's negatives that score as high or higher.
        below: [P], the highest score of its other negatives, or minus infinity.
    """

    ptr: np.ndarray
    known: np.ndarray
    images: np.ndarray
    scores: np.ndarray
    above: np.ndarray
    below: np.ndarray

    @cached_property
    def positives(self) -> np.ndarray:
        """[C]: each label's number of them."""
        return np.diff(self.ptr)

    @cached_property
    def scored(self) -> np.ndarray:
        """[C]: whether a label has a positive and a negative. With no negative, any AP is 1."""
        return (self.positives > 0) & (self.positives < self.known)

    @cached_property
    def labels(self) -> np.ndarray:
        """[P]: each positive's label."""
        return np.repeat(np.arange(len(self.known)), self.positives)

    @cached_property
    def hits(self) -> np.ndarray:
        """[P]: the number of the label's positives that score as high or higher."""
        last = np.ones(len(self.scores), bool)  # of a group with one score
        last[:-1] = (self.scores[1:] != self.scores[:-1]) | (np.diff(self.labels) != 0)
        ends = np.flatnonzero(last) + 1
        return np.repeat(ends, np.diff(ends, prepend=0)) - self.ptr[self.labels]

    @cached_property
    def precisions(self) -> np.ndarray:
        """[P]: the precision with the cut at each positive."""
        return self.hits / (self.hits + self.above)

    def average_precision(self) -> np.ndarray:
        """[C]: the mean precision at a label's positives, or NaN if it has none."""
        sums = np.bincount(self.labels, self.precisions, len(self.known))
        return sums / np.where(self.positives, self.positives, np.nan)

    def by_label(self, values: np.ndarray) -> list[np.ndarray]:
        """``values`` [P], cut into each label's."""
        return np.split(values, self.ptr[1:-1]) if len(self.known) else []

    def curves(self) -> list[tuple[Tensor, Tensor]]:
        """For each label, the precision and the recall at each of its positives."""
        recalls = self.hits / self.positives[self.labels]
        pairs = zip(self.by_label(self.precisions), self.by_label(recalls), strict=True)
        return [
            (torch.from_numpy(precision), torch.from_numpy(recall)) for precision, recall in pairs
        ]


class Positives:
    """Collects the positives' scores in the first pass."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._labels, self._known = shape[1], np.full(shape[1], shape[0])
        self._places: list[np.ndarray] = []
        self._scores: list[np.ndarray] = []

    def add(self, first: int, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        """Take the block that begins at row ``first``. Returns its flat places of 1 and UNKNOWN."""
        marked = np.flatnonzero(targets != 0)
        values = targets.ravel()[marked]
        positive, unknown = values == 1, values == UNKNOWN
        if len(invalid := marked[~(positive | unknown)]):
            row, column = divmod(invalid[0], self._labels)
            raise ValueError(
                f"targets must be 0, 1 or UNKNOWN ({UNKNOWN}); "
                f"targets[{first + row}, {column}] is {targets[row, column]}"
            )
        positive, unknown = marked[positive], marked[unknown]
        np.subtract.at(self._known, unknown % self._labels, 1)
        self._places.append(first * self._labels + positive)
        self._scores.append(scores.ravel()[positive])
        return positive, unknown

    def ranked(self, scores: Rows, targets: Rows) -> Ranking:
        """Make the second pass."""
        values = np.concatenate(self._scores)
        images, labels = np.divmod(np.concatenate(self._places), max(self._labels, 1))
        order = np.argsort(-values)
        # A stable sort of 16-bit numbers is a radix sort.
        narrow = labels.astype(np.min_scalar_type(self._labels))
        order = order[narrow[order].argsort(kind="stable")]
        ranking = Ranking(
            np.append(0, np.bincount(labels, minlength=self._labels).cumsum()),
            self._known,
            images[order],
            values[order],
            np.zeros(len(order), np.int64),
            np.full(len(order), -np.inf, values.dtype),
        )
        at_hand = isinstance(scores, Tensor) and isinstance(targets, Tensor)
        for rows in [slice(None)] if at_hand else row_slices(scores.shape):
            _count_block(ranking, scores[rows], targets[rows])
        return ranking


def rank(name: str, scores: Rows, targets: Rows) -> Ranking:
    positives = Positives(scores.shape)
    for block in block_pairs(name, scores, targets):
        positives.add(*block)
    return positives.ranked(scores, targets)


def first_highest(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each distinct value of the ascending ``groups``, the place of its first highest value."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    highest = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(groups)))
    places = np.flatnonzero(values == highest)
    return places[places.searchsorted(starts)]


def _count_block(ranking: Ranking, scores: Tensor, targets: Tensor) -> None:
    images, labels = scores.shape
    width = max(_STRIP // max(images, 1), 16)  # narrower strips would waste most of a cache line
    owners = ranking.labels

    def count_strip(start: int) -> None:
        columns = slice(start, min(start + width, labels))
        own = slice(ranking.ptr[columns.start], ranking.ptr[columns.stop])
        if own.start == own.stop:
            return
        truth = to_numpy(targets[:, columns])
        negatives, sizes = _sorted_negatives(to_numpy(widened(scores[:, columns])), truth)
        rows, cuts = owners[own] - start, ranking.scores[own]
        lower = _count_below(negatives, rows, cuts)
        ranking.above[own] += sizes[rows] - lower
        nearest = np.where(lower > 0, negatives[rows, lower - 1], -np.inf)
        np.maximum(ranking.below[own], nearest, out=ranking.below[own])

    _on_threads(count_strip, range(0, labels if images else 0, width))


def _sorted_negatives(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for each label, ascending, and how many of its first places hold negatives."""
    result = np.empty(scores.shape[::-1], scores.dtype)
    step = max(_TILE // scores.shape[1], 64)
    for start in range(0, len(scores), step):  # in one pass, each item would miss the cache
        result[:, start : start + step] = scores[start : start + step].T
    images, labels = np.divmod(np.flatnonzero(targets != 0), targets.shape[1])
    result[labels, images] = np.inf
    result.sort()
    return result, len(scores) - np.bincount(labels, minlength=len(result))


def _count_below(ascending: np.ndarray, rows: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """How many values of its row lie below each cut: all binary searches, step by step at once."""
    flat, left = ascending.ravel(), ascending.shape[1]
    places = (starts := rows * left).copy()
    while left > 1:
        half = left // 2
        places += (flat[half - 1 :].take(places) < cuts) * half
        left -= half
    return places + (flat.take(places) < cuts) - starts


def _on_threads(function: Callable[[int], None], items: range) -> None:
    """On as many threads as torch uses. A pool would refuse work once the main thread has ended."""
    faults: list[BaseException] = []

    def work(share: range) -> None:
        try:
            for item in share:
                function(item)
        except BaseException as fault:
            faults.append(fault)

    count = max(min(torch.get_num_threads(), len(items)), 1)
    helpers = [Thread(target=work, args=(items[i::count],)) for i in range(1, count)]
    for helper in helpers:
        helper.start()
    work(items[::count])
    for helper in helpers:
        helper.join()
    if faults:
        raise faults[0]
