"""`read_labels`, and the formats behind it.

A format is a module with two functions, listed in `_FILES` or `_FOLDERS`:

- ``find(path, options)`` returns the sources of its kind that a file or folder stands for;
- ``read(source, options)`` returns the `LabelSet` of one of them.

One that reads only a part by default also has ``has_test(source)``.
"""

import codecs
import io
import operator
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mlic_fast.data.images import StrPath
from mlic_fast.data.labelset import LabelSet, as_chosen, in_file_order, with_unread_test
from mlic_fast.data.names import Vocabulary, listing
from mlic_fast.data.readers import (
    coco,
    common,
    cvat,
    folders,
    hvecs,
    parquet,
    records,
    sidecars,
    table,
    voc,
    yolo,
)
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.name_files import with_names
from mlic_fast.data.readers.split_names import canonical, split_counts, split_word


class _Format(NamedTuple):
    module: ModuleType
    rank: int
    """The lowest that is found wins, as a VOC folder may also hold an unrelated table."""
    flags: tuple[str, ...] | None = ()
    """Those of a table's flags that it has a use for, or None for all."""
    leaves_test: bool = False
    """Whether it reads a test split only when that is asked for."""


_FILES = [
    _Format(cvat, rank=1, flags=("--blank",)),
    _Format(voc, rank=2, leaves_test=True),
    _Format(hvecs, rank=2, leaves_test=True),
    _Format(coco, rank=3),
    _Format(table, rank=3, flags=None),
    _Format(records, rank=4, flags=None),
    _Format(parquet, rank=4, flags=None),
]
# Any folder of images might fit these, so the files and then a folder for each split come first.
_FOLDERS = [_Format(yolo, rank=1), _Format(sidecars, rank=2), _Format(folders, rank=3)]
_READ = (
    "a table (.csv, .tsv, .txt, .xlsx, .jsonl, .parquet), JSON of COCO, Label Studio or records, "
    "CVAT's XML, a folder of VOC, YOLO, IAPR TC-12 or ESP Game, a folder for each label or split, "
    "or images with their tags in .txt or .xmp files"
)


def read_labels(
    path: StrPath | Any,
    *,
    split: str | None = None,
    images: StrPath | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    blank: str | int | None = None,
    minus_one: str | int | None = None,
    locate: bool = True,
    names: StrPath | None = None,
    predicted: bool = False,
) -> LabelSet:
    """Read labels from a table, a labelling tool's export, a data set's folder or sidecars.

    No image is decoded. The result's ``notes`` say how the file was understood.

    Args:
        path: The label file, its folder, or a pandas DataFrame.
        split: A part of the data set, such as ``"trainval"``: a VOC image set, a file in the
            folder, a sheet of the workbook, or a value in the table's ``split`` column. Several are
            given as ``"train,val"``.
        images: The images' folder, if it is not near the label file.
        image_column: The header of a table's image names.
        label_column: The header of its labels; several as ``"a,b"`` or ``"first..last"``.
        group_column: The header of each image's group, such as its patient, or ``"none"``. The
            default is a column headed as the id of a patient, subject or group.
        delimiter: What separates the labels within a cell; also ``"space"`` or ``"none"``.
        encoding: The encoding of text files.
        blank: What an empty cell of a 0/1 column means: ``"negative"`` (0), ``"positive"`` (1)
            or ``"unknown"`` (`UNKNOWN`).
        minus_one: The same for a cell of -1.
        locate: Whether to look for the images. With False, ``paths`` holds the names as written.
        names: A file with the name of each label, for labels that are ids or numbers.
        predicted: Also read the tags that ``predict`` wrote into a folder, once you have checked
            them.

    Raises:
        ValueError: The file is missing, malformed, past a limit, or can be read in two ways.
    """
    folder = None if images is None else Path(images).expanduser()
    if folder is not None and not folder.is_dir():
        raise ValueError(f"--images: {folder} is not a folder")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=codecs.lookup(encoding).name)
    except LookupError:
        raise ValueError(f"--encoding: {encoding!r} is not the name of a text encoding") from None
    options = Options(
        split,
        folder,
        image_column,
        label_column,
        delimiter,
        encoding,
        blank,
        minus_one,
        locate,
        None if names is None else Path(names).expanduser(),
        group_column,
        predicted,
    )
    return _labels(path if records.is_frame(path) else Path(path).expanduser(), options)


def _labels(source: Path | Any, options: Options) -> LabelSet:
    path, encoding = source if isinstance(source, Path) else "the DataFrame", options.encoding
    try:
        data = _read_choice(source, options)
        data = data if options.names is None else with_names(data, options.names, encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{path}: the text is not {encoding.removesuffix('-sig')}; name its encoding with "
            "--encoding, such as cp1252, gbk, shift_jis or utf-16, or save it as UTF-8"
        ) from error
    except OSError as error:
        raise ValueError(f"{error.filename or path}: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if options.split is None and len(splits := split_counts(data.splits)) > 1:
        data.notes.append(f"It has the splits {listing(splits)}.")
    data.notes.extend(common.count_notes(data))
    return data


def _read_choice(source: Path | Any, options: Options) -> LabelSet:
    """Read the split that is asked for, or each of a list such as ``train,val``."""
    read = _read if isinstance(source, Path) else records.read_frame
    if options.split is None:
        return read(source, options)

    def one(split: str) -> LabelSet:
        data = read(source, replace(options, split=split))
        return as_chosen(data, canonical(split))

    names = list(dict.fromkeys(filter(None, map(str.strip, options.split.split(",")))))
    if "," not in options.split or not names:
        return one(options.split)
    with suppress(ValueError):  # a split may have that very name; any other fault comes again
        return one(options.split)
    sets = [one(name) for name in names]
    alike = all(data.names == sets[0].names for data in sets)
    return in_file_order(reduce(operator.add, sets) if alike else _joined(sets))


def _read(path: Path, options: Options) -> LabelSet:
    if not path.exists():
        raise ValueError("no such file or folder")
    is_voc = path.suffix.lower() == ".xml" or path.match("ImageSets/Main/*.txt")
    if path.is_file() and is_voc and not cvat.find(path, options):
        raise ValueError("this is one file of a VOC data set; give its folder, and --split")
    found = _find(path, options, _FILES)
    if (
        not found
        and not yolo.has_own_splits(path, options)
        and (parts := _split_folders(path, options))
    ):
        data = _read_splits(parts, options)
        named = (f.name for f in common.subfolders(path) if split_word(f.name))
        if options.split is None and (bare := [name for name in named if name not in parts]):
            data.notes.append(f"Left out {listing(bare)}, where no labels were found.")
        return data
    if not (found := found or _find(path, options, _FOLDERS)):
        raise _no_labels(path, options)
    if len(found) > 1:
        choices = listing(str(source.relative_to(path)) for source in found)
        raise ValueError(f"it holds several label sets ({choices}); give the path of one")
    ((source, form),) = found.items()
    if form.flags is not None:
        options.refuse_table_flags(*form.flags)
    data = form.module.read(source, options)
    if (
        form.leaves_test
        and options.split is None
        and "test" not in data.splits
        and form.module.has_test(source)
    ):
        # The working folder may change before the test split is read.
        images, names = (p and p.absolute() for p in (options.images, options.names))
        later = replace(options, split="test", images=images, names=names)
        return with_unread_test(data, partial(_labels, source.absolute(), later))
    return data


def _no_labels(path: Path, options: Options) -> ValueError:
    if _find(path, replace(options, predicted=True), _FILES + _FOLDERS):
        return ValueError(
            "found no labels but those that predict wrote; once you have checked them, "
            "--predicted reads them"
        )
    wanted = f" for --split {options.split}" if options.split else ""
    folders.refuse_lone_label(path, f"expected {_READ}")
    return ValueError(f"found no labels{wanted}; expected {_READ}")


def _find(path: Path, options: Options, formats: list[_Format]) -> dict[Path, _Format]:
    for _, equals in groupby(formats, key=lambda form: form.rank):
        if found := {source: form for form in equals for source in form.module.find(path, options)}:
            return found
    return {}


def _split_folders(path: Path, options: Options) -> dict[str, Path]:
    """The folders such as ``train`` and ``valid`` that hold labels, as Roboflow writes them."""
    named = [folder for folder in common.subfolders(path) if split_word(folder.name)]
    options = replace(options, split=None)
    files = [folder for folder in named if _find(folder, options, _FILES)]
    if not files and len(named) < min(2, len(common.subfolders(path))):
        return {}  # a train among other folders is the vehicle
    return {f.name: f for f in named if f in files or _find(f, options, _FOLDERS)}


def _read_splits(parts: dict[str, Path], options: Options) -> LabelSet:
    if options.split is not None:
        name = common.chosen_split(options.split, parts)
        parts = {name: parts[name]}
    sets = []
    for name, folder in parts.items():
        try:
            data = _read(folder, replace(options, split=None))
        except UnicodeError:
            raise
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from error
        # A table in the folder train may hold some of its rows out.
        split = split_word(name)
        held_out = np.isin(data.splits, ("val", "test") if split == "train" else ())
        sets.append(replace(data, splits=np.where(held_out, data.splits, split)))
    return sets[0] if len(sets) == 1 else _joined(sets)


def _joined(sets: list[LabelSet]) -> LabelSet:
    """The splits of one source, over the labels of them all."""
    vocabulary = Vocabulary()
    for name in (name for data in sets for name in data.names):
        vocabulary[name]
    names = [vocabulary.names[index] for index in vocabulary.alphabetical()]
    return reduce(operator.add, (data.aligned(names) for data in sets))
