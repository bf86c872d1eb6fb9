"""What all readers share: their options, the row limit, and the last step to a `LabelSet`."""

import os
import re
from array import array
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mlic_fast._checks import check_flag
from mlic_fast._labels import UNKNOWN
from mlic_fast.data.images import is_hidden
from mlic_fast.data.labelset import (
    NEGATIVE,
    POSITIVE,
    UNSURE,
    LabelSet,
    Origin,
    label_set,
    mark_matrix,
)
from mlic_fast.data.locate import ImagePaths, locate
from mlic_fast.data.names import MAX_LABELS, Vocabulary, counted, listing, mistyped, name_key
from mlic_fast.data.readers.split_names import split_word

MAX_ROWS = 100_000_000
MAX_COLUMNS = MAX_LABELS + 100
MAX_DEPTH = 100

MEANINGS = {"negative": NEGATIVE, "unknown": UNSURE, "positive": POSITIVE}
_NUMBERS = {"0": "negative", str(UNKNOWN): "unknown", "1": "positive"}

_MOST_LABELS_FOR_SLIPS = 200


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `read_labels`."""

    split: str | None
    images: Path | None
    image_column: str | None
    label_column: str | None
    delimiter: str | None
    encoding: str
    blank: str | int | None
    minus_one: str | int | None
    locate: bool = True
    names: Path | None = None
    group_column: str | None = None
    predicted: bool = False

    def __post_init__(self) -> None:
        check_flag("locate", self.locate)
        check_flag("predicted", self.predicted)
        for name in ("split", "image_column", "label_column", "group_column", "delimiter"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a string, not {type(value).__name__}")
        for name in ("blank", "minus_one"):
            self.mark_for(name)

    def mark_for(self, name: str) -> int | None:
        """The mark that the option `blank` or `minus_one` asks for, if it is set."""
        if (value := getattr(self, name)) is None:
            return None
        word = str(value).lower()
        if (mark := MEANINGS.get(_NUMBERS.get(word, word))) is None:
            raise ValueError(f"{_flag(name)} must be negative, positive or unknown, not {value!r}")
        return mark

    def refuse_table_flags(self, *allowed: str) -> None:
        """Refuse the flags that only tables have a use for."""
        names = ("image_column", "label_column", "group_column", "delimiter", "blank", "minus_one")
        given = (_flag(name) for name in names if getattr(self, name) is not None)
        if flags := [flag for flag in given if flag not in allowed]:
            raise ValueError(f"this is not a table, so it has no use for {', '.join(flags)}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"more than {MAX_ROWS:,} rows, which is the limit")


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(f"more than {MAX_COLUMNS:,} columns, which is the limit")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep, which is the limit")


class NoSplits(ValueError):
    """A split was asked of a source that has none."""


def no_such_split(split: str | None, splits: Iterable[str]) -> ValueError:
    if not (splits := sorted(splits)):
        return NoSplits(f"it has no splits, so --split {split} selects nothing")
    problem = f"no split {split!r}" if split else "it has several splits"
    return ValueError(f"{problem}; --split can be {listing(splits)}")


def chosen_split(split: str, folders: Collection[str]) -> str:
    """The folder of that name, or else the only one that means the same."""
    alike = [name for name in folders if split_word(name) == (split_word(split) or None)]
    if split not in folders and len(alike) != 1:
        raise no_such_split(split, folders)
    return split if split in folders else alike[0]


def named_for_split(files: Iterable[Path], split: str | None) -> list[Path]:
    """The files with the split as a word of their name, such as val in instances_val2014.json."""
    if split is None:
        return []
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    return [file for file in files if word.search(file.stem)]


def visible_files(folder: Path, *suffixes: str) -> list[Path]:
    """A folder's files of these types, without hidden ones and Excel's lock files."""
    if not folder.is_dir():
        return []
    return sorted(
        file
        for file in folder.iterdir()
        if file.name.lower().endswith(suffixes) and not file.name.startswith((".", "~$"))
    )


def subfolders(folder: Path) -> list[Path]:
    """Without hidden ones, and those that archivers and file servers add."""
    entries = os.scandir(folder) if folder.is_dir() else ()
    return sorted(Path(e.path) for e in entries if e.is_dir() and not is_hidden(e.name))


def read_lines(path: Path, encoding: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    with path.open(encoding=encoding) as file:
        return [(number, text) for number, line in enumerate(file, 1) if (text := line.strip())]


def from_pairs(
    source: Path,
    pairs: Iterable[tuple[str, Iterable[str]]],
    notes: list[str],
    options: Options,
    *,
    names: Iterable[str] = (),
    unnamed: int = 0,
    own: bool = False,
    splits: Mapping[str, str] | None = None,
    unsure: Iterable[tuple[str, Iterable[str]]] = (),
) -> LabelSet:
    """`assemble`, from images and their labels. An image that comes twice has the labels of both.

    ``names`` are labels even if no image has them. With ``own``, ``source`` is a folder in which
    the reader has found the images itself. ``splits`` gives each image's split. The
    ``unsure`` pairs are unknown, where they name a label that the image does not have.
    """
    vocabulary, rows, labels = Vocabulary(), array("i"), array("i")
    images: dict[str, int] = {}
    for name in names:
        vocabulary[name]
    for image, given in pairs:
        row = images.setdefault(image, len(images))
        found = [label for name in given if (label := vocabulary[name]) >= 0]
        labels.extend(found)
        rows.extend([row] * len(found))
    marks = array("b", [POSITIVE]) * len(rows)
    known = {name_key(name): label for label, name in enumerate(vocabulary.names)}
    for image, given in unsure:
        for label in (known[key] for key in map(name_key, given) if key in known):
            rows.append(images[image])
            labels.append(label)
            marks.append(UNSURE)
    if own:
        options = replace(options, images=source.absolute())
    triples = rows, labels, marks
    return assemble(
        source,
        list(images),
        vocabulary,
        triples,
        notes,
        options=options,
        unnamed=unnamed,
        splits=[splits[image] for image in images] if splits else "",
    )


def assemble(
    source: Path,
    images: list[str],
    vocabulary: Vocabulary,
    triples: tuple[ArrayLike, ArrayLike, ArrayLike],
    notes: list[str],
    *,
    options: Options,
    origin: Origin | None = None,
    places: np.ndarray | None = None,
    sort: bool = True,
    unmarked: ArrayLike = 0,
    unnamed: int = 0,
    splits: ArrayLike = "",
    groups: ArrayLike = "",
) -> LabelSet:
    """Build the `LabelSet`.

    Args:
        source: The label file, near which the images are sought unless `options` has a folder.
        images: The N image names.
        vocabulary: The C labels.
        triples: Image indices, label indices and marks; one mark may stand for all.
        notes: How the file was read.
        options: Whether and where to look for the images.
        origin: The whole file, if these images are only some of its rows.
        places: [N, 2], each image's place among the distinct images of `origin`, and its rows.
        sort: Put the labels in alphabetical order, for a file that has no order of its own.
        unmarked: The target of pairs that are not among the triples: one value, or [C].
        unnamed: The target of labels that are not in the vocabulary.
        splits: The images' splits: one name, or [N].
        groups: The same for their groups.
    """
    check_row_count(len(images))
    if not images:
        raise ValueError("it lists no images")
    if not vocabulary.names:
        raise ValueError("it names no labels")
    rows, labels, marks = triples
    order = vocabulary.alphabetical() if sort else list(range(len(vocabulary.names)))
    position = np.argsort(order).astype(np.int32)
    matrix = mark_matrix(
        rows, position[np.asarray(labels, dtype=np.int32)], marks, (len(images), len(order))
    )
    notes, paths = [*notes, *vocabulary.notes()], ImagePaths(images, None)
    if options.locate:
        paths, where = locate(images, source, options.images, origin.images if origin else None)
        notes.append(where)
    return label_set(
        [vocabulary.names[index] for index in order],
        paths,
        notes,
        matrix,
        origin or Origin(str(source.resolve()), images, len(images)),
        places,
        unmarked=np.broadcast_to(np.asarray(unmarked, dtype=np.int8), len(order))[order],
        unnamed=unnamed,
        splits=splits,
        groups=groups,
    )


def without_unlabelled(data: LabelSet, bare: ArrayLike, options: Options) -> LabelSet:
    """Leave out the images under the mask, for which nobody gave an answer."""
    if not (bare := np.asarray(bare, bool)).any() or options.mark_for("blank") == NEGATIVE:
        return data
    advice = "If they have none of the labels, give --blank negative"
    if bare.all():
        raise ValueError(f"none of its {counted(len(data), 'image')} is labelled. {advice}")
    data = data.subset(~bare)
    data.notes.append(f"Left out {counted(int(bare.sum()), 'image')} as unlabelled. {advice}.")
    return data


def count_notes(data: LabelSet) -> list[str]:
    """What stands out among the targets of all that was read."""
    notes = []
    if bare := np.count_nonzero(np.diff(data.positive_matrix().indptr) == 0):
        unknown = " An unknown label does not count as absent." if data.unknown_counts.any() else ""
        notes.append(f"Kept {counted(int(bare), 'image')} with no positive label.{unknown}")
    if never := [data.names[index] for index in np.flatnonzero(data.counts.numpy() == 0)]:
        notes.append(f"Never positive: {listing(never)}.")
    known = len(data) - data.unknown_counts
    if always := np.flatnonzero(((data.counts == known) & (known > 1)).numpy()).tolist():
        names = listing(data.names[index] for index in always)
        notes.append(f"Never negative, so a model can only learn to say yes: {names}.")
    if slips := _slips(data):
        pairs = (f"{listing([slip])} for {listing([name])}" for slip, name in slips.items())
        notes.append(f"These rare labels may be slips: {', '.join(islice(pairs, 8))}.")
    return notes


def _slips(data: LabelSet) -> dict[str, str]:
    """Labels of one or two images that are a keystroke from a far commoner one.

    In a large vocabulary, such neighbours are words of their own.
    """
    if len(data.names) > _MOST_LABELS_FOR_SLIPS:
        return {}
    counts = dict(zip(data.names, data.counts.tolist(), strict=True))
    rare = {name_key(name): name for name, count in counts.items() if 0 < count <= 2}
    return {
        rare[slip]: name
        for name, count in counts.items()
        if rare and count >= 5 and name.replace(" ", "").isalpha() and len(name) < 40
        for slip in mistyped(name_key(name))
        if slip in rare and 5 * counts[rare[slip]] <= count
    }
