"""Which image files a run trained on, known by their content, so that they may move."""

import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mlic_fast.runs import folder as files

_AT_ONCE = 1024


def record(paths: Sequence[Path], earlier: Path | None = None) -> bytes | None:
    """The content of the run's file: int64 [N, 2], each image's size and the start of its hash.

    It takes in the images of the ``earlier`` run that it began from. If those are unknown, so are
    its own, and this gives None.
    """
    if (before := np.empty((0, 2), np.int64) if earlier is None else _stored(earlier)) is None:
        return None
    np.save(content := io.BytesIO(), np.unique(np.concatenate([before, _marks(paths)]), axis=0))
    return content.getvalue()


def among(folder: Path, paths: Sequence[Path]) -> np.ndarray | None:
    """The mask of those that the run trained on, or None if its folder does not say."""
    if (stored := _stored(folder)) is None:
        return None
    sizes, mask = set(stored[:, 0].tolist()), np.zeros(len(paths), bool)
    alike = [at for at, path in enumerate(paths) if path.is_file() and path.stat().st_size in sizes]
    mask[alike] = np.isin(_marks([paths[at] for at in alike])[:, 1], stored[:, 1])
    return mask


def _stored(folder: Path) -> np.ndarray | None:
    file = folder / files.TRAINING_IMAGES
    try:
        marks = np.lib.format.open_memmap(file, "r") if file.is_file() else np.empty(0)
    except Exception:  # it is damaged, and numpy's parser can raise many types
        return None
    return marks if (marks.shape[1:], marks.dtype) == ((2,), np.int64) else None


def _marks(paths: Sequence[Path]) -> np.ndarray:
    def mark(path: Path) -> tuple[int, int]:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            return file.tell(), int.from_bytes(digest[:8], signed=True)

    marks = np.empty((len(paths), 2), np.int64)
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), _AT_ONCE):
            marks[start : start + _AT_ONCE] = list(pool.map(mark, paths[start : start + _AT_ONCE]))
    return marks
