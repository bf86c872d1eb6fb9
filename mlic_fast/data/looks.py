"""What a picture or a row of features is known by, whatever its name."""

import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mlic_fast._embedded import open_file
from mlic_fast._fingerprint import Part, fingerprint
from mlic_fast._progress import Track, untracked
from mlic_fast.data.empty_frames import emptiness
from mlic_fast.data.images import CHECK_BATCH, UnreadableImage, _opened, read_image
from mlic_fast.data.pixels import value_range

_SIDE = 32
_GREY, _COLOUR = 16, 4  # how many waves a thumbnail keeps, across and down
_WIDTH = _GREY**2 + 2 * _COLOUR**2
_WAVES = np.cos(np.outer(np.arange(_GREY), np.arange(_SIDE) + 0.5) * np.pi / _SIDE) / _SIDE
_WAVES[1:] *= np.sqrt(2)
_ODD = np.logical_or.outer(np.arange(_GREY) % 2, np.arange(_GREY) % 2)
_LOWER = np.tri(_GREY, dtype=bool)


class Looks(NamedTuple):
    marks: np.ndarray
    """[N] int64. A picture keeps its mark when its file is moved or its metadata is edited."""
    vectors: np.ndarray
    """[N, 288] float16: thumbnails, in a form that stays the same under flips and quarter-turns."""
    emptiness: np.ndarray
    """[N] str: what `emptiness` says of each."""


def look_at(paths: Sequence[Path], track: Track = untracked) -> Looks:
    """The mark and the thumbnail of each picture.

    Raises:
        UnreadableImage: A file is missing or broken.
    """
    n = len(paths)
    looks = Looks(np.empty(n, np.int64), np.empty((n, _WIDTH), np.float16), np.empty(n, "U5"))
    starts = range(0, len(paths), CHECK_BATCH)
    # Whatever is odd about a picture is said when it is loaded for the model.
    with (
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        for start in track(starts, "Looking for copies", len(starts)):
            for row, look in enumerate(pool.map(_look, paths[start : start + CHECK_BATCH]), start):
                looks.marks[row], looks.vectors[row], looks.emptiness[row] = look
    return looks


def marks_of(paths: Sequence[Path]) -> np.ndarray:
    """[N] int64: the marks alone, with 0 for a picture that cannot be read."""

    def mark(path: Path) -> int:
        try:
            return _jpeg_mark(path) or _look(path)[0]
        except UnreadableImage:
            return 0

    with (
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        starts = range(0, len(paths), CHECK_BATCH)
        batches = (pool.map(mark, paths[start : start + CHECK_BATCH]) for start in starts)
        return np.fromiter(chain.from_iterable(batches), np.int64)


def row_marks(blocks: Iterable[Tensor]) -> np.ndarray:
    """[N] int64: the mark of each row of these blocks, by its numbers as float32."""
    # Adding zero turns -0.0 into 0.0.
    rows = (row for block in blocks for row in (block.detach().cpu().float() + 0.0).numpy())
    return np.fromiter((_mark(row.tobytes()) for row in rows), np.int64)


def _mark(*parts: Part) -> int:
    return int.from_bytes(bytes.fromhex(fingerprint(*parts)[:16]), "big", signed=True)


def _look(path: Path) -> tuple[int, np.ndarray, str]:
    image, description = _small(path)
    mark = _jpeg_mark(path) or _mark(description, image.tobytes())
    return mark, _thumbnail(image), emptiness(image)


def _small(path: Path) -> tuple[Image.Image, str]:
    """A deep picture is spread over its own range, so that its mark depends on no other picture."""
    with _opened(path) as file:
        ends = value_range(file)
    image = read_image(path, _SIDE, ends if ends and ends[0] < ends[1] else "file")
    return image, f"{image.size} {ends}"


def _jpeg_mark(path: Path) -> int | None:
    """Of a JPEG's compressed pixels and their tables, which takes no decoding."""
    with _opened(path) as image, open_file(path) as file:
        jpeg = file.read() if image.format in ("JPEG", "MPO") else b""
    start, tables = 2, []
    while jpeg[start : start + 1] == b"\xff" and (kind := jpeg[start + 1 : start + 2]) != b"\xda":
        length = 1 if kind == b"\xff" else 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big")
        tables += [jpeg[start : start + length]] * (kind < b"\xe0")  # the later kinds are metadata
        start += length
    return _mark(*sorted(tables), jpeg[start:].partition(b"\xff\xd9")[0]) if jpeg else None


def _thumbnail(image: Image.Image) -> np.ndarray:
    """The slowest waves of the cosine transform.

    A flip changes the signs of the odd waves, and a quarter-turn also swaps across with down. Both
    are left out. Choosing one of the eight turns instead would part copies where two nearly tie.
    """
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    red, green, blue = _WAVES @ np.asarray(small, float).transpose(2, 0, 1) @ _WAVES.T
    grey = 0.3 * red + 0.59 * green + 0.11 * blue
    waves = np.stack([grey, 0.3 * (red - grey), 0.3 * (blue - grey)])
    waves = np.where(_ODD, abs(waves), waves)
    swapped = waves.swapaxes(1, 2)
    waves = np.where(_LOWER, np.maximum(waves, swapped), np.minimum(waves, swapped))
    return np.append(waves[0], waves[1:, :_COLOUR, :_COLOUR])
