"""A table of tags that a person can correct, and that reads back as exactly those tags."""

import csv
import filecmp
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from mlic_fast._files import staged
from mlic_fast._progress import Note, unnoted
from mlic_fast.data.readers.table.words import DECLARED_HEADER, Flag, flag
from mlic_fast.data.tags.txt import quoted

_PLAIN = re.compile(
    r'[^\W\d][^|,;"，；、\d]*'
)  # a spreadsheet takes no such text for a formula or a date


@contextmanager
def table_writer(
    path: str | os.PathLike[str], *, note: Note = unnoted
) -> Iterator[Callable[[Path, Iterable[str]], None]]:
    """Gives a function that adds an image and its tags. The file appears when the block succeeds.

    A different table at ``path`` may hold corrections, so a copy of it is kept.
    """
    path = checked_table(path)
    home = os.path.abspath(path.parent)  # noqa: PTH100 (keeps links, as the reader does)
    with staged(path.parent) as staging:
        # The byte-order mark tells Excel that this is UTF-8.
        with (staging / path.name).open("w", encoding="utf-8-sig", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["image", DECLARED_HEADER])
            yield lambda image, tags: rows.writerow([_name(image, home), "|".join(map(_tag, tags))])
        if path.exists() and not filecmp.cmp(path, staging / path.name, shallow=False):
            copies = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
            shutil.copy2(path, copy := next(file for file in copies if not file.exists()))
            note(f"The table that was there is now {copy}.")


def checked_table(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise ValueError(f"--table must name a .csv file, not {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--table: {path.parent} is not a folder")
    return path


def _name(image: Path, home: str) -> str:
    """From the table's folder if the image is in there, and never like a formula or a comment."""
    name = os.path.abspath(image).removeprefix(f"{home}/")  # noqa: PTH100
    if re.search("[\ud800-\udfff]", name):
        raise ValueError(f"{name}: a table cannot hold this name, which is not UTF-8")
    return name if name[0].isalnum() or name[0] == "/" else f"./{name}"


def _tag(tag: str) -> str:
    return tag if _PLAIN.fullmatch(tag) and flag(tag) == Flag.OTHER else quoted(tag)
