"""COCO instances JSON: an image has the label of each category annotated in it."""

import json
from pathlib import Path
from typing import Any

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.labelset import POSITIVE, LabelSet
from mlic_fast.data.names import Vocabulary, counted, listing
from mlic_fast.data.readers.common import (
    Options,
    assemble,
    named_for_split,
    no_such_split,
    visible_files,
)
from mlic_fast.data.readers.records import holds_a_list

_KEYS = {
    *("images", "id", "file_name"),
    *("categories", "name"),
    *("annotations", "image_id", "category_id"),
}


def find(path: Path, options: Options) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".json" and not holds_a_list(path) else []
    files = visible_files(path, ".json") + visible_files(path / "annotations", ".json")
    files = [file for file in files if any(w in file.name.lower() for w in ("instances", "coco"))]
    return named_for_split(files, options.split) if options.split else files


def read(path: Path, options: Options) -> LabelSet:
    if options.split and not named_for_split([path], options.split):
        raise no_such_split(options.split, [])
    with path.open(encoding=options.encoding) as file:
        try:
            # Outlines are most of the file: dropping them at once keeps memory low.
            document = json.load(file, object_hook=lambda d: {k: d[k] for k in d.keys() & _KEYS})
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not valid JSON: {error}") from error

    vocabulary = Vocabulary()
    images: dict[str, int] = {}
    label_of = _by_id(document, "categories", "name")
    labels = {key: vocabulary.require(name, f"category {key}") for key, name in label_of.items()}
    name_of = _by_id(document, "images", "file_name")
    rows = {key: images.setdefault(name, len(images)) for key, name in name_of.items()}

    pairs, strays = [], []
    for index, item in enumerate(_section(document, "annotations")):
        image, category = (
            _field(item, f"annotations[{index}]", key) for key in ("image_id", "category_id")
        )
        if category not in labels:
            raise ValueError(
                f"annotations[{index}] has category_id {category}, which is not listed"
            )
        if image in rows:
            pairs.append((rows[image], labels[category]))
        else:
            strays.append(image)

    notes = ["Read as COCO instances."]
    if strays:
        notes.append(
            f"Left out {counted(len(strays), 'annotation')} of images that are not listed: "
            f"ids {listing(dict.fromkeys(strays))}."
        )
    triples = [row for row, _ in pairs], [label for _, label in pairs], POSITIVE
    return assemble(
        path, list(images), vocabulary, triples, notes, options=options, unnamed=UNKNOWN
    )


def _section(document: Any, name: str) -> list[Any]:
    if not isinstance(document, dict) or not isinstance(document.get(name), list):
        raise ValueError(f"not COCO instances JSON: it has no list of {name!r}")
    return document[name]


def _by_id(document: Any, section: str, key: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for index, item in enumerate(_section(document, section)):
        where = f"{section}[{index}]"
        identifier, value = _field(item, where, "id"), _field(item, where, key)
        if values.setdefault(identifier, value) != value:
            raise ValueError(f"{where} has id {identifier}, as {values[identifier]!r} does")
    return values


def _field(item: Any, where: str, key: str) -> str:
    """A field as text, since exporters write one id as 7, 7.0 or "7"."""
    value = item.get(key) if isinstance(item, dict) else None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | str) or not str(value).strip():
        raise ValueError(f"{where} has no valid {key!r}")
    return str(value).strip()
