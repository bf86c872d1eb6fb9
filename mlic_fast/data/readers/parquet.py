"""Parquet tables, and the data sets of Hugging Face: shards, named classes and pictures inside."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlic_fast._embedded import parquet_file, picture_columns
from mlic_fast.data.images import embedded_path
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import listing
from mlic_fast.data.readers import common, records
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.split_names import USUAL, canonical
from mlic_fast.data.readers.table import read_table
from mlic_fast.data.readers.table.words import Flag, flag

_SHARD = re.compile(r"(?:(.+?)-(\d{5})-of-(\d{5})(?:-\w+)?|(?:part[-.])?\d+)\.parquet", re.I)


def find(path: Path, options: Options) -> list[Path]:
    """A folder stands for all the shards in it. They may also lie one folder down, as in data."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    if _shards(path):
        return [path]
    files = [file for file in common.visible_files(path, ".parquet") if file.is_file()]
    below = [f for f in common.subfolders(path) if any(found[1] for found in _shards(f).values())]
    below = [folder for folder in below if canonical(folder.name) not in USUAL]
    return common.named_for_split(files, options.split) or files or below


def read(path: Path, options: Options) -> LabelSet:
    shards = _shards(path) if path.is_dir() else {}
    files, named = list(shards) or [path], {file: found[1] or "" for file, found in shards.items()}
    splits = sorted(set(named.values()))
    lists: set[str] = set()
    classes: set[str] = set()

    def rows() -> Iterator[dict[str, Any]]:
        for file in files:
            try:
                own = _records(file, lists, classes)
                yield from (_in_split(row, named[file]) for row in own) if splits[1:] else own
            except ValueError as error:
                raise ValueError(f"in {file.name}, {error}" if shards else error) from error

    table = records.table_of(rows(), nullable=lists)
    if options.label_column is None and len(classes) == 1:
        options = replace(options, label_column=min(classes))
    for name, count in {(found[1], int(found[3])) for found in shards.values() if found[1]}:
        if (here := list(named.values()).count(name)) > count:
            raise ValueError(f"it has shards of {listing([name])} from several downloads")
        if here < count:
            table.notes.append(f"It has {here} of the {count} shards of {listing([name])}.")
    return read_table(
        table, path / f"{'' if splits[1:] else splits[0]}-shards" if shards else path, options
    )


def _in_split(row: dict[str, Any], split: str) -> dict[str, Any]:
    """A shard of train may hold some of its rows out, by a column of its own."""
    stated = [str(row.pop(key)) for key in list(row) if key.lower() == "split"]
    held_out = [name for name in stated if canonical(name) in ("val", "test")]
    return row | {"split": held_out[0] if held_out and canonical(split) == "train" else split}


def _shards(folder: Path) -> dict[Path, re.Match[str]]:
    found = {file: _SHARD.fullmatch(file.name) for file in common.visible_files(folder, ".parquet")}
    return {file: match for file, match in found.items() if match}


def _records(path: Path, lists: set[str], classes: set[str]) -> Iterator[dict[str, Any]]:
    """No picture is read. It adds the columns that hold ``lists``, and lists of ``classes``."""
    with parquet_file(path) as file:
        common.check_column_count(len(file.schema))
        pictures, features = picture_columns(file), _features(file)
        leaves = [file.schema.column(at).path for at in range(len(file.schema))]
        skipped = {f"{name}.bytes" for name in pictures}
        types = {field.name: str(field.type) for field in file.schema_arrow}
        wanted = [
            f"{name}.path" if f"{name}.bytes" in skipped else name
            for name in types
            if not types[name].endswith("binary") or name not in leaves
        ]
        named = {name: own for name, own in features.items() if name in types and _has_classes(own)}
        lists |= {name for name, kind in types.items() if "list<" in kind} | named.keys()
        classes |= {name for name, own in named.items() if not _is_class(own)}
        batches = file.iter_batches(1024, columns=wanted)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            for name in pictures:
                stored = (row[name] or {}).get("path")
                row[name] = embedded_path(path.absolute(), name, number, stored)
            for name, feature in named.items():
                row[name] = _cell(row[name], feature, f"row {number + 1}, column {name!r}")
            yield row


def _features(file: Any) -> dict[str, Any]:
    """What the library ``datasets`` says of each column."""
    if (text := (file.schema_arrow.metadata or {}).get(b"huggingface")) is None:
        return {}
    try:
        return dict(json.loads(text)["info"].get("features") or {})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its description of the columns is damaged ({error})") from error


def _is_class(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"


def _has_classes(feature: Any) -> bool:
    parts = feature.values() if isinstance(feature, dict) else feature
    return _is_class(feature) or (
        isinstance(feature, dict | list) and any(map(_has_classes, parts))
    )


def _cell(value: Any, feature: Any, where: str) -> Any:
    """The names of its classes, as a list. A lone yes or no stays that, and -1 is no answer."""
    names = list(_names(value, feature, where))
    if value is None or (None in names and not any(names)):
        return None
    is_flag = _is_class(feature) and all(flag(name) != Flag.OTHER for name in feature["names"])
    return names[0] if is_flag else list(filter(None, names))


def _names(value: Any, feature: Any, where: str) -> Iterator[str | None]:
    """At any depth, as detection sets keep each object's class beside its box."""
    if value is None or not isinstance(feature, dict | list):
        return
    if isinstance(feature, list):  # as the library used to describe a list
        yield from _names(value, feature[0], where)
    elif feature.keys() >= {"_type", "feature"}:
        yield from _names(value, feature["feature"], where)
    elif isinstance(value, list):
        yield from (name for item in value for name in _names(item, feature, where))
    elif isinstance(value, dict):
        yield from (name for key in value for name in _names(value[key], feature.get(key), where))
    elif _is_class(feature):
        if not isinstance(value, int) or not -1 <= value < len(feature["names"]):
            raise ValueError(f"{where}: the class {value!r} has no name")
        yield feature["names"][value] if value >= 0 else None
