"""Which images belong together: copies of one picture, and those that the source groups."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlic_fast._progress import Track
from mlic_fast.data import LabelSet
from mlic_fast.data.copies import group_numbers, near_pairs, source_names
from mlic_fast.data.looks import look_at, row_marks
from mlic_fast.inference.features import Features
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.metrics.matrices import LazyMatrix
from mlic_fast.models import Head
from mlic_fast.models._summary import as_tokens
from mlic_fast.runs import training_images

_AT_ONCE = 1 << 19  # numbers. Larger pieces would be the peak of a whole run's memory.


class Known(NamedTuple):
    """What N images are known by, whatever their names.

    Attributes:
        marks: [N], of their pixels, or of their rows of precomputed features.
        thumbnails: [N, d], or None for such rows.
        emptiness: [N] str, of pictures that are blank or noise; likewise.
    """

    marks: np.ndarray
    thumbnails: np.ndarray | None = None
    emptiness: np.ndarray | None = None

    def among(self, folder: Path, paths: Sequence[Path]) -> np.ndarray | None:
        """The mask of those that the run in ``folder`` trained on, or None if it does not say."""
        if self.thumbnails is None:
            return training_images.among_rows(folder, self.marks)
        return training_images.among(folder, paths, marks=self.marks)


def known_by_pixels(sets: Sequence[LabelSet], track: Track, processes: Processes = ALONE) -> Known:
    """Of the images of all ``sets`` in turn. Each process decodes its share."""
    paths = [path for data in sets for path in data.paths]
    with processes.together():
        own = look_at([paths[row] for row in processes.share(len(paths))], track)
    order = np.argsort(np.argsort(np.arange(len(paths)) % processes.count, kind="stable"))
    return Known(
        *(np.concatenate(part)[order] for part in zip(*processes.gather(own), strict=True))
    )


def known_by_numbers(features: Sequence[Features]) -> Known:
    return Known(row_marks(block for each in features for block in each.blocks()))


def groups_of(
    sets: Sequence[LabelSet], known: Known, features: Sequence[Tensor | Features], head: Head
) -> np.ndarray:
    """A number for each image of ``sets``. ``features`` are ``head``'s for all of them, or none."""
    named = np.concatenate([data.groups for data in sets]).astype(str)
    sources = np.concatenate([source_names(data.paths) for data in sets])
    pairs = [] if known.thumbnails is None else [near_pairs(known.thumbnails, thumbnails=True)]
    if features:
        pairs.append(near_pairs(_pooled(features, head)))
    return group_numbers(len(named), [known.marks, named, sources], pairs)


def _pooled(features: Sequence[Tensor | Features], head: Head) -> LazyMatrix:
    """Each image's mean patch, which no learned weight has touched."""
    starts = np.cumsum([0, *map(len, features)]).tolist()
    one = features[0][:1]
    step, width = max(_AT_ONCE // one.numel(), 1), as_tokens(head.summarized(one)).shape[2]

    def read(rows: slice) -> Tensor:
        means = torch.empty(rows.stop - rows.start, width)
        for each, start in zip(features, starts, strict=False):
            first, last = max(rows.start - start, 0), min(rows.stop - start, len(each))
            for at in range(first, last, step):
                patches = as_tokens(head.summarized(each[at : min(at + step, last)]))
                place = start + at - rows.start
                means[place : place + len(patches)] = patches.mean(1, dtype=torch.float32)
        return means

    return LazyMatrix((starts[-1], width), read)
