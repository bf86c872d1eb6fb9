"""The images as the user gave them: which set each belongs to, and whether they can teach."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlic_fast._progress import Note
from mlic_fast.data import LabelSet
from mlic_fast.data.names import listing
from mlic_fast.inference.checking import naming_every_fault, readable
from mlic_fast.inference.grouping import Known, known_by_numbers, known_by_pixels
from mlic_fast.training.job import Job
from mlic_fast.training.own import Own
from mlic_fast.training.precomputed import Precomputed
from mlic_fast.training.splits import Splits


def by_name(given: Splits, chosen: Mapping[str, Any], *, images: bool, note: Note) -> Splits:
    """``given``, with its training set cut into the splits that its source names.

    ``train`` trains, or else every split but ``val`` and ``test``. ``val`` validates, unless the
    user has given another set or ``chosen`` a share. With ``images``, and not their features,
    ``test`` may be one that the source keeps in other files.
    """
    data, names = given.train, given.train.open_splits
    found, unread = np.unique(names).tolist(), _unread_test(data, note) if images else None
    if len(found) == 1 and found != ["test"]:
        return Splits(data, given.validation, unread)
    trains = np.isin(names, ["", "train"]) if "train" in found else ~np.isin(names, ["val", "test"])
    if not trains.any():
        raise ValueError(
            f"the data has no split to train on, only {listing(found)}: "
            f"--split {found[-1]} trains on that one"
        )
    validates = given.validation is None and not chosen.get("val_fraction")
    held = (names == "val") & validates, names == "test"
    validation, test = (data.subset(mask) if mask.any() else None for mask in held)
    if unused := np.unique(names[~(trains | held[0] | held[1])]).tolist():
        note(f"Left out the images of {listing(unused)}; --split names the splits to train on.")
    test = test + unread if test and unread else test or unread
    if test and not test.counts.any():
        note("The split test is not scored, as none of its images has a label.")
        test = None
    return Splits(data.subset(trains), given.validation or validation, test)


def _unread_test(data: LabelSet, note: Note) -> LabelSet | None:
    try:
        return data.unread_test()
    except ValueError as error:
        note(f"The split test is not scored: {error}")
        return None


def readable_sets(given: Splits, job: Job) -> Splits:
    """`known_by` decodes every image, and so completes a quick check.

    Images that are to be skipped must be found before the sets are split, by the full check.
    """
    sets, skip = given.named(), job.skip_broken
    options: dict[str, Any] = {"track": job.track, "note": job.remark, "processes": job.processes}
    kept = dict(
        zip(sets, readable(*sets.values(), skip=skip, quick=not skip, **options), strict=True)
    )
    return Splits(kept["training"], kept.get("validation"), kept.get("test"))


def known_by(given: Splits, features: Precomputed | None, job: Job) -> Known:
    if features is not None:
        with job.processes.together():
            return known_by_numbers(list(features.of(given).values()))
    sets = list(given.named().values())
    with naming_every_fault(*sets, track=job.track, processes=job.processes):
        return known_by_pixels(sets, job.track, job.processes)


def check_learnable(data: LabelSet, own: Own, note: Note, *, strictly: bool) -> None:
    """Name the labels that no picture would get, and ``strictly`` refuse any that all would."""
    counts, unknown = data.counts.numpy(), data.unknown_counts.numpy()
    if not counts.any():
        raise ValueError("no training image has any label, so there is nothing to learn")
    known = 0 if own.earlier is None else len(own.earlier.run.labels)
    is_new = np.arange(len(counts)) >= known
    # A set may say outright that all its images have a label, unless it is there to add that one.
    only_yes = (counts > 0) & (counts + unknown == len(data)) & ((unknown > 0) | (known > 0))
    names = listing([data.names[label] for label in np.flatnonzero(only_yes & is_new)])
    if names and strictly:
        raise ValueError(
            f"no training image is known to lack {names}, so every picture would get that label. "
            "Train on images without it too, and give --absent negative: a source that lacks a "
            "label is then negative for it. For the empty cells of a table, give --blank negative"
        )
    named = own.earlier.by_name(data).numpy() if own.earlier else np.zeros(len(counts), bool)
    never = (counts == 0) & is_new
    if names := listing([data.names[label] for label in np.flatnonzero(named)]):
        note(f"These labels need images both with and without them, so they go by name: {names}.")
    if names := listing([data.names[label] for label in np.flatnonzero(never)]):
        note(f"No training image has these labels, so they cannot be learned: {names}.")
