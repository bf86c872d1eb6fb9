"""Rows that give no answer, and rows that are several people's answers for one image."""

import numpy as np

from mlic_fast.data.labelset import POSITIVE, UNSURE
from mlic_fast.data.readers.table.schema import Schema

Triples = tuple[np.ndarray, np.ndarray, np.ndarray]


def unanswered(schema: Schema) -> np.ndarray:
    """The mask of the rows whose list of labels is null, or that Label Studio gave no id."""
    table = schema.table
    if table.is_label_studios:
        return next(c for c in table.columns if c.words == ["annotation", "id"]).codes == 0
    nulls = [column.nulls for column in schema.labels if column.nulls is not None]
    if schema.delimiter is None or len(nulls) < len(schema.labels):
        return np.zeros(len(table.numbers), bool)
    return np.logical_and.reduce(nulls)


def by_majority(schema: Schema, triples: Triples, bare: np.ndarray) -> Triples:
    """Label Studio writes a row for each person. A tie is unknown. No other table votes."""
    (rows, labels, marks), images = triples, schema.images.codes.astype(np.int64)
    if not schema.table.is_label_studios or schema.delimiter is None or not len(rows):
        return triples
    if task := schema.table.find("id"):  # two tasks may ask different things of one image
        images = np.unique(images * (len(task.texts) + 1) + task.codes, return_inverse=True)[1]
    width = int(labels.max()) + 1
    rows, labels = np.divmod(np.unique(rows.astype(np.int64) * width + labels), width)
    _, pair, votes = np.unique(images[rows] * width + labels, False, True, True)
    lead = 2 * votes[pair] - np.bincount(images[~bare], minlength=images.max() + 1)[images[rows]]
    marks = np.where(lead > 0, POSITIVE, UNSURE).astype(marks.dtype)
    return rows[lead >= 0], labels[lead >= 0], marks[lead >= 0]
