"""Label names that come with no images, and the words that describe each."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mlic_fast.data.images import StrPath
from mlic_fast.data.names import Vocabulary, listing, name_key, tidy
from mlic_fast.data.readers.common import read_lines
from mlic_fast.data.readers.name_files import YAML, numbered
from mlic_fast.data.readers.table.text import fields
from mlic_fast.data.readers.table.words import is_comment

Names = Iterable[str] | Mapping[str, str | Iterable[str]] | StrPath

_NAME = re.compile(r"((label|class|tag|display)[ _]?)?name|label|clas|classe|tag")
_DESCRIPTION = re.compile("description|synonym|text|prompt")
_LAST_HEADER = 20  # lines, as a title may come first
_BULLET = re.compile(r"^\s*[-*•]\s+")
_LONGEST = 1000  # characters of a name or a description


def label_texts(names: Names, encoding: str = "utf-8-sig") -> dict[str, list[str]]:
    """Each label's texts, in the order given. A label with no description has its own name.

    ``names`` is a list of names, a dict from each name to its texts, or a file.
    """
    pairs: Iterable[tuple[str, str | Iterable[str]]]
    if isinstance(names, str | os.PathLike):
        pairs = _in_file(Path(names), encoding)
    else:
        pairs = names.items() if isinstance(names, Mapping) else ((name, ()) for name in names)
    vocabulary, found = Vocabulary(), dict[str, list[str]]()
    for name, given in pairs:
        texts = [given] if isinstance(given, str) else list(given or ())
        if not all(isinstance(text, str) for text in (name, *texts)):
            raise TypeError(f"names and their descriptions must be strings, got {name!r}")
        if max(map(len, (name, *texts))) > _LONGEST:
            raise ValueError(f"{listing([name])} has a text of over {_LONGEST:,} characters")
        label = vocabulary.require(name, "the list of names")
        own = found.setdefault(name := vocabulary.names[label], [])
        own += [text for text in [*filter(None, map(tidy, texts))] or [name] if text not in own]
    if not found:
        raise ValueError("give at least one name")
    return found


def _in_file(file: Path, encoding: str) -> Iterator[tuple[str, list[str]]]:
    """Lines of ``name`` or ``name: text | text``. A table has a column for each."""
    suffix = file.suffix.lower()
    if not file.is_file():
        raise ValueError(f"{file} is not a file of names. In Python, names go in a list")
    if suffix in (".json", ".jsonl", ".xls", ".xlsx", ".ods", ".docx", ".rtf"):
        raise ValueError(f"{file}: names come in a text, CSV or YAML file, and not in {suffix}")
    try:
        if suffix in YAML:
            yield from ((name, []) for name in numbered(file, encoding).values())
            return
        lines = [line for _, line in read_lines(file, encoding)]
        if any("\0" in line for line in lines):
            raise UnicodeError
    except UnicodeError:
        raise ValueError(f"{file} is not {encoding} text; --encoding names another") from None
    for name, *cells in (_of_table if suffix in (".csv", ".tsv") else _of_lines)(file, lines):
        yield name, [text for cell in cells for text in cell.split("|")]


def _of_lines(file: Path, lines: list[str]) -> Iterator[list[str]]:
    for line in lines:
        name, *cells = re.split(r":(?=\s|$)|\t", _BULLET.sub("", line), maxsplit=1)
        if is_comment(line.strip()) or not any((name, *cells)):
            continue
        if "," in name and not cells:
            raise ValueError(
                f"{file}: {listing([name])} has a comma. Give each name a line, or end this one "
                "with a colon if it is one name"
            )
        yield [name, *cells]


def _of_table(file: Path, lines: list[str]) -> Iterator[list[str]]:
    """Below the header, the name and then the descriptions. One column needs no header."""
    for start, line in enumerate(lines[:_LAST_HEADER]):
        separator = max("\t,;", key=line.count)
        header = [name_key(cell).removesuffix("s") for cell in fields(line, separator)]
        if columns := [at for at, cell in enumerate(header) if _NAME.fullmatch(cell)][:1]:
            columns += [at for at, cell in enumerate(header) if _DESCRIPTION.match(cell)]
            text = (f"{each}\n" for each in lines[start + 1 :] if not each.startswith("```"))
            rows = csv.reader(text, delimiter=separator, skipinitialspace=True)
            cells = ([row[at] if at < len(row) else "" for at in columns] for row in rows)
            return filter(any, cells)
    if any(re.search(r"[\t,;].*\w", re.sub('"[^"]*"', "x", line)) for line in lines):
        raise ValueError(f"{file} has several columns, so it needs the header: name,description")
    return filter(any, (fields(line, ",")[:1] for line in lines))
