"""A table of tags that a person can correct, and that reads back as exactly those tags."""

import csv
import filecmp
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from mlic_fast._files import remove_partial, staged
from mlic_fast._progress import Note, unnoted
from mlic_fast._system import slashed
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.readers.table.words import AS_TEXT, DECLARED_HEADER, Flag, flag, has_meaning
from mlic_fast.data.tags.journal import Journal
from mlic_fast.data.tags.txt import quoted

# A spreadsheet takes no such text for a formula or a date.
_PLAIN = re.compile(r'[^\W\d][^|,;"，；、\d]*')
_PLAIN_ID = re.compile(r"[^\W\d][\w .-]*|[1-9]\d{0,10}")
_DATE = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.IGNORECASE)
UNDECODED = re.compile("[\ud800-\udfff]")
_HELD_OUT = {"val": 1, "test": 2}
_ROWS_AT_ONCE, _MOST_CELLS = 256, 10**8


@contextmanager
def table_writer(
    path: str | os.PathLike[str], *, note: Note = unnoted
) -> Iterator[Callable[[Path, Iterable[str]], None]]:
    """Gives a function that adds an image and its tags. The file appears when the block succeeds.

    A different table at ``path`` may hold corrections, so a copy of it is kept. Until it is
    corrected, the new one is passed over when its folder is read.
    """
    with _rows(path, ["image", DECLARED_HEADER], note, predicted=True) as add:
        yield lambda image, tags: add(image, "|".join(map(tag_cell, tags)))


def write_label_set(
    path: str | os.PathLike[str],
    data: LabelSet,
    remarks: Mapping[Path, str],
    *,
    in_order: bool,
    note: Note,
) -> None:
    """The images of ``remarks`` come first, unless ``in_order``. The reader leaves that column out.

    A list of names cannot say that a label is unknown, so such a set gets a column for each label.
    Splits and groups get a column each, if there are any.
    """
    wide, first = bool(data.unknown_counts.any()), {p: at for at, p in enumerate(remarks)}
    order, paths = list(range(len(data))), list(data.paths)
    if wide and len(data) * len(data.names) > _MOST_CELLS:
        order = [row for row in order if paths[row] in first]
        note(f"{path} has only the doubtful images, as the whole table would be too large to edit.")
    if not in_order:
        order.sort(key=lambda row: first.get(paths[row], len(first)))
    names = list(map(header_cell, data.names))
    more = _memberships(data, paths)
    header = ["image", "to check", *more, *(names if wide else [DECLARED_HEADER])]
    with _rows(path, header, note) as add:
        for start in range(0, len(order), _ROWS_AT_ONCE):
            rows = order[start : start + _ROWS_AT_ONCE]
            for row, targets in zip(rows, data.rows(rows).numpy(), strict=True):
                tags = "|".join(
                    tag_cell(data.names[label]) for label in (targets == 1).nonzero()[0]
                )
                image = paths[row]
                own = (id_cell(column.get(image, "")) for column in more.values())
                add(image, remarks.get(image, ""), *own, *(targets.tolist() if wide else [tags]))


def _memberships(data: LabelSet, paths: list[Path]) -> dict[str, dict[Path, str]]:
    """The columns of splits and groups. An image that is in the set twice gets one of each."""
    columns = {}
    if any(data.splits):
        pairs = zip(paths, (split or "train" for split in data.splits), strict=True)
        columns["split"] = dict(sorted(pairs, key=lambda pair: _HELD_OUT.get(pair[1], 0)))
    if any(data.groups):
        columns["group id"] = {
            p: group for p, group in zip(paths, data.groups, strict=True) if group
        }
    return columns


@contextmanager
def _rows(
    path: str | os.PathLike[str], header: list[str], note: Note, *, predicted: bool = False
) -> Iterator[Callable[..., Any]]:
    path = checked_table(path)
    home = os.path.abspath(path.parent)  # noqa: PTH100 (keeps links, as the reader does)
    remove_partial(path.parent, before=time.time() - 1, holding=(path.name.lower(),))
    with staged(path.parent) as staging:
        # The byte-order mark tells Excel that this is UTF-8.
        with (staging / path.name).open("w", encoding="utf-8-sig", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(header)
            yield lambda image, *cells: rows.writerow([image_cell(image, home), *cells])
        if path.exists() and not filecmp.cmp(path, staging / path.name, shallow=False):
            keep_a_copy(path, note)
        if predicted:
            Journal().note_table(path, staging / path.name)


def keep_a_copy(path: Path, note: Note) -> None:
    copies = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    shutil.copy2(path, copy := next(file for file in copies if not file.exists()))
    note(f"The table that was there is now {copy}.")


def checked_table(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise ValueError(f"--table must name a .csv file, not {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--table: {path.parent} is not a folder")
    try:  # now, as a table that Excel holds would otherwise fail only when the work is done
        path.open("rb+").close()
    except FileNotFoundError:
        pass
    except PermissionError:
        raise ValueError(f"{path} is read-only, or is open in another program") from None
    return path


def header_cell(label: str) -> str:
    return label if label[0].isalpha() and not has_meaning(label) else AS_TEXT + label


def image_cell(image: str | Path, home: str) -> str:
    """From the table's folder if the image is in there, and never like a formula or a comment."""
    name = slashed(os.path.abspath(image)).removeprefix(f"{slashed(home)}/")  # noqa: PTH100
    if UNDECODED.search(name):
        raise ValueError(f"{name}: a table cannot hold this name, which is not UTF-8")
    return name if name[0].isalnum() or name[0] == "/" else f"./{name}"


def id_cell(name: str) -> str:
    """Never like a formula, a date, a blank, or a number that a spreadsheet would change."""
    plain = _PLAIN_ID.fullmatch(name) and not _DATE.match(name) and flag(name) == Flag.OTHER
    return name if plain or not name else AS_TEXT + name


def tag_cell(tag: str) -> str:
    return tag if _PLAIN.fullmatch(tag) and flag(tag) == Flag.OTHER else quoted(tag)
