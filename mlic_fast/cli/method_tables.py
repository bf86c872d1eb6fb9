"""The methods that ``compare`` found, as a table for a terminal, a spreadsheet or a paper."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mlic_fast.cli import console

FIGURES = ("mAP", "P@5", "CF1", "OF1", "accuracy")

Methods = Sequence[Mapping[str, Any]]

_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"*": "{*}", "[": "{[}"}  # after a row's end, these two would be its options
)


def as_cells(methods: Methods, scale: int = 1, digits: int = 3, sign: str = "±") -> list[list[Any]]:
    """The header, and then a row for each method."""

    def figure(method: Mapping[str, Any], key: str) -> str:
        values = (method[part][key] for part in ("mean", "deviation"))
        shown = [f"{scale * value:.{digits}f}" for value in values if not math.isnan(value)]
        return f" {sign} ".join(shown) or "-"

    rows = ([*_about(each), *(figure(each, key) for key in FIGURES)] for each in methods)
    return [["method", "model", "seeds", *FIGURES], *rows]


def as_csv(methods: Methods) -> str:
    """Each figure has a column for its mean, and one for its deviation."""
    columns = [(part, key) for key in FIGURES for part in ("mean", "deviation")]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["method", "model", "seeds", *(f"{key} {part}" for part, key in columns)])
    for method in methods:
        values = (method[part][key] for part, key in columns)
        figures = ("" if math.isnan(value) else f"{value:.6f}" for value in values)
        writer.writerow([*map(console.csv_cell, _about(method)), *figures])
    return text.getvalue().rstrip("\n")


def as_latex(methods: Methods) -> str:
    """A ``tabular`` that needs no package."""
    header, *rows = (
        " & ".join([console.literal(cell).translate(_LATEX) for cell in row[:3]] + row[3:]) + r" \\"
        for row in as_cells(methods, 100, 2, r"$\pm$")
    )
    start, rule = rf"\begin{{tabular}}{{llr{'r' * len(FIGURES)}}}", r"\hline"
    return "\n".join([start, rule, header, rule, *rows, rule, r"\end{tabular}"])


def _about(method: Mapping[str, Any]) -> list[Any]:
    return [method["method"], method["model"], len(method["runs"])]
