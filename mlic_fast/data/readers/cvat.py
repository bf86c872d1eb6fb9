"""CVAT's XML for images: an image has the labels of its tags, shapes and their attributes."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mlic_fast.data.labelset import NEGATIVE, LabelSet
from mlic_fast.data.names import counted, listing, name_key
from mlic_fast.data.readers import common
from mlic_fast.data.readers.common import Options, from_pairs, no_such_split
from mlic_fast.data.readers.split_names import canonical, is_asked, slip_for, slip_problem

_ROOT = re.compile(rb"<annotations[\s>]")
_CHOICES = ("select", "radio")

Mark = tuple[str, str, str]
"""A label, and perhaps the name and the value of one of its attributes."""


class _Image(NamedTuple):
    subset: str
    name: str
    marks: set[Mark]


def find(path: Path, options: Options) -> list[Path]:
    file = path / "annotations.xml" if path.is_dir() else path
    if file.suffix.lower() != ".xml" or not file.is_file():
        return []
    with file.open("rb") as raw:
        return [file] if _ROOT.search(raw.read(4096).replace(b"\0", b"")) else []


def read(path: Path, options: Options) -> LabelSet:
    kinds, rows = _parsed(path)
    subsets = {row.subset for row in rows}
    # A project has a folder for each subset, so two images may have one name.
    clash = len({row[:2] for row in rows}) > len({row.name for row in rows})
    nested = {s for s in subsets if s and (clash or (path.parent / "images" / s).is_dir())}
    for subset, image, _ in {row.subset: row for row in reversed(rows)}.values():
        if slip_for(subset):
            where = f"the subset {listing([subset])} of {listing([image])}"
            raise ValueError(f"{where} {slip_problem(subset)}")
    # CVAT puts an image that was given no subset into "default".
    split_of = {s: "" if s == "default" else canonical(s) for s in subsets}
    wanted = {s for s in subsets if options.split is None or is_asked(s, options.split)}
    if options.split is not None and not wanted:
        raise no_such_split(options.split, filter(split_of.get, subsets))

    images = [f"{subset}/{image}" if subset in nested else image for subset, image, _ in rows]
    subset_of = {image: row.subset for image, row in zip(images, rows, strict=True)}
    labels, notes = _labels(kinds, rows, options.mark_for("blank") == NEGATIVE)
    declared = [(label, name, "true" * bool(name)) for label, name in kinds]
    data = from_pairs(
        path,
        zip(images, (sorted(filter(None, map(labels.get, r.marks))) for r in rows), strict=True),
        ["Read as CVAT's XML for images.", *notes],
        options,
        names=filter(None, map(labels.get, declared)),
        splits={image: split_of[subset] for image, subset in subset_of.items()},
    )
    # The file lists every image of a task, whether or not anyone has looked at it.
    marked = {image for image, row in zip(images, rows, strict=True) if row.marks}
    chosen = [subset in wanted for subset in subset_of.values()]
    bare = [image not in marked for image, own in zip(subset_of, chosen, strict=True) if own]
    return common.without_unlabelled(data.subset(chosen), bare, options)


def _parsed(path: Path) -> tuple[dict[tuple[str, str], str], list[_Image]]:
    """The type of each attribute, by its label and name, with "" for the label; and the images."""
    kinds, rows = {}, []
    for element in _elements(path):
        if element.tag == "track":
            raise ValueError("it is CVAT's format for video; export it as 'CVAT for images'")
        for label in element.iterfind(".//labels/label") if element.tag == "meta" else ():
            if not label.findtext("parent"):  # that would be a point of a skeleton
                kinds[name := label.findtext("name", ""), ""] = ""
                for each in label.iterfind("attributes/attribute"):
                    kinds[name, each.findtext("name", "")] = each.findtext("input_type", "")
        if element.tag == "image":
            if not (image := element.get("name", "").strip()):
                raise ValueError("an <image> has no name")
            marks = {(shape.get("label", ""), "", "") for shape in element}
            marks |= {
                (shape.get("label", ""), each.get("name", ""), (each.text or "").strip())
                for shape in element
                for each in shape.iterfind("attribute")
            }
            rows.append(_Image(element.get("subset", ""), image, marks))
        element.clear()
    return kinds, rows


def _labels(
    kinds: dict[tuple[str, str], str], rows: list[_Image], keeps_bare: bool
) -> tuple[dict[Mark, str], list[str]]:
    """The name of each mark that is a label, and notes on the rest."""
    uses = Counter(mark for row in rows for mark in row.marks)
    for label, name, value in uses:  # the file may lack its <meta>
        kinds.setdefault((label, name), "checkbox" * (value.lower() in ("true", "false")))
    asked = [key for key, kind in kinds.items() if key[1] and kind in ("checkbox", *_CHOICES)]
    owners = Counter(name_key(name or label) for label, name in kinds)
    titles = {(label, n): n if owners[name_key(n)] == 1 else f"{label} {n}" for label, n in asked}

    labels = {(label, "", ""): label for label, name in kinds if not name}
    for mark in {*uses, *((*key, "true") for key in asked if kinds[key] == "checkbox")}:
        if (title := titles.get(mark[:2])) is None or mark[2] in ("", "__undefined__"):
            continue
        if kinds[mark[:2]] in _CHOICES:
            labels[mark] = f"{title}: {mark[2]}"
        elif mark[2].lower() == "true":
            labels[mark] = title

    notes, marked = [], sum(keeps_bare or bool(row.marks) for row in rows)
    if holders := sorted({label for label, _ in asked if uses[label, "", ""] == marked}):
        labels = {mark: name for mark, name in labels.items() if mark[1] or name not in holders}
        notes.append(f"Every image has {listing(holders)}, so only the attributes are labels.")
    if free := sorted({key[1] for key in kinds.keys() - titles.keys()} - {""}):
        notes.append(
            f"Left out {counted(len(free), 'attribute')} with no choices: {listing(free)}."
        )
    return labels, notes


def _elements(path: Path) -> Iterator[ElementTree.Element]:
    """The root's children."""
    depth = 0
    try:
        with path.open("rb") as file:
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                depth += 1 if event == "start" else -1
                if depth > common.MAX_DEPTH:
                    break
                if depth == 1 and event == "end":
                    yield element
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"not valid XML: {error}") from error
    common.check_depth(depth)
