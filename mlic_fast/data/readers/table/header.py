"""Where a table starts, under whatever title, notes and group names stand above it."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from mlic_fast.data.images import is_image_name
from mlic_fast.data.names import name_key
from mlic_fast.data.readers.table import words
from mlic_fast.data.readers.table.columns import Row, Table, gather
from mlic_fast.data.readers.table.words import Flag, flag, is_comment

HEAD_ROWS = 100
_CANDIDATES = 12
_PANDAS_NO_HEADER = re.compile(r"Unnamed: \d+(\.\d+)?")


def mentions_images(row: Row) -> bool:
    """Whether a row of several cells has an image name, or the header for such names."""
    cells = [cell.strip() for cell in row if cell.strip()]
    return len(cells) > 1 and any(is_image_name(c) or words.image_rank(c) for c in cells[:200])


def table_from(rows: Iterator[Row]) -> Table:
    head = [[cell.strip() for cell in row] for row in islice(rows, HEAD_ROWS)]
    start, has_header = _start(head)
    header, body = (head[start], head[start + 1 :]) if has_header else ([], head[start:])
    header = [c if name_key(c) and not _PANDAS_NO_HEADER.fullmatch(c) else "" for c in header]
    if header and not words.image_rank(header[0]) and _lacks_first_header(header, body):
        header = ["", *header]

    table = gather(header, chain(body, rows), start + 1 + has_header)
    if not has_header:
        table.notes.append("The table has no header row.")
    elif any(map(any, head[:start])):
        table.notes.append(f"The header is row {start + 1}; what stands above it is left out.")
    return table


def _start(head: list[Row]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that is a header."""
    if not any(map(any, head)):
        raise ValueError("it is empty")
    if not (wide := [index for index, row in enumerate(head) if sum(map(bool, row)) > 1]):
        raise ValueError(
            "no row has two cells; expected images and their labels, in columns that are "
            "separated by commas, semicolons or tabs"
        )
    named = (i for i, row in enumerate(head) if any(map(is_image_name, row)))
    first_image = next((i for i in named if not is_comment(head[i][0])), None)
    if first_image is None:
        best = max(wide[:_CANDIDATES], key=lambda index: _likeness(head[index]))
        forms = [re.sub(r"\d+", "0", head[index][0]) for index in wide if index >= best]
        ids = "0" in forms[0] and forms[:1] == forms[1:2]  # train_9 above train_10 is no header
        return (wide[0], False) if ids and not _likeness(head[best])[0] else (best, True)
    if above := [i for i in wide if i < first_image and not _is_remark(head[i], head[first_image])]:
        return max(reversed(above), key=lambda index: _likeness(head[index])), True
    return first_image, False


def _is_remark(row: Row, first: Row) -> bool:
    """Tells "# by Ann, March" from a header as NumPy writes it, given the first row of data."""
    known = any(map(words.image_rank, row)) or any(map(words.label_rank, row))
    return is_comment(row[0]) and not known and all(flag(c) == Flag.OTHER for c in first if c)


def _likeness(row: Row) -> tuple[int, int]:
    """How much a row looks like a header: by its known headers, then by its cells of words."""
    if is_comment(row[0]) or row[0].endswith(":"):  # as in "Images:,120"
        row = row[1:]
    known = any(map(words.image_rank, row)) + any(map(words.label_rank, row))
    return known, sum(flag(cell) == Flag.OTHER and not re.search(r"\d", cell) for cell in row)


def _lacks_first_header(header: Row, body: list[Row]) -> bool:
    """R's write.table and CelebA give the column of image names no cell in the header."""
    return all(len(row) == len(header) + 1 and row[-1] for row in body if any(row)) and all(
        flag(cell) != Flag.OTHER for row in body for cell in row[1:]
    )
