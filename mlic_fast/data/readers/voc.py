"""PASCAL VOC: class lists under ImageSets/Main, or else the XML under Annotations."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.labelset import NEGATIVE, POSITIVE, UNSURE, LabelSet
from mlic_fast.data.names import Vocabulary, counted, name_key
from mlic_fast.data.readers.common import (
    Options,
    assemble,
    no_such_split,
    read_lines,
    visible_files,
)
from mlic_fast.data.readers.split_names import canonical

_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
_LIST_MARKS = {"1": POSITIVE, "-1": NEGATIVE, "0": UNSURE}

Triple = tuple[int, int, int]


def find(path: Path, options: Options) -> list[Path]:
    """The year folders at or under `path`, which may be VOCdevkit or its parent."""
    if not path.is_dir():
        return []
    for folders in ([path], path.glob("VOC*"), path.glob("VOCdevkit/VOC*")):
        if roots := sorted(filter(_is_root, folders)):
            return roots
    return []


def _is_root(folder: Path) -> bool:
    return (folder / "ImageSets/Main").is_dir() or bool(_xml_files(folder))


def _xml_files(root: Path) -> dict[str, Path]:
    folders = (root / "Annotations", root / "annotations", root)
    found = next(filter(None, (visible_files(folder, ".xml") for folder in folders)), [])
    return {file.stem: file for file in found}


def _lists(root: Path) -> dict[str, Path]:
    return {file.stem: file for file in visible_files(root / "ImageSets/Main", ".txt")}


def has_test(root: Path) -> bool:
    return "test" in _splits(_lists(root))


def read(root: Path, options: Options) -> LabelSet:
    lists = _lists(root)
    splits = _splits(lists)
    split = options.split
    if split is None and splits:  # never the test images, unless they are all there is
        split = next((name for name in ("trainval", "train") if name in splits), None)
        split = split or (min(splits) if len(splits) == 1 else None)
    if split not in splits and (splits or split):
        raise no_such_split(split, splits)

    rows: dict[str, int] = {}
    if split in lists:
        for _, line in read_lines(lists[split], options.encoding):
            rows.setdefault(line, len(rows))
    vocabulary = Vocabulary()
    class_lists = {
        stem.removesuffix(f"_{split}"): file
        for stem, file in lists.items()
        if stem.endswith(f"_{split}") and stem not in splits
    }
    if class_lists:
        triples = _read_class_lists(class_lists, rows, vocabulary, options.encoding)
    else:
        files = _xml_files(root)
        if split is None:
            rows = {image: row for row, image in enumerate(files)}
        triples = _read_xml(files, rows, vocabulary)

    origin = "class lists" if class_lists else "XML files"
    notes = [f"Read as PASCAL VOC, from the {origin}" + (f" of split {split!r}." if split else ".")]
    if any(mark == UNSURE for *_, mark in triples):
        notes.append("A label whose objects in an image are all difficult is unknown there.")
    jpegs = root / "JPEGImages"
    return assemble(
        root / (split or "labels"),
        list(rows),
        vocabulary,
        ([t[0] for t in triples], [t[1] for t in triples], [t[2] for t in triples]),
        notes,
        options=replace(options, images=options.images or (jpegs if jpegs.is_dir() else None)),
        unnamed=UNKNOWN if class_lists else 0,
        splits=_halves(lists, rows, options.encoding)
        if split == "trainval"
        else canonical(split or ""),
    )


def _halves(lists: dict[str, Path], images: Collection[str], encoding: str) -> list[str]:
    """The split of each image of trainval. It is train, unless each is in one of the two lists."""
    train, val = (
        {line for _, line in read_lines(lists[name], encoding)} if name in lists else set()
        for name in ("train", "val")
    )
    divided = not train.isdisjoint(images) and (train ^ val).issuperset(images)
    return ["val" if divided and image in val else "train" for image in images]


def _splits(lists: dict[str, Path]) -> set[str]:
    """The image sets: val, given val.txt or only cat_val.txt and dog_val.txt."""
    plain = {stem for stem in lists if "_" not in stem}
    endings = [stem.rpartition("_")[2] for stem in lists if "_" in stem]
    shared = plain | {ending for ending in endings if endings.count(ending) > 1}
    return shared | {stem for stem in lists if stem.rpartition("_")[2] not in shared}


def _read_class_lists(
    files: dict[str, Path], rows: dict[str, int], vocabulary: Vocabulary, encoding: str
) -> list[Triple]:
    """Lines of image and 1, -1 or 0. Without an image set, `rows` is filled from them."""
    fixed = bool(rows)
    triples, sizes = [], {}
    for name, file in files.items():
        label = vocabulary.require(name, file.name)
        listed = set()
        for number, line in read_lines(file, encoding):
            *image, value = line.rsplit(None, 1)
            if not image or value not in _LIST_MARKS:
                raise ValueError(
                    f"{file.name}, line {number}: expected an image and 1, -1 or 0, not {line!r}"
                )
            if fixed and image[0] not in rows:
                continue
            listed.add(row := rows.setdefault(image[0], len(rows)))
            if _LIST_MARKS[value] != NEGATIVE:
                triples.append((row, label, _LIST_MARKS[value]))
        sizes[file] = len(listed)
    for file, size in sizes.items():
        if size < len(rows):
            lacking = counted(len(rows) - size, "image")
            raise ValueError(f"{file.name} has no line for {lacking} of its split")
    return triples


def _read_xml(files: dict[str, Path], rows: dict[str, int], vocabulary: Vocabulary) -> list[Triple]:
    """The split's objects. As with class lists, the labels are those of the whole data set."""
    triples = []
    others = set(files.values())
    for image, row in rows.items():
        if (file := files.get(image) or files.get(Path(image).stem)) is None:
            raise ValueError(f"there is neither a class list nor Annotations/{image}.xml")
        others.discard(file)
        annotation = _parse(file)
        triples += [(row, vocabulary[name], mark) for name, mark in _objects(annotation, file)]

    source = annotation.findtext("source/annotation", "") if rows else ""
    if source.strip().startswith("PASCAL VOC20") and set(vocabulary.names) <= set(_CLASSES.split()):
        names = _CLASSES.split()  # a sample of VOC itself may lack some of its classes
    else:
        names = []
        for file in sorted(others):
            with suppress(ValueError):  # a broken file outside the split should not stop it
                names += [name for name, _ in _objects(_parse(file), file)]
    for name in names:
        vocabulary[name]
    return triples


def _parse(file: Path) -> ElementTree.Element:
    try:
        annotation = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{file.name} is not valid XML: {error}") from error
    if annotation.tag != "annotation":
        raise ValueError(f"{file.name} is not a VOC annotation: it has no <annotation>")
    return annotation


def _objects(annotation: ElementTree.Element, file: Path) -> Iterator[tuple[str, int]]:
    for item in annotation.findall("object"):  # not iter(): a person's parts have names too
        if not name_key(name := item.findtext("name", "")):
            raise ValueError(f"{file.name} has an <object> without a <name>")
        difficult = item.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        yield name, UNSURE if difficult else POSITIVE
