"""One label set, written in each form as its format's documentation describes it.

A writer takes a folder, each image's labels by its file name, and a function that puts the image of
a name at a path. It returns what `read_labels` is given.
"""

import csv
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape, quoteattr

Labels = Mapping[str, Sequence[str]]
Put = Callable[[str, Path], object]
FORMS: dict[str, Callable[[Path, Labels, Put], Path]] = {}


def _form(writer: Callable[[Path, Labels, Put], Path]) -> Callable[[Path, Labels, Put], Path]:
    FORMS[writer.__name__] = writer
    return writer


def _names(labels: Labels) -> list[str]:
    """Not in alphabetical order, as few files are."""
    return sorted({name for names in labels.values() for name in names}, reverse=True)


def _place(folder: Path, images: Iterable[str], put: Put) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for image in images:
        put(image, folder / image)


def _saved(file: Path, text: str) -> Path:
    file.write_text(text, "utf-8")
    return file


def _rows(file: Path, rows: Iterable[Iterable[Any]]) -> Path:
    with file.open("w", encoding="utf-8", newline="") as opened:
        csv.writer(opened).writerows(rows)
    return file


def _records(root: Path, labels: Labels, put: Put) -> list[dict[str, Any]]:
    _place(root, labels, put)
    return [{"file_name": image, "labels": list(names)} for image, names in labels.items()]


@_form
def yolo(root: Path, labels: Labels, put: Put) -> Path:
    names = _names(labels)
    _place(root / "images/train", labels, put)
    (root / "labels/train").mkdir(parents=True)
    for image, own in labels.items():
        boxes = "".join(f"{names.index(name)} 0.5 0.5 0.25 0.25\n" for name in own)
        _saved((root / "labels/train" / image).with_suffix(".txt"), boxes)
    _saved(root / "data.yaml", f"train: images/train\nnames: {json.dumps(names)}\n")
    return root


@_form
def folders(root: Path, labels: Labels, put: Put) -> Path:
    for name in _names(labels):
        _place(root / name, (image for image, own in labels.items() if name in own), put)
    return root


@_form
def txt(root: Path, labels: Labels, put: Put) -> Path:
    _place(root, labels, put)
    for image, own in labels.items():
        _rows((root / image).with_suffix(".txt"), [own])
    return root


@_form
def xmp(root: Path, labels: Labels, put: Put) -> Path:
    _place(root, labels, put)
    for image, own in labels.items():
        _saved(
            root / f"{image}.xmp",
            '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
            '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
            '<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/">'
            f"<dc:subject><rdf:Bag>{''.join(f'<rdf:li>{escape(n)}</rdf:li>' for n in own)}"
            "</rdf:Bag></dc:subject></rdf:Description></rdf:RDF></x:xmpmeta>",
        )
    return root


@_form
def json_lines(root: Path, labels: Labels, put: Put) -> Path:
    lines = map(json.dumps, _records(root, labels, put))
    return _saved(root / "metadata.jsonl", "\n".join(lines))


@_form
def json_records(root: Path, labels: Labels, put: Put) -> Path:
    records = _records(root, labels, put)
    return _saved(root / "labels.json", json.dumps(records))


@_form
def parquet(root: Path, labels: Labels, put: Put) -> Path:
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(_records(root, labels, put))
    pyarrow.parquet.write_table(table, root / "labels.parquet")
    return root / "labels.parquet"


@_form
def label_studio(root: Path, labels: Labels, put: Put) -> Path:
    _place(root / "images", labels, put)
    tasks = [
        {
            "data": {"image": f"/data/upload/1/{number:08x}-{image}"},
            "annotations": [{"was_cancelled": False, "result": [{"value": {"choices": own}}]}],
        }
        for number, (image, own) in enumerate(labels.items())
    ]
    return _saved(root / "export.json", json.dumps(tasks))


@_form
def cvat(root: Path, labels: Labels, put: Put) -> Path:
    _place(root / "images", labels, put)
    meta = "".join(f"<label><name>{escape(name)}</name></label>" for name in _names(labels))
    lines = [
        f"<annotations><version>1.1</version><meta><task><labels>{meta}</labels></task></meta>"
    ]
    for image, own in labels.items():
        shapes = (f"<{'box' if at else 'tag'} label={quoteattr(n)}/>" for at, n in enumerate(own))
        lines.append(f"<image name={quoteattr(image)}>{''.join(shapes)}</image>")
    return _saved(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


@_form
def roboflow(root: Path, labels: Labels, put: Put) -> Path:
    names = _names(labels)
    for start, split in enumerate(("train", "valid", "test")):
        _place(root / split, images := list(labels)[start::3], put)
        rows = ([image, *(int(name in labels[image]) for name in names)] for image in images)
        _rows(root / split / "_classes.csv", [["filename", *(f" {n}" for n in names)], *rows])
    return root
