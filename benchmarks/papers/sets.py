"""The data sets, from one folder. docs/papers.md says what it holds."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import mlic_fast as mf
from benchmarks.small_sets.measures import commonest
from mlic_fast._files import staged

VOC, COCO, WORDS, CROPS = "VOC", "COCO", "words", "crops"
_SOURCES = {VOC: "VOC2007", COCO: "coco/labels.csv", WORDS: "words/labels.csv", CROPS: "VOC2007"}
_COCO_TEST_IMAGES, _WORDS = 1500, 291
_CROPS_A_CLASS = {"trainval": 100, "test": 50}
_SMALLEST_CROP = 48

Pair = tuple[mf.LabelSet, mf.LabelSet]


@dataclass(frozen=True)
class Sets:
    """They lie in ``folder``. What is made of them is kept in ``work``."""

    folder: Path
    work: Path

    def source(self, name: str) -> Path:
        return self.folder / _SOURCES[name]

    def vectors(self, name: str, kind: str) -> Path:
        """A row for each label, in alphabetical order."""
        return self.folder / f"{name.lower()}_{kind}.npy"

    def pair(self, name: str) -> Pair:
        """The training set and the test set, over the same labels in alphabetical order."""
        return _pair(self, name)


@cache
def _pair(sets: Sets, name: str) -> Pair:
    source = sets.source(name)
    if name == VOC:
        train, test = (mf.read_labels(source, split=split) for split in ("trainval", "test"))
    elif name == CROPS:
        train, test = _crops(source, sets.work / CROPS)
    elif any((whole := mf.read_labels(source)).splits):
        train, test = (mf.read_labels(source, split=split) for split in ("train", "test"))
    else:
        rows = np.random.default_rng(0).permutation(len(whole))
        test, train = (whole.subset(np.sort(part)) for part in np.split(rows, [_COCO_TEST_IMAGES]))
    names = sorted(commonest(train, _WORDS))
    return train.aligned(names), test.aligned(names, absent=0)


def _crops(voc: Path, folder: Path) -> Pair:
    """VOC's boxes that have a pose, labelled with it and with their class, as many of each class.

    A photograph gives one box at most, so none can lie on two sides of a split.
    """
    found = {split: _posed_boxes(voc, split) for split in _CROPS_A_CLASS}
    classes = [
        name
        for name in sorted(found["test"])
        if all(len(found[split].get(name, [])) >= count for split, count in _CROPS_A_CLASS.items())
    ]
    folder.mkdir(parents=True, exist_ok=True)
    sets = []
    for split, count in _CROPS_A_CLASS.items():
        paths, labels = [], []
        for name in classes:
            for photograph, box, pose in found[split][name][:count]:
                if not (path := folder / f"{photograph.stem}.png").exists():
                    with staged(folder, durable=False) as staging:
                        mf.load_image(photograph).crop(box).resize((96, 96)).save(
                            staging / path.name
                        )
                paths.append(path)
                labels.append([name, f"facing {pose.lower()}"])
        sets.append(mf.LabelSet.from_lists(paths, labels))
    return sets[0], sets[1]


def _posed_boxes(voc: Path, split: str) -> dict[str, list[tuple[Path, tuple, str]]]:
    """By class, the first box of each photograph that is clear and large enough."""
    found: dict[str, list[tuple[Path, tuple, str]]] = {}
    for path in mf.read_labels(voc, split=split).paths:
        for thing in ElementTree.parse(voc / "Annotations" / f"{path.stem}.xml").findall("object"):
            box = tuple(
                int(thing.findtext(f"bndbox/{e}", "")) for e in ("xmin", "ymin", "xmax", "ymax")
            )
            pose, side = thing.findtext("pose", ""), min(box[2] - box[0], box[3] - box[1])
            if (
                pose != "Unspecified"
                and thing.findtext("difficult") == "0"
                and side >= _SMALLEST_CROP
            ):
                found.setdefault(thing.findtext("name", ""), []).append((path, box, pose))
                break
    return found
