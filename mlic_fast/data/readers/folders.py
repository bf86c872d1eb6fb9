"""A folder for each label. An image that is in several, as a copy or a link, has each label."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path

from mlic_fast._fingerprint import fingerprint
from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers import common
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.split_names import split_word

_NO_LABEL = re.compile(r"(jpeg)?(images?|imgs?|photos|pictures|masks)", re.IGNORECASE)
_SAMPLE_BYTES = 4096


def find(path: Path, options: Options) -> list[Path]:
    """Folders with names such as ``images``, or ``train`` and ``test`` alone, are no labels."""
    names = [f.name for f in common.subfolders(path) if any(map(is_image_name, files_under(f)))]
    splits = sum(bool(split_word(name)) for name in names)
    return (
        [path] if len(names) > 1 and splits < 2 and not any(map(_NO_LABEL.fullmatch, names)) else []
    )


class LoneLabel(ValueError):
    """A folder holds only the examples of one label, which are ``data``."""

    data: LabelSet


def refuse_lone_label(path: Path, expected: str) -> None:
    """Such a folder is no data set, though it can be joined to one."""
    files = sorted(filter(is_image_name, files_under(path))) if path.is_dir() else []
    if len(parents := {os.path.dirname(file) for file in files}) != 1:  # noqa: PTH120
        return
    name = Path(os.path.abspath(parents.pop())).name  # noqa: PTH100
    error = LoneLabel(
        f"found no labels. If these are all examples of {listing([name])}, a model also needs "
        "pictures without it: put those in a folder beside it, and give the folder above both, "
        "or give train other data too, with --absent negative. "
        f"Otherwise it {expected}"
    )
    error.data = LabelSet.from_lists(files, [[name]] * len(files))
    error.data.notes.append(
        f"Read {path} as {counted(len(files), 'example')} of {listing([name])}."
    )
    raise error


def read(root: Path, options: Options) -> LabelSet:
    if options.split is not None:
        raise common.no_such_split(options.split, [])
    root = root.absolute()
    _refuse_splits(root)
    labels = {
        file: folder.name
        for folder in common.subfolders(root)
        for file in sorted(filter(is_image_name, files_under(folder)))
    }
    firsts, start = _first_copies(list(labels)), len(os.path.join(root, ""))  # noqa: PTH118
    notes = ["Read as a folder for each label."]
    if copies := len(firsts) - len(set(firsts)):
        notes.append(f"Merged {counted(copies, 'file')} into the images that they are copies of.")
    if loose := sum(is_image_name(file.name) for file in common.visible_files(root, "")):
        notes.append(f"Left out {counted(loose, 'image')} outside the folders.")
    pairs = ((first[start:], [name]) for first, name in zip(firsts, labels.values(), strict=True))
    return common.from_pairs(root, pairs, notes, options, own=True)


def _refuse_splits(root: Path) -> None:
    """Refuse folders such as ``seg_train`` and ``seg_test``, which hold the labels' folders."""
    seen: set[str] = set()
    for folder in common.subfolders(root):
        inner = {below.name for below in common.subfolders(folder)}
        if len(inner) > 1 and not any(is_image_name(f.name) for f in folder.iterdir()):
            if inner & seen or split_word(folder.name):
                raise ValueError(
                    f"the labels may be its folders, or those inside {listing([folder.name])}; "
                    "give the folder above the labels, with their images right inside them"
                )
            seen |= inner


def _first_copies(files: list[str]) -> list[str]:
    """For each file, the first with the same content. It reads no more than tells them apart."""
    tests: list[Callable[[str], Hashable]] = [os.path.getsize, _middle, _whole]
    keys: list[Hashable] = [None] * len(files)
    for test in tests:
        alike = Counter(keys)
        for at, file in enumerate(files):
            if alike[keys[at]] > 1:
                try:
                    keys[at] = keys[at], test(file)
                except OSError:  # the check of the images will name it
                    keys[at] = file
    firsts: dict[Hashable, str] = {}
    return [firsts.setdefault(key, file) for key, file in zip(keys, files, strict=True)]


def _middle(name: str) -> str:
    with Path(name).open("rb") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return fingerprint(file.read(_SAMPLE_BYTES))


def _whole(name: str) -> str:
    """Empty files are broken, and no copies."""
    return fingerprint(Path(name)) if Path(name).stat().st_size else name
