"""Excel's escapes, such as ``_x000D_``, which programs carry on into any kind of table."""

import re
from dataclasses import replace

import numpy as np

from mlic_fast.data.readers.table.columns import Column, Table

_ESCAPE = re.compile(r"_x((?![Dd][89A-Fa-f])[0-9A-Fa-f]{4})_")
# Tiles have names such as scan_x0010_y0020.png, so only space around a file's name is dropped.
_AROUND = re.compile(r"^(_x00(0[9AaDd]|20)_\s*)+|(_x00(0[9AaDd]|20)_\s*)+$")


def with_plain_headers(table: Table) -> Table:
    """The table with the characters that the escapes of its headers stand for."""

    def plain(column: Column) -> Column:
        header = _decoded(column.header).strip()
        return column if header == column.header else replace(column, header=header)

    return replace(table, columns=list(map(plain, table.columns)))


def with_plain_cells(table: Table, images: int) -> Table:
    """The same for its cells. Column ``images`` names the files."""
    return replace(table, columns=[_column(c, c.position == images) for c in table.columns])


def _column(column: Column, names_files: bool) -> Column:
    if not any("_x" in text for text in column.texts):
        return column
    texts = (_AROUND.sub("", text) if names_files else _decoded(text) for text in column.texts)
    book = {"": 0}
    codes = np.array([0, *(book.setdefault(text.strip(), len(book)) for text in texts)], np.int32)
    return replace(column, texts=list(book)[1:], codes=codes[column.codes])


def _decoded(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
