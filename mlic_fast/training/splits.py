"""Settling, before training starts, which images are used and what for."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlic_fast._labels import UNKNOWN
from mlic_fast._progress import Note, unnoted
from mlic_fast.data import LabelSet
from mlic_fast.data.names import counted
from mlic_fast.data.split import held_out
from mlic_fast.training.recipe import Recipe


@dataclass(frozen=True)
class Splits:
    """Sets of images. ``rows`` gives the places [N] of a set's images among all that were given."""

    train: LabelSet
    validation: LabelSet | None = None
    test: LabelSet | None = None
    rows: dict[LabelSet, np.ndarray] = field(default_factory=dict)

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


class _Set(NamedTuple):
    data: LabelSet
    rows: np.ndarray

    def part(self, mask: np.ndarray) -> "_Set | None":
        if mask.all() or not mask.any():
            return self if mask.any() else None
        return _Set(self.data.subset(mask), self.rows[mask])


@dataclass(frozen=True)
class Splitter:
    """Holds out the parts that ``recipe`` asks for, and puts all sets over the training labels.

    Attributes:
        given: The sets as the user or the source named them.
        groups: A number for each of their images. No group lies on two sides.
        past: Of the same images. None that an earlier run trained on is held out.
        by_rows: Draw the held-out images by their rows, and not by their files.
    """

    recipe: Recipe
    given: Splits
    groups: np.ndarray
    past: Past | None = None
    by_rows: bool = False

    @cached_property
    def seen(self) -> np.ndarray:
        """The mask of the images that an earlier run may have trained on, with their groups."""
        trained = np.zeros(len(self.groups), bool) if self.past is None else self.past.trained
        return np.isin(self.groups, self.groups[trained])

    def __call__(self, note: Note = unnoted) -> Splits:
        given, recipe = self.given.named(), self.recipe
        ends = np.cumsum([len(data) for data in given.values()])
        rows = np.split(np.arange(ends[-1]), ends[:-1])
        sets = dict(zip(given, map(_Set, given.values(), rows), strict=True))
        train = sets.pop("training")
        held = {name: self._unseen(name, each, train, note) for name, each in sets.items()}
        for name, fraction in ("test", recipe.test_fraction), ("validation", recipe.val_fraction):
            if fraction and name not in held:
                train, held[name] = self._hold_out(train, fraction, note, again=name != "test")
        parts = [train, held.get("validation"), held.get("test")]
        if parts[1] and parts[2]:  # the validation set chooses what the test set is to judge
            shared = np.isin(self.groups[parts[2].rows], self.groups[parts[1].rows])
            if shared.any():
                note(_left_out(shared, "test", "validation"))
            parts[2] = parts[2].part(~shared)
        validation, test = (None if each is None else each.data for each in parts[1:])
        return Splits(train.data, validation, test, dict(filter(None, parts)))

    def _unseen(self, name: str, held: _Set, train: _Set, note: Note) -> _Set | None:
        """A set that was given, without what this run or an earlier one learns from."""
        past, before = self.past, self.seen[held.rows]
        is_needed = name == "validation" and not self.recipe.folds
        has_others = past is not None or (train.data.unknown_counts == len(train.data)).any()
        data = held.data.aligned(train.data.names, absent=UNKNOWN if has_others else None)
        for text in data.notes:
            if text not in train.data.notes:
                note(f"{name.capitalize()} set: {text}")
        if past is not None and not past.recorded:
            note(f"{past.folder} does not record its training images, so any overlap is unknown.")
            before[:] = False
        elif past is not None and before.all() and is_needed:
            raise ValueError(f"{past.folder} trained on all the images of the validation set")
        elif past is not None and before.any():
            images = counted(int(before.sum()), f"{name} image")
            note(f"Left out {images} that {past.folder} trained on.")
        shared = np.isin(self.groups[held.rows], self.groups[train.rows]) & ~before
        if (shared | before).all() and is_needed:
            raise ValueError(
                "every validation image is a training image, a copy of one or in a group with "
                "one, so their score would say nothing: name other images"
            )
        if shared.any():
            note(_left_out(shared, name, "training"))
        return _Set(data, held.rows).part(~(shared | before))

    def _hold_out(
        self, whole: _Set, fraction: float, note: Note, *, again: bool
    ) -> tuple[_Set, _Set | None]:
        """A ``fraction`` of the new images, and ``again`` those an earlier run validated on."""
        (data, rows), past = whole, self.past
        groups, seed, held = self.groups[rows], self.recipe.seed, np.ones(len(data), bool)
        if len(np.unique(groups)) < 2:
            return whole, None
        if past is not None:
            validated = np.isin(groups, groups[past.validated[rows]]) & ~self.seen[rows]
            held, new = validated & again, np.flatnonzero(~(self.seen[rows] | validated))
            if len(np.unique(groups[new])) > 1:
                held[new] = held_out(data.subset(new), fraction, seed, groups[new], stable=True)
            if not past.recorded:
                note(
                    f"{past.folder} does not record its training images, so only those that it "
                    "validated on can be held out; --val names others."
                )
            if not held.any() and past.recorded and again and not self.recipe.freeze_backbone:
                raise ValueError(
                    f"{past.folder} trained on all these images, so none is left to score tuning "
                    "or to set its thresholds. Leave --init out, as a tuned run fits its own head "
                    "first, or name other images with --val"
                )
            if not held.any():
                note(
                    f"No image is held out, as {past.folder} may have trained on each; "
                    "--val names some."
                )
        if held.all():  # all are new to the model, and some must teach it
            held = held_out(data, fraction, seed, groups, stable=not self.by_rows)
        return whole.part(~held) or whole, whole.part(held)


def _left_out(mask: np.ndarray, name: str, other: str) -> str:
    images = counted(int(mask.sum()), f"{name} image")
    return f"Left out {images} with a copy, or others of their group, in the {other} set."
