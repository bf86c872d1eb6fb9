"""Which image files a run trained on.

Each is known by its content, so that it may move. It is also known by its path and its last bytes,
so that a photo manager may rewrite the metadata at its start.
"""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mlic_fast._fingerprint import Part, fingerprint
from mlic_fast.runs import folder as files

_AT_ONCE, _END_BYTES = 1024, 64


def record(paths: Sequence[Path], earlier: Path | None = None) -> bytes | None:
    """The content of the run's file: int64 [N, 2], with a row for each way to know an image.

    It takes in the images of the ``earlier`` run that it began from. If those are unknown, so are
    its own, and this gives None.
    """
    if (before := np.empty((0, 2), np.int64) if earlier is None else _stored(earlier)) is None:
        return None
    places = np.array([(-1, _place(path)) for path in paths], np.int64).reshape(-1, 2)
    marks = np.unique(np.concatenate([before, _marks(paths), places]), axis=0)
    np.save(content := io.BytesIO(), marks)
    return content.getvalue()


def among(folder: Path, paths: Sequence[Path], *, copies: bool = True) -> np.ndarray | None:
    """The mask of those that the run trained on, or None if its folder does not say.

    Without ``copies``, a file counts only at the place where it was then.
    """
    if (stored := _stored(folder)) is None:
        return None
    sizes, mask = set(stored[:, 0].tolist()), np.zeros(len(paths), bool)
    found = [at for at, path in enumerate(paths) if path.is_file() and os.access(path, os.R_OK)]
    mask[found] = np.isin([_place(paths[at]) for at in found], stored[:, 1])
    if not copies:
        return mask
    alike = [at for at in found if not mask[at] and paths[at].stat().st_size in sizes]
    mask[alike] = np.isin(_marks([paths[at] for at in alike])[:, 1], stored[:, 1])
    return mask


def _stored(folder: Path) -> np.ndarray | None:
    file = folder / files.TRAINING_IMAGES
    try:
        marks = np.lib.format.open_memmap(file, "r") if file.is_file() else np.empty(0)
    except Exception:  # it is damaged, and numpy's parser can raise many types
        return None
    return marks if (marks.shape[1:], marks.dtype) == ((2,), np.int64) else None


def _place(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES))
        return _number(bytes(path.resolve()), file.read())


def _number(*parts: Part) -> int:
    return int.from_bytes(bytes.fromhex(fingerprint(*parts))[:8], signed=True)


def _marks(paths: Sequence[Path]) -> np.ndarray:
    def mark(path: Path) -> tuple[int, int]:
        return path.stat().st_size, _number(path)

    marks = np.empty((len(paths), 2), np.int64)
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), _AT_ONCE):
            marks[start : start + _AT_ONCE] = list(pool.map(mark, paths[start : start + _AT_ONCE]))
    return marks
