"""Files that give the names of labels which a label file knows by ids or numbers."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import MAX_LABELS, Vocabulary, counted, listing, name_key
from mlic_fast.data.readers.common import check_depth, read_lines
from mlic_fast.data.readers.table.text import fields

YAML = (".yaml", ".yml")
_MOST_YAML_EVENTS = 2 * MAX_LABELS + 10_000  # a name may have its number before it
_TABLES = (".csv", ".tsv")
_SEPARATOR = re.compile(r" *([\t,;])| ")


def numbered(file: Path, encoding: str) -> dict[str, str]:
    """Names by number: the ``names`` of a YAML file, or else a name on each line, from 0."""
    if file.suffix.lower() not in YAML:
        return {str(at): line for at, (_, line) in enumerate(read_lines(file, encoding))}
    names = yaml_keys(file, encoding).get("names", [])
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"the names in {file} must be a list, or numbers with a name each")
    if len(names) > MAX_LABELS:
        raise ValueError(f"{file} has more than {MAX_LABELS:,} names, which is the limit")
    return {str(key): name for key, name in names.items()}


def yaml_keys(file: Path, encoding: str) -> dict[str, Any]:
    import yaml

    text, depth = file.read_text(encoding), 0
    try:
        for count, event in enumerate(yaml.parse(text, yaml.CBaseLoader)):  # the limits come first
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            check_depth(depth)
            if count > _MOST_YAML_EVENTS:
                raise ValueError(f"{file} has more than {MAX_LABELS:,} names, which is the limit")
        # This loader leaves a class called "no" or "007" as it is written.
        document = yaml.load(text, yaml.CBaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    return document if isinstance(document, dict) else {}


def with_names(data: LabelSet, file: Path, encoding: str) -> LabelSet:
    """``data`` with names in place of its ids. Two ids of one name stay two labels."""
    ids = [name_key(label) for label in data.names]
    known = {} if file.suffix.lower() in YAML else _by_id(file, encoding)
    if known.keys().isdisjoint(ids) and file.suffix.lower() not in _TABLES:
        known = numbered(file, encoding)
        if beyond := [key for key in ids if key.isdecimal() and key not in known]:
            raise ValueError(f"--names: {file} counts from 0, and has none for {listing(beyond)}")
    if known.keys().isdisjoint(ids):
        raise ValueError(f"--names: {file} starts no line with {listing(data.names, 3)}")

    names = [known.get(key, label) for key, label in zip(ids, data.names, strict=True)]
    uses, vocabulary = Counter(map(name_key, names)), Vocabulary()
    for name, label in zip(names, data.names, strict=True):
        vocabulary.require(name if uses[name_key(name)] == 1 else f"{name} ({label})", str(file))
    notes = [*data.notes, f"The names are from {file}."]
    if lacking := [label for key, label in zip(ids, data.names, strict=True) if key not in known]:
        notes.append(f"It has no name for {counted(len(lacking), 'id')}: {listing(lacking)}.")
    named = replace(data, names=vocabulary.names, notes=notes)
    return named.aligned([vocabulary.names[index] for index in vocabulary.alphabetical()])


def _by_id(file: Path, encoding: str) -> dict[str, str]:
    """Lines of an id and a name. A header is one more such line, which no label looks up."""
    known: dict[str, str] = {}
    is_table = file.suffix.lower() in _TABLES
    for number, line in read_lines(file, encoding):
        if line.startswith("#"):
            continue
        if not (found := _SEPARATOR.search(line)):
            if number > 1 and not is_table:
                return {}  # it is a list of names, of which some have several words
            continue
        key, name, *_ = fields(line, found[1]) if found[1] else line.split(None, 1)
        if is_table and name.startswith('"') and line.count('"') % 2:
            raise ValueError(f"--names: {file}, line {number}, has a quote that it does not close")
        if name_key(name) and known.setdefault(name_key(key), name) != name:
            if is_table:
                raise ValueError(f"--names: {file}, line {number}, names {key!r} a second time")
            return {}
    return known
