"""The result of reading a label file: images, label names and sparse targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse

from mlic_fast._labels import UNKNOWN
from mlic_fast._sparse import make_csr
from mlic_fast.data.locate import ImagePaths
from mlic_fast.data.names import counted, fold, listing

MAX_DENSE_TARGETS = 2**32

# What a file says of an (image, label) pair. None is 0, which a sparse matrix would drop, and
# of several marks on one pair the largest holds.
NEGATIVE, UNSURE, POSITIVE = 1, 2, 3
_TARGET_OF_MARK = np.array([0, 0, UNKNOWN, 1], dtype=np.int8)

Indices = Sequence[int] | np.ndarray | torch.Tensor


def mark_matrix(
    rows: ArrayLike, labels: ArrayLike, marks: ArrayLike, shape: tuple[int, int]
) -> sparse.csr_array:
    """Gather (row, label, mark) triples, in any order and with repeats, into an [N, C] matrix."""
    # Packed into one integer, a single sort orders the pairs and puts the strongest mark last.
    packed = np.array(rows, dtype=np.int64)
    packed *= shape[1]
    packed += np.asarray(labels, dtype=np.int32)
    packed <<= 2
    packed |= np.asarray(marks, dtype=np.int8)
    packed.sort()
    last = np.ones(len(packed), dtype=bool)
    last[:-1] = (packed[1:] ^ packed[:-1]) > 3
    packed = packed[last]
    values = packed.astype(np.int8) & 3
    packed >>= 2
    row_ptr = np.searchsorted(packed, np.arange(shape[0] + 1) * shape[1])
    packed %= max(shape[1], 1)
    return sparse.csr_array((values, packed, row_ptr), shape=shape)


@dataclass(frozen=True, eq=False, repr=False)
class LabelSet:
    """N images and their targets over C labels, as `read_labels` returns them.

    Attributes:
        names: The C label names.
        paths: The N image files.
        notes: How the file was read, and what was left out.
    """

    names: list[str]
    paths: ImagePaths
    notes: list[str]
    _marks: sparse.csr_array  # [N, C]
    _unmarked: np.ndarray  # [C] int8: the target of a pair that has no mark
    _unnamed: int = 0  # the target of a label that the file never names

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"LabelSet({counted(len(self), 'image')}, {counted(len(self.names), 'label')})"

    @cached_property
    def positives(self) -> torch.Tensor:
        """Sparse CSR [N, C] int8, with a 1 at each positive target."""
        ones = self.positive_matrix()
        row_ptr, labels = (torch.from_numpy(part).long() for part in (ones.indptr, ones.indices))
        return make_csr(row_ptr, labels, torch.ones(ones.nnz, dtype=torch.int8), ones.shape)

    @cached_property
    def targets(self) -> torch.Tensor:
        """Dense [N, C] int8 of 0, 1 and `UNKNOWN`, built on first use."""
        return self.rows(np.arange(len(self)))

    @cached_property
    def counts(self) -> torch.Tensor:
        """[C] int64: each label's number of positives."""
        return torch.from_numpy(self._count(self._marks.data == POSITIVE))

    @cached_property
    def unknown_counts(self) -> torch.Tensor:
        """[C] int64: each label's number of unknown targets."""
        unmarked = len(self) - self._count(self._marks.data != 0)
        unsure = self._count(self._marks.data == UNSURE)
        return torch.from_numpy(unsure + unmarked * (self._unmarked == UNKNOWN))

    def positive_matrix(self) -> sparse.csr_array:
        """`positives` as a boolean SciPy array."""
        ones = self._marks == POSITIVE
        ones.sort_indices()
        return ones

    def rows(self, indices: Indices) -> torch.Tensor:
        """The targets of n images, as dense [n, C] int8."""
        index = self._checked(indices)
        if len(index) * len(self.names) > MAX_DENSE_TARGETS:
            raise ValueError(
                f"{len(index):,} x {len(self.names):,} targets are past the limit of "
                f"{MAX_DENSE_TARGETS:,} for a dense matrix; use .positives, or .rows in batches"
            )
        marks = self._marks[index].tocoo()
        targets = np.tile(self._unmarked, (len(index), 1))
        targets[marks.row, marks.col] = _TARGET_OF_MARK[marks.data]
        return torch.from_numpy(targets)

    def subset(self, indices: Indices) -> "LabelSet":
        """The images at these indices, or under this mask, with all the labels."""
        index = self._checked(indices)
        return replace(
            self, paths=self.paths.take(index), notes=list(self.notes), _marks=self._marks[index]
        )

    def aligned(self, names: Sequence[str]) -> "LabelSet":
        """The same images over other labels, such as a trained run's, matched by folded name.

        Labels outside `names` are dropped. One that this file lacks is negative where the file
        lists each image's labels, and unknown where it has a fixed set of them. Both are noted.
        """
        own = {fold(name): index for index, name in enumerate(self.names)}
        source = np.array([own.get(fold(name), -1) for name in names], dtype=np.int64)
        found = source >= 0
        if not found.any():
            raise ValueError(
                f"none of the file's labels ({listing(self.names)}) is among the expected ones "
                f"({listing(names)})"
            )
        notes = list(self.notes)
        if dropped := [self.names[i] for i in np.setdiff1d(np.arange(len(self.names)), source)]:
            notes.append(f"Left out, as the model has no such label: {listing(dropped)}.")
        if absent := [names[i] for i in np.flatnonzero(~found).tolist()]:
            target = "unknown" if self._unnamed == UNKNOWN else "negative"
            notes.append(f"Not in this file, so {target} for all its images: {listing(absent)}.")

        # Index -1 picks the column that is appended here for the absent labels.
        marks = self._marks.copy()
        marks.resize((len(self), len(self.names) + 1))
        unmarked = np.append(self._unmarked, np.int8(self._unnamed))[source]
        return replace(
            self, names=list(names), notes=notes, _marks=marks[:, source], _unmarked=unmarked
        )

    def _count(self, selected: np.ndarray) -> np.ndarray:
        return np.bincount(self._marks.indices[selected], minlength=len(self.names))

    def _checked(self, indices: Indices) -> np.ndarray:
        index = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
        if index.dtype == bool and index.shape == (len(self),):
            return np.flatnonzero(index)
        if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
            raise TypeError("indices must be a sequence of integers, or one boolean per image")
        if index.size and not -len(self) <= index.min() <= index.max() < len(self):
            raise IndexError(f"indices must be below {len(self)}, the number of images")
        return index.astype(np.int64, copy=False)
