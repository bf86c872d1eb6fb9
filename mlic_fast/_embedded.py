"""Pictures that lie inside a Parquet file, and have paths as if it were a folder.

``train.parquet/image/17/cat.jpg`` is row 17, from 0, of the column ``image``. The functions here
take such a path or that of a real file. Nothing is unpacked to disk.
"""

import io
import os
import re
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_PLACE = re.compile(r"(.+\.parquet)[/\\]([^/\\]+)[/\\](\d+)[/\\][^/\\]+", re.I | re.S)
_BATCH_ROWS, _BUFFER_BYTES, _KEPT_BYTES = 16, 1 << 20, 256 << 20

StrPath = str | os.PathLike[str]


def open_file(path: StrPath) -> BinaryIO:
    if (row := _row_at(path)) is None:
        return Path(path).open("rb")
    cell = _reader.cell(row)
    if cell and cell["bytes"] is None and cell["path"]:  # this one picture is a file
        return Path(row.column.shard).parent.joinpath(cell["path"]).open("rb")
    return io.BytesIO(cell["bytes"] or b"" if cell else b"")


def is_file(path: StrPath) -> bool:
    """It never raises."""
    return os.path.isfile(path) or _row_at(path) is not None  # noqa: PTH113


def file_size(path: StrPath) -> int:
    if _row_at(path) is None:
        return os.path.getsize(path)  # noqa: PTH202
    with open_file(path) as file:
        return file.seek(0, os.SEEK_END)


def picture_columns(file: Any) -> list[str]:
    """The columns of an open Parquet file that hold pictures, as Hugging Face stores them."""
    groups = [file.metadata.row_group(at) for at in range(file.metadata.num_row_groups)]
    leaves = {file.schema.column(at).path: at for at in range(len(file.schema))}

    def has_bytes(name: str) -> bool:
        counts = ((group.column(leaves[f"{name}.bytes"]).statistics, group) for group in groups)
        return any(own is None or own.null_count != group.num_rows for own, group in counts)

    names = file.schema_arrow.names
    return [n for n in names if {f"{n}.bytes", f"{n}.path"} <= leaves.keys() and has_bytes(n)]


@contextmanager
def parquet_file(path: StrPath) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise ValueError('Parquet needs pyarrow: pip install "mlic-fast[parquet]"') from None
    with Path(path).open("rb") as file:
        try:
            yield parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (ArrowException, OSError) as error:
            raise ValueError(f"not a Parquet file, or a damaged one ({error})") from error


class _Column(NamedTuple):
    shard: str
    stamp: tuple[int, int]  # tells a file from one that was saved over it
    name: str


class _Row(NamedTuple):
    column: _Column
    group: int
    number: int  # within its group


def _row_at(path: StrPath) -> _Row | None:
    if not (found := _PLACE.fullmatch(os.fspath(path))) or not os.path.isfile(found[1]):  # noqa: PTH113
        return None
    facts, number = os.stat(found[1]), int(found[3])  # noqa: PTH116
    shard = os.path.abspath(found[1])  # noqa: PTH100
    starts = _group_starts(column := _Column(shard, (facts.st_mtime_ns, facts.st_size), found[2]))
    group = bisect_right(starts, number) - 1
    return _Row(column, group, number - starts[group]) if number < starts[-1] else None


@lru_cache(4096)
def _group_starts(column: _Column) -> list[int]:
    """The first row of each group of rows, and last the number of rows."""
    try:
        with parquet_file(column.shard) as file:
            count = file.metadata.num_row_groups * (column.name in file.schema_arrow.names)
            return [0, *accumulate(file.metadata.row_group(at).num_rows for at in range(count))]
    except (ValueError, OSError):
        return [0]


class _Reader:
    """A group of rows can only be read from its start. So this goes on from where it stopped, and
    keeps the latest batches."""

    def __init__(self) -> None:
        self._lock, self._bytes = threading.Lock(), 0
        self._kept: OrderedDict[_Row, Any] = OrderedDict()
        self._next: _Row | None = None
        self._batches: Iterator[Any] = iter(())

    def cell(self, row: _Row) -> dict[str, Any] | None:
        first = row._replace(number=row.number - row.number % _BATCH_ROWS)
        with self._lock:
            while first not in self._kept:
                self._read_towards(first)
            self._kept.move_to_end(first)
            return self._kept[first][row.number - first.number].as_py()

    def _read_towards(self, wanted: _Row) -> None:
        at, self._next = self._next, None  # an error leaves no place to go on from
        if at is None or at[:2] != wanted[:2] or at.number > wanted.number:
            at, self._batches = wanted._replace(number=0), _batches(wanted)
        batch = next(self._batches)
        self._next = at._replace(number=at.number + len(batch))
        if at not in self._kept:
            while self._kept and self._bytes + batch.nbytes > _KEPT_BYTES:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
            self._kept[at], self._bytes = batch, self._bytes + batch.nbytes


def _batches(row: _Row) -> Iterator[Any]:
    with parquet_file(row.column.shard) as file:
        for batch in file.iter_batches(_BATCH_ROWS, [row.group], [row.column.name], False):
            yield batch.column(0)


def _renew() -> None:
    """A forked worker shares neither the lock nor the place in the file."""
    global _reader
    _reader = _Reader()


_reader = _Reader()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
