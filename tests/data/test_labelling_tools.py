"""Exports of CVAT and Label Studio: who answered, what they answered, and for which file."""

import json

import pandas as pd
import pytest

import mlic_fast as mf
from mlic_fast import read_labels
from mlic_fast.data.tags.table import write_label_set
from tests.data.common import labels_of, make_images, notes_of
from tests.data.test_forms import files


def cvat(root, labels, images):
    def declared(name, kinds):
        each = "<attribute><name>{}</name><input_type>{}</input_type></attribute>".format
        inner = "".join(each(*pair) for pair in kinds.items())
        return f"<label><name>{name}</name><attributes>{inner}</attributes></label>"

    def tag(label, values):
        inner = "".join(f'<attribute name="{k}">{v}</attribute>' for k, v in values.items())
        return f'<tag label="{label}">{inner}</tag>'

    meta = "".join(declared(*pair) for pair in labels.items())
    body = "".join(
        f'<image name="{name}">{"".join(tag(*pair) for pair in tags.items())}</image>'
        for name, tags in images.items()
    )
    text = f"<annotations><meta><job><labels>{meta}</labels></job></meta>{body}</annotations>"
    return files(root, {"annotations.xml": text})


def studio(root, tasks):
    def answer(value):
        result = [{"from_name": "q", "value": {k: v}} for k, v in value.items() if k != "truth"]
        return {"result": result, "ground_truth": "truth" in value}

    export = [{"data": {"image": k}, "annotations": list(map(answer, v))} for k, v in tasks.items()]
    return files(root, {"export.json": json.dumps(export)})


def test_cvats_attributes_are_labels_and_an_untouched_image_is_unlabelled(tmp_path):
    kinds = {"rain": "checkbox", "sky": "select", "remark": "text"}
    images = {
        "a.jpg": {"scene": {"rain": "true", "sky": "grey", "remark": "true"}},
        "b.jpg": {"scene": {"rain": "false", "sky": "__undefined__"}},
        "c.jpg": {},
    }
    data = read_labels(cvat(tmp_path, {"scene": kinds}, images))
    assert labels_of(data) == {"a.jpg": {"rain", "sky: grey"}, "b.jpg": set()}
    assert "'remark'" in notes_of(data) and "Left out 1 image" in notes_of(data)
    whole = labels_of(read_labels(tmp_path, blank="negative"))
    assert (whole["b.jpg"], whole["c.jpg"]) == ({"scene"}, set())


def test_one_attribute_of_two_labels_stays_two(tmp_path):
    labels = {name: {"hidden": "checkbox"} for name in ("car", "dog")}
    images = {"a.jpg": {"car": {"hidden": "true"}}, "b.jpg": {"dog": {"hidden": "false"}}}
    data = read_labels(cvat(tmp_path, labels, images))
    assert labels_of(data) == {"a.jpg": {"car", "car hidden"}, "b.jpg": {"dog"}}


def test_a_taxonomys_leaves_stay_apart_and_imply_their_parents(tmp_path):
    paths = ["Animal", "Other"], ["Vehicle", "Other"], ["Animal", "Cat"], ["Animal"]
    tasks = {f"{at}.jpg": [{"taxonomy": [path]}] for at, path in enumerate(paths)}
    expected = [{"Animal", "Animal > Other"}, {"Vehicle > Other"}, {"Animal", "Cat"}, {"Animal"}]
    assert list(labels_of(read_labels(studio(tmp_path, tasks))).values()) == expected


def test_the_ground_truth_counts_and_else_the_majority(tmp_path):
    cat, dog, both = ({"choices": names} for names in (["cat"], ["dog"], ["cat", "dog"]))
    tasks = {
        "a.jpg": [cat, cat, dog],
        "b.jpg": [cat, both],
        "c.jpg": [cat, cat, dog | {"truth": True}],
        "d.jpg": [{}],
        "e.jpg": [],
    }
    expected = {"a.jpg": {"cat"}, "b.jpg": {"cat", "dog?"}, "c.jpg": {"dog"}, "d.jpg": set()}
    assert labels_of(read_labels(studio(tmp_path, tasks))) == expected


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_label_studios_tables_vote_too(tmp_path, suffix):
    both = {"choices": ["cat", "dog"]}
    given = [("a", "cat"), ("a", "cat"), ("a", "dog"), ("b", "cat"), ("b", both), ("d", None)]
    rows = [
        {"image": f"{name}.jpg", "annotation_id": at, "lead_time": 2.5}
        | ({"choice": choice} if choice else {})
        for at, (name, choice) in enumerate(given, 1)
    ] + [{"image": "e.jpg"}]
    if suffix == "json":
        (tmp_path / "e.json").write_text(json.dumps(rows))
    else:
        pd.DataFrame(rows).to_csv(tmp_path / "e.csv", index=False)
    expected = {"a.jpg": {"cat"}, "b.jpg": {"cat", "dog?"}, "d.jpg": set()}
    assert labels_of(read_labels(tmp_path)) == expected


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/3/{}",
        "/storage-data/uploaded/?filepath=upload/3/{}",
        "?filepath=upload%2F3%2F{}",
    ],
)
@pytest.mark.parametrize("file", ["IMG (1).jpg", "IMG 1.jpg", "0a1b2c3d-IMG_1.jpg"])
def test_an_upload_is_found_by_either_of_its_names(tmp_path, address, file):
    images = make_images(tmp_path, f"photos/{file}")
    studio(tmp_path, {address.format("0a1b2c3d-IMG_1.jpg"): [{"choices": ["cat"]}]})
    assert read_labels(tmp_path).paths == images


def test_an_upload_that_may_be_either_of_two_files_is_missing(tmp_path):
    make_images(tmp_path, "IMG 1.jpg", "IMG_1.jpg")
    studio(tmp_path, {"/data/upload/3/0a1b2c3d-IMG_1.jpg": [{"choices": ["cat"]}]})
    assert not read_labels(tmp_path).paths[0].exists()


def test_two_tasks_for_one_image_do_not_vote(tmp_path):
    answers = ([{"result": [{"value": {"choices": [name]}}]}] for name in ("cat", "rain"))
    tasks = [{"data": {"image": "a.jpg"}, "annotations": own} for own in answers]
    assert read_labels(files(tmp_path, {"e.json": json.dumps(tasks)})).targets.tolist() == [[1, 1]]


def test_a_null_is_no_answer_and_an_empty_list_is_one(tmp_path):
    cells = {"a.jpg": ["cat"], "b.jpg": [], "c.jpg": None}
    lines = (json.dumps({"image": image, "labels": own}) for image, own in cells.items())
    files(tmp_path, {"l.jsonl": "\n".join(lines)})
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"cat"}, "b.jpg": set()}
    assert len(read_labels(tmp_path, blank="negative")) == 3


@pytest.mark.parametrize("escape", ["_x000D_", "_x000d_", "_x000A_", "_x0009_", "_x0020_"])
@pytest.mark.parametrize("kind", ["xlsx", "csv", "frame"])
def test_excels_escapes_are_their_characters(tmp_path, kind, escape):
    images = [f"a.jpg{escape}", "tile_x0020_y0010.jpg"]
    frame = pd.DataFrame({"image": images, f"labels{escape}": [f"dog|cat{escape}", "cat"]})
    if kind != "frame":
        (frame.to_excel if kind == "xlsx" else frame.to_csv)(tmp_path / f"t.{kind}", index=False)
    data = read_labels(frame if kind == "frame" else tmp_path / f"t.{kind}", locate=False)
    assert labels_of(data) == {"a.jpg": {"cat", "dog"}, images[1]: {"cat"}}


@pytest.mark.parametrize(
    "name",
    [
        "fold",
        "annotator",
        "is_valid",
        "labels",
        "class",
        "split",
        "set",
        "image",
        "file",
        "id",
        "patient",
        "patient_id",
        "confidence",
        "score",
        "count",
        "age",
        "source",
        "train",
    ],
)
def test_any_label_survives_a_table_that_we_wrote(tmp_path, name):
    images = make_images(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    targets = [[1, 0], [0, mf.UNKNOWN], [mf.UNKNOWN, 1]]
    data = mf.LabelSet.from_targets(images, targets, [name, "stain"])
    write_label_set(tmp_path / "t.csv", data, {}, in_order=True, note=print)
    again = read_labels(tmp_path / "t.csv")
    assert (again.names, again.targets.tolist(), again.paths) == (data.names, targets, images)
