"""Settling, before training starts, which images are used and what for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlic_fast._labels import UNKNOWN
from mlic_fast._progress import Note
from mlic_fast.data import LabelSet, split_labels
from mlic_fast.data.names import counted, listing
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


@dataclass(frozen=True)
class Splitter:
    """Holds out the parts that ``recipe`` asks for, and puts them all over the training labels.

    Attributes:
        past: No image that this says an earlier run trained on is held out.
        by_rows: Draw the held-out images by their rows, and not by their files.
    """

    recipe: Recipe
    note: Note
    past: Callable[[LabelSet], Past] | None = None
    by_rows: bool = False

    def __call__(self, data: LabelSet, validation: LabelSet | None = None) -> Splits:
        recipe, note, past = self.recipe, self.note, self.past
        if not data.counts.any():
            raise ValueError("no training image has any label, so there is nothing to learn")
        test = None
        if recipe.test_fraction:
            data, test = self._hold_out(data, recipe.test_fraction, again=False)
        if validation is not None:
            validation = self._given(validation, data)
        elif recipe.val_fraction:
            data, validation = self._hold_out(data, recipe.val_fraction, again=True)

        if validation is not None and len(validation) < _FEW_IMAGES:
            note(
                f"With only {counted(len(validation), 'validation image')}, the scores, the choice "
                "of epoch and the thresholds are rough."
            )
        never = (data.counts == 0) & ((data.unknown_counts < len(data)) | (past is None))
        if unseen := listing([data.names[label] for label in np.flatnonzero(never)]):
            note(f"No training image has these labels, so they cannot be learned: {unseen}.")
        return Splits(data, validation, test)

    def _given(self, validation: LabelSet, data: LabelSet) -> LabelSet:
        if self.past is not None:
            validation = _unseen(validation, self.past(validation), self.note)
        validation = validation.aligned(data.names, absent=None if self.past is None else UNKNOWN)
        for text in validation.notes:
            if text not in data.notes:
                self.note(f"Validation set: {text}")
        if shared := set(data.paths) & set(validation.paths):
            self.note(
                f"The training and validation sets share {counted(len(shared), 'image')}, "
                "so validation scores will be too high."
            )
        return validation

    def _hold_out(
        self, data: LabelSet, fraction: float, *, again: bool
    ) -> tuple[LabelSet, LabelSet | None]:
        """A ``fraction`` of the new images, and ``again`` those an earlier run validated on."""
        if len(data) < 2:
            return data, None
        seed, known = self.recipe.seed, self.past and self.past(data)
        if known is not None:
            held, new = known.validated & again, np.flatnonzero(~(known.trained | known.validated))
            if len(new) > 1:
                held[new] = held_out(data.subset(new), fraction, seed, stable=True)
            if not known.recorded:
                self.note(
                    f"{known.folder} does not record its training images, so only those that it "
                    "validated on can be held out; --val names others."
                )
            if not held.any():
                self.note(
                    f"No image is held out, as {known.folder} may have trained on each; "
                    "--val names some."
                )
            if not held.all():  # else all are new to the model, and some must teach it
                return data.subset(~held), data.subset(held) if held.any() else None
        return split_labels(data, fraction, seed, stable=not self.by_rows)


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
