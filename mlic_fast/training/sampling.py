"""Which images make up each step of an epoch, and every random choice that goes with them.

All of it follows from the seed and the epoch. So a resumed run needs only its step, and the
number of processes or of loader workers changes neither the order nor the augmentation.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlic_fast.data import LabelSet
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.training.recipe import Recipe

MAX_ADDED_EPOCHS = 100
"""``min_steps`` lengthens a run to this many epochs at most."""


class Draw(NamedTuple):
    """One process's part of a batch."""

    rows: list[int]
    seeds: list[int]  # one per image
    weight: float  # its fraction of the images of the whole step


class Steps:
    """The optimiser steps of ``epoch`` from step ``first`` on, each a list of ``Draw``.

    The batches are of nearly equal size, so no step is taken on a few left-over images.
    """

    def __init__(self, data: LabelSet, recipe: Recipe, processes: Processes = ALONE) -> None:
        self.rows = epoch_rows(data, recipe)
        self.epoch, self.first = 1, 0
        self._recipe, self._processes = recipe, processes
        self._batches = math.ceil(len(self.rows) / recipe.batch_size)
        self.per_epoch = math.ceil(self._batches / recipe.accumulate)

    def __len__(self) -> int:
        return self.per_epoch - self.first

    def __iter__(self) -> Iterator[list[Draw]]:
        random = np.random.default_rng([self._recipe.seed, self.epoch])
        order = np.stack(
            [random.permutation(self.rows), random.integers(2**31, size=len(self.rows))]
        )
        batches = np.array_split(order, self._batches, axis=1)
        for step in np.array_split(np.arange(self._batches), self.per_epoch)[self.first :]:
            images = sum(batches[index].shape[1] for index in step)
            yield [self._draw(batches[index], images) for index in step]

    def _draw(self, batch: NDArray[np.int64], images: int) -> Draw:
        own = self._processes.share(batch.shape[1])
        # A process with no image must still take part in the step: it takes one, at weight 0.
        rows, seeds = batch[:, own or [0]].tolist()
        return Draw(rows, seeds, len(own) / images)


def lengthened(recipe: Recipe, images: int) -> int:
    """The recipe's epochs, or as many more as it takes to have ``min_steps``."""
    steps = math.ceil(math.ceil(images / recipe.batch_size) / recipe.accumulate)
    return max(recipe.epochs, min(math.ceil(recipe.min_steps / steps), MAX_ADDED_EPOCHS))


def epoch_rows(data: LabelSet, recipe: Recipe) -> NDArray[np.int64]:
    return balanced_rows(data) if recipe.balance else np.arange(len(data))


def balanced_rows(data: LabelSet) -> NDArray[np.int64]:
    """Each row, repeated until its rarest label is about as frequent as the commonest one."""
    counts, labels = data.counts.numpy(), data.positives.col_indices().numpy()
    rows = np.repeat(np.arange(len(data)), data.positives.crow_indices().diff().numpy())
    repeats = np.ones(len(data), dtype=np.int64)
    np.maximum.at(repeats, rows, np.rint(counts.max() / counts[labels]).astype(np.int64))
    return np.repeat(np.arange(len(data)), repeats)
