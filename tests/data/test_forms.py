"""Labels as other tools write them."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mlic_fast as mf
from benchmarks.jobs.forms import FORMS
from mlic_fast import read_labels
from tests.data.common import PETS, labels_of, make_images, notes_of

ODD = {
    "a b.jpg": ["R&D <1>", "Cucumber, gourd"],
    "b.jpg": ["猫", "no"],
    "c.jpg": ['12" vinyl'],
    "d.jpg": ["red wine", "猫"],
}
LISTS = {image: sorted(labels) for image, labels in PETS.items()}


def put(image, path):
    path.write_bytes(image.encode())


def files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name if text is None else text)
    return root


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_label_set(tmp_path, form, monkeypatch):
    source = FORMS[form](tmp_path / "set", ODD, put)
    monkeypatch.chdir(tmp_path / "set")
    for data in map(read_labels, (source, ".")):
        assert labels_of(data) == {image: set(labels) for image, labels in ODD.items()}
        assert data.names == ['12" vinyl', "Cucumber, gourd", "no", "R&D <1>", "red wine", "猫"]
        assert all(path.read_bytes() == path.name.encode() for path in data.paths)


@pytest.mark.parametrize("form", [f for f in FORMS if f not in ("folders", "cvat")])
def test_an_image_with_no_labels_is_kept(tmp_path, form):
    assert labels_of(read_labels(FORMS[form](tmp_path, LISTS, put))) == PETS


def test_an_unknown_file_gets_the_list_of_what_is_read(tmp_path):
    with pytest.raises(ValueError, match=r"parquet.*Label Studio.*CVAT.*YOLO.*\.xmp"):
        read_labels(files(tmp_path, {"labels.pdf": ""}) / "labels.pdf")


BOX = " 0.5 0.5 0.1 0.1\n"


@pytest.mark.parametrize("layout", ["{kind}/{split}/{name}", "{split}/{kind}/{name}"])
@pytest.mark.parametrize(
    ("file", "text", "names"),
    [
        ("data.yaml", "names:\n  0: no\n  1: 007\n  2: unused", ["no", "007"]),
        ("classes.txt", "red wine\r\ndog\r\n", ["red wine", "dog"]),
        ("notes.md", "", ["0", "1"]),
    ],
)
def test_yolo(tmp_path, layout, file, text, names):
    boxes = {"train/a": f"0{BOX}1{BOX}0{BOX}", "train/b": "", "valid/c": f"1 0.1 0.2{BOX}"}
    contents = {file: text, layout.format(kind="images", split="train", name="d.jpg"): None}
    for key, lines in boxes.items():
        split, name = key.split("/")
        contents[layout.format(kind="images", split=split, name=f"{name}.jpg")] = None
        contents[layout.format(kind="labels", split=split, name=f"{name}.txt")] = lines
    expected = {"a.jpg": set(names), "b.jpg": set(), "c.jpg": {names[1]}, "d.jpg": set()}
    assert labels_of(read_labels(files(tmp_path, contents))) == expected
    assert labels_of(read_labels(tmp_path, split="val")) == {"c.jpg": {names[1]}}
    with pytest.raises(ValueError, match="'train', 'valid'"):
        read_labels(tmp_path, split="test")


def test_boxes_beside_their_images_are_no_tags(tmp_path):
    files(tmp_path, {"a.jpg": None, "a.txt": f"1{BOX}", "classes.txt": "cat\ndog"})
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"dog"}}


@pytest.mark.parametrize(("line", "fault"), [(f"2{BOX}", "has no name"), ("cat", "not a class")])
def test_a_bad_box_is_named(tmp_path, line, fault):
    files(tmp_path, {"images/a.jpg": None, "labels/a.txt": f"0{BOX}{line}", "classes.txt": "a\nb"})
    with pytest.raises(ValueError, match=rf"a\.txt, line 2.*{fault}"):
        read_labels(tmp_path)


def test_folders_know_an_image_by_its_content(tmp_path):
    same = "x" * 10_000
    contents = {"bus/1.jpg": same, "train/copy.jpg": same, "train/1.jpg": "y" + same[1:]}
    files(tmp_path, contents | {"loose.jpg": None, "car/.DS_Store": ""})
    (tmp_path / "car/link.jpg").symlink_to(tmp_path / "bus/1.jpg")
    data = read_labels(tmp_path)
    assert data.names == ["bus", "car", "train"] and "1 image outside" in notes_of(data)
    assert data.targets.tolist() == [[1, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize("names", [("images", "masks"), ("train", "test")])
def test_such_folders_are_no_labels(tmp_path, names):
    with pytest.raises(ValueError, match="found no labels"):
        read_labels(files(tmp_path, {f"{name}/{name}.jpg": None for name in names}))


def test_a_folder_for_each_split_and_label(tmp_path):
    files(tmp_path, dict.fromkeys(f"{s}/{n}/{s}{n}.jpg" for s in ("train", "val") for n in "xy"))
    assert labels_of(read_labels(tmp_path, split="val")) == {"valx.jpg": {"x"}, "valy.jpg": {"y"}}
    assert len(read_labels(tmp_path)) == 4


def test_roboflows_splits(tmp_path):
    root = FORMS["roboflow"](tmp_path, LISTS, put)
    assert labels_of(read_labels(root, split="valid")) == {"b.jpg": {"dog"}}
    with pytest.raises(ValueError, match="'test', 'train', 'valid'"):
        read_labels(root, split="other")


def test_an_image_without_a_sidecar_is_unlabelled(tmp_path):
    contents = {"a.jpg": None, "a.txt": "\ufeffcat,dog ,\r\n", "x/b.png": None, "x/b.txt": "猫，狗"}
    data = read_labels(files(tmp_path, contents | {"c.jpg": None}))
    assert labels_of(data) == {"a.jpg": {"cat", "dog"}, "b.png": {"猫", "狗"}}
    assert "Left out 1 image" in notes_of(data)


def test_a_bad_sidecar_is_named(tmp_path):
    files(tmp_path, {"a.jpg": None}).joinpath("a.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(ValueError, match=r"a\.txt.*--encoding"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, encoding="cp1252").names == ["café"]
    with pytest.raises(ValueError, match=r"a\.xmp: not valid XML"):
        read_labels(files(tmp_path, {"a.txt": "cat", "a.xmp": "<x"}))


def test_label_studio_leaves_out_what_was_not_labelled(tmp_path):
    def task(image, *results, cancelled=False):
        done = [{"was_cancelled": cancelled, "result": [{"value": v} for v in results]}]
        return {"data": {"image": f"/data/local-files/?d=pets/{image}"}, "annotations": done}

    tasks = [
        task("a%20b.jpg", {"taxonomy": [["animal", "cat"]]}, {"x": 1, "rectanglelabels": ["dog"]}),
        task("b.jpg", {"choices": ["bird"]}, cancelled=True),
        task("c.jpg") | {"annotations": []},
    ]
    images = make_images(tmp_path, "pets/a b.jpg")
    data = read_labels(files(tmp_path, {"export.json": json.dumps(tasks)}))
    assert (data.paths, data.names) == (images, ["cat", "dog"]) and "2 tasks" in notes_of(data)


def test_cvats_subsets_and_its_format_for_video(tmp_path):
    image = '<image name="{0}.jpg" subset="{0}"><tag label="x{0}"/></image>'.format
    files(
        tmp_path, {"annotations.xml": f"<annotations>{image('Train')}{image('Test')}</annotations>"}
    )
    assert labels_of(read_labels(tmp_path, split="test")) == {"Test.jpg": {"xTest"}}
    with pytest.raises(ValueError, match="for video"):
        read_labels(files(tmp_path, {"annotations.xml": "<annotations><track/></annotations>"}))


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": list(LISTS.values())},
        {"labels": [np.array(own) for own in LISTS.values()]},
        {"labels": pd.array(["|".join(own) or None for own in LISTS.values()], "string")},
        {name: [name in own for own in PETS.values()] for name in ("bird", "cat", "dog")},
        {n: [1.0 if n in own else np.nan for own in PETS.values()] for n in ("bird", "cat", "dog")},
    ],
)
def test_a_data_frame_reads_as_its_table(tmp_path, columns):
    images, frame = make_images(tmp_path, *PETS), pd.DataFrame({"image": list(PETS), **columns})
    for form in (frame, frame.set_index("image"), frame.set_index("image", drop=False)):
        data = read_labels(form, images=tmp_path)
        assert labels_of(data) == PETS and data.paths == images
    with pytest.raises(ValueError, match=r"the DataFrame: .*no column 'x'"):
        read_labels(frame, label_column="x")


def test_records_may_differ_in_their_keys(tmp_path):
    lines = '{"image": "a.jpg"}\n\n{"tags": ["cat"], "image": "b.jpg"}\n'
    file = files(tmp_path, {"l.jsonl": lines}) / "l.jsonl"
    assert labels_of(read_labels(file)) == {"a.jpg": set(), "b.jpg": {"cat"}}
    with pytest.raises(ValueError, match="line 4 is not valid JSON"):
        read_labels(files(tmp_path, {"l.jsonl": lines + "{"}))


@pytest.mark.parametrize(
    ("cells", "file", "text"),
    [
        ("/m/01|/m/02", "n.csv", 'LabelName,DisplayName\n/m/01,"Cat, wild"\n/m/02,Bat\n/m/03,x'),
        ("n01|n02", "n.txt", "n01 Cat, wild\nn02 Bat"),
        ("0|1", "n.txt", "Cat, wild\nBat"),
        ("0|1", "n.yaml", 'names: ["Cat, wild", Bat]'),
    ],
)
def test_ids_get_their_names(tmp_path, cells, file, text):
    table = f"image,labels\na.jpg,{cells}\nb.jpg,{cells.split('|')[0]}"
    files(tmp_path, {"l.csv": table, file: text})
    data = read_labels(tmp_path / "l.csv", names=tmp_path / file)
    assert data.names == ["Bat", "Cat, wild"] and data.targets.tolist() == [[1, 1], [0, 1]]


def test_names_that_do_not_fit(tmp_path):
    files(tmp_path, {"l.csv": "image,labels\na.jpg,1|2", "n.csv": "1,bat\n2,Bat", "n.txt": "a\nb"})
    assert read_labels(tmp_path / "l.csv", names=tmp_path / "n.csv").names == ["bat (1)", "Bat (2)"]
    with pytest.raises(ValueError, match="counts from 0"):
        read_labels(tmp_path / "l.csv", names=tmp_path / "n.txt")


def test_a_heif_photograph_loads_upright(tmp_path):
    import pillow_heif

    picture, exif = Image.new("RGB", (64, 32), "red"), Image.Exif()
    exif[274] = 6
    pillow_heif.from_pillow(picture).save(tmp_path / "a.HEIC", exif=exif.tobytes())
    (path,) = mf.data.find_images(tmp_path)
    image = mf.load_image(path)
    assert image.size == (32, 64) and image.getpixel((9, 9))[0] > 240


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    for module in ("pillow_heif", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    Image.init()
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(20))
    with pytest.raises(ValueError, match=r"a\.heic.*mlic-fast\[heif\]"):
        mf.load_image(tmp_path / "a.heic")
    with pytest.raises(ValueError, match=r"mlic-fast\[parquet\]"):
        read_labels(files(tmp_path, {"l.parquet": ""}))


def test_a_yaml_file_chooses_among_the_data_sets_beside_it(tmp_path):
    for name in ("small", "big"):
        boxes = {f"{name}/labels/train/{name}.txt": f"0{BOX}"}
        files(tmp_path, boxes | {f"{name}/images/{s}/{name}.jpg": None for s in ("train", "test")})
    for keys in ("path: small", "path: /elsewhere/small", "train: small/images/train"):
        data = read_labels(files(tmp_path, {"s.yaml": f"{keys}\nnames: [cat]"}) / "s.yaml")
        assert data.paths == [tmp_path / "small/images/train/small.jpg"]
        assert ("Left out 'test'" in notes_of(data)) == keys.startswith("path")


def test_cvats_subsets_may_repeat_a_name(tmp_path):
    image = '<image name="0.jpg" subset="{0}"><tag label="x{0}"/></image>'.format
    images = make_images(tmp_path, "images/Train/0.jpg", "images/Test/0.jpg")
    text = f"<annotations>{image('Train')}{image('Test')}</annotations>"
    data = read_labels(files(tmp_path, {"annotations.xml": text}))
    assert data.paths == images and data.targets.tolist() == [[0, 1], [1, 0]]
    assert read_labels(tmp_path, split="test").paths == images[1:]


def test_label_studios_questions_stay_apart(tmp_path):
    def task(image, **answers):
        result = [{"from_name": k, "value": {"choices": [v]}} for k, v in answers.items()]
        return {"data": {"image": image}, "annotations": [{"result": result}]}

    tasks = [task("a.jpg", cat="Yes", dog="No", sky="blue"), task("b.jpg", cat="No")]
    data = read_labels(files(tmp_path, {"export.json": json.dumps(tasks)}))
    assert labels_of(data) == {"a.jpg": {"cat: Yes", "dog: No", "blue"}, "b.jpg": {"cat: No"}}


def test_a_single_choice_of_label_studio_is_not_split(read):
    head = "annotation_id,choice,image,lead_time"
    data = read(f'{head} / 1,"Weapons, knives",a.jpg,2.5 / 2,Toys,b.jpg,3.1')
    assert data.names == ["Toys", "Weapons, knives"]


def test_sidecars_without_keywords_leave_the_folders_as_labels(tmp_path):
    rated = '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"/>'
    files(tmp_path, {"cat/a.jpg": None, "cat/a.xmp": rated, "dog/b.jpg": None})
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"cat"}, "b.jpg": {"dog"}}


@pytest.mark.parametrize(
    "folders", ["seg_train/x seg_train/y seg_test/x seg_test/y", "train/x train/y extra"]
)
def test_folders_of_label_folders_are_refused(tmp_path, folders):
    with pytest.raises(ValueError, match="or those inside"):
        read_labels(files(tmp_path, dict.fromkeys(f"{f}/a.jpg" for f in folders.split())))


def test_a_split_without_labels_is_named(tmp_path):
    files(tmp_path, dict.fromkeys(["train/x/a.jpg", "train/y/b.jpg", "test/c.jpg"]))
    assert "Left out 'test'" in notes_of(read_labels(tmp_path))


def test_a_name_may_start_with_a_number_but_not_break_its_line(tmp_path):
    contents = {"n.txt": "car\n3 wheeler\nvan\nbus", "n.csv": '# ids\n1,"Cat\nwild"\n3,Dog'}
    table = files(tmp_path, contents | {"l.csv": "image,labels\na.jpg,1|3"}) / "l.csv"
    assert read_labels(table, names=tmp_path / "n.txt").names == ["3 wheeler", "bus"]
    with pytest.raises(ValueError, match="line 2, has a quote"):
        read_labels(table, names=tmp_path / "n.csv")


def test_a_stray_full_stop_is_noted(read):
    assert "apart from other labels: 'dog.'" in notes_of(read("image,tags / a.jpg,dog.|dog"))
