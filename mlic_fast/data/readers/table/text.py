"""Rows of text from delimited files."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path

from mlic_fast.data.images import IMAGE_SUFFIXES, is_image_name
from mlic_fast.data.readers import common
from mlic_fast.data.readers.common import Options, check_row_count
from mlic_fast.data.readers.table.columns import Row, Table
from mlic_fast.data.readers.table.header import HEAD_ROWS, mentions_images, table_from

_END = "\x00end"
_IMAGE_NAME = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"


def load_text(path: Path, options: Options) -> Table:
    if path.stat().st_size > common.MAX_ROWS:  # counting lines is far quicker than reading rows
        with path.open("rb") as raw:
            check_row_count(sum(part.count(b"\n") for part in iter(lambda: raw.read(1 << 20), b"")))
    with path.open(encoding=options.encoding, newline="") as file:
        head, separators = [], "\t;,| " if path.suffix.lower() == ".txt" else "\t;,|"
        for line in islice(file, HEAD_ROWS):  # trying each separator on such a line takes long
            common.check_column_count(max(map(line.count, "\t;,|")))
            common.check_column_count(len(line.split()) // 2 if " " in separators else 0)
            head.append(line)
        if head and head[0].count("\0") > 1:
            raise UnicodeError("NUL characters")
        separator = max(separators, key=lambda candidate: _fit(head, candidate))
        lines = map(str.strip, chain(head, file)) if separator == " " else chain(head, file)
        table = table_from(_text_rows(lines, separator))
    table.separator = separator
    return table


def _fit(head: list[str], separator: str) -> tuple[int, ...]:
    """How well a separator cuts these lines. The others may well occur inside cells."""
    try:
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return ()
    cut = [row for row in rows if len(row) > 1]
    return (
        any(is_image_name(cell.strip()) for row in cut for cell in row),
        separator in "\t;," and 2 * len(cut) >= sum(map(any, rows)),
        separator != " " and any(map(mentions_images, cut)),
        max(Counter(map(len, cut)).values(), default=0),
    )


def fields(line: str, separator: str) -> list[str]:
    """Split a line. Only quotes around a whole field are dropped, unlike in the csv module."""
    end = re.escape(separator)
    field = rf' *+(?:"((?:[^"]|"")*+)" *?|((?:"[^"]*")?.*?)){end}'
    found = re.findall(field, line.rstrip("\r\n ") + separator, re.S)
    return [quoted.replace('""', '"') or plain for quoted, plain in found]


def _text_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    # The csv module lets a stray quote swallow the rows after it: here, the added last line too.
    (lines, typed), sign = tee(chain(lines, [_END])), re.escape(separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    swallowed = re.compile(rf"[\r\n][^\r\n]*{_IMAGE_NAME} *({sign}|[\r\n])")
    inner_quote = re.compile(rf'"(?<=[^{sign}" ]") *[^{sign}"\r\n ]')  # "Weird Al" Yankovic
    problem, number, read = "a quote that is never closed", 0, 0
    try:
        for row, line in zip(reader, typed, strict=False):
            if row == [_END]:
                return
            if (read := read + 1) < reader.line_num:  # the row spans lines
                read += len(list(islice(typed, reader.line_num - read)))
                if row[-1].endswith(_END) or any(map(swallowed.search, row)):
                    break
            elif '"' in line and inner_quote.search(line):
                row = fields(line, separator)
            number += 1
            yield row
    except csv.Error:
        problem += f", or a cell past the limit of {csv.field_size_limit():,} characters"
    raise ValueError(f"row {number + 1} has {problem}")
