"""IAPR TC-12 and ESP Game: NAME_dictionary.txt, NAME_SPLIT_list.txt, NAME_SPLIT_annot.hvecs."""

from pathlib import Path

import numpy as np

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.labelset import POSITIVE, LabelSet, as_chosen
from mlic_fast.data.names import Vocabulary
from mlic_fast.data.readers.common import (
    Options,
    assemble,
    no_such_split,
    read_lines,
    visible_files,
)
from mlic_fast.data.readers.split_names import canonical

_DICTIONARY, _LIST, _MATRIX = "_dictionary.txt", "_list.txt", "_annot.hvecs"


def find(path: Path, options: Options) -> list[Path]:
    """Any one of the files, or the dictionaries in a folder."""
    if path.is_dir():
        return [file for file in visible_files(path, _DICTIONARY) if _splits(file)]
    is_list = path.name.endswith(_LIST) and _sibling(path, _LIST, _MATRIX).exists()
    return [path] if is_list or path.name.endswith((_DICTIONARY, _MATRIX)) else []


def _sibling(path: Path, ending: str, other: str) -> Path:
    return path.with_name(path.name.removesuffix(ending) + other)


def _splits(dictionary: Path) -> list[str]:
    prefix = dictionary.name.removesuffix(_DICTIONARY) + "_"
    names = (file.name for file in visible_files(dictionary.parent, _MATRIX))
    return [name[len(prefix) : -len(_MATRIX)] for name in names if name.startswith(prefix)]


def _named(path: Path) -> tuple[str, str]:
    """The data set's name, and the split that this file is of, if any."""
    if path.name.endswith(_DICTIONARY):
        return path.name.removesuffix(_DICTIONARY), ""
    name, _, split = path.name.removesuffix(_LIST).removesuffix(_MATRIX).rpartition("_")
    return name, split


def has_test(path: Path) -> bool:
    return "test" in _splits(path.with_name(_named(path)[0] + _DICTIONARY))


def read(path: Path, options: Options) -> LabelSet:
    name, own = _named(path)
    splits = _splits(path.with_name(name + _DICTIONARY))
    split = options.split or own or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise no_such_split(split, splits)

    vocabulary = Vocabulary()
    words = read_lines(path.with_name(name + _DICTIONARY), options.encoding)
    label_of = np.array(
        [vocabulary.require(word, f"{name}{_DICTIONARY}, line {n},") for n, word in words], np.int32
    )
    image_list = path.with_name(f"{name}_{split}{_LIST}")
    images = [image for _, image in read_lines(image_list, options.encoding)]

    # Each row is its own length, then that many values, all little-endian uint16.
    matrix = _sibling(image_list, _LIST, _MATRIX)
    values = np.fromfile(matrix, dtype="<u2")
    if values.size != len(images) * (len(words) + 1) or any(
        values[:: len(words) + 1] != len(words)
    ):
        raise ValueError(
            f"{matrix.name} does not hold {len(images):,} rows of {len(words):,} values, as "
            f"{image_list.name} and {name}{_DICTIONARY} require"
        )
    rows, columns = np.nonzero(values.reshape(len(images), len(words) + 1)[:, 1:])
    data = assemble(
        image_list,
        images,
        vocabulary,
        (rows, label_of[columns], POSITIVE),
        [f"Read as IAPR TC-12 or ESP Game annotations, from {matrix.name}."],
        options=options,
        sort=False,
        unnamed=UNKNOWN,
        splits=canonical(split),
    )
    # To give the file of the test split is to ask for that split.
    return as_chosen(data, canonical(split)) if canonical(own) in ("val", "test") else data
