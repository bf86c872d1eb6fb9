"""What each column of a table is for, and how the user is told."""

from dataclasses import dataclass
from itertools import groupby

from mlic_fast._system import shell_words
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers.table.columns import Column, Table
from mlic_fast.data.readers.table.words import REVIEWED_HEADER


@dataclass(frozen=True)
class Schema:
    table: Table
    images: Column
    split: Column | None
    labels: list[Column]
    delimiter: str | None = None  # as --delimiter takes it; None if each label has a 0/1 column
    confidence: Column | None = None
    group: Column | None = None
    copy: "Schema | None" = None  # label names that repeat the 0/1 columns

    def notes(self) -> list[str]:
        flags = ["--image-column", span(self.table, [self.images])]
        flags += ["--label-column", span(self.table, self.labels)]
        if self.delimiter is not None:
            flags += ["--delimiter", self.delimiter]
        kind = "a 0/1 column per label" if self.delimiter is None else "label names"
        notes = [f"Read as a table with {kind}: {shell_words(*flags)}"]
        if self.group is not None:
            notes.append(f"The images are grouped by {self.group}; --group-column changes that.")
        used = {self.images, self.split, self.group, self.confidence, *self.labels}
        unused = [c.title for c in self.table.columns if c not in used and (c.header or c.texts)]
        if unused := [title for title in unused if title != REVIEWED_HEADER]:
            notes.append(f"Left out {counted(len(unused), 'column')}: {listing(unused, 20)}.")
        return notes


def span(table: Table, columns: list[Column]) -> str:
    """The columns as ``--label-column`` takes them: by header where that is safe, or by number."""

    firsts = {column.header: column for column in reversed(table.columns)}

    def name(column: Column) -> str:
        header, number = column.header, str(column.position + 1)
        is_safe = header and header.isprintable() and not set(header) & set(",.")
        if is_safe and firsts[header] is column:
            return header
        while number in firsts:  # a header would win over the number
            number = f"0{number}"
        return number

    runs = (list(run) for _, run in groupby(enumerate(columns), lambda c: c[1].position - c[0]))
    return ",".join("..".join(dict.fromkeys([name(r[0][1]), name(r[-1][1])])) for r in runs)


def named_columns(table: Table, names: str) -> list[Column]:
    """The columns that ``--label-column`` names: "a", "a,b" or "a..c"."""
    if column := table.find(names):
        return [column]
    chosen = []
    for name in names.split(","):
        ends = [table.require(end, "--label-column").position for end in name.split("..", 1)]
        chosen += table.columns[min(ends) : max(ends) + 1]
    return list(dict.fromkeys(chosen))
