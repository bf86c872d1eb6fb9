"""Columns of label names: several in a cell, or one in each row of a long table."""

import numpy as np

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.labelset import NEGATIVE, POSITIVE, UNSURE
from mlic_fast.data.names import listing
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.table.cells import BadCell, split_cells
from mlic_fast.data.readers.table.columns import Column, Table
from mlic_fast.data.readers.table.reading import Reading
from mlic_fast.data.readers.table.words import Flag, flag, number

_MAYBE_CONFIDENCE = {"score", "probability", "prob", "value", "present", "presence"}


def is_long(images: Column, labels: Column) -> bool:
    """Whether images have a row for each label, which is more than a few repeated rows."""
    if len(images.texts) == len(images.codes):
        return False
    pairs = images.codes.astype(np.int64) * (len(labels.texts) + 1) + labels.codes
    return len(np.unique(pairs)) > 1.1 * len(images.texts)


def confidence_column(others: list[Column], *, long: bool) -> Column | None:
    for column in others:
        if column.texts and {"confidence", "conf"}.intersection(column.words):
            return column
    for column in others:
        named = long and column.texts and " ".join(column.words) in _MAYBE_CONFIDENCE
        if named and (column.is_flags or column.map(_confidence_mark, np.int8).all()):
            return column
    return None


def read_lists(table: Table, images: Column, columns: list[Column], options: Options) -> Reading:
    long = is_long(images, columns[0])
    others = [c for c in table.columns if c is not images and c not in columns]
    confidence = confidence_column(others, long=long)
    texts = [text for column in columns for text in column.texts]
    delimiter = options.delimiter
    if delimiter == table.separator and not any(delimiter in text for text in texts):
        delimiter = None  # it was meant for the columns
    one_each = long or confidence is not None or len(columns) > 1
    try:
        cells = split_cells(texts, delimiter, one_each=one_each)
    except BadCell as error:
        text, problem = error.args
        column = next(column for column in columns if text in column.texts)
        raise table.bad_cell(column, column.map(text.__eq__, bool), problem) from None

    rows, labels, offset = [], [], 0
    for column in columns:
        filled = np.flatnonzero(column.codes).astype(np.int32)
        found = cells.labels[column.codes[filled].astype(np.int64) + (offset - 1)]
        rows.append(np.repeat(filled, np.diff(found.indptr)))
        labels.append(found.indices)
        offset += len(column.texts)
    where = columns[0] if len(columns) == 1 else f"columns {listing(c.title for c in columns)}"
    reading = Reading(
        f"the labels in {where}, {cells.how}",
        list(columns),
        cells.vocabulary,
        np.concatenate(rows),
        np.concatenate(labels),
        np.full(sum(map(len, rows)), POSITIVE, dtype=np.int8),
        cells.notes,
    )
    if confidence:
        _apply_confidence(table, confidence, reading, options)
    elif options.blank or options.minus_one:
        reading.notes.append(
            "--blank and --minus-one are for 0/1 columns. Here an unlisted label is negative."
        )
    return reading


def _confidence_mark(text: str) -> int:
    """0 for a text that is no confidence."""
    if (kind := flag(text)) != Flag.OTHER:
        return {Flag.ONE: POSITIVE, Flag.ZERO: NEGATIVE}.get(kind, UNSURE)
    value = number(text.removesuffix("%"))
    if value is None or not 0 <= (value := value / 100 if text.endswith("%") else value) <= 1:
        return 0
    return POSITIVE if value >= 0.5 else NEGATIVE


def _apply_confidence(table: Table, column: Column, reading: Reading, options: Options) -> None:
    marks = column.map(_confidence_mark, np.int8)
    if not marks.all():
        raise table.bad_cell(column, marks == 0, "is not a confidence from 0 to 1")
    absent = options.mark_for("blank") or UNSURE
    if absent == POSITIVE:
        raise ValueError("--blank must be negative or unknown in a table with confidences")
    kinds = column.map(flag, np.int8)
    minus_one = UNSURE if (marks == NEGATIVE).any() else NEGATIVE
    marks[kinds == Flag.MINUS_ONE] = options.mark_for("minus_one") or minus_one
    marks[kinds == Flag.BLANK] = absent

    reading.columns.append(column)
    reading.marks = marks[reading.rows]
    reading.unmarked = reading.unnamed = UNKNOWN if absent == UNSURE else 0
    reading.notes.append(
        f"A pair is positive from 0.5 in {column} and negative below. One without a row is "
        f"{'unknown' if absent == UNSURE else 'negative'}; --blank changes that."
    )
