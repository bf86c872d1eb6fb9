"""A YOLO data set's YAML file decides its splits, as it does for Ultralytics' own loader."""

import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from mlic_fast import read_labels
from tests.data.common import labels_of, notes_of
from tests.data.test_forms import BOX, files

FOLDERS = {"train2007": "ab", "val2007": "c", "test2007": "de", "rejected": "f"}
# Each form: the YAML file's place, its keys, and the images of each split.
FORMS = {
    "folders": (
        "set",
        "train: images/train2007\nval: images/test2007",
        {"train": "ab", "val": "de"},
    ),
    "lists of folders": (
        "set",
        "train: [images/train2007, images/val2007]\nval: [images/test2007]\ntest: images/rejected",
        {"train": "abc", "val": "de", "test": "f"},
    ),
    "list files": ("set", "train: near.txt\nval: far.txt\ntest:", {"train": "ad", "val": "be"}),
    "both": (
        "set",
        "train: [near.txt, images/val2007]\nvalidation: far.txt",
        {"train": "acd", "val": "be"},
    ),
    "a relative path": (
        ".",
        "path: set\ntrain: near.txt\nval: far.txt",
        {"train": "ad", "val": "be"},
    ),
    "an absolute path": (
        "elsewhere",
        "path: {root}/set\ntrain: images/val2007\nval: images/rejected",
        {"train": "c", "val": "f"},
    ),
    "Roboflow's step up": (
        "set",
        "train: ../images/val2007\nval: ../images/rejected",
        {"train": "c", "val": "f"},
    ),
    "one folder twice": (
        "set",
        "train: images/val2007\nval: images/val2007",
        {"train": "c", "val": "c"},
    ),
}
LOADER = """
import json, sys, types
from ultralytics.data import base, utils
utils.check_font = lambda *_: None  # it would download one
found = {}
for file in sys.argv[1:]:
    data, me = utils.check_det_dataset(file, False), types.SimpleNamespace(prefix="", fraction=1.0)
    splits = (split for split in ("train", "val", "test") if data.get(split))
    found[file] = {split: base.BaseDataset.get_img_files(me, data[split]) for split in splits}
print(json.dumps(found))
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, names in FOLDERS.items():
        for name in names:
            boxes = {f"labels/{folder}/{name}.txt": f"{ord(name) % 2}{BOX}"}
            files(tmp_path / "set", {f"images/{folder}/{name}.jpg": None} | boxes)
    near = "\ufeff./images/train2007/a.jpg\r\n./images/test2007/d.jpg\r\n"
    far = f"{tmp_path}/set/images/train2007/b.jpg\nset/images/test2007/e.jpg\n"
    return files(tmp_path, {"set/near.txt": near, "set/far.txt": far})


def written(root, form, name="data"):
    place, keys, _ = FORMS[form]
    text = f"{keys.format(root=root)}\nnames: [cat, dog]"
    return files(root / place, {f"{name}.yaml": text}) / f"{name}.yaml"


def stems(data):
    return "".join(sorted(path.stem for path in data.paths))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_yaml_file(root, form):
    file, expected = written(root, form), FORMS[form][2]
    for source in (file, *[file.parent] * (file.parent.name == "set")):
        assert {split: stems(read_labels(source, split=split)) for split in expected} == expected
    whole = read_labels(file)
    assert stems(whole) == "".join(sorted(set("".join(expected.values()))))
    assert stems(whole.subset(whole.splits == "train")) == expected["train"]
    assert all(own == {["cat", "dog"][ord(name[0]) % 2]} for name, own in labels_of(whole).items())


@pytest.mark.slow
def test_ultralytics_gives_the_same_images(root):
    yamls = [written(root, form, str(at)) for at, form in enumerate(FORMS)]
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(root)}
    out = subprocess.check_output([sys.executable, "-c", LOADER, *yamls], env=os.environ | offline)
    found = json.loads(out.splitlines()[-1])
    assert len(found) == len(FORMS)
    for file, splits in found.items():
        for split, images in splits.items():
            assert set(read_labels(file, split=split).paths) == {Path(i).resolve() for i in images}


def test_the_paths_of_another_machine_are_found_by_their_tails(root):
    keys = "path: /content/ds\ntrain: C:\\ds\\images\\val2007\nval: moved.txt\ntest: images/gone"
    files(root / "set", {"data.yaml": keys, "moved.txt": "/content/ds/images/rejected/f.jpg"})
    data = read_labels(root / "set")
    assert data.splits.tolist() == ["val", "train"] and all(map(Path.is_file, data.paths))
    assert stems(data) == "cf" and "Left out 'test'" in notes_of(data)


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("train: [images/val2007, images/gone]", "lists 'images/gone'"),
        ("train: nowhere\nval: gone", "--images"),
        ("train: a/images/val2007\nval: b/images/val2007", "would both be"),
        ("train: near.txt\nval: ../holdout/images/train2007", "would both be"),
        ("train: {a: b}", "must be a folder"),
    ],
)
def test_what_cannot_be_read_with_certainty(root, keys, fault):
    with pytest.raises(ValueError, match=fault):
        read_labels(files(root / "set", {"data.yaml": keys}))


def test_other_yaml_files_in_the_folder_are_passed_over(root):
    written(root, "folders")
    files(root / "set", {"args.yaml": "val: true", "config.yaml": "train: {epochs: 3}"})
    assert stems(read_labels(root / "set", split="val")) == "de"


def test_two_data_sets_that_fit_one_path_are_refused(root):
    files(root / "other", {"set/images/val2007/z.jpg": None, "d.yaml": "path: set\nval: images"})
    with pytest.raises(ValueError, match=r"either of.*--images"):
        read_labels(root / "other/d.yaml")
    assert len(read_labels(root / "other/d.yaml", images=root / "set")) == 6


def test_a_split_with_no_file_of_boxes_is_unlabelled(root):
    (root / "set/labels/rejected/f.txt").unlink()
    data = read_labels(file := written(root, "lists of folders"))
    assert stems(data) == "abcde" and "Left out 'test'" in notes_of(data)
    with pytest.raises(ValueError, match="unlabelled"):
        read_labels(file, split="test")


def test_boxes_whose_names_are_spelled_anew_are_matched_and_others_are_named(tmp_path):
    boxes = [unicodedata.normalize("NFD", "café"), "IMG%201", "lost"]
    files(tmp_path, {f"labels/{name}.txt": f"0{BOX}" for name in boxes})
    data = read_labels(files(tmp_path, {"images/café.jpg": None, "images/IMG 1.jpg": None}))
    assert data.targets.tolist() == [[1], [1]] and "'lost.txt'" in notes_of(data)
