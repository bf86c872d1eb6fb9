"""Tables whose cells have types: JSON Lines, JSON records and pandas DataFrames.

Each cell becomes the text that it would be in CSV, and the table reader does the rest.
"""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.readers import label_studio
from mlic_fast.data.readers.common import (
    MAX_DEPTH,
    Options,
    check_column_count,
    check_depth,
    check_row_count,
    named_for_split,
    visible_files,
)
from mlic_fast.data.readers.table import read_table
from mlic_fast.data.readers.table.columns import Column, Table, gather

_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Every record gets a cell for every key. Past this many cells, only up to this factor.
_FREE_CELLS, _MAX_PADDING = 2**27, 256


def find(path: Path, options: Options) -> list[Path]:
    files = visible_files(path, *_SUFFIXES) if path.is_dir() else [path]
    files = [file for file in files if file.suffix.lower() in _SUFFIXES and file.is_file()]
    files = [file for file in files if file.suffix.lower() != ".json" or holds_a_list(file)]
    return named_for_split(files, options.split) or files


def holds_a_list(file: Path) -> bool:
    """Tells records from COCO's JSON, which is an object."""
    with file.open("rb") as raw:
        return raw.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"[")


def read(path: Path, options: Options) -> LabelSet:
    records: Iterable[Any]
    if path.suffix.lower() == ".json":
        records = _parsed(path.read_text(options.encoding), "it")
        if label_studio.is_export(records):
            return label_studio.read_tasks(records, path, options)
    else:
        records = _lines(path, options.encoding)
    return read_table(table_of(records), path, options)


def is_frame(source: object) -> bool:
    return hasattr(source, "itertuples") and hasattr(source, "columns")


def read_frame(frame: Any, options: Options) -> LabelSet:
    """Images are sought as for a label file in the working folder."""
    check_column_count(len(frame.columns))
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":  # it is more than row numbers
        frame = frame.reset_index(drop=set(frame.index.names) <= set(frame.columns))
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    header = [str(name).strip() for name in frame.columns]
    table = gather(header, (list(map(_text, row)) for row in rows), 1)
    return read_table(table, Path.cwd() / "DataFrame", options)


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(
            f"{where} is nested more than {MAX_DEPTH} deep, which is the limit"
        ) from None
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from error


def _lines(path: Path, encoding: str) -> Iterator[Any]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            yield _parsed(line, f"line {number}") if line.strip() else {}


def table_of(records: Iterable[Any], nullable: Container[str] | None = None) -> Table:
    """A key may be in few records. A null says "no answer" under any key, or the ``nullable``."""
    cells: dict[str, _Cells] = defaultdict(_Cells)
    numbers, given = array("q"), 0
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            example = '{"image": "a.jpg", "labels": ["cat"]}'
            raise ValueError(f"row {number} is not a record such as {example}")
        check_column_count(max(len(record), len(cells)))
        check_row_count(number)
        for key, value in record.items():
            own = cells[key]
            own.rows.append(len(numbers))
            own.codes.append(
                -1 if value is None or value != value else own.book[_text(value).strip()]
            )
        numbers.extend([number] if record else [])
        if len(numbers) * len(cells) > max(
            _FREE_CELLS, _MAX_PADDING * (given := given + len(record))
        ):
            raise ValueError(
                f"its first {len(numbers):,} records have {len(cells):,} different keys, which is "
                f"past the limit of {_FREE_CELLS:,} cells; list each image's labels under one key"
            )
    check_column_count(len(cells))
    columns = [
        own.column(at, key.strip(), len(numbers), nullable is None or key in nullable)
        for at, (key, own) in enumerate(cells.items())
    ]
    return Table(columns, np.asarray(numbers), len(columns))


class _Cells:
    """The values of one key, by their rows. The code of a null is -1."""

    def __init__(self) -> None:
        self.book: dict[str, int] = defaultdict(count(1).__next__, {"": 0})
        self.rows, self.codes = array("i"), array("i")

    def column(self, position: int, header: str, length: int, nullable: bool) -> Column:
        rows, given = np.asarray(self.rows), np.asarray(self.codes)
        codes, nulls = np.zeros(length, np.int32 if len(self.book) > 256 else np.uint8), None
        codes[rows] = given.clip(0)
        if nullable and given.min() < 0:
            (nulls := np.zeros(length, bool))[rows[given < 0]] = True
        return Column(position, header, list(self.book)[1:], codes, nulls)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    value = _plain(value, 1)
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # Hugging Face's image
        if value["bytes"] is not None and not os.path.isfile(value["path"] or ""):  # noqa: PTH113
            raise ValueError("its images are inside the table; give the Parquet file itself")
        return str(value["path"] or "")
    if isinstance(value, list | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or isinstance(value, bytes) else str(value)


def _plain(value: Any, depth: int) -> Any:
    """Python's own types, with None for NaN and whole numbers as integers."""
    if isinstance(value, str | int):
        return value
    check_depth(depth)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        return [item for each in value if (item := _plain(each, depth + 1)) is not None]
    if isinstance(value, dict):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if value == value else None
    return value
