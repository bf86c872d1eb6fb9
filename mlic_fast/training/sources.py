"""The sets that the flags of ``mlic-fast train`` name, from one source or several."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from mlic_fast._checks import check_choice
from mlic_fast._progress import Note
from mlic_fast.data import LabelSet
from mlic_fast.data.readers.common import NoSplits, count_notes
from mlic_fast.data.readers.folders import LoneLabel
from mlic_fast.training.choices import load_recipe
from mlic_fast.training.recipe import Recipe


def read_sets(
    read: Callable[..., LabelSet],
    sources: Sequence[Path],
    split: str | None,
    val: Path | None,
    val_split: str | None,
    absent: str = "unknown",
) -> tuple[LabelSet, LabelSet | None]:
    """The sets to train and to validate on, as the flags of ``mlic-fast train`` name them."""
    check_choice("--absent", absent, ("unknown", "negative"))
    labelled = _joined(read, sources, split, absent, whole=True)
    if val is None and val_split is None:
        return labelled, None
    validation = _joined(read, [val] if val else sources, val_split, absent, whole=False)
    if val is None and split is None:
        labelled = apart_from(labelled, validation)
    return labelled, validation


def _joined(
    read: Callable[..., LabelSet],
    sources: Sequence[Path],
    split: str | None,
    absent: str,
    *,
    whole: bool,
) -> LabelSet:
    """A source that has no splits is taken ``whole`` or left out, if some other has the split."""
    sets, refusals = [], []
    for source in sources:
        try:
            sets.append(read(source, split=split))
        except ValueError as error:
            refusals.append(error)
            cause = error.__cause__
            is_examples = isinstance(cause, LoneLabel) and absent == "negative"
            if not (is_examples or isinstance(cause, NoSplits)) or len(refusals) == len(sources):
                raise
            if whole and isinstance(cause, LoneLabel):
                sets.append(cause.data)
            elif whole:
                sets.append(read(source))
                sets[-1].notes.append(f"Read all of {source}, which has no splits.")
    joined = reduce(operator.add, sets)
    if absent == "unknown":
        return joined
    joined = reduce(operator.add, (data.aligned(joined.names, absent=0) for data in sets))
    counted_apart = {note for data in sets for note in count_notes(data)}
    notes = [note for note in joined.notes if note not in counted_apart]
    return replace(joined, notes=notes + count_notes(joined))


def recipe_for_named_sets(
    source: str, chosen: Mapping[str, Any], *, split: bool, validation: bool, note: Note
) -> Recipe:
    """With a named ``split`` or a ``validation`` set, hold out only the parts that were chosen."""
    recipe = load_recipe(source, **chosen)
    if validation and "val_fraction" in chosen and recipe.val_fraction:
        raise ValueError("give either --val-fraction or a validation set (--val, --val-split)")
    if not validation and (not split or "val_fraction" in chosen):
        return recipe
    if recipe.test_fraction and "test_fraction" not in chosen:
        note(
            "A named split or validation set turns the recipe's test part off; "
            f"--set test_fraction={recipe.test_fraction} keeps it."
        )
    return load_recipe(source, **{"val_fraction": 0.0, "test_fraction": 0.0, **chosen})


def apart_from(data: LabelSet, validation: LabelSet) -> LabelSet:
    held_out = set(validation.paths)
    rows = [row for row, path in enumerate(data.paths) if path not in held_out]
    if not rows:
        raise ValueError("--val-split leaves no image to train on; name another split with --split")
    return data.subset(rows)
