"""Reads each image's split and group by a table's schema."""

from collections.abc import Callable

import numpy as np

from mlic_fast.data.names import listing, name_key
from mlic_fast.data.readers.split_names import USUAL, canonical, slip_for, slip_problem
from mlic_fast.data.readers.table.columns import Column
from mlic_fast.data.readers.table.schema import Schema
from mlic_fast.data.readers.table.words import AS_TEXT, is_blank


def row_splits(schema: Schema) -> np.ndarray:
    """[rows] of str. A blank, a slip and an image in two splits are refused."""
    if (column := schema.split) is None:
        return np.full(len(schema.images.codes), "", dtype=object)
    spellings: dict[str, str] = {}

    def name(text: str) -> str:
        return spellings.setdefault(name_key(text), canonical(text))

    codes, names = _coded(column, name)
    # A column such as "dataset" or "phase" may only say where an image is from.
    if "split" in column.words or any(usual in names for usual in USUAL):
        if not codes.all():
            problem = "names no split; write one, such as train, val or test"
            raise schema.table.bad_cell(column, codes == 0, problem)
        if slip := next(filter(slip_for, column.texts), None):
            raise schema.table.bad_cell(column, column.map(slip.__eq__, bool), slip_problem(slip))
        codes = _agreed(schema, column, codes, "an image can be in one split only")
    return np.array(names, dtype=object)[codes]


def row_groups(schema: Schema) -> np.ndarray:
    """[rows] of str. A blank takes the group that another row gives its image."""
    if (column := schema.group) is None:
        return np.full(len(schema.images.codes), "", dtype=object)
    codes, names = _coded(column, _group_name)
    advice = "an image can be in one group only, and --group-column none reads no groups"
    return np.array(names, dtype=object)[_agreed(schema, column, codes, advice)]


def _group_name(text: str) -> str:
    """pandas writes the id 7 as 7.0 if its column has a gap."""
    whole = text.removesuffix(".0")
    return whole if whole.isdecimal() else text.removeprefix(AS_TEXT)


def _coded(column: Column, name: Callable[[str], str]) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the distinct names, of which the first is the blank."""
    index = {"": 0}
    codes = column.map(lambda t: 0 if is_blank(t) else index.setdefault(name(t), len(index)), "i")
    return codes, list(index)


def _agreed(schema: Schema, column: Column, codes: np.ndarray, advice: str) -> np.ndarray:
    """For each row, the one code that its image has."""
    images, table = schema.images, schema.table
    if len(images.texts) == len(codes):
        return codes
    filled = np.flatnonzero(codes)
    named, firsts = np.unique(images.codes[filled], return_index=True)
    first_row = np.zeros(len(images.texts) + 1, dtype=np.int64)
    first_row[images.codes] = np.arange(len(codes))  # any row will do if all are blank
    first_row[named] = filled[firsts]
    agreed = codes[first_row[images.codes]]
    if (wrong := (codes != agreed) & (codes > 0)).any():
        row = first_row[images.codes[wrong.argmax()]]
        problem = (
            f"differs from {listing([column.cell(row)])}, which row {table.numbers[row]} gives "
            f"{listing([images.cell(row)])}; {advice}"
        )
        raise table.bad_cell(column, wrong, problem)
    return agreed
