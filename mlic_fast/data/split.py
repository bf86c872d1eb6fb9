"""A seeded validation split that looks after rare labels."""

import hashlib
import os
from pathlib import Path

import numpy as np

from mlic_fast.data.labelset import LabelSet

_FREE, _TRAIN, _VAL = range(3)


def split_labels(
    data: LabelSet, fraction: float, seed: int = 0, *, stable: bool = False
) -> tuple[LabelSet, LabelSet]:
    """Split into training and validation images, each part in the file's order.

    From the rarest label on, each gets one positive image in the training part and, if it has
    another and there is room, one in the validation part. The other images fall at random.

    Args:
        data: At least two images.
        fraction: The validation part's share, between 0 and 1. Neither part is ever empty.
        seed: The same seed gives the same split.
        stable: Order the images by a hash of each file's name and size, and not by their rows.
            Hardly any then changes sides when rows are added or sorted. ``train`` does this.
    """
    held = held_out(data, fraction, seed, stable=stable)
    return data.subset(~held), data.subset(held)


def held_out(data: LabelSet, fraction: float, seed: int, *, stable: bool) -> np.ndarray:
    """The mask [N] of `split_labels`' validation part."""
    if not 0 < fraction < 1:
        raise ValueError(f"the validation fraction must be between 0 and 1, not {fraction}")
    if len(data) < 2:
        raise ValueError(f"a validation split needs at least 2 images, not {len(data)}")
    room = min(max(round(fraction * len(data)), 1), len(data) - 1)

    # The rows are shuffled once, so taking the first image that fits is a random choice.
    order = np.random.default_rng(seed % 2**64).permutation(len(data))
    if stable:
        order = order[np.argsort(_lots(data, seed)[order], kind="stable")]
    by_image = data.positive_matrix()[order]
    by_label = by_image.tocsc()
    outside_val = data.counts.numpy().copy()
    side = np.full(len(data), _FREE, dtype=np.int8)

    for label in np.argsort(outside_val, kind="stable"):
        images = by_label.indices[by_label.indptr[label] : by_label.indptr[label + 1]]
        free = images[side[images] == _FREE]
        if room and _VAL not in side[images]:
            for image in free:
                labels = by_image.indices[by_image.indptr[image] : by_image.indptr[image + 1]]
                if outside_val[labels].min() > 1:  # each of its labels keeps a training image
                    side[image] = _VAL
                    outside_val[labels] -= 1
                    room -= 1
                    break
        if _TRAIN not in side[images]:
            side[free[side[free] == _FREE][:1]] = _TRAIN

    side[np.flatnonzero(side == _FREE)[:room]] = _VAL
    if _VAL not in side:  # every image has a label of its own
        side[0] = _VAL
    held = (side == _VAL)[np.argsort(order)]
    return _whole_images(data, held) if stable else held


def _whole_images(data: LabelSet, held: np.ndarray) -> np.ndarray:
    """Joined sets may have two rows for one image. If one of them trains, both do."""
    paths = list(data.paths)
    training = {paths[row] for row in np.flatnonzero(~held)}
    apart = np.array([path not in training for path in paths])
    if apart.any():
        return apart
    first = np.array([path == paths[held.argmax()] for path in paths])
    return held if first.all() else first


def _lots(data: LabelSet, seed: int) -> np.ndarray:
    """A number for each image, which stays the same when its folder moves."""

    def lot(path: Path) -> int:
        size = os.path.getsize(path) if os.path.isfile(path) else 0  # noqa: PTH113, PTH202
        text = ascii((int(seed), path.name, size))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    return np.fromiter(map(lot, data.paths), np.uint64)
