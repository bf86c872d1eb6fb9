"""Settling, before training starts, which images are used and what for."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np

from mlic_fast._labels import UNKNOWN
from mlic_fast._progress import Note
from mlic_fast.data import LabelSet, split_labels
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers.common import NoSplits
from mlic_fast.data.split import held_out
from mlic_fast.training.recipe import Recipe

_FEW_IMAGES = 50


@dataclass(frozen=True)
class Splits:
    """Sets of images over the same labels."""

    train: LabelSet
    validation: LabelSet | None
    test: LabelSet | None

    def named(self) -> dict[str, LabelSet]:
        """The sets that exist."""
        sets = {"training": self.train, "validation": self.validation, "test": self.test}
        return {name: data for name, data in sets.items() if data is not None}


@dataclass(frozen=True)
class Past:
    """Masks [N] of the images that the run in ``folder`` trained on, and validated on.

    If it has not ``recorded`` the first, they are all but the second.
    """

    folder: Path
    trained: np.ndarray
    validated: np.ndarray
    recorded: bool


def read_sets(
    read: Callable[..., LabelSet],
    sources: Sequence[Path],
    split: str | None,
    val: Path | None,
    val_split: str | None,
) -> tuple[LabelSet, LabelSet | None]:
    """The sets to train and to validate on, as the flags of ``mlic-fast train`` name them."""
    labelled = _joined(read, sources, split, whole=True)
    if val is None and val_split is None:
        return labelled, None
    validation = _joined(read, [val] if val else sources, val_split, whole=False)
    if val is None and split is None:
        labelled = apart_from(labelled, validation)
    return labelled, validation


def _joined(
    read: Callable[..., LabelSet], sources: Sequence[Path], split: str | None, *, whole: bool
) -> LabelSet:
    """A source that has no splits is taken ``whole`` or left out, if some other has the split."""
    sets, refusals = [], []
    for source in sources:
        try:
            sets.append(read(source, split=split))
        except ValueError as error:
            refusals.append(error)
            if not isinstance(error.__cause__, NoSplits) or len(refusals) == len(sources):
                raise
            if whole:
                sets.append(read(source))
                sets[-1].notes.append(f"Read all of {source}, which has no splits.")
    return reduce(operator.add, sets)


def yield_to_named_sets(
    recipe: Recipe, asked: Collection[str], *, split: bool, validation: bool, note: Note
) -> Recipe:
    """With a named ``split`` or a ``validation`` set, hold out only the parts that were ``asked``.

    ``asked`` holds the settings that the user gave, as opposed to those of the recipe.
    """
    if validation and "val_fraction" in asked and recipe.val_fraction:
        raise ValueError("give either --val-fraction or a validation set (--val, --val-split)")
    if not validation and (not split or "val_fraction" in asked):
        return recipe
    if recipe.test_fraction and "test_fraction" not in asked:
        note(
            "A named split or validation set turns the recipe's test part off; "
            f"--set test_fraction={recipe.test_fraction} keeps it."
        )
    test_fraction = recipe.test_fraction if "test_fraction" in asked else 0.0
    return replace(recipe, val_fraction=0.0, test_fraction=test_fraction)


def apart_from(data: LabelSet, validation: LabelSet) -> LabelSet:
    held_out = set(validation.paths)
    rows = [row for row, path in enumerate(data.paths) if path not in held_out]
    if not rows:
        raise ValueError("--val-split leaves no image to train on; name another split with --split")
    return data.subset(rows)


def make_splits(
    data: LabelSet,
    validation: LabelSet | None,
    recipe: Recipe,
    note: Note,
    past: Callable[[LabelSet], Past] | None = None,
) -> Splits:
    """Hold out the parts that the recipe asks for, and put them all over the training labels.

    With a ``past``, no image that the earlier run trained on is held out.
    """
    if not data.counts.any():
        raise ValueError("no training image has any label, so there is nothing to learn")
    test = None
    if recipe.test_fraction and len(data) > 1:
        data, test = _hold_out(data, recipe.test_fraction, recipe, past, note, again=False)
    if validation is not None:
        if past is not None:
            validation = _unseen(validation, past(validation), note)
        validation = validation.aligned(data.names, absent=None if past is None else UNKNOWN)
        for text in validation.notes:
            if text not in data.notes:
                note(f"Validation set: {text}")
        if shared := set(data.paths) & set(validation.paths):
            note(
                f"The training and validation sets share {counted(len(shared), 'image')}, "
                "so validation scores will be too high."
            )
    elif recipe.val_fraction and len(data) > 1:
        data, validation = _hold_out(data, recipe.val_fraction, recipe, past, note, again=True)

    if validation is not None and len(validation) < _FEW_IMAGES:
        note(
            f"With only {counted(len(validation), 'validation image')}, the scores, the choice of "
            "epoch and the thresholds are rough."
        )
    never = (data.counts == 0) & ((data.unknown_counts < len(data)) | (past is None))
    if unseen := [data.names[label] for label in np.flatnonzero(never)]:
        note(f"No training image has these labels, so they cannot be learned: {listing(unseen)}.")
    return Splits(data, validation, test)


def _hold_out(
    data: LabelSet,
    fraction: float,
    recipe: Recipe,
    past: Callable[[LabelSet], Past] | None,
    note: Note,
    *,
    again: bool,
) -> tuple[LabelSet, LabelSet | None]:
    """A ``fraction`` of the new images, and ``again`` those that an earlier run validated on."""
    if past is None:
        return split_labels(data, fraction, recipe.seed, stable=recipe.stable_split)
    known = past(data)
    held, new = known.validated & again, np.flatnonzero(~(known.trained | known.validated))
    if len(new) > 1:
        held[new] = held_out(data.subset(new), fraction, recipe.seed, stable=True)
    if not known.recorded:
        note(
            f"{known.folder} does not record its training images, so only those that it validated "
            "on can be held out; --val names others."
        )
    if held.all():  # so all are new to the model, and some must teach it
        return (
            _hold_out(data, fraction, recipe, None, note, again=again)
            if len(data) > 1
            else (data, None)
        )
    if not held.any():
        note(f"No image is held out, as {known.folder} may have trained on each; --val names some.")
    return data.subset(~held), data.subset(held) if held.any() else None


def _unseen(validation: LabelSet, known: Past, note: Note) -> LabelSet:
    if not known.recorded:
        note(f"{known.folder} does not record its training images, so any overlap is unknown.")
        return validation
    if known.trained.all():
        raise ValueError(f"{known.folder} trained on all the images of the validation set")
    if known.trained.any():
        seen = counted(int(known.trained.sum()), "validation image")
        note(f"Left out {seen} that {known.folder} trained on.")
    return validation.subset(~known.trained)
