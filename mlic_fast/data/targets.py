"""Targets [N, C] in memory that grows with what a label file says, and not with N × C."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mlic_fast._labels import UNKNOWN
from mlic_fast.metrics import LazyMatrix

_ARRAYS = ("ptr", "labels", "values", "unlisted", "part")


class SparseTargets(LazyMatrix):
    """Each image lists some of its targets. Its others are those of the part that it belongs to.

    Args:
        ptr: [N + 1]. Image i lists the entries from ``ptr[i]`` to ``ptr[i + 1]``.
        labels: Each entry's label.
        values: Each entry's target, in int8.
        unlisted: [parts, C] int8, the target of a label that an image does not list.
        part: [N], each image's row of ``unlisted``.
    """

    def __init__(
        self,
        ptr: np.ndarray,
        labels: np.ndarray,
        values: np.ndarray,
        unlisted: np.ndarray,
        part: np.ndarray,
    ) -> None:
        self.shape = len(part), unlisted.shape[1]
        self._arrays = ptr, labels, values, unlisted, part

    def __getitem__(self, rows: slice) -> Tensor:
        return self.rows(np.arange(*rows.indices(len(self))))

    def rows(self, index: np.ndarray) -> Tensor:
        """Dense [n, C] int8."""
        ptr, labels, values, unlisted, part = self._arrays
        starts, ends = ptr[:-1][index], ptr[1:][index]
        owners = np.repeat(np.arange(len(index)), ends - starts)
        entries = np.arange(len(owners)) + (ends - (ends - starts).cumsum())[owners]
        targets = unlisted[part[index]]
        targets[owners, labels[entries]] = values[entries]
        return torch.from_numpy(targets)

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(_ARRAYS, self._arrays, strict=True))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], shape: tuple[int, int]) -> Self:
        """The inverse of `arrays`. Raises ValueError unless they are targets of this ``shape``."""
        if not all(name in arrays and arrays[name].dtype.kind == "i" for name in _ARRAYS):
            raise ValueError("it has no targets")
        ptr, labels, values, unlisted, part = (arrays[name] for name in _ARRAYS)
        if not (
            (ptr.shape, part.shape, unlisted.shape[1:]) == ((shape[0] + 1,), shape[:1], shape[1:])
            and labels.shape == values.shape == (ptr[-1],)
            and values.dtype == unlisted.dtype == np.int8
            and ptr[0] == 0
            and (ptr[:-1] <= ptr[1:]).all()
            and ((labels >= 0) & (labels < shape[1])).all()
            and ((part >= 0) & (part < len(unlisted))).all()
            and np.isin(np.append(values, unlisted), (0, 1, UNKNOWN)).all()
        ):
            raise ValueError(f"its targets are not those of {list(shape)} images and labels")
        return cls(ptr, labels, values, unlisted, part)
