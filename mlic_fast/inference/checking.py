"""Finding the images of a label set that cannot be read, before any work is spent on it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mlic_fast._fingerprint import Part, fingerprint
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.data import LabelSet, check_images
from mlic_fast.data.images import CHECK_BATCH, UnreadableImage
from mlic_fast.data.names import counted
from mlic_fast.inference.processes import ALONE, Processes

T = TypeVar("T")


def readable(
    *sets: LabelSet,
    skip: bool = False,
    quick: bool = False,
    track: Track = untracked,
    note: Note = unnoted,
    processes: Processes = ALONE,
) -> list[LabelSet]:
    """Check every image, and name all that fail: in one error, or with ``skip`` in a note.

    A ``quick`` check decodes few images, and misses damage in the middle of a file.
    """
    kept = []
    faults: list[str] = []
    for data in sets:
        check_same_labels(data, processes)
        checks = processes.merged(_checks(data, processes.share(len(data)), quick, track))
        failed = dict(sorted(item for check in checks for item in check.items()))
        if len(failed) == len(data):
            raise ValueError(
                f"none of the {counted(len(data), 'image')} can be read; if they are elsewhere, "
                "name their folder with --images:\n  " + "\n  ".join([*failed.values()][:10])
            )
        kept.append(data.subset(np.setdiff1d(np.arange(len(data)), list(failed))))
        faults += failed.values()
    faults = list(dict.fromkeys(faults))
    found = f"{counted(len(faults), 'image')} cannot be read"
    lines = "".join(f"\n  {fault}" for fault in faults)
    if faults and not skip:
        raise ValueError(f"{found} (--skip-broken goes on without them):{lines}")
    if faults:
        note(f"Left out, as {found}:{lines}")
    return kept


def on_readable(job: Callable[[LabelSet], T], data: LabelSet, **options: Any) -> T:
    """Do ``job`` on the `readable` images, with no decoding of them beforehand.

    If it meets an image that the quick check missed, all are checked in full, and it starts again.
    """
    (data,) = readable(data, quick=True, **options)
    try:
        return job(data)
    except UnreadableImage:
        (data,) = readable(data, **options)
    return job(data)


@contextmanager
def naming_every_fault(*sets: LabelSet, **options: Any) -> Iterator[None]:
    """Turn an image that a quick check missed into the error that a full one would have raised."""
    try:
        yield
    except UnreadableImage:
        readable(*sets, **options)
        raise


def check_same_images(paths: Iterable[Path], processes: Processes) -> None:
    """Processes share images out by their place in a list. Only the folders may differ."""
    if processes.count > 1:
        processes.check_same("images", fingerprint(ascii([path.name for path in paths])))


def check_same_labels(data: LabelSet, processes: Processes) -> None:
    """Refuse a label file of which some machine has another version."""
    if processes.count > 1:
        check_same_images(data.paths, processes)
        processes.check_same("labels", labels_digest(data))


def labels_digest(data: LabelSet, files: Iterable[Part] = ()) -> str:
    """Of the label names, anything that is known of the image ``files``, and the targets."""
    rows = range(len(data))
    targets = (data.rows(rows[start : start + CHECK_BATCH]) for start in rows[::CHECK_BATCH])
    return fingerprint(ascii(data.names), files, targets)


def _checks(data: LabelSet, rows: range, quick: bool, track: Track) -> Iterator[dict[int, str]]:
    starts = range(0, len(rows), CHECK_BATCH)
    for start in track(starts, "Checking images", len(starts)):
        part = rows[start : start + CHECK_BATCH]
        paths = [data.paths[row] for row in part]
        faults = check_images(paths, quick=quick)
        yield {part[i]: f"{paths[i]}: {reason}" for i, reason in faults.items()}
