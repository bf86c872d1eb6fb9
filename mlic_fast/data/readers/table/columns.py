"""A table in memory: each column as its distinct texts, and a small integer per cell.

So a cell costs one to four bytes, and each text is interpreted once however often it occurs.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress, count, islice, repeat, zip_longest

import numpy as np
from numpy.typing import DTypeLike

from mlic_fast.data.names import listing, name_key
from mlic_fast.data.readers.common import check_column_count, check_row_count
from mlic_fast.data.readers.table.words import TICKS, Flag, flag, label_rank, number, words

_CHUNK_ROWS = 256  # small chunks stay in the cache, and out of the garbage collector's way
_MAX_FLAG_SPELLINGS = 64
# Short rows are padded to the widest. Past this many cells, only up to this factor.
_FREE_CELLS, _MAX_PADDING = 2**24, 256

Row = list[str]


class BadCell(ValueError):
    """Its arguments are a cell's text and what is wrong with it."""


@dataclass(eq=False)
class Column:
    position: int
    header: str
    texts: list[str]  # distinct, stripped and not blank, in order of appearance
    codes: np.ndarray  # per row: 0 for a blank cell, else 1 + the index of its text
    nulls: np.ndarray | None = None  # the mask of the blank cells that say that they have no value

    def __post_init__(self) -> None:
        self.words, self.rank = words(self.header), label_rank(self.header)

    def __str__(self) -> str:
        return f"column {listing([self.header]) if self.header else self.position + 1}"

    @property
    def title(self) -> str:
        return self.header or f"column {self.position + 1} (no header)"

    def map(self, function: Callable[[str], object], dtype: DTypeLike) -> np.ndarray:
        """``function`` of each row's cell."""
        return np.fromiter(map(function, ["", *self.texts]), dtype)[self.codes]

    def cell(self, row: int) -> str:
        return self.texts[self.codes[row] - 1] if self.codes[row] else ""

    def sample(self) -> list[str]:
        """Up to 200 of the texts, from all over the column."""
        return self.texts[:: len(self.texts) // 200 + 1]

    def take(self, mask: np.ndarray) -> "Column":
        codes = self.codes[mask]
        present = np.bincount(codes, minlength=len(self.texts) + 1) > 0
        present[0] = True
        renumbered = (np.cumsum(present) - 1).astype(codes.dtype)
        texts, nulls = list(compress(self.texts, present[1:])), self.nulls
        nulls = None if nulls is None else nulls[mask]
        return replace(self, texts=texts, codes=renumbered[codes], nulls=nulls)

    @cached_property
    def flags(self) -> np.ndarray:
        """Each row's `Flag`."""
        if len(self.texts) > _MAX_FLAG_SPELLINGS:
            return np.full(len(self.codes), Flag.OTHER, dtype=np.int8)
        if {name_key(text) for text in self.texts} <= TICKS:
            return self.map(lambda text: Flag.ONE if text else Flag.BLANK, np.int8)
        return self.map(flag, np.int8)

    @cached_property
    def tally(self) -> np.ndarray:
        """The number of rows with each `Flag`."""
        return np.bincount(self.flags, minlength=len(Flag))

    @property
    def is_flags(self) -> bool:
        """Whether it holds 0, 1 or -1, and nothing else but blanks."""
        return not self.tally[Flag.OTHER] and self.tally[Flag.BLANK] < len(self.codes)

    @property
    def is_numeric(self) -> bool:
        return all(number(text) is not None for text in self.sample())


@dataclass
class Table:
    columns: list[Column]
    numbers: np.ndarray  # each row's number, as a spreadsheet shows it
    header_width: int  # the number of cells in the header row; 0 if there is none
    separator: str = ""
    sheet: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def is_label_studios(self) -> bool:
        return {"annotation id", "lead time"} <= {" ".join(c.words) for c in self.columns}

    def bad_cell(self, column: Column, rows: np.ndarray, problem: str) -> ValueError:
        """The error for the first row under the mask."""
        row = int(np.argmax(rows))
        text = listing([column.cell(row)]) if column.codes[row] else "the empty cell"
        return ValueError(f"row {self.numbers[row]}, {column}: {text} {problem}")

    @contextmanager
    def texts_of(self, columns: list[Column]) -> Iterator[list[str]]:
        """Their distinct cells. A `BadCell` among these is named by its row and column."""
        try:
            yield [text for column in columns for text in column.texts]
        except BadCell as error:
            text, problem = error.args
            column = next(column for column in columns if text in column.texts)
            raise self.bad_cell(column, column.map(text.__eq__, bool), problem) from None

    def find(self, name: str) -> Column | None:
        """The column with this header, or else this number."""
        exact = (c for c in self.columns if c.header == name)
        alike = (c for c in self.columns if c.header and name_key(c.header) == name_key(name))
        numbered = (c for c in self.columns if str(c.position + 1) == name.strip().lstrip("0"))
        return next(chain(exact, alike, numbered), None)

    def require(self, name: str, option: str) -> Column:
        if found := self.find(name):
            return found
        titles = listing((column.title for column in self.columns), 20)
        raise ValueError(f"{option}: there is no column {name!r}, only {titles}")


def gather(header: Row, rows: Iterator[Row], first_number: int) -> Table:
    """Store rows of any lengths, the first of which has the number `first_number`."""
    check_column_count(len(header))
    books: list[dict[str, int]] = []
    codes: list[array[int]] = []
    numbers, seen, given = array("q"), 0, len(header)
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        total = len(numbers)
        numbers.extend(compress(count(first_number + seen), chunk))
        check_row_count(seen := seen + len(chunk))
        if not (chunk := list(filter(None, chunk))):
            continue
        width, given = max(len(header), len(codes), *map(len, chunk)), given + sum(map(len, chunk))
        check_column_count(width)
        if len(numbers) * width > max(_FREE_CELLS, _MAX_PADDING * given):
            raise ValueError(
                f"a row has {width:,} cells, and the others about {given // len(numbers):,}; "
                "look for a stray cell far to the right, or for missing line breaks"
            )
        books += [defaultdict(count(1).__next__, {"": 0}) for _ in range(len(books), width)]
        codes += [array("B", bytes(total)) for _ in range(len(codes), width)]
        chunk[0] = chunk[0] + [""] * (width - len(chunk[0]))
        for at, cells in enumerate(zip_longest(*chunk, fillvalue="")):
            found = list(map(books[at].__getitem__, map(str.strip, cells)))
            if (wide := len(books[at]) > 256) and codes[at].typecode == "B":
                codes[at] = array("i", codes[at])
            codes[at] += array("i", found) if wide else array("B", bytes(found))

    parts = enumerate(zip(chain(header, repeat("")), books, codes, strict=False))
    columns = [Column(at, name, list(book)[1:], np.asarray(own)) for at, (name, book, own) in parts]
    return Table(columns, np.asarray(numbers), len(header))
