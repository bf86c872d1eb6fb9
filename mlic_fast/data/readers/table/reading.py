"""Reads a table's labels by its schema. Nothing is guessed here."""

from array import array
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.labelset import NEGATIVE, POSITIVE, UNSURE
from mlic_fast.data.names import Vocabulary, listing
from mlic_fast.data.readers.common import MEANINGS, Options
from mlic_fast.data.readers.table.cells import splitter
from mlic_fast.data.readers.table.columns import Column
from mlic_fast.data.readers.table.schema import Schema
from mlic_fast.data.readers.table.words import Flag, confidence_mark, flag


class Reading(NamedTuple):
    vocabulary: Vocabulary
    triples: tuple[np.ndarray, np.ndarray, np.ndarray]  # a row, a label and a mark for each pair
    notes: list[str]
    unmarked: int = 0  # the target of any other pair
    unnamed: int = 0  # the target of any other label


def read_by(schema: Schema, options: Options) -> Reading:
    return (_read_flags if schema.delimiter is None else _read_names)(schema, options)


def _read_names(schema: Schema, options: Options) -> Reading:
    vocabulary, split, pairs = Vocabulary(), splitter(schema.delimiter), []
    for column in schema.labels:
        items, ends = array("i"), array("i", [0, 0])  # the first row of `cells` is the blank cell
        with schema.table.texts_of([column]) as texts:
            for text in texts:
                items.extend(map(vocabulary.__getitem__, split(text)))
                ends.append(len(items))
        ids = np.asarray(items) + 1  # 0 is a blank item, as in "cat||dog|"
        cells = sparse.csr_array((ids > 0, ids, ends), (len(ends) - 1, len(vocabulary.names) + 1))
        found = cells[column.codes].tocoo()
        pairs.append((found.row[found.data], found.col[found.data] - 1))
    rows, labels = map(np.concatenate, zip(*pairs, strict=True))

    if (confidence := schema.confidence) is None:
        note = "--blank and --minus-one are for 0/1 columns. Here an unlisted label is negative."
        notes = (
            [note] if options.mark_for("blank") not in (None, NEGATIVE) or options.minus_one else []
        )
        return Reading(vocabulary, (rows, labels, np.full(len(rows), POSITIVE, np.int8)), notes)
    marks, kinds = confidence.map(confidence_mark, np.int8), confidence.map(flag, np.int8)
    if not marks.all():
        raise schema.table.bad_cell(confidence, marks == 0, "is not a confidence from 0 to 1")
    if (absent := options.mark_for("blank") or UNSURE) == POSITIVE:
        raise ValueError("--blank must be negative or unknown in a table with confidences")
    minus_one = UNSURE if (marks == NEGATIVE).any() else NEGATIVE
    marks[kinds == Flag.MINUS_ONE] = options.mark_for("minus_one") or minus_one
    marks[kinds == Flag.BLANK] = absent
    word, target = ("unknown", UNKNOWN) if absent == UNSURE else ("negative", 0)
    note = f"A pair is positive from 0.5 in {confidence} and negative below. "
    note += f"One without a row is {word}; --blank changes that."
    return Reading(vocabulary, (rows, labels, marks[rows]), [note], target, target)


def _read_flags(schema: Schema, options: Options) -> Reading:
    columns, images = schema.labels, schema.images
    for column in columns:
        if not column.header:
            raise ValueError(f"{column} has no header to name its label")
        if column.tally[Flag.OTHER]:
            problem = "is not 0, 1, -1 or blank; if this column is no label, "
            problem += "name those that are with --label-column"
            raise schema.table.bad_cell(column, column.map(flag, np.int8) == Flag.OTHER, problem)
    vocabulary = Vocabulary()
    ids = np.array([vocabulary[column.header] for column in columns], dtype=np.int32)
    tallies = np.array([column.tally for column in columns])
    in_table = tallies.sum(axis=0)
    meanings = np.array([_meanings(column, in_table, options) for column in columns], np.int8)

    # To save memory, only the rarer of negative and unknown is stored. Merging cells needs both.
    merged = len(images.texts) < len(images.codes) or len(vocabulary.names) < len(columns)
    mostly_unknown = tallies[meanings == UNSURE].sum() > tallies[meanings == NEGATIVE].sum()
    usual = UNSURE if mostly_unknown and not merged else NEGATIVE
    rows, marks = [], []
    for column, meaning in zip(columns, meanings, strict=True):
        cells = meaning[column.flags]
        rows.append(np.flatnonzero(cells != usual).astype(np.int32))
        marks.append(cells[rows[-1]])
    triples = np.concatenate(rows), np.repeat(ids, list(map(len, rows))), np.concatenate(marks)

    notes = []
    for kind, what in (Flag.BLANK, "Blank cells"), (Flag.MINUS_ONE, "Cells of -1"):
        option = "--" + kind.name.lower().replace("_", "-")
        for word, mark in MEANINGS.items():
            if len(where := np.flatnonzero((meanings[:, kind] == mark) & (tallies[:, kind] > 0))):
                names = listing((columns[index].header for index in where), 4)
                count = tallies[where, kind].sum()
                notes.append(f"{what} are {word} ({count:,} in {names}); {option} changes that.")
    return Reading(vocabulary, triples, notes, UNKNOWN if usual == UNSURE else 0, UNKNOWN)


def _meanings(column: Column, in_table: np.ndarray, options: Options) -> list[int]:
    """The mark for each `Flag`. Blank or -1 is negative where nothing else could be."""
    held = {kind for kind in Flag if column.tally[kind]}
    no_zero = not in_table[Flag.ZERO]
    blank_is_no = held == {Flag.ONE, Flag.BLANK} or (no_zero and not in_table[Flag.MINUS_ONE])
    minus_is_no = held == {Flag.ONE, Flag.MINUS_ONE} or no_zero
    blank = options.mark_for("blank") or (NEGATIVE if blank_is_no else UNSURE)
    minus_one = options.mark_for("minus_one") or (NEGATIVE if minus_is_no else UNSURE)
    marks = {Flag.BLANK: blank, Flag.MINUS_ONE: minus_one, Flag.ZERO: NEGATIVE, Flag.ONE: POSITIVE}
    return [marks.get(kind, UNSURE) for kind in Flag]
