import json
import pickle

import numpy as np
import openpyxl
import pytest

from mlic_fast import LabelSet, read_labels
from mlic_fast.data.readers.common import NoSplits
from tests.data.common import make_images, notes_of

NAMES = ["Training", "valid", "test", "train"]
SPLITS = {"a": "train", "b": "val", "c": "test", "d": "train"}


def table(*splits, header="split"):
    rows = (f'{image}.jpg,x{image},"{split}"' for image, split in zip("abcd", splits, strict=False))
    return "\n".join([f"image,labels,{header}", *rows])


def splits_of(data):
    return {path.stem: split for path, split in zip(data.paths, data.splits, strict=True)}


def put(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def as_table(root):
    return put(root, {"labels.csv": table(*NAMES)})


def as_records(root):
    rows = zip("abcd", NAMES, strict=True)
    records = [{"image": f"{i}.jpg", "labels": [f"x{i}"], "split": split} for i, split in rows]
    return put(root, {"labels.json": json.dumps(records)})


def as_cvat(root):
    image = '<image name="{0}.jpg" subset="{1}"><tag label="x{0}"/></image>'.format
    images = "".join(map(image, "abcd", NAMES))
    return put(root, {"annotations.xml": f"<annotations>{images}</annotations>"})


FOLDERS = {"a": "train2017", "b": "valid", "c": "Test", "d": "train2017"}


def as_folders(root):
    make_images(root, *(f"{folder}/{image}.jpg" for image, folder in FOLDERS.items()))
    return put(root, {f"{folder}/{image}.txt": f"x{image}" for image, folder in FOLDERS.items()})


def as_yolo(root):
    make_images(root / "images", *(f"{folder}/{image}.jpg" for image, folder in FOLDERS.items()))
    boxes = {f"labels/{FOLDERS[i]}/{i}.txt": f"{n} .5 .5 .1 .1" for n, i in enumerate("abcd")}
    return put(root, boxes | {"classes.txt": "xa\nxb\nxc\nxd"})


def as_voc(root, **changed):
    lists = {"trainval": "abd", "train": "ad", "val": "b", "test": "c"} | changed
    xml = "<annotation><object><name>x{}</name></object></annotation>".format
    put(root, {f"Annotations/{image}.xml": xml(image) for image in "abcd"})
    return put(root, {f"ImageSets/Main/{k}.txt": "\n".join(v) for k, v in lists.items() if v})


def as_hvecs(root):
    put(root, {"esp_dictionary.txt": "xa\nxb\nxc\nxd"})
    for split, images in {"train": "ad", "val": "b", "test": "c"}.items():
        put(root, {f"esp_{split}_list.txt": "\n".join(images)})
        rows = [[4, *(image == label for label in "abcd")] for image in images]
        np.array(rows, dtype="<u2").tofile(root / f"esp_{split}_annot.hvecs")
    return root


def as_sheets(root):
    book = openpyxl.Workbook()
    for split, images in {"Train": "ad", "Val": "b", "Test": "c"}.items():
        sheet = book.create_sheet(split)
        for row in [["image", "labels"], *([f"{image}.jpg", f"x{image}"] for image in images)]:
            sheet.append(row)
    book.save(root / "labels.xlsx")
    return root


def as_coco(root):
    for split, images in {"train": "ad", "val": "b", "test": "c"}.items():
        document = {
            "images": [{"id": image, "file_name": f"{image}.jpg"} for image in images],
            "categories": [{"id": label, "name": f"x{label}"} for label in "abcd"],
            "annotations": [{"image_id": image, "category_id": image} for image in images],
        }
        put(root, {f"instances_{split}2017.json": json.dumps(document)})
    return root


WHOLE = [as_table, as_records, as_cvat, as_folders, as_yolo]


@pytest.mark.parametrize("form", WHOLE)
def test_each_image_knows_its_split(tmp_path, form):
    data = read_labels(form(tmp_path))
    assert splits_of(data) == SPLITS
    assert data.open_splits.tolist() == data.splits.tolist() and data.unread_test() is None
    assert "It has the splits 'train', 'val', 'test'." in data.notes


@pytest.mark.parametrize("form", [*WHOLE, as_voc, as_hvecs, as_sheets, as_coco])
@pytest.mark.parametrize("choice", ["train", "test", "train,val", "val, train", "val,test,val,"])
def test_a_choice_of_splits_is_read_from_any_form(tmp_path, form, choice):
    data = read_labels(form(tmp_path), split=choice)
    wanted = {image: split for image, split in SPLITS.items() if split in choice}
    assert splits_of(data) == wanted and len(data) == len(wanted)
    assert not data.open_splits.any() and data.unread_test() is None
    assert not data.unknown_counts.any()
    own = [[data.names[at] for at in row.nonzero()] for row in data.targets]
    assert own == [[f"x{path.stem}"] for path in data.paths]


@pytest.mark.parametrize("form", WHOLE)
def test_a_list_of_splits_keeps_the_rows_of_features(tmp_path, form):
    whole, listed = read_labels(form(tmp_path)), read_labels(tmp_path, split="val,train,test")
    assert listed.paths == whole.paths
    assert listed.feature_rows(4).tolist() == whole.feature_rows(4).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("form", [as_table, as_records, as_cvat])
def test_some_splits_of_a_file_have_their_rows_in_it(tmp_path, form):
    data = read_labels(form(tmp_path), split="test,train,training")
    assert data.feature_rows(4).tolist() == [0, 2, 3]
    assert "Never positive: 'xb'." in data.notes and notes_of(data).count("Never positive") == 1


def test_a_list_of_splits_is_checked(read):
    assert splits_of(read(table("x,y", "x", "y"), split="x,y")) == {"a": "x,y"}
    with pytest.raises(ValueError, match="no split 'test'"):
        read(table("train", "val"), split="train,test")
    with pytest.raises(ValueError, match="no split ','"):
        read(table("train", "val"), split=",")
    with pytest.raises(ValueError) as caught:
        read("image,labels / a.jpg,cat", split="train,val")
    assert isinstance(caught.value.__cause__, NoSplits)


def test_splits_and_groups_follow_their_images(read):
    text = "image,labels,split,patient id / a.jpg,x,train,p / b.jpg,x|y,val, / c.jpg,x,test,q"
    data = read(text) + read(text, split="test") + LabelSet.from_lists(["e"], [["x"]], groups=[7])
    data = data.subset([4, 3, 2, 1]).without_rare(2).aligned(["x", "z"]).renumbered()
    data = pickle.loads(pickle.dumps(data))
    assert data.splits.tolist() == ["", "test", "test", "val"]
    assert data.open_splits.tolist() == ["", "", "test", "val"]
    assert data.groups.tolist() == ["7", "q", "q", ""]


@pytest.mark.parametrize(
    "name",
    [
        "fold1",
        "unassigned",
        "trainval",
        "train+val",
        "test2",
        "testA",
        "test-dev",
        "text",
        "eval",
        "dev",
        "rest",
        "rain",
        "2",
    ],
)
def test_another_name_is_a_split_of_its_own(read, name):
    assert read(table("train", name)).splits.tolist() == ["train", name]
    assert splits_of(read(table("train", name, "test"), split=name)) == {"b": name}


def test_a_year_narrows_the_choice(read):
    text = table("train2014", "train2017", "Testing", "validate")
    assert splits_of(read(text, split="training")) == {"a": "train", "b": "train"}
    assert splits_of(read(text, split="train2017")) == {"b": "train"}


@pytest.mark.parametrize("header", ["split", "subset", "ml_use"])
@pytest.mark.parametrize("split", [None, "train", "train,test"])
@pytest.mark.parametrize(
    "cell", ["", "NaN", "train.", "trian", "tset", "val,", "vall", "traning", "tesr", "valdiation"]
)
def test_a_blank_or_a_slip_is_refused_by_row(read, header, split, cell):
    with pytest.raises(ValueError, match=f"row 3, column '{header}': .*(slip|names no split)"):
        read(table("train", cell, "test", header=header), split=split)


def test_a_slip_in_cvat_is_refused_and_its_default_is_no_split(tmp_path):
    text = (file := as_cvat(tmp_path) / "annotations.xml").read_text()
    file.write_text(text.replace("valid", "default"))
    assert splits_of(read_labels(file)) == SPLITS | {"b": ""}
    file.write_text(text.replace("valid", "vaild"))
    with pytest.raises(ValueError, match=r"'vaild' of 'b.jpg' looks like a slip for .*'val'"):
        read_labels(file)


@pytest.mark.parametrize("cell", ["", "NaN"])
def test_an_empty_column_is_no_split(read, cell):
    assert read(table(cell, cell)).splits.tolist() == ["", ""]
    assert read(f"image,x,split,y / a.jpg,1,{cell},0 / b.jpg,0,{cell},1").names == ["x", "y"]


def test_a_column_that_only_says_where_an_image_is_from_may_have_gaps(read):
    assert read(table("NIH", "", "nih", header="dataset")).splits.tolist() == ["NIH", "", "NIH"]


def test_an_image_in_two_splits_is_refused(read):
    text = "image,label,split / a.jpg,x,train / b.jpg,x,test / a.jpg,y,"
    assert read(text + "Training").splits.tolist() == ["train", "test"]
    with pytest.raises(ValueError, match=r"row 4, .*'test' differs from 'train', .*row 2 .*a.jpg"):
        read(text + "test", split="train")


def test_a_table_in_the_folder_train_can_hold_rows_out(tmp_path):
    contents = {
        "train/l.csv": table("train", "val"),
        "test/l.csv": "image,tags,split\nc.jpg,x,train",
    }
    assert splits_of(read_labels(put(tmp_path, contents))) == {
        "a": "train",
        "b": "val",
        "c": "test",
    }


@pytest.mark.parametrize(
    ("lists", "b"),
    [
        ({}, "val"),
        ({"val": ""}, "train"),
        ({"train": "a"}, "train"),
        ({"train": "abd"}, "train"),
        ({"train": "", "val": "abd"}, "train"),
    ],
)
def test_trainval_is_divided_by_lists_that_cover_it(tmp_path, lists, b):
    assert splits_of(read_labels(as_voc(tmp_path, **lists))) == {"a": "train", "b": b, "d": "train"}


@pytest.mark.parametrize("form", [as_voc, as_hvecs])
def test_a_test_split_in_other_files_is_read_on_demand(tmp_path, form, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path, {"names.csv": "xa,ant\nxc,cat"})
    (image,) = make_images(tmp_path / "pictures", "c.jpg")
    form(tmp_path / "one"), form(tmp_path / "two")
    one, two = (read_labels(f, images="pictures", names="names.csv") for f in ("one", "two"))
    monkeypatch.chdir(tmp_path / "one")
    test = pickle.loads(pickle.dumps(one.subset([0]) + one.subset([1]))).unread_test()
    assert (test.paths, test.splits.tolist()) == ([image], ["test"])
    assert test.aligned(["ant", "cat"]).targets.tolist() == [[0, 1]]
    assert len((one + two).unread_test()) == 2


def test_a_test_split_that_is_absent_unlabelled_or_broken(tmp_path):
    assert read_labels(as_voc(tmp_path, test="")).unread_test() is None
    data = read_labels(as_voc(tmp_path, test="e"))
    with pytest.raises(ValueError, match=r"Annotations/e\.xml"):
        data.unread_test()
    put(tmp_path, {"ImageSets/Main/xa_test.txt": "e 0"})
    assert data.unread_test() is None


def test_the_file_of_a_test_split_asks_for_it(tmp_path):
    data = read_labels(as_hvecs(tmp_path) / "esp_test_annot.hvecs")
    assert (data.splits.tolist(), data.open_splits.tolist()) == (["test"], [""])
    assert data.unread_test() is None
