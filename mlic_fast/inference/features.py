"""Precomputed features, which stand in for the images and the backbone."""

import copy
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from mlic_fast._fingerprint import fingerprint
from mlic_fast.data import LabelSet

_BLOCK = 1 << 22  # numbers that are read at a time in a pass over all of them


class Features:
    """Some rows of ``array``, which are read only when they are indexed, as float32 on the CPU.

    So a memory-mapped file is never held in memory as a whole. Errors call the array ``name``.
    """

    def __init__(self, array: Any, name: str = "features") -> None:
        self._array, self._rows, self.name = array, np.arange(len(array)), name

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: slice | list[int] | np.ndarray) -> Tensor:
        rows = self._rows[index]
        values = self._array[rows]
        if isinstance(values, np.ndarray):
            # torch widens float16 several times as fast as numpy does.
            kind = np.float16 if values.dtype == np.float16 else np.float32
            with np.errstate(over="ignore"):
                values = torch.from_numpy(np.ascontiguousarray(values, kind))
        values = values.detach().to("cpu", torch.float32)
        # A finite sum is the quick proof. One that is not may only have overflowed.
        if not (values.sum().isfinite() or (finite := values.isfinite().flatten(1).all(1)).all()):
            raise ValueError(
                f"{self.name}: row {rows[~finite.numpy()][0]} (counted from 0) holds NaN, "
                "infinity or a number too large for float32"
            )
        return values

    def usable(self, indices: list[int], on_error: Callable[[ValueError], object]) -> list[int]:
        """Those of ``indices`` whose rows are finite. ``on_error`` is told of each other one."""
        try:
            self[indices]
        except ValueError as error:
            if len(indices) > 1:
                return [kept for index in indices for kept in self.usable([index], on_error)]
            on_error(error)
            return []
        return indices

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape[1:])

    def of(self, data: LabelSet, *, within: LabelSet | None = None) -> Self:
        """The rows of the images of ``data``. These features are those of its whole label file.

        With ``within``, ``data`` must come from the same file as that set.
        """
        try:
            return self.take(data.feature_rows(len(self), within=within))
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def take(self, rows: np.ndarray) -> Self:
        taken = copy.copy(self)
        taken._rows = self._rows[rows]
        return taken

    def blocks(self) -> Iterator[Tensor]:
        """All the rows, some at a time."""
        step = max(_BLOCK // self[:1].numel(), 1)
        return (self[start : start + step] for start in range(0, len(self), step))

    def digest(self) -> str:
        """A SHA-256 of all the rows. Reading them also shows that all are finite."""
        return fingerprint(repr(self.row_shape), self.blocks())


class Extracted(Features):
    """Some rows of what an extractor gave, which keep their type."""

    def __getitem__(self, index: slice | list[int] | np.ndarray) -> Tensor:
        array, rows = cast(Tensor, self._array), torch.from_numpy(self._rows[index])
        if array.ndim == 4 and not array.is_contiguous():  # whole images are copied far faster
            return array.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
        return array.index_select(0, rows)


FeatureSource = str | os.PathLike[str] | np.ndarray | Tensor | Features
"""A ``.npy`` file, an array or a tensor: [N, D], [N, P, D] or [N, D, h, w]."""


def open_features(source: FeatureSource, name: str = "features") -> Features:
    """Check the shape and type of ``source``. A file is memory-mapped."""
    if isinstance(source, Features):
        return source
    if isinstance(source, str | os.PathLike):
        name, source = os.fspath(source), _mapped(Path(source).expanduser())
    if isinstance(source, np.ndarray):
        real = source.dtype.kind in "fiub"
    elif isinstance(source, Tensor) and source.layout == torch.strided:
        real = not source.is_complex()
    else:
        raise TypeError(
            f"{name} must be a .npy file, or a dense array or tensor; got {type(source).__name__}"
        )
    if not real:
        raise TypeError(f"{name} must hold real numbers, not {source.dtype}")
    if not 2 <= source.ndim <= 4 or 0 in source.shape:
        raise ValueError(
            f"{name} must be [images, width] or [images, regions, width], got {list(source.shape)}"
        )
    return Features(source, name)


def _mapped(path: Path) -> np.ndarray:
    if not path.is_file():
        raise ValueError(f"{path}: {'not a file' if path.exists() else 'file not found'}")
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # numpy parses the header as Python, which can raise many types
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({error}). Write one array with "
            "numpy.save; a .npz, .pt or text file is not read"
        ) from error
    with path.open("rb") as file:
        file.seek(array.offset + array.nbytes)
        if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
            raise ValueError(
                f"{path} holds several arrays, one after another: join them with "
                "numpy.concatenate, and call numpy.save once"
            )
    return array


def paired_features(data: LabelSet, source: FeatureSource, name: str) -> tuple[LabelSet, Features]:
    """A file has a row for each of the whole label file's. An array may have one per image."""
    features = open_features(source, name)
    if not isinstance(source, str | os.PathLike) and len(features) == len(data):
        data = data.renumbered()
    features.of(data)
    return data, features
