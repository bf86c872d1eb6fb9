"""A label table that takes a person's answers as they come, and is whole on disk after each."""

import csv
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlic_fast._files import remove_partial, replace_content, write_file
from mlic_fast._labels import UNKNOWN
from mlic_fast._progress import Note
from mlic_fast.data.images import StrPath
from mlic_fast.data.labelset import LabelSet, unlabelled
from mlic_fast.data.names import Vocabulary, counted, listing, name_key
from mlic_fast.data.readers import read_labels
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.table.columns import Table
from mlic_fast.data.readers.table.text import fields, load_text
from mlic_fast.data.readers.table.words import REVIEWED_HEADER
from mlic_fast.data.tags import table as cells
from mlic_fast.data.tags.journal import Journal

MOST_CELLS = 50_000_000

_TARGETS = {0: "0", 1: "1", UNKNOWN: str(UNKNOWN)}


class Answer(NamedTuple):
    """``target`` is 0, 1 or `UNKNOWN`. Only an undoing gives one that is not ``reviewed``."""

    row: int
    label: int
    target: int
    reviewed: bool = True


class Answers:
    """The table ``file``, over the ``labels`` and any others that it or the ``sets`` have.

    What the file already says of a picture comes before what the sets say. A picture that is only
    among the ``images`` gets a row with its first answer. ``read`` reads a file that is the user's.

    Attributes:
        paths: The N pictures, as absolute names.
        given: How many of the first of them were given. The others are only in the file.
        targets: [N, C] int8.
        reviewed: [N, C] bool, the pairs that have had an answer.
    """

    def __init__(
        self,
        file: Path,
        labels: Sequence[str],
        sets: Sequence[LabelSet],
        images: Iterable[StrPath],
        note: Note,
        read: Callable[[Path], LabelSet] = read_labels,
    ) -> None:
        self.file, self._note, self._stamp = file, note, _stamp(file)
        remove_partial(file.parent, before=time.time() - 1, holding=(file.name.lower(),))
        own, known_as = _own_table(file) if self._stamp else None, _Files()
        stored = [_stored(file, own is not None, read)] if self._stamp else []
        # A table that is not ours, or has a column that is not, is kept as a copy.
        more = [any(each) for data in stored for each in (data.splits, data.groups)]
        self._needs_copy = any(
            own is None or len(own.columns) > 2 + sum(more) + len(data.names) for data in stored
        )
        listed = [list(map(known_as, data.paths)) for data in sets]
        given = [*(path for paths in listed for path in paths), *map(known_as, images)]
        rows = {path: row for row, path in enumerate(_writable(dict.fromkeys(given), note))}
        self.given = len(rows)
        for data in stored:
            listed.append([known_as(file.parent / path if own else path) for path in data.paths])
            for path in listed[-1]:
                rows.setdefault(path, len(rows))

        vocabulary = Vocabulary()
        for name in [*labels, *(name for data in [*sets, *stored] for name in data.names)]:
            vocabulary[name]
        self.paths, self.names = list(rows), [*labels, *vocabulary.names[len(labels) :]]
        if len(rows) * len(self.names) > MOST_CELLS:
            raise ValueError(
                f"{counted(len(rows), 'picture')} with {counted(len(self.names), 'label')} are "
                f"past the limit of {MOST_CELLS:,} cells for one table: review a part at a time"
            )
        self.targets = np.full((len(rows), len(self.names)), UNKNOWN, np.int8)
        self.reviewed, self._listed = np.zeros_like(self.targets, bool), np.zeros(len(rows), bool)
        self._splits, self._groups = (np.full(len(rows), "", object) for _ in range(2))
        columns = {name_key(name): column for column, name in enumerate(self.names)}
        for image, names in _looked_at(own) if own else ():
            looked = [columns[key] for key in map(name_key, names) if key in columns]
            if (row := rows.get(known_as(file.parent / image))) is not None:
                self.reviewed[row, looked] = True
        for data, paths in zip([*sets, *stored], listed, strict=True):
            self.targets[self.reviewed] = UNKNOWN  # only the file says what an answer was
            self._take(data, np.array([rows.get(path, -1) for path in paths]))

    def save(self, answers: Sequence[Answer]) -> list[Answer]:
        """Write these, or raise and change nothing. Saving the result undoes them."""
        if _stamp(self.file) != self._stamp:
            raise ValueError(
                f"another program has changed {self.file}, so this was not saved. Start review "
                "again to go on from that file"
            )
        before = [
            Answer(row, label, int(self.targets[row, label]), bool(self.reviewed[row, label]))
            for row, label, *_ in reversed(answers)
        ]
        self._set(answers)
        try:
            self._write()
        except OSError:
            self._set(before)
            raise
        return before

    def labelled(self, rows: np.ndarray, labels: int) -> LabelSet:
        """These rows, over the first so many labels."""
        paths, targets = [self.paths[row] for row in rows], self.targets[rows, :labels]
        return LabelSet.from_targets(paths, targets, self.names[:labels], groups=self._groups[rows])

    @cached_property
    def lines(self) -> list[bytes]:
        """Each row as it is written, so that a save need only join them."""
        lines = [b""] * len(self.paths)
        for row in np.flatnonzero(self._listed).tolist():
            lines[row] = self._line(row)
        return lines

    def _take(self, data: LabelSet, rows: np.ndarray) -> None:
        data, rows = data.subset(rows >= 0), rows[rows >= 0]
        if data.names:
            new = data.aligned(self.names, absent=UNKNOWN).targets.numpy()
            self.targets[rows] = np.where(new == UNKNOWN, self.targets[rows], new)
        for column, values in (self._splits, data.splits), (self._groups, data.groups):
            column[rows] = np.where(values == "", column[rows], values)
        self._listed[rows] = True

    def _set(self, answers: Sequence[Answer]) -> None:
        lines = self.lines
        for row, label, target, reviewed in answers:
            self.targets[row, label], self.reviewed[row, label] = target, reviewed
            lines[row] = self._line(row) if self._listed[row] or self.reviewed[row].any() else b""

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        splits = np.where(self._splits == "", "train", self._splits)
        found = {"split": splits} if self._splits.any() else {}
        return found | ({"group id": self._groups} if self._groups.any() else {})

    @cached_property
    def _home(self) -> str:
        return _absolute(self.file.parent)

    def _line(self, row: int) -> bytes:
        own = [cells.id_cell(column[row]) for column in self._columns.values()]
        looked = (cells.tag_cell(self.names[label]) for label in self.reviewed[row].nonzero()[0])
        targets = map(_TARGETS.__getitem__, self.targets[row].tolist())
        return _csv(
            [cells.image_cell(self.paths[row], self._home), *own, *targets, "|".join(looked)]
        )

    def _write(self) -> None:
        header = ["\ufeffimage", *self._columns, *map(cells.header_cell, self.names)]
        content = b"".join([_csv([*header, REVIEWED_HEADER]), *self.lines])
        if self._needs_copy:
            cells.keep_a_copy(self.file, self._note)
            self._needs_copy = False
        if not any(self.lines):  # the first answer was undone, and no reader takes an empty table
            self.file.unlink(missing_ok=True)
        else:
            (replace_content if self._stamp else write_file)(self.file.resolve(), content)
        self._stamp = _stamp(self.file)


class _Files:
    """Gives a picture one absolute name, through whichever linked folder it is reached."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}
        self._spellings: dict[str, str] = {}

    def __call__(self, path: StrPath) -> str:
        folder, slash, name = str(path).rpartition(os.sep)
        if (folder := folder + slash) not in self._folders:
            whole = _absolute(Path(folder))
            first = self._spellings.setdefault(os.path.realpath(whole), whole)
            self._folders[folder] = first.removesuffix(os.sep) + os.sep
        return self._folders[folder] + name


def holds_answers(file: Path) -> bool:
    """Whether `Answers` wrote it, so that it needs no flag to be read."""
    if file.suffix.lower() != ".csv" or not file.is_file():
        return False
    with file.open("rb") as content:
        return REVIEWED_HEADER.encode() in content.readline()


def _stored(file: Path, is_own: bool, read: Callable[[Path], LabelSet]) -> LabelSet:
    if is_own:
        return read_labels(file, locate=False)
    data = read(file)
    return unlabelled(data.paths) if Journal().is_uncorrected(file) else data


def _own_table(file: Path) -> Table | None:
    try:
        options = Options(None, None, None, None, None, "utf-8-sig", None, None)
        return load_text(file, options) if holds_answers(file) else None
    except UnicodeError:
        raise ValueError(f"{file} is no longer UTF-8: save it again as CSV UTF-8") from None


def _looked_at(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Each image that has reviewed labels, with those."""
    images, looked = (table.require(name, "--table") for name in ("image", REVIEWED_HEADER))
    for row in looked.codes.nonzero()[0].tolist():
        yield images.cell(row), fields(looked.cell(row), "|")


def _writable(paths: Iterable[str], note: Note) -> list[str]:
    odd = {path for path in paths if not path.isascii() and cells.UNDECODED.search(path)}
    if odd:
        note(f"Left out, as a table cannot hold names that are not UTF-8: {listing(odd)}.")
    return [path for path in paths if path not in odd]


def _absolute(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (keeps links, as the reader does)


def _stamp(file: Path) -> tuple[int, ...] | None:
    facts = file.stat() if file.exists() else None
    return facts and (facts.st_ino, facts.st_size, facts.st_mtime_ns)


def _csv(row: list[str]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(row)
    return text.getvalue().encode()
