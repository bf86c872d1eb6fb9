"""Rows of text from a sheet of an .xlsx workbook."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from mlic_fast.data.names import name_key
from mlic_fast.data.readers.common import Options, no_such_split
from mlic_fast.data.readers.table.columns import Row, Table
from mlic_fast.data.readers.table.header import HEAD_ROWS, mentions_images, table_from

WORKBOOKS = (".xlsx", ".xlsm")
_SHEET_ROWS = 2**20  # Excel's limit
_FREE_BYTES, _MAX_UNPACKING = 2**26, 200  # past this size, a workbook may unpack to this factor
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def load_workbook(path: Path, options: Options) -> Table:
    with _parsing_workbook(), ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.infolist())
    if size > max(_FREE_BYTES, _MAX_UNPACKING * path.stat().st_size):
        raise ValueError(f"it unpacks to {size:,} bytes, over {_MAX_UNPACKING} times its size")
    # openpyxl warns of each feature that it would not keep on saving.
    with warnings.catch_warnings(action="ignore", category=UserWarning), _opened(path) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        heads = {s.title: list(islice(_sheet_rows(path, s), HEAD_ROWS)) for s in sheets}
        titles = [title for title in heads if name_key(title) == name_key(options.split or "")]
        titles = titles or [title for title in heads if any(map(mentions_images, heads[title]))]
        titles = titles or [title for title in heads if any(map(any, heads[title]))]
        if not titles:
            raise ValueError("it is empty")
        if len(titles) > 1:
            raise ValueError(f"each sheet is a split, and {no_such_split(options.split, titles)}")
        table = table_from(_unmerged(path, book[titles[0]]))
    table.sheet = titles[0]
    if len(sheets) > 1:
        table.notes.append(f"Read sheet {table.sheet!r}, of {len(sheets)}.")
    return table


@contextmanager
def _parsing_workbook() -> Iterator[None]:
    try:
        yield
    except (PermissionError, ImportError):
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part causes
        problem = "not an .xlsx workbook, or one that is damaged or has a password"
        raise ValueError(f"{problem} ({str(error).partition(chr(10))[0]})") from error


def _opened(path: Path, *, computed: bool = False) -> "closing[Any]":
    import openpyxl

    with _parsing_workbook():
        book = openpyxl.load_workbook(path, read_only=True, data_only=computed)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs store wrong ones
    return closing(book)


def _unmerged(path: Path, sheet: Any) -> Iterator[Row]:
    """The sheet's rows, with the text of a merged cell in each row that it spans."""
    from openpyxl.utils import range_boundaries

    starts = defaultdict(list)
    spanning: dict[int, tuple[str, int]] = {}
    with _parsing_workbook(), sheet._get_source() as xml:  # a streamed sheet does not list them
        for cells in _MERGED.findall(xml.read()):
            left, top, _, bottom = range_boundaries(cells.decode())
            starts[top].append((left - 1, bottom))
    for number, row in enumerate(_sheet_rows(path, sheet), 1):
        spanning |= {at: (row[at], end) for at, end in starts.get(number, ()) if at < len(row)}
        for at, (text, end) in spanning.items():
            if number <= end:
                row += [""] * (at + 1 - len(row))
                row[at] = text
        yield row


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    """A formula gives its stored result. One that has none stays text, lest it pass for blank."""
    with _parsing_workbook(), ExitStack() as stack:
        results = None
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if number > _SHEET_ROWS:
                raise ValueError(f"a sheet has more than {_SHEET_ROWS:,} rows")
            if results is None and any(cell.data_type == "f" for cell in cells):
                book = stack.enter_context(_opened(path, computed=True))
                results = book[sheet.title].iter_rows(min_row=number)
            if results is not None:
                cells = [
                    cell if result.value is None and result.data_type == "n" else result
                    for cell, result in zip(cells, next(results), strict=True)
                ]
            row = [_cell_text(cell) for cell in cells]
            while row and not row[-1]:  # cells that have a format and no value
                row.pop()
            yield row


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and not cell.number_format.strip("0"):  # 48, shown as 000048
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value)
