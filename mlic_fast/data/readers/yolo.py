"""YOLO: a text file of boxes for each image, whose labels are the classes of its boxes."""

import os
from dataclasses import replace
from pathlib import Path

from mlic_fast._labels import UNKNOWN
from mlic_fast._system import slashed
from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers import common, name_files, yolo_yaml
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.split_names import split_word
from mlic_fast.data.readers.yolo_boxes import (
    NAME_FILES,
    BoxFiles,
    classes_in,
    has_boxes_beside_images,
)


def find(path: Path, options: Options) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() in name_files.YAML else []
    if trees_in(path) or has_boxes_beside_images(path):
        files = common.visible_files(path, *name_files.YAML)
        keys = {file: name_files.yaml_keys(file, options.encoding) for file in files}
        files = [file for file in files if keys[file].keys() & {"names", "nc"}] or files
        return [file for file in files if _entries(file, options)] or [path]
    return []


def read(path: Path, options: Options) -> LabelSet:
    path, notes = path.absolute(), ["Read as YOLO."]
    if path.is_file() and (entries := _entries(path, options)):
        base = name_files.yaml_keys(path, options.encoding).get("path")
        listed = yolo_yaml.listed_images(path, base, entries, options)
        notes = [f"Read as YOLO, with the splits that {path.name} lists."]
        if absent := [split for split, images in listed.items() if not images]:
            notes.append(f"Left out {listing(absent)}, with no images at the place that it names.")
        splits = {split: images for split, images in listed.items() if images}
    else:
        splits = _by_folders(path if path.is_dir() else _root_of(path, options))
    if options.split is not None:
        wanted = common.chosen_split(options.split, splits.keys() - {""})
        splits = {wanted: splits[wanted]}

    boxes = BoxFiles()
    bare = [split for split, images in splits.items() if not any(map(boxes.of, images))]
    if bare == list(splits):
        raise ValueError("none of its images has a file of boxes, so they are unlabelled")
    if bare:
        notes.append(f"Left out {listing(bare)}, with no file of boxes, as unlabelled.")
    split_of: dict[str, str] = {}
    for split, images in splits.items():  # train comes first
        before = len(split_of)
        for image in () if split in bare else images:
            split_of.setdefault(image, split_word(split) or split)
        if split not in bare and (shared := len(images) - len(split_of) + before):
            notes.append(
                f"Left {counted(shared, 'image')} out of {split}, as an earlier split has them."
            )

    files = {image: boxes.of(image) for image in sorted(split_of)}
    source, names = _names(path, [Path(f).parent for f in files.values() if f][:1], options)
    notes.append(f"The names are from {source}." if source else "The labels are class numbers.")
    if count := list(files.values()).count(None):
        notes.append(f"{counted(count, 'image')} had no file of boxes, and so no labels.")
    if strays := [Path(file).name for file in boxes.strays]:
        notes.append(
            f"No image matches {counted(len(strays), 'file')} of boxes: {listing(strays)}."
        )
    root = Path(os.path.commonpath({image.rpartition("/")[0] for image in files}))
    start = slashed(os.path.join(root, ""))  # noqa: PTH118 (keeps the last slash)
    pairs = (
        (image.removeprefix(start), classes_in(file, names, options.encoding) if file else [])
        for image, file in files.items()
    )
    return common.from_pairs(
        root,
        pairs,
        notes,
        replace(options, images=None),
        names=names.values(),
        unnamed=UNKNOWN if names else 0,
        own=True,
        splits={image.removeprefix(start): split for image, split in split_of.items()},
    )


def has_own_splits(root: Path, options: Options) -> bool:
    """Whether its folders such as train are parts of one data set, and no data sets each."""
    has_yaml = bool(common.visible_files(root, *name_files.YAML))
    return bool(trees_in(root)) or (has_yaml and any(map(Path.is_file, find(root, options))))


def trees_in(root: Path) -> list[Path]:
    """Each folder of images that has one of boxes beside it."""
    for bases in ([root], common.subfolders(root)):
        if any((base / "images").is_dir() and (base / "labels").is_dir() for base in bases):
            return [base / "images" for base in bases if (base / "labels").is_dir()]
    return []


def _entries(file: Path, options: Options) -> yolo_yaml.Entries:
    return yolo_yaml.entries_of(name_files.yaml_keys(file, options.encoding))


def _root_of(file: Path, options: Options) -> Path:
    """For a YAML file that lists no splits: the folder that it names, or else its own."""
    base = name_files.yaml_keys(file, options.encoding).get("path")
    base = Path(base if isinstance(base, str) else "")
    return next(filter(trees_in, (file.parent / base, file.parent / base.name)), file.parent)


def _by_folders(root: Path) -> dict[str, list[str]]:
    """Both ``images/val/a.jpg`` and ``val/images/a.jpg`` are in val."""
    if not (trees := trees_in(root) or ([root] if has_boxes_beside_images(root) else [])):
        raise ValueError("expected the folders images and labels beside it, or in each split's")
    splits: dict[str, list[str]] = {}
    start = len(os.path.join(root, ""))  # noqa: PTH118 (keeps the last slash)
    for image in (name for tree in trees for name in filter(is_image_name, files_under(tree))):
        folders = (part for part in image[start:].split("/")[:-1] if part != "images")
        splits.setdefault(next(folders, ""), []).append(image)
    return dict(sorted(splits.items()))


def _names(path: Path, near: list[Path], options: Options) -> tuple[Path | None, dict[str, str]]:
    """The file that names the classes, and each class number's name."""
    if options.names is not None:  # read_labels puts those on the numbers
        return None, {}
    if path.is_file() and (names := name_files.numbered(path, options.encoding)):
        return path, names
    root = path if path.is_dir() else path.parent
    labels = [tree.with_name("labels") for tree in trees_in(root)]
    folders = [root, *labels, *(f for tree in labels[:1] for f in common.subfolders(tree)), *near]
    folders += [root.parent] if split_word(root.name) else []
    files = [f for folder in folders for f in common.visible_files(folder, *name_files.YAML)]
    files = files if path.is_dir() else []
    files += [f for folder in folders for n in NAME_FILES if (f := folder / n).is_file()]
    found = {file: n for file in files if (n := name_files.numbered(file, options.encoding))}
    if len({tuple(names.items()) for names in found.values()}) > 1:
        choices = listing(map(str, found))
        raise ValueError(f"{choices} name the classes differently; choose one with --names")
    return next(iter(found.items()), (None, {}))
