"""Images, label names and sparse targets, from a label file or from Python values."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse

from mlic_fast._checks import check_count
from mlic_fast._labels import UNKNOWN
from mlic_fast._sparse import make_csr
from mlic_fast.data import _in_memory
from mlic_fast.data.images import StrPath
from mlic_fast.data.locate import ImagePaths
from mlic_fast.data.names import counted, listing, name_key
from mlic_fast.data.targets import SparseTargets

MAX_DENSE_TARGETS = 2**32

# A mark is what a file says of an (image, label) pair. No mark is 0, as a sparse matrix would drop
# it. If a pair has several marks, the largest one counts.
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


@dataclass(frozen=True)
class Origin:
    """A whole label file, before a split or a subset was taken from it.

    Attributes:
        title: How a message names the file.
        images: Its distinct image names, in order.
        rows: Its number of rows, which is larger if a table has several rows for one image.
    """

    title: str
    images: list[str]
    rows: int


@dataclass(frozen=True)
class _Part:
    """What holds for all the images of one source. A joined label set has several parts."""

    origin: Origin
    unmarked: np.ndarray  # [C] int8: the target of a pair that has no mark
    unnamed: int  # the target of a label that the source never names
    chosen: bool = False  # whether the user named the split that was read
    unread: "partial[LabelSet] | None" = None  # reads the test split that is in other files


@dataclass(frozen=True, eq=False, repr=False)
class LabelSet:
    """N images and their targets over C labels, from `read_labels` or from Python values.

    Attributes:
        names: The C label names.
        paths: The N image files.
        notes: How the file was read, and what was left out.
        splits: [N] str: each image's split, or "" if its source names none. Synonyms are read as
            ``train``, ``val`` and ``test``, and other names stay as they are written.
        groups: [N] str: each image's group, such as its patient, or "" for none.
    """

    names: list[str]
    paths: ImagePaths
    notes: list[str]
    splits: np.ndarray  # of objects, so a row costs one pointer however long its name is
    groups: np.ndarray
    _marks: sparse.csr_array  # [N, C]
    _parts: tuple[_Part, ...]
    _part: np.ndarray  # [N]: each image's index into _parts
    _places: np.ndarray  # [N, 2]: its place among its source's distinct images, and among its rows

    @classmethod
    def from_lists(
        cls,
        paths: Iterable[StrPath],
        labels: Iterable[Iterable[str]],
        *,
        names: Iterable[str] | None = None,
        groups: Iterable[str | int | None] | None = None,
    ) -> "LabelSet":
        """A label set from each image's list of label names. Its other labels are negative.

        Args:
            paths: The N image files. None is opened.
            labels: A list of names for each image, which may be empty.
            names: All the labels, in order. The default is those that occur, alphabetically.
            groups: Each image's group, such as its patient. None or "" is no group.
        """
        files = _in_memory.checked_paths(paths)
        ordered, rows, columns, notes = _in_memory.listed_pairs(labels, len(files), names)
        marks = mark_matrix(rows, columns, POSITIVE, (len(files), len(ordered)))
        origin, unnamed = Origin("the lists", files, len(files)), 0 if names is None else UNKNOWN
        images, own = ImagePaths(files, None), _checked_groups(groups, len(files))
        return label_set(ordered, images, notes, marks, origin, unnamed=unnamed, groups=own)

    @classmethod
    def from_targets(
        cls,
        paths: Iterable[StrPath],
        targets: Any,
        names: Iterable[str],
        *,
        groups: Iterable[str | int | None] | None = None,
    ) -> "LabelSet":
        """A label set from a matrix of targets.

        Args:
            paths: The N image files. None is opened.
            targets: [N, C] of 0, 1 and `UNKNOWN`: lists, an array or a tensor, dense or sparse.
            names: The C label names.
            groups: Each image's group, such as its patient. None or "" is no group.
        """
        files, (ordered, _) = _in_memory.checked_paths(paths), _in_memory.checked_names(names)
        rows, columns, values = _in_memory.nonzero_targets(targets, len(files), ordered)
        kinds = np.where(values == 1, POSITIVE, UNSURE)
        marks = mark_matrix(rows, columns, kinds, (len(files), len(ordered)))
        origin = Origin("the targets", files, len(files))
        images, own = ImagePaths(files, None), _checked_groups(groups, len(files))
        return label_set(ordered, images, [], marks, origin, unnamed=UNKNOWN, groups=own)

    def __add__(self, other: "LabelSet") -> "LabelSet":
        """This set's images and then the other's, over the labels of both, matched by name.

        A label that one set lacks is unknown for its images. Groups of one name are one group.
        """
        if not isinstance(other, LabelSet):
            return NotImplemented
        known = set(map(name_key, self.names))
        names = self.names + [name for name in other.names if name_key(name) not in known]
        first, second = (data._over(names, data._columns(names), UNKNOWN) for data in (self, other))
        notes = list(dict.fromkeys(self.notes + other.notes))
        for data, which in ((self, "first"), (other, "second")):
            if absent := [names[i] for i in np.flatnonzero(data._columns(names) < 0)]:
                notes.append(
                    f"Not in the {which} set, so unknown for its images: {listing(absent)}."
                )
        if shared := set(self.paths) & set(other.paths):
            notes.append(f"Kept {counted(len(shared), 'image')} twice, once from each set.")
        return LabelSet(
            names,
            self.paths + other.paths,
            notes,
            np.concatenate([self.splits, other.splits]),
            np.concatenate([self.groups, other.groups]),
            sparse.vstack([first._marks, second._marks], format="csr"),
            first._parts + second._parts,
            np.concatenate([self._part, other._part + len(self._parts)]),
            np.concatenate([self._places, other._places]),
        )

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
    def lazy_targets(self) -> SparseTargets:
        """`targets` for the metrics, which read them a block of rows at a time."""
        marks, unmarked = self._marks, np.stack([part.unmarked for part in self._parts])
        values = _TARGET_OF_MARK[marks.data]
        return SparseTargets(marks.indptr, marks.indices, values, unmarked, self._part)

    @cached_property
    def counts(self) -> torch.Tensor:
        """[C] int64: each label's number of positives."""
        return torch.from_numpy(self._count(self._marks.data == POSITIVE))

    @cached_property
    def unknown_counts(self) -> torch.Tensor:
        """[C] int64: each label's number of unknown targets."""
        counts = self._count(self._marks.data == UNSURE)
        part_of_mark = np.repeat(self._part, np.diff(self._marks.indptr))
        for index, part in enumerate(self._parts):
            unmarked = np.count_nonzero(self._part == index) - self._count(part_of_mark == index)
            counts += unmarked * (part.unmarked == UNKNOWN)
        return torch.from_numpy(counts)

    @cached_property
    def open_splits(self) -> np.ndarray:
        """`splits`, but "" for the images of a source that was read with ``split=``."""
        chosen = np.array([part.chosen for part in self._parts])
        return np.where(chosen[self._part], "", self.splits)

    def unread_test(self) -> "LabelSet | None":
        """Read the labelled test split that a source keeps in other files, as VOC does.

        It has its own labels, so align it. None if there is none, or if a split was chosen.

        Raises:
            ValueError: There is such a split, and it cannot be read.
        """
        readers = {part.unread.args: part.unread for part in self._parts if part.unread}
        sets = [data for read in readers.values() if (data := read()).counts.any()]
        return reduce(operator.add, sets) if sets else None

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
        return self.lazy_targets.rows(index)

    def subset(self, indices: Indices) -> "LabelSet":
        """The images at these indices, or under this mask, with all the labels."""
        index = self._checked(indices)
        return replace(
            self,
            paths=self.paths.take(index),
            notes=list(self.notes),
            splits=self.splits[index],
            groups=self.groups[index],
            _marks=self._marks[index],
            _part=self._part[index],
            _places=self._places[index],
        )

    def feature_rows(self, count: int, *, within: "LabelSet | None" = None) -> np.ndarray:
        """[N] int64: each image's row in precomputed features of ``count`` rows.

        Row i of the features belongs to row i of the whole label file, also after a split or a
        subset was taken. For joined sets, the rows of their files follow one another.

        Args:
            count: The number of rows of the features, which must be that of the whole file.
            within: The set that the features were made for, if this is another part of its file.
        """
        whole = self if within is None else within
        origins, covered = ([part.origin for part in data._parts] for data in (self, whole))
        # The features cover these files end to end. A repeated one counts once.
        files = [origin for index, origin in enumerate(covered) if origin not in covered[:index]]
        titles = " and ".join(file.title for file in files)
        if others := [origin.title for origin in origins if origin not in files]:
            raise ValueError(
                f"the features belong to {titles}, so they hold no rows for {others[0]}; take both "
                "sets from one label file"
            )
        sizes = np.array([(len(file.images), file.rows) for file in files])
        images, rows = totals = sizes.sum(0).tolist()
        if count not in totals:
            in_rows = f" in {rows:,} rows" if rows != images else ""
            raise ValueError(
                f"the features have {counted(count, 'row')}, but there are "
                f"{counted(images, 'image')}{in_rows} in {titles}; row i of the features belongs "
                "to row i of the whole label file, before any split is chosen"
            )
        starts = (sizes.cumsum(0) - sizes)[[files.index(origin) for origin in origins]]
        return (starts[self._part] + self._places)[:, totals.index(count)]

    def renumbered(self) -> "LabelSet":
        """The same set as a whole file of its own, so that `feature_rows` counts from 0."""
        origin = Origin("the label set", self.paths.written, len(self))
        parts = tuple(replace(part, origin=origin) for part in self._parts)
        return replace(self, _parts=parts, _places=_in_order(len(self)))

    def aligned(self, names: Sequence[str], *, absent: int | None = None) -> "LabelSet":
        """The same images over other labels, such as a trained run's, matched by name.

        Labels outside `names` are dropped. One that this file lacks is negative where the file
        lists each image's labels, and unknown where it has a fixed set of them. Both are noted.
        ``absent`` is another target for those, 0 or `UNKNOWN`, and needs no note.
        """
        if absent not in (None, 0, UNKNOWN):
            raise ValueError(f"absent must be None, 0 or {UNKNOWN}, not {absent!r}")
        source = self._columns(names)
        found = source >= 0
        if not found.any():
            raise ValueError(
                f"none of the file's labels ({listing(self.names)}) is among the expected ones "
                f"({listing(names)})"
            )
        notes = list(self.notes)
        if dropped := [self.names[i] for i in np.setdiff1d(np.arange(len(self.names)), source)]:
            notes.append(f"Left out, as the model has no such label: {listing(dropped)}.")
        if absent is None and (lacking := [names[i] for i in np.flatnonzero(~found).tolist()]):
            words = {"unknown" if part.unnamed == UNKNOWN else "negative" for part in self._parts}
            target = " or ".join(sorted(words))
            notes.append(f"Not in this file, so {target} for all its images: {listing(lacking)}.")
        return replace(self._over(names, source, absent), notes=notes)

    def without_rare(self, min_count: int) -> "LabelSet":
        """The same images, over the labels that at least ``min_count`` of them have."""
        check_count("min_count", min_count)
        counts = self.counts.numpy()
        kept, rare = np.flatnonzero(counts >= min_count), np.flatnonzero(counts < min_count)
        if not len(rare):
            return self
        if not len(kept):
            raise ValueError(
                f"min_count is {min_count}, and the most frequent label has only "
                f"{counted(int(counts.max()), 'image')}"
            )
        note = (
            f"Left out {counted(len(rare), 'label')} with under {counted(min_count, 'image')}: "
            f"{listing([self.names[i] for i in rare])}."
        )
        return replace(self._over([self.names[i] for i in kept], kept), notes=[*self.notes, note])

    def _with_unknown(self, rows: np.ndarray, labels: np.ndarray) -> "LabelSet":
        """The same set, in which the targets at these pairs of indices are unknown."""
        unsure = mark_matrix(rows, labels, UNSURE, self._marks.shape)
        marks = self._marks - self._marks * (unsure > 0) + unsure
        marks.sort_indices()
        return replace(self, _marks=marks)

    def _columns(self, names: Sequence[str]) -> np.ndarray:
        """The column of each of these names here, or -1."""
        own = {name_key(name): index for index, name in enumerate(self.names)}
        return np.array([own.get(name_key(name), -1) for name in names], dtype=np.int64)

    def _over(
        self, names: Sequence[str], source: np.ndarray, absent: int | None = None
    ) -> "LabelSet":
        """The columns ``source``, under these names. ``absent`` is the target of a column -1."""
        # An empty column is appended for the absent labels, and index -1 picks it.
        marks = self._marks.copy()
        marks.resize((len(self), len(self.names) + 1))
        parts = []
        for part in self._parts:
            last = np.int8(part.unnamed if absent is None else absent)
            parts.append(replace(part, unmarked=np.append(part.unmarked, last)[source]))
        return replace(self, names=list(names), _marks=marks[:, source], _parts=tuple(parts))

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


def label_set(
    names: list[str],
    paths: ImagePaths,
    notes: list[str],
    marks: sparse.csr_array,
    origin: Origin,
    places: np.ndarray | None = None,
    *,
    unmarked: ArrayLike = 0,
    unnamed: int = 0,
    splits: ArrayLike = "",
    groups: ArrayLike = "",
) -> LabelSet:
    """The label set of one source. Without ``places`` [N, 2], it holds all its rows in order."""
    places = _in_order(len(paths)) if places is None else places
    part = _Part(origin, np.full(len(names), unmarked, dtype=np.int8), unnamed)
    splits, groups = (np.full(len(paths), np.asarray(v, dtype=object)) for v in (splits, groups))
    of_part = np.zeros(len(paths), np.int32)
    return LabelSet(names, paths, notes, splits, groups, marks, (part,), of_part, places)


def as_chosen(data: LabelSet, split: str) -> LabelSet:
    """``data`` as the split that the user asked for, which names the images that have none."""
    parts = tuple(replace(part, chosen=True, unread=None) for part in data._parts)
    splits = data.splits.copy()
    splits[splits == ""] = split
    return replace(data, splits=splits, _parts=parts)


def with_unread_test(data: LabelSet, read: "partial[LabelSet]") -> LabelSet:
    """``read`` must pickle, and its positional arguments tell it from another source's."""
    return replace(data, _parts=tuple(replace(part, unread=read) for part in data._parts))


def in_file_order(data: LabelSet) -> LabelSet:
    """Joined splits of one source, with each image once and in the order of the whole source."""
    places = [(part.origin.title.split("/"), part.origin.images[0]) for part in data._parts]
    order = sorted(range(len(places)), key=places.__getitem__)
    files = np.array([sorted(places).index(place) for place in places], dtype=np.int64)
    most = max(part.origin.rows for part in data._parts)
    _, rows = np.unique(files[data._part] * most + data._places[:, 0], return_index=True)
    parts = tuple(data._parts[at] for at in order)
    return replace(data, _parts=parts, _part=np.argsort(order)[data._part]).subset(rows)


def unlabelled(paths: Iterable[StrPath]) -> LabelSet:
    """Images as a set with no labels."""
    files = list(map(str, paths))
    marks, origin = (
        mark_matrix([], [], [], (len(files), 0)),
        Origin("the images", files, len(files)),
    )
    return label_set([], ImagePaths(files, None), [], marks, origin)


def _checked_groups(groups: Any, images: int) -> list[str]:
    if groups is None:
        return [""] * images
    if isinstance(groups, str | bytes | set | Mapping) or not isinstance(groups, Iterable):
        raise TypeError(f"groups must be a list of names, not a {type(groups).__name__}")
    names = []
    for row, group in enumerate(groups.tolist() if hasattr(groups, "tolist") else groups):
        # pandas turns a column of whole numbers with a gap into floats, and the gap into NaN.
        if isinstance(group, float) and (group.is_integer() or group != group):
            group = int(group) if group == group else None
        if not isinstance(group, str | Integral | None):
            raise TypeError(f"groups[{row}] must be a name, a whole number or None, not {group!r}")
        names.append("" if group is None else str(group).strip())
    if len(names) != images:
        raise ValueError(
            f"groups must hold one group for each of the {counted(images, 'path')}, "
            f"but it holds {len(names):,}"
        )
    return names


def _in_order(count: int) -> np.ndarray:
    return np.arange(count)[:, None].repeat(2, axis=1)
