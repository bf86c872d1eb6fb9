"""VOC, COCO, and IAPR TC-12 and ESP Game."""

import json
import shutil

import numpy as np
import pytest

from mlic_fast import UNKNOWN, read_labels
from tests.data.common import PETS, labels_of, make_images, notes_of

OBJECTS = {
    "000001": [("cat", 0), ("cat", 1), ("dog", 1)],
    "000002": [("dog", 0)],
    "000003": [],
    "000004": [("cat", 0)],
}
SPLITS = {"trainval": ["000001", "000002", "000003"], "test": ["000004"]}
TRAINVAL = {"000001.jpg": {"cat", "dog?"}, "000002.jpg": {"dog"}, "000003.jpg": set()}


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2007"
    make_images(root / "JPEGImages", *(f"{image}.jpg" for image in OBJECTS))
    (main := root / "ImageSets/Main").mkdir(parents=True)
    (root / "Annotations").mkdir()
    for image, objects in OBJECTS.items():
        items = "".join(
            f"<object><part><name>head</name></part><name>{name}</name>"
            f"<difficult>{difficult}</difficult></object>"
            for name, difficult in objects
        )
        (root / f"Annotations/{image}.xml").write_text(f"<annotation>{items}</annotation>")
    for split, images in SPLITS.items():
        (main / f"{split}.txt").write_text("\r\n".join(images))
        for name in ("cat", "dog"):
            values = [max([1 - d for n, d in OBJECTS[i] if n == name], default=-1) for i in images]
            lines = (f"{image} {value:2}\n" for image, value in zip(images, values, strict=True))
            (main / f"{name}_{split}.txt").write_text("".join(lines))
    return root


def remove_class_lists(root):
    for file in root.glob("ImageSets/Main/*_*.txt"):
        file.unlink()


def test_voc_is_found_from_any_level(voc):
    for folder in (voc, voc.parent, voc.parent.parent):
        data = read_labels(folder)
        assert labels_of(data) == TRAINVAL
        assert data.paths[0] == voc / "JPEGImages/000001.jpg"
    assert labels_of(read_labels(voc, split="test")) == {"000004.jpg": {"cat"}}


def test_voc_xml_gives_what_the_class_lists_give(voc):
    remove_class_lists(voc)
    assert labels_of(read_labels(voc, split="trainval")) == TRAINVAL
    shutil.rmtree(voc / "ImageSets")
    assert labels_of(read_labels(voc)) == TRAINVAL | {"000004.jpg": {"cat"}}


def test_voc_splits_from_xml_share_their_labels(voc):
    from_lists = read_labels(voc, split="test")
    remove_class_lists(voc)
    from_xml = read_labels(voc, split="test")
    assert (from_xml.names, from_xml.targets.tolist()) == (from_lists.names, [[1, 0]])


def test_voc_faults_are_named(voc):
    with pytest.raises(ValueError, match="no split 'val'; --split can be 'test', 'trainval'"):
        read_labels(voc, split="val")
    cats = voc / "ImageSets/Main/cat_trainval.txt"
    with pytest.raises(ValueError, match="give its folder"):
        read_labels(cats)
    for text, message in (("000001 1\n000002 2", ", line 2"), ("000001 1", " has no line for 2")):
        cats.write_text(text)
        with pytest.raises(ValueError, match=f"cat_trainval.txt{message}"):
            read_labels(voc)
    remove_class_lists(voc)
    (voc / "Annotations/000002.xml").write_text("<annotation>")
    with pytest.raises(ValueError, match=r"000002.xml is not valid XML"):
        read_labels(voc)
    shutil.copytree(voc, voc.with_name("VOC2012"))
    with pytest.raises(ValueError, match=r"several label sets .'VOC2007', 'VOC2012'"):
        read_labels(voc.parent)


def coco():
    pairs = [(9, 3), (9, 18), (9, 18), (4, "18"), (30, 90), (30.0, 3), (77, 3)]
    return {
        "images": [{"id": i, "file_name": n} for i, n in zip((9, 4, 5, 30), PETS, strict=True)],
        "categories": [{"id": i, "name": n} for i, n in ((18, "dog"), (3, "cat"), (90, "bird"))],
        "annotations": [{"image_id": i, "category_id": c, "bbox": [0] * 4} for i, c in pairs],
    }


def test_coco_gives_all_listed_images_and_labels_by_name(read, tmp_path):
    images = make_images(tmp_path / "val2017", *PETS)
    make_images(tmp_path / "val2017", "unlisted.jpg")
    make_images(tmp_path / "train2017", *PETS)
    data = read(json.dumps(coco()), "annotations/instances_val2017.json")
    assert (data.names, labels_of(data), data.paths) == (["bird", "cat", "dog"], PETS, images)
    assert "Left out 1 annotation of images that are not listed: ids '77'" in notes_of(data)
    assert read_labels(tmp_path, split="val").paths == images


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"categories"', '"classes"', "no list of 'categories'"),
        ('"category_id": 90', '"category_id": 91', r"annotations\[4\] has category_id 91"),
        ('"id": 4,', '"id": 9,', r"images\[1\] has id 9"),
        ('"file_name"', '"name"', r"images\[0\] has no valid 'file_name'"),
        ("]}", "]", "not valid JSON"),
    ],
)
def test_coco_faults_are_named(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(json.dumps(coco()).replace(old, new), "instances.json")


@pytest.fixture
def iapr(tmp_path):
    (tmp_path / "iaprtc12_dictionary.txt").write_text("sky\r\ncar\r\ntree\r\n")
    for split, images, rows in (
        ("train", "00/25\n01/1000\n", [[3, 1, 0, 1], [3, 0, 1, 0]]),
        ("test", "00/26\n", [[3, 0, 0, 1]]),
    ):
        (tmp_path / f"iaprtc12_{split}_list.txt").write_text(images)
        np.array(rows, dtype="<u2").tofile(tmp_path / f"iaprtc12_{split}_annot.hvecs")
    return tmp_path


def test_hvecs_are_read_from_the_folder_or_any_file(iapr):
    images = make_images(iapr / "images", "00/25.jpg", "01/1000.jpg")
    for name in ("", "iaprtc12_dictionary.txt", "iaprtc12_train_list.txt"):
        data = read_labels(iapr / name)
        assert (data.names, data.paths) == (["sky", "car", "tree"], images)
        assert data.targets.tolist() == [[1, 0, 1], [0, 1, 0]]
    assert data.aligned(["car", "boat"]).targets.tolist() == [[0, UNKNOWN], [1, UNKNOWN]]
    assert read_labels(iapr, split="test").targets.tolist() == [[0, 0, 1]]
    assert read_labels(iapr / "iaprtc12_test_annot.hvecs").targets.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("values", [[3, 0, 0], [2, 0, 0, 1], []])
def test_hvecs_of_another_size_are_refused(iapr, values):
    np.array(values, dtype="<u2").tofile(iapr / "iaprtc12_test_annot.hvecs")
    with pytest.raises(ValueError, match=r"test_annot.hvecs does not hold 1 rows of 3 values"):
        read_labels(iapr, split="test")


@pytest.mark.parametrize("short", ["cat", "dog"])
def test_a_short_class_list_is_refused_wherever_it_comes(tmp_path, short):
    (lists := tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name in ("cat", "dog"):
        (lists / f"{name}_train.txt").write_text("a 1\n" + ("" if name == short else "b -1\n"))
    with pytest.raises(ValueError, match=f"{short}_train.txt has no line for 1 image"):
        read_labels(tmp_path)
