import csv
import json

import numpy as np
import pytest

from mlic_fast import UNKNOWN, LabelSet, read_labels
from mlic_fast.data.tags.table import write_label_set
from tests.data.common import labels_of, notes_of


@pytest.mark.parametrize(
    "header", ["Patient ID", "subject_id", "PatientID", "PATIENTID", "group_id", "patient no."]
)
@pytest.mark.parametrize("ids", [("0", "1"), ("P7", "P8")])
@pytest.mark.parametrize(("labels", "a", "b"), [("x,z", "1,0", "0,1"), ("finding", "x", "z")])
def test_an_id_is_the_group_and_no_label(read, header, ids, labels, a, b):
    data = read(f"image,{header},{labels} / a.jpg,{ids[0]},{a} / b.jpg,{ids[1]},{b} / c.jpg,,{b}")
    assert (data.names, data.groups.tolist()) == (["x", "z"], [*ids, ""])
    assert f"grouped by column {header!r}" in notes_of(data)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("image,subject / a.jpg,x / b.jpg,z", ["x", "z"]),
        ("image,group / a.jpg,x / b.jpg,z", ["x", "z"]),
        ("image,patient / a.jpg,x / b.jpg,z", ["x", "z"]),
        ("image,patient,nurse / a.jpg,1,0 / b.jpg,0,1", ["patient", "nurse"]),
        ("image,subject_id / a.jpg,3|4 / b.jpg,4", ["3", "4"]),
        ("image,patient id,date / a.jpg,yes,no / b.jpg,no,yes", ["patient id", "date"]),
    ],
)
def test_labels_are_no_group(read, text, names):
    data = read(text)
    assert (data.names, data.groups.tolist()) == (names, ["", ""])


def test_ids_are_labels_only_when_asked(read):
    text = "image,subject_id / a.jpg,x / b.jpg,y"
    with pytest.raises(ValueError, match=r"no column holds labels.*'subject_id'.*--label-column"):
        read(text)
    data = read(text, label_column="subject_id")
    assert (data.names, data.groups.tolist()) == (["x", "y"], ["", ""])


def test_the_patient_comes_first_and_the_flag_before_that(read):
    text = "image,group_id,patient_id,site,x / a.jpg,0,p,7,1 / b.jpg,1,NA,8,0"
    for column, groups in {None: ["p", ""], "site": ["7", "8"], "none": ["", ""]}.items():
        data = read(text, group_column=column)
        assert (data.names, data.groups.tolist()) == (["x"], groups)
    assert read("image,patient,tags / a.jpg,Ann,x").groups.tolist() == ["Ann"]


def test_a_named_column_is_no_label(read):
    assert read("image,x,site / a.jpg,1,0 / b.jpg,0,1", group_column="site").names == ["x"]
    data = read("a.jpg,cat,p / b.jpg,dog", group_column="3")
    assert (data.names, data.groups.tolist()) == (["cat", "dog"], ["p", ""])


def test_a_wrong_group_column_is_refused(read, tmp_path):
    text = "image,tags / a.jpg,x"
    for column, message in {"site": "no column 'site'", "image": "holds the images"}.items():
        with pytest.raises(ValueError, match=f"--group-column: .*{message}"):
            read(text, group_column=column)
    with pytest.raises(ValueError, match="holds labels"):
        read(text, group_column="tags", label_column="tags")
    with pytest.raises(ValueError, match="no use for --group-column"):
        read("<annotations></annotations>", "annotations.xml", group_column="site")


def test_a_whole_number_with_a_point_is_the_same_group(read):
    data = read("image,tags,patient_id / a.jpg,cat,7.0 / b.jpg,cat,7 / c.jpg,dog,1.7.0")
    assert data.groups.tolist() == ["7", "7", "1.7.0"]


def test_records_have_groups(read):
    records = [{"image": "a.jpg", "tags": ["x"], "site": 7.0}, {"image": "b.jpg", "tags": ["y"]}]
    assert read(json.dumps(records), "l.json", group_column="site").groups.tolist() == ["7", ""]


def test_frames_and_parquet_have_groups(tmp_path):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pandas.DataFrame({"image": ["a.jpg", "b.jpg"], "x": [1, 0], "site": [1, None]})
    frame.to_parquet(tmp_path / "l.parquet")
    for source in (frame, tmp_path / "l.parquet"):
        data = read_labels(source, group_column="site", locate=False)
        assert (data.names, data.groups.tolist()) == (["x"], ["1", ""])


def test_an_image_in_two_groups_is_refused(read):
    text = "image,label,patient_id / a.jpg,x, / b.jpg,x, / a.jpg,y,p / a.jpg,z,"
    assert read(text).groups.tolist() == ["p", ""]
    with pytest.raises(ValueError, match=r"row 5, .*'q' differs from 'p', which row 4 .*a.jpg"):
        read(text + "q")


def test_groups_from_python():
    paths, targets = ["a", "b", "c"], [[1], [0], [1]]
    for groups in (["7", None, 8], np.array([7, np.nan, 8]), iter(["7", "", np.int64(8)])):
        data = LabelSet.from_targets(paths, targets, ["x"], groups=groups)
        assert data.groups.tolist() == ["7", "", "8"]
    with pytest.raises(ValueError, match="each of the 3 paths, but it holds 1"):
        LabelSet.from_targets(paths, targets, ["x"], groups=["p"])
    for groups in ("abc", [["p"], 1, 2], [0.5, 1, 2]):
        with pytest.raises(TypeError, match="groups"):
            LabelSet.from_targets(paths, targets, ["x"], groups=groups)


def written(data, path):
    write_label_set(path, data, {}, in_order=True, note=print)
    return read_labels(path)


@pytest.mark.parametrize("other", [0, UNKNOWN])
@pytest.mark.parametrize(
    "groups",
    [
        ("=1+1", "@a"),
        ("-2", "+3"),
        ("0", "1"),
        ("yes", "no"),
        ("NA", ""),
        ("a|b", "[c"),
        ("007", "P1"),
        ("7.0", "7"),
    ],
)
def test_a_written_table_keeps_any_group(tmp_path, groups, other):
    paths, names = [tmp_path / "a.jpg", tmp_path / "b.jpg"], ["patient id", "split"]
    data = LabelSet.from_targets(paths, [[1, other], [0, 1]], names, groups=groups)
    again = written(data, tmp_path / "audit.csv")
    assert (tuple(again.groups), labels_of(again)) == (groups, labels_of(data))
    assert not again.splits.any()
    with (tmp_path / "audit.csv").open(encoding="utf-8-sig") as file:
        cells = [row["group id"] for row in csv.DictReader(file)]
    assert not any(cell.startswith(tuple("=+-@0")) for cell in cells)


@pytest.mark.parametrize("label", ["split", "set"])
@pytest.mark.parametrize("splits", [["train", "val", "test"], ["0", "1", "2"], ["=a", "-b", "c"]])
def test_a_written_table_keeps_any_split(read, tmp_path, splits, label):
    rows = (f"{image}.jpg,{label},{split}" for image, split in zip("abc", splits, strict=True))
    data = read(" / ".join(["image,labels,split", *rows]))
    assert written(data.subset([0, 1]), tmp_path / "audit.csv").splits.tolist() == splits[:2]
    data += LabelSet.from_lists([tmp_path / "d.jpg"], [["x"]])
    again = written(data, tmp_path / "audit.csv")
    assert (again.splits.tolist(), labels_of(again)) == ([*splits, "train"], labels_of(data))
    assert ",=a" not in (tmp_path / "audit.csv").read_text()


def test_an_image_that_is_written_twice_stays_held_out(read, tmp_path):
    data = read("image,labels,split,patient_id / a.jpg,x,test,p")
    again = written(data + LabelSet.from_lists(data.paths, [["x"]]), tmp_path / "audit.csv")
    assert (again.splits.tolist(), again.groups.tolist()) == (["test"], ["p"])


def test_inspect_counts_splits_and_groups(cli, tmp_path):
    rows = "a.jpg,x,\x1b[2J,p\nb.jpg,x,valid,q\nc.jpg,y,train,q\nd.jpg,y,training,"
    (path := tmp_path / "l.csv").write_text(f"image,labels,split,site\n{rows}")
    flags = [path, "--no-check-images", "--group-column", "site"]
    summary = json.loads(cli("inspect", *flags, "--json").out)
    assert (summary["splits"], summary["groups"]) == ({"train": 2, "val": 1, "\x1b[2J": 1}, 2)
    out = cli("inspect", *flags).out
    assert "each split: train 2, val 1, \\x1b[2J 1\n2 groups, and 1 image in none" in out
    assert "group" not in cli("inspect", *flags[:2]).out.replace(str(tmp_path), "")
