"""Which images, or rows of precomputed features, a run trained on.

A picture is known by its pixels, and a row by its numbers. A picture's file is also known by its
content and by its place, which is quicker.
"""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mlic_fast._embedded import file_size, is_file, open_file
from mlic_fast._fingerprint import Part, fingerprint
from mlic_fast.data.looks import marks_of
from mlic_fast.runs import folder as files

_AT_ONCE, _END_BYTES = 1024, 64
_PLACE, _PIXELS, _NUMBERS = -1, -2, -3  # the kinds of mark; any other is a file's size


def record(paths: Sequence[Path] | None, marks: np.ndarray, earlier: Path | None) -> bytes | None:
    """The content of the run's file: int64 [N, 2], with a row for each way to know an image.

    ``marks`` are of the pixels at ``paths``, or without those of rows of features. It takes in the
    images of the ``earlier`` run that it began from. If those are unknown, this gives None.
    """
    if (before := np.empty((0, 2), np.int64) if earlier is None else _stored(earlier)) is None:
        return None
    parts = [before, _of_kind(_NUMBERS if paths is None else _PIXELS, marks)]
    if paths is not None:
        parts += [_contents(paths), _of_kind(_PLACE, np.array(list(map(_place, paths))))]
    return _saved(np.unique(np.concatenate(parts), axis=0))


def none() -> bytes:
    """The same for a run that has seen no image."""
    return _saved(np.empty((0, 2), np.int64))


def _saved(marks: np.ndarray) -> bytes:
    np.save(content := io.BytesIO(), marks)
    return content.getvalue()


def among(
    folder: Path, paths: Sequence[Path], *, marks: np.ndarray | None = None, copies: bool = True
) -> np.ndarray | None:
    """The mask of the pictures that the run trained on, or None if its folder does not say.

    Their ``marks`` save decoding them. Without ``copies``, a file counts only where it was then.
    """
    if (stored := _stored(folder)) is None or _NUMBERS in stored[:, 0]:
        return None
    kinds, mask = set(stored[:, 0].tolist()), np.zeros(len(paths), bool)
    found = [at for at, path in enumerate(paths) if _is_readable(path)]
    mask[found] = np.isin([_place(paths[at]) for at in found], stored[:, 1])
    if not (copies and kinds):
        return mask
    alike = [at for at in found if not mask[at] and file_size(paths[at]) in kinds]
    mask[alike] = np.isin(_contents([paths[at] for at in alike])[:, 1], stored[:, 1])
    if _PIXELS in kinds:
        rest = [at for at in found if not mask[at]]
        own = marks_of([paths[at] for at in rest]) if marks is None else marks[rest]
        mask[rest] = np.isin(own, stored[:, 1])
    return mask


def among_rows(folder: Path, marks: np.ndarray) -> np.ndarray | None:
    """The same for rows of features with these marks."""
    stored = _stored(folder)
    return None if stored is None or _NUMBERS not in stored[:, 0] else np.isin(marks, stored[:, 1])


def share_no_row(first: Path, second: Path) -> bool:
    """Whether two runs both trained on rows of features, and never on the same one."""
    if (stored := _stored(first)) is None or _NUMBERS not in stored[:, 0]:
        return False
    shared = among_rows(second, stored[:, 1])
    return shared is not None and not shared.any()


def _of_kind(kind: int, marks: np.ndarray) -> np.ndarray:
    return np.stack([np.full_like(marks, kind), marks], axis=1)


def _stored(folder: Path) -> np.ndarray | None:
    file = folder / files.TRAINING_IMAGES
    try:
        marks = np.lib.format.open_memmap(file, "r") if file.is_file() else np.empty(0)
    except Exception:  # it is damaged, and numpy's parser can raise many types
        return None
    return marks if (marks.shape[1:], marks.dtype) == ((2,), np.int64) else None


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) if path.is_file() else is_file(path)


def _place(path: Path) -> int:
    with open_file(path) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES))
        return _number(bytes(path.resolve()), file.read())


def _number(*parts: Part) -> int:
    return int.from_bytes(bytes.fromhex(fingerprint(*parts))[:8], signed=True)


def _contents(paths: Sequence[Path]) -> np.ndarray:
    def mark(path: Path) -> tuple[int, int]:
        return file_size(path), _number(path)

    marks = np.empty((len(paths), 2), np.int64)
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), _AT_ONCE):
            marks[start : start + _AT_ONCE] = list(pool.map(mark, paths[start : start + _AT_ONCE]))
    return marks
