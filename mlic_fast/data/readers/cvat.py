"""CVAT's XML for images: an image has the label of each of its tags and shapes."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import listing
from mlic_fast.data.readers.common import Options, from_pairs, no_such_split
from mlic_fast.data.readers.split_names import canonical, is_asked, slip_for, slip_problem

_ROOT = re.compile(rb"<annotations[\s>]")


def find(path: Path, split: str | None) -> list[Path]:
    file = path / "annotations.xml" if path.is_dir() else path
    if file.suffix.lower() != ".xml" or not file.is_file():
        return []
    with file.open("rb") as raw:
        return [file] if _ROOT.search(raw.read(4096).replace(b"\0", b"")) else []


def read(path: Path, options: Options) -> LabelSet:
    names, rows = [], []
    for element in _elements(path):
        if element.tag == "track":
            raise ValueError("it is CVAT's format for video; export it as 'CVAT for images'")
        if element.tag == "meta":
            labels = element.iterfind(".//labels/label")
            names += [
                label.findtext("name", "") for label in labels if not label.findtext("parent")
            ]
        elif element.tag == "image":
            if not (image := element.get("name", "").strip()):
                raise ValueError("an <image> has no name")
            rows.append((element.get("subset", ""), image, [s.get("label", "") for s in element]))
            element.clear()
    subsets = {subset for subset, *_ in rows}
    # A project has a folder for each subset, so two images may have one name.
    clash = len({row[:2] for row in rows}) > len({row[1] for row in rows})
    nested = {s for s in subsets if s and (clash or (path.parent / "images" / s).is_dir())}
    for subset, image, _ in {row[0]: row for row in reversed(rows)}.values():
        if slip_for(subset):
            where = f"the subset {listing([subset])} of {listing([image])}"
            raise ValueError(f"{where} {slip_problem(subset)}")
    # CVAT puts an image that was given no subset into "default".
    split_of = {s: "" if s == "default" else canonical(s) for s in subsets}
    wanted = {s for s in subsets if options.split is None or is_asked(s, options.split)}
    if options.split is not None and not wanted:
        raise no_such_split(options.split, filter(split_of.get, subsets))
    images = [f"{subset}/{image}" if subset in nested else image for subset, image, _ in rows]
    subset_of = {image: row[0] for image, row in zip(images, rows, strict=True)}
    data = from_pairs(
        path,
        zip(images, (row[2] for row in rows), strict=True),
        ["Read as CVAT's XML for images."],
        options,
        names=names,
        splits={image: split_of[subset] for image, subset in subset_of.items()},
    )
    return data.subset([subset in wanted for subset in subset_of.values()])


def _elements(path: Path) -> Iterator[ElementTree.Element]:
    try:
        with path.open("rb") as file:
            yield from (element for _, element in ElementTree.iterparse(file))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"not valid XML: {error}") from error
