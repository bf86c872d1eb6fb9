import json

import pytest

from tests.data.common import make_images


@pytest.fixture
def labels(tmp_path):
    _, cut = make_images(tmp_path, "a.png", "b.png")
    cut.write_bytes(cut.read_bytes()[:45])
    path = tmp_path / "labels.csv"
    path.write_text("image,age,cat,[b]\x1b[2J\na.png,31,1,1\nb.png,45,1,0\nc.png,52,0,\n")
    return path


def test_json_holds_every_finding(cli, labels):
    outcome = cli("inspect", labels, "--json")
    summary, odd = json.loads(outcome.out), "[b]\x1b[2J"
    assert (outcome.code, summary["images"], summary["labels"]) == (0, 3, 2)
    assert (summary["counts"], summary["unknown_counts"]) == ({"cat": 2, odd: 1}, {odd: 1})
    assert summary["rare_labels"] == [odd, "cat"]
    assert summary["pairs"] == [{"first": "cat", "second": odd, "together": 1, "overlap": 0.5}]
    assert summary["missing_images"] == [str(labels.with_name("c.png"))]
    assert list(summary["broken_images"]) == [str(labels.with_name("b.png"))]
    assert "Left out 1 column: 'age'." in summary["notes"]


def test_the_summary_shows_them_as_plain_text(cli, labels):
    out = cli("inspect", labels).out
    for text in ("3 images, 2 labels", "'age'", "unknown", r"[b]\x1b[2J", "Strongest pairs"):
        assert text in out
    assert "c.png: missing" in out
    assert "b.png: broken image" in out
    assert "\x1b" not in out
    assert "c.png" not in cli("inspect", labels, "--no-check-images").out


def test_a_sound_set_is_said_to_be(cli, squares):
    out = cli("inspect", squares).out
    assert "Every image opens." in out
    assert "Rare" not in out


def test_long_lists_are_cut_unless_all_is_given(cli, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("image,labels\n" + "".join(f"{i}.jpg,name{i:02}\n" for i in range(40)))
    short, full = (cli("inspect", path, "--delimiter", "none", *f).out for f in ([], ["--all"]))
    for text in ("name39", "39.jpg"):
        assert text not in short
        assert text in full


def test_the_label_flags_reach_the_reader(cli, tmp_path):
    make_images(tmp_path / "far/away/from/here", "a.png")
    path = tmp_path / "labels.csv"
    path.write_text("x,y,p,q\nb.png,a.png,été+dog,other\n", encoding="cp1252")
    outcome = cli("inspect", path)
    assert (outcome.code, outcome.out) == (2, "")
    assert "--encoding" in outcome.err
    flags = "--json --encoding cp1252 --image-column y --label-column p --delimiter + --images"
    summary = json.loads(cli("inspect", path, *flags.split(), tmp_path / "far/away/from/here").out)
    assert (summary["counts"], summary["missing_images"]) == ({"dog": 1, "été": 1}, [])
