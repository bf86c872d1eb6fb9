"""YOLO: a text file of boxes for each image, whose labels are the classes of its boxes."""

import os
import re
from itertools import islice
from pathlib import Path

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers import common, name_files
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.split_names import split_word

_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_BOX = re.compile(rf"(\d{{1,9}})(?:\.0*)?(?:e\+00)?(?:\s+{_NUMBER}){{4,}}")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "darknet.labels", "_darknet.labels")


def find(path: Path, split: str | None) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() in name_files.YAML else []
    return [path] if trees_in(path) or _has_boxes_beside_images(path) else []


def read(path: Path, options: Options) -> LabelSet:
    path = path.absolute()
    root = path if path.is_dir() else _root_of(path, options.encoding)
    if not (trees := trees_in(root) or ([(root, root)] if _has_boxes_beside_images(root) else [])):
        raise ValueError("expected the folders images and labels beside it, or in each split's")
    pairs = [  # each image from the root, and its file of boxes
        (image, os.path.splitext(str(labels) + image[len(str(images)) :])[0] + ".txt")  # noqa: PTH122
        for images, labels in trees
        for image in sorted(filter(is_image_name, files_under(images)))
    ]
    start = len(os.path.join(root, ""))  # noqa: PTH118 (keeps the last slash)
    notes = ["Read as YOLO."]
    if bare := _unlabelled_splits(trees):
        pairs = [pair for pair in pairs if _split_of(pair[0][start:]) not in bare]
        notes.append(f"Left out {listing(bare)}, with no folder of boxes, as unlabelled.")
    folder_of = {image[start:]: _split_of(image[start:]) for image, _ in pairs}
    split_of = {folder: split_word(folder) or folder for folder in set(folder_of.values())}
    splits = {image: split_of[folder] for image, folder in folder_of.items()}
    if options.split is not None:
        wanted = common.chosen_split(options.split, split_of.keys() - {""})
        pairs = [pair for pair in pairs if folder_of[pair[0][start:]] == wanted]

    source, names = _names(path, [labels for _, labels in trees], options)
    labelled, absent = [], 0
    for image, file in pairs:
        try:
            classes = _classes(Path(file), names, options.encoding)
        except FileNotFoundError:
            classes, absent = [], absent + 1
        labelled.append((image[start:], classes))
    notes.append(f"The names are from {source}." if source else "The labels are class numbers.")
    if absent:
        notes.append(f"{counted(absent, 'image')} had no file of boxes, and so no labels.")
    known, unnamed = names.values() if names else (), UNKNOWN if names else 0
    return common.from_pairs(
        root, labelled, notes, options, names=known, unnamed=unnamed, own=True, splits=splits
    )


def _root_of(file: Path, encoding: str) -> Path:
    """The folder that the YAML file names, if it is here, and else the file's own."""
    keys = name_files.yaml_keys(file, encoding)
    base, train = (Path(v if isinstance(v := keys.get(k), str) else "") for k in ("path", "train"))
    above = [part for part in train.parts[:1] if part not in ("..", "/") and not split_word(part)]
    places = (file.parent.joinpath(b, *a) for b in (base, base.name, "") for a in (above, ()))
    return next((place for place in places if trees_in(place)), file.parent)


def _unlabelled_splits(trees: list[tuple[Path, Path]]) -> list[str]:
    return [
        folder.name
        for images, labels in trees
        for folder in common.subfolders(images)
        if split_word(folder.name) and not (labels / folder.name).is_dir()
    ]


def trees_in(root: Path) -> list[tuple[Path, Path]]:
    """Each folder of images, with that of their boxes. Such a root has splits of its own."""
    for bases in ([root], common.subfolders(root)):
        if any((base / "images").is_dir() and (base / "labels").is_dir() for base in bases):
            return [(b / "images", b / "labels") for b in bases if (b / "labels").is_dir()]
    return []


def _has_boxes_beside_images(root: Path) -> bool:
    texts = (Path(name) for name in files_under(root) if name.endswith(".txt"))
    starts = (file.read_bytes()[:4096].partition(b"\n")[0] for file in islice(texts, 20))
    return any(_BOX.fullmatch(start.decode("ascii", "ignore").strip()) for start in starts)


def _split_of(image: str) -> str:
    """Both ``images/val/a.jpg`` and ``val/images/a.jpg`` are in val."""
    return next((part for part in image.split("/")[:-1] if part != "images"), "")


def _names(
    path: Path, label_folders: list[Path], options: Options
) -> tuple[Path | None, dict[str, str]]:
    """The file that names the classes, and each class number's name."""
    root = path if path.is_dir() else path.parent
    files = [path]
    if path.is_dir():
        folders = [root, *label_folders, *common.subfolders(label_folders[0])]
        folders += [root.parent] if split_word(root.name) else []
        files = [f for folder in folders for f in common.visible_files(folder, *name_files.YAML)]
        files += [f for folder in folders for n in _NAME_FILES if (f := folder / n).is_file()]
    if options.names is not None:  # read_labels puts those on the numbers
        files = []
    found = {file: n for file in files if (n := name_files.numbered(file, options.encoding))}
    if len({tuple(names.items()) for names in found.values()}) > 1:
        choices = listing(map(str, found))
        raise ValueError(f"{choices} name the classes differently; choose one with --names")
    return next(iter(found.items()), (None, {}))


def _classes(file: Path, names: dict[str, str], encoding: str) -> list[str]:
    classes = []
    for number, line in common.read_lines(file, encoding):
        if not (box := _BOX.fullmatch(line)):
            raise ValueError(f"{file}, line {number}: {listing([line])} is not a class and a box")
        if names and str(int(box[1])) not in names:
            raise ValueError(f"{file}, line {number}: class {box[1]} has no name; see --names")
        classes.append(names.get(key := str(int(box[1])), key))
    return classes
