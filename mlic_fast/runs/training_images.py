"""Which image files a run trained on, known by their content, so that they may move."""

import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mlic_fast.runs import folder as files

_AT_ONCE = 1024


def record(paths: Sequence[Path]) -> bytes:
    """The content of the run's file: int64 [N, 2], each image's size and the start of its hash."""
    np.save(content := io.BytesIO(), _marks(paths))
    return content.getvalue()


def count_among(folder: Path, paths: Sequence[Path]) -> int | None:
    """How many of these the run trained on, or None if its folder does not say."""
    file = folder / files.TRAINING_IMAGES
    try:
        sizes, hashes = np.lib.format.open_memmap(file, "r").T if file.is_file() else ()
    except Exception:  # it is absent or damaged, and numpy's parser can raise many types
        return None
    known = set(sizes.tolist())
    alike = [path for path in paths if path.is_file() and path.stat().st_size in known]
    return int(np.isin(_marks(alike)[:, 1], hashes).sum())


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
