"""A CSV of image and labels."""

import csv
from pathlib import Path

from mlic_fast.data.labelset import POSITIVE, LabelSet
from mlic_fast.data.names import Vocabulary
from mlic_fast.data.readers.common import Options, assemble


def find(path: Path, split: str | None) -> list[Path]:
    return [path] if path.suffix.lower() == ".csv" else []


def read(path: Path, options: Options) -> LabelSet:
    with path.open(encoding=options.encoding, newline="") as file:
        _, *table = filter(None, csv.reader(file))
    vocabulary = Vocabulary()
    pairs = [
        (row, vocabulary[name])
        for row, cells in enumerate(table)
        for name in cells[1].split(options.delimiter or "|")
        if name.strip()
    ]
    triples = [row for row, _ in pairs], [label for _, label in pairs], POSITIVE
    images = [cells[0] for cells in table]
    return assemble(path, images, vocabulary, triples, [], folder=options.images)
