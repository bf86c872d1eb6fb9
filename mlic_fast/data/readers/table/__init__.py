"""Tables (CSV, TSV, xlsx) with a column of labels, a 0/1 column per label, or a row per pair.

1. `text` or `workbook` loads the cells into `columns`, from the row that `header` finds.
2. `images`, `roles` and `delimiters` infer a `schema`. All the guessing is here.
3. `reading` and `cells` read the labels by that schema, and `membership` the splits and groups.
4. `checks` refuses a result that looks like a misreading.
"""

from pathlib import Path

import numpy as np

from mlic_fast.data.labelset import LabelSet, Origin
from mlic_fast.data.names import counted, name_key
from mlic_fast.data.readers import common
from mlic_fast.data.readers.common import Options, named_for_split
from mlic_fast.data.readers.split_names import canonical, is_asked
from mlic_fast.data.readers.table.answers import by_majority, unanswered
from mlic_fast.data.readers.table.checks import check_reading
from mlic_fast.data.readers.table.columns import Table
from mlic_fast.data.readers.table.escapes import with_plain_cells, with_plain_headers
from mlic_fast.data.readers.table.images import image_column, without_filler
from mlic_fast.data.readers.table.membership import row_groups, row_splits
from mlic_fast.data.readers.table.reading import read_by
from mlic_fast.data.readers.table.roles import infer_schema
from mlic_fast.data.readers.table.schema import Schema
from mlic_fast.data.readers.table.text import load_text
from mlic_fast.data.readers.table.workbook import WORKBOOKS, load_workbook
from mlic_fast.data.tags.journal import Journal

_SUFFIXES = (".csv", ".tsv", ".tab", *WORKBOOKS)


def find(path: Path, options: Options) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() in (*_SUFFIXES, ".txt") else []
    files, journal = common.visible_files(path, *_SUFFIXES), Journal()
    files = [file for file in files if options.predicted or not journal.is_uncorrected(file)]
    return named_for_split(files, options.split) or files


def read(path: Path, options: Options) -> LabelSet:
    load = load_workbook if path.suffix.lower() in WORKBOOKS else load_text
    return read_table(load(path, options), path, options)


def read_table(table: Table, path: Path, options: Options) -> LabelSet:
    position = image_column(table := with_plain_headers(table), options.image_column).position
    table = without_filler(with_plain_cells(table, position), position)

    # The whole table is read before a split is taken, so that all splits are read alike.
    schema = infer_schema(table, table.columns[position], options)
    splits, groups = row_splits(schema), row_groups(schema)
    reading = read_by(schema, options)
    notes = [*schema.notes(), *table.notes, *reading.notes]
    notes += check_reading(schema, reading, options)

    images, bare = schema.images, unanswered(schema)
    rows, labels, marks = by_majority(schema, reading.triples, bare)
    origin = Origin(f"{path.resolve()} {table.sheet}".strip(), images.texts, len(images.codes))
    places = np.stack([images.codes - 1, np.arange(len(images.codes))], axis=1)
    if options.split is not None:
        chosen = _chosen_rows(path, schema, options.split)
        kept = chosen[rows]
        rows, labels, marks = (np.cumsum(chosen) - 1)[rows[kept]], labels[kept], marks[kept]
        images, places = images.take(chosen), places[chosen]
        splits, groups, bare = splits[chosen], groups[chosen], bare[chosen]
    if len(images.texts) < len(images.codes):
        merged = f"{len(images.codes):,} rows into {counted(len(images.texts), 'image')}"
        whose = "most of" if table.is_label_studios else "all"
        notes.append(f"Merged {merged}, each with the labels of {whose} its rows.")

    firsts = np.unique(images.codes, return_index=True)[1]  # each image's first row
    data = common.assemble(
        path,
        images.texts,
        reading.vocabulary,
        ((images.codes - 1)[rows], labels, marks),
        notes,
        options=options,
        origin=origin,
        places=places[firsts],
        sort=schema.delimiter is not None,
        unmarked=reading.unmarked,
        unnamed=reading.unnamed,
        splits=splits[firsts],
        groups=groups[firsts],
    )
    answers = np.bincount(images.codes[~bare], minlength=len(images.texts) + 1)[1:]
    return common.without_unlabelled(data, answers == 0, options)


def _chosen_rows(path: Path, schema: Schema, split: str) -> np.ndarray:
    """The mask of the split's rows. A sheet or a file with its name is all one split."""
    values = schema.split.texts if schema.split else []
    if schema.split and any(is_asked(text, split) for text in values):
        return schema.split.map(lambda text: is_asked(text, split), bool)
    named = name_key(split) == name_key(schema.table.sheet) or named_for_split([path], split)
    if named and len(set(map(canonical, values))) < 2:
        return np.ones(len(schema.images.codes), dtype=bool)
    raise common.no_such_split(split, values)
