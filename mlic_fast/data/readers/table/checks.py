"""Looks at a table's labels as a whole, for the signs of a misreading."""

import re
from string import punctuation

import numpy as np

from mlic_fast.data.labelset import POSITIVE
from mlic_fast.data.names import listing, name_key
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.table.columns import BadCell
from mlic_fast.data.readers.table.reading import Reading, read_by
from mlic_fast.data.readers.table.schema import Schema
from mlic_fast.data.readers.table.words import Flag

_ERROR = re.compile(r"#(N/?[AV]|NAME\?|(REF|DIV/0|VALUE|NUM|NULL|SPILL|CALC|ERROR|WERT|BEZUG)!)")
_ENOUGH_IMAGES = 30  # fewer may well have a label each


def check_reading(schema: Schema, reading: Reading, options: Options) -> list[str]:
    """Raise if it is a misreading, and return a note on each doubt."""
    if schema.delimiter is None:
        return _check_copy(schema, schema.copy, options) if schema.copy else []
    names, (_, labels, _) = reading.vocabulary.names, reading.triples
    for name in filter(_ERROR.fullmatch, names):
        with schema.table.texts_of(schema.labels) as texts:
            raise BadCell(next((t for t in texts if name in t), texts[0]), "is a formula's error")

    doubts, images = [], len(schema.images.texts)
    signs = [name for name in names if 2 * sum(map(punctuation.count, name)) > len(name)]
    if 2 * len(signs) > len(names):
        doubts.append(f"the labels are mostly punctuation, as in {listing(signs, 3)}")
    if schema.delimiter == "space" and (lone := [n for n in signs if len(n) == 1]):
        doubts.append(f"{lone[0]!r} stands between spaces, and may be the separator")
    once = np.count_nonzero(np.bincount(labels) == 1)
    if _ENOUGH_IMAGES <= once <= 2 * images and once >= 0.9 * len(labels):
        doubts.append(f"nearly every label is on one image alone, as in {listing(names, 2)}")
    if doubts and options.delimiter is None:
        raise ValueError(
            f"{doubts[0]}; check --label-column and --delimiter, "
            f"or confirm this reading with --delimiter {schema.delimiter!r}"
        )
    notes = [f"This may be a misreading: {doubt}." for doubt in doubts]
    if options.delimiter is None and schema.delimiter == "space":
        notes.append("If a cell is one label with spaces in its name, use --delimiter none.")
    if options.delimiter is None and schema.delimiter == "none":
        whole = sorted(filter(re.compile(r"\W").search, names), key=lambda name: " " in name)
        notes += [f"Kept whole: {listing(whole, 3)}; --delimiter splits such cells."] * bool(whole)
    return notes


def _check_copy(schema: Schema, copy: Schema, options: Options) -> list[str]:
    """Label names that repeat the 0/1 columns must agree with them."""
    try:
        vocabulary, (rows, labels, marks), *_ = read_by(copy, options)
    except ValueError:  # names that cannot be split cannot disagree
        return []
    own = {name_key(name): label for label, name in enumerate(vocabulary.names)}
    for column in schema.labels:
        if (label := own.get(name_key(column.header))) is not None:
            named = np.zeros(len(column.codes), dtype=bool)
            named[rows[(labels == label) & (marks == POSITIVE)]] = True
            if (wrong := column.flags == np.where(named, Flag.ZERO, Flag.ONE)).any():
                problem = f"contradicts {copy.labels[0]}; choose with --label-column"
                raise schema.table.bad_cell(column, wrong, problem)
    return [f"The same labels are in {copy.labels[0]}."]
