"""What commands print: results on standard output, all else on standard error.

Everything that passes through here may hold a user's label or file name, so none of it is read as
markup, and control characters are shown rather than obeyed.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlic_fast._json import to_json

T = TypeVar("T")


class _Stream(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with status 1 here."""
        raise BrokenPipeError


out = _Stream(markup=False, highlight=False, emoji=False)
err = _Stream(markup=False, highlight=False, emoji=False, stderr=True)

_MOST_FITTED_ROWS = 1000  # rich takes about a second to fit so many rows to a terminal

# C0 and C1 controls, direction overrides, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def mute() -> None:
    """Print nothing from now on. Of several processes, all but one do this."""
    out.quiet = err.quiet = True


def literal(text: object) -> str:
    """``text`` on one line, with each control character spelled as its escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def _lines(text: str) -> str:
    return "\n".join(map(literal, text.split("\n")))


def result(text: str = "", *, style: str | None = None) -> None:
    """Print lines of a command's result."""
    out.print(_lines(text), style=style, soft_wrap=True)


def note(*texts: str) -> None:
    """Tell the user things that are not part of the result."""
    for text in texts:
        err.print(_lines(text), soft_wrap=True)


def error(text: str) -> None:
    """Report a fault."""
    err.print(Text.assemble(("Error: ", "bold red"), _lines(text)), soft_wrap=True)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    """Print a table. Numbers align right, floats get three decimals, and NaN or None is a dash."""
    values = [list(row) for row in rows]
    numeric = [any(isinstance(row[i], int | float) for row in values) for i in range(len(headers))]
    lines = [list(map(literal, headers)), *(list(map(cell, row)) for row in values)]
    if title:
        result(title, style="bold")
    if len(values) > _MOST_FITTED_ROWS or not out.is_terminal:  # a pipe has no width to fit into
        _print_padded(lines, numeric)
        return
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header, right in zip(lines[0], numeric, strict=True):
        grid.add_column(Text(header), justify="right" if right else "left", overflow="fold")
    for line in lines[1:]:
        grid.add_row(*map(Text, line))
    out.print(grid)


def _print_padded(lines: list[list[str]], right: list[bool]) -> None:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(text: str, width: int, to_the_right: bool) -> str:
        room = " " * (width - cell_len(text))
        return room + text if to_the_right else text + room

    header, *rows = ("   ".join(map(padded, line, widths, right)) for line in lines)
    rule = ("─" if out.encoding.startswith("utf") else "-") * cell_len(header)
    if not out.quiet:
        print(header, rule, *rows, sep="\n", file=out.file, flush=True)


def cell(value: object) -> str:
    """One value as ``table`` shows it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if type(value) is int else literal(value)


def print_json(value: Any) -> None:
    """Print strict JSON: tensors and arrays become lists, paths strings, and NaN ``null``."""
    if not out.quiet:
        sys.stdout.write(to_json(value, indent=2) + "\n")


def csv_cell(text: object) -> str:
    """``text`` as a CSV field that a spreadsheet will not run as a formula."""
    field = literal(text)
    return f"'{field}" if field.lstrip().startswith(("=", "+", "-", "@")) else field


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield ``items`` under a progress bar, which only a terminal sees and which then vanishes."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=err,
        transient=True,
        redirect_stdout=False,
        disable=not err.is_terminal,
    )
    with bar:
        yield from bar.track(items, total=total, description=literal(description))


PROGRESS: dict[str, Any] = {"track": track, "note": note}
"""The arguments with which a function of the library reports to the user."""
