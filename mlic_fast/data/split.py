"""Seeded validation splits and folds, which look after rare labels and keep groups whole."""

import hashlib
from pathlib import Path

import numpy as np
from scipy import sparse

from mlic_fast._embedded import file_size, is_file
from mlic_fast.data.copies import group_numbers
from mlic_fast.data.labelset import LabelSet

_FREE, _TRAIN, _VAL = range(3)


def split_labels(
    data: LabelSet, fraction: float, seed: int = 0, *, stable: bool = False
) -> tuple[LabelSet, LabelSet]:
    """Split into training and validation images, each part in the file's order.

    From the rarest label on, each gets one positive image in the training part and, if it has
    another and there is room, one in the validation part. The other images fall at random. Those
    that share one of ``data.groups`` stay together.

    Args:
        data: At least two images.
        fraction: The validation part's share, between 0 and 1. Neither part is ever empty.
        seed: The same seed gives the same split.
        stable: Order the images by a hash of each file's name and size, and not by their rows.
            Hardly any then changes sides when rows are added or sorted. ``train`` does this.
    """
    held = held_out(
        data, fraction, seed, group_numbers(len(data), [data.groups], []), stable=stable
    )
    return data.subset(~held), data.subset(held)


def held_out(
    data: LabelSet, fraction: float, seed: int, groups: np.ndarray, *, stable: bool
) -> np.ndarray:
    """The mask [N] of `split_labels`' validation part. ``groups`` [N] numbers each image's."""
    if not 0 < fraction < 1:
        raise ValueError(f"the validation fraction must be between 0 and 1, not {fraction}")
    if len(data) < 2:
        raise ValueError(f"a validation split needs at least 2 images, not {len(data)}")
    place, by_group = _shuffled(data, groups, seed, stable=stable)
    if len(sizes := np.bincount(place)) < 2:
        raise ValueError("a validation split needs at least 2 groups, and all images are in one")
    room, by_label = min(max(round(fraction * len(data)), 1), len(data) - 1), by_group.tocsc()
    outside_val = np.diff(by_label.indptr)
    side = np.full(len(sizes), _FREE, dtype=np.int8)

    # The groups are shuffled, so taking the first that fits is a random choice.
    for label in np.argsort(outside_val, kind="stable"):
        having = by_label.indices[by_label.indptr[label] : by_label.indptr[label + 1]]
        free = having[side[having] == _FREE]
        if room and _VAL not in side[having]:
            for group in free[sizes[free] <= room]:
                labels = by_group.indices[by_group.indptr[group] : by_group.indptr[group + 1]]
                if outside_val[labels].min() > 1:  # each of its labels keeps a training image
                    side[group] = _VAL
                    outside_val[labels] -= 1
                    room -= sizes[group]
                    break
        if _TRAIN not in side[having]:
            side[free[side[free] == _FREE][:1]] = _TRAIN

    for group in np.flatnonzero(side == _FREE):
        if sizes[group] <= room:
            side[group] = _VAL
            room -= sizes[group]
    if _VAL not in side:  # every group is too large, or has a label of its own
        side[sizes.argmin()] = _VAL
    held = (side == _VAL)[place]
    return _whole_images(data, held) if stable else held


def fold_numbers(data: LabelSet, count: int, seed: int, groups: np.ndarray) -> np.ndarray:
    """[N]: each image's fold, of ``count`` or of as many as there are ``groups``.

    The groups are sorted by their rarest label and dealt out in turn, which spreads that label.
    """
    place, by_group = _shuffled(data, groups, seed, stable=True)
    rarity = np.argsort(np.argsort(-by_group.sum(0), kind="stable")) + 1
    rarest = by_group.multiply(rarity).max(axis=1).toarray().ravel()
    return (np.argsort(np.argsort(-rarest, kind="stable")) % count)[place]


def _shuffled(
    data: LabelSet, groups: np.ndarray, seed: int, *, stable: bool
) -> tuple[np.ndarray, sparse.csr_array]:
    """The place [N] of each image's group in a random order, and the groups' labels in it."""
    names, number = np.unique(groups, return_inverse=True)
    order = np.random.default_rng(seed % 2**64).permutation(len(names))
    if stable:
        lots = np.zeros(len(names), np.uint64)
        np.add.at(lots, number, _lots(data, seed))  # it wraps around, so it stays as random
        order = order[np.argsort(lots[order], kind="stable")]
    place, images = np.argsort(order)[number], np.arange(len(data))
    members = sparse.csr_array((np.ones(len(data), bool), (place, images)))
    by_group = members @ data.positive_matrix()
    by_group.sort_indices()
    return place, by_group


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
        size = file_size(path) if is_file(path) else 0
        text = ascii((int(seed), path.name, size))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    return np.fromiter(map(lot, data.paths), np.uint64)
