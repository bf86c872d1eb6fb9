"""A run that was made from names is an ordinary run."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

import mlic_fast as mf
from mlic_fast.inference.engines import fused
from mlic_fast.report.pictures import _evidence
from tests.fixtures import COLOURS, make_squares
from tests.names.common import SIZE


@pytest.fixture
def run(knows_colours, tmp_path):
    return mf.from_names(list(COLOURS), tmp_path / "run")


def test_names_rank_the_pictures(run, squares):
    data = mf.read_labels(squares).aligned(run.labels)
    assert run.labels == list(COLOURS) and run.uses_fused == fused.runs_under("auto")
    logits, exact = (each.logits(data.paths) for each in (run, mf.load(run.folder, engine="torch")))
    assert mf.metrics.evaluate(logits, data.targets)["mAP"] > 0.85
    torch.testing.assert_close(logits, exact, atol=1, rtol=0)


def test_the_batch_and_the_threads_move_only_the_last_bits(run, squares, set_threads):
    paths = mf.read_labels(squares).paths[:11]
    logits = run.logits(paths)
    set_threads(3)
    torch.testing.assert_close(run.logits(paths, batch_size=1), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [None, 52])
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_where_points_at_the_colour(knows_colours, tmp_path, size, engine):
    mf.from_names(list(COLOURS), tmp_path / "run", image_size=size)
    picture = Image.new("RGB", (SIZE, SIZE), (110, 110, 110))
    picture.paste(COLOURS["red"], (30, 0, 46, 16))
    (found,) = mf.load(tmp_path / "run", engine=engine).predict(picture, threshold=0, where=True)
    assert 30 < found["red"].x * SIZE < 46 and found["red"].y * SIZE < 16


def test_the_reports_heat_is_that_of_the_windows(run, squares):
    image, exact = mf.load_image(squares.with_name("001.png")), mf.load(run.folder, engine="torch")
    found, expected = (_evidence(each, image, 0) for each in (run, exact))
    assert expected.any()
    torch.testing.assert_close(found, expected, atol=0.2, rtol=0)


def test_a_description_takes_the_names_place(run, tmp_path, squares):
    names = {"stop": "red", "go": ["green", "Green"], "sky": "a blue"}
    other, path = mf.from_names(names, tmp_path / "other"), squares.with_name("000.png")
    assert other.labels == list(names)
    torch.testing.assert_close(other.logits(path), run.logits(path), atol=1e-4, rtol=0)


@pytest.mark.parametrize("count", [1, 250])
def test_one_name_or_many_get_the_same_head(knows_colours, tmp_path, count):
    run = mf.from_names(["red", *(f"word {i}" for i in range(1, count))], tmp_path / "run")
    grey, red = (Image.new("RGB", (SIZE, SIZE), c) for c in [(110, 110, 110), COLOURS["red"]])
    assert run.recipe["model"] == "linear" and len(run.labels) == count
    assert run.logits([red, grey])[:, 0].diff() < -5


def test_afterwards_it_needs_no_text_tower_and_no_library(siglip, squares, tmp_path):
    copy = shutil.copytree(siglip.partition(":")[2], tmp_path / "copy")
    mf.from_names(["dog"], tmp_path / "run", backbone=f"local-dir:{copy}")
    shutil.rmtree(copy)
    script = """
import sys, mlic_fast as mf
for engine in ("auto", "torch"):
    assert mf.load(sys.argv[1], engine=engine).predict(sys.argv[2], top_k=1)
assert "transformers" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "run", squares.with_name("000.png")], check=True
    )


def test_predict_calls_no_score_a_probability_until_it_is_measured(cli, run, squares):
    command = "predict", run.folder, squares.with_name("000.png"), "--csv"
    outcome = cli(*command)
    assert "not measured" in outcome.err and outcome.out.startswith("image,label,score\n")
    assert cli("calibrate", run.folder, squares).code == 0
    outcome = cli(*command)
    assert "not measured" not in outcome.err and outcome.out.startswith("image,label,probability")
    assert cli("calibrate", run.folder, "--reset").code == 0
    assert "not measured" in cli(*command).err


def test_calibrating_some_labels_leaves_the_others_to_their_names(run, squares):
    data = mf.read_labels(squares).aligned(["red"]).aligned(run.labels, absent=mf.UNKNOWN)
    before = run.logits(data.paths)
    mf.analysis.calibrate(run, mf.analysis.held_out_scores(run, data))
    assert run.by_name == ["green", "blue"] and run.logits(data.paths)[:, 1:].equal(before[:, 1:])


def test_the_commands_work_on_it(cli, run, tmp_path):
    labels = make_squares(tmp_path / "squares")
    data = mf.read_labels(labels).aligned(run.labels)
    expected = mf.metrics.evaluate(run.logits(data.paths), data.targets)["mAP"]
    assert f"{expected:.3f}" in cli("evaluate", run.folder, labels).out
    assert cli("thresholds", run.folder, labels, "--recall", 0.7).code == 0
    assert set(mf.load(run.folder).threshold_goals) == set(COLOURS)
    assert cli("predict", run.folder, data.paths[0], "--write", "xmp", "--top-k", 1).code == 0
    (tag,) = run.predict(data.paths[0], top_k=1)[0]
    assert f">{tag}<" in next(labels.parent.glob("*.xmp")).read_text()
    for command in (["report", labels], ["audit", labels], ["suggest", labels.parent]):
        outcome = cli(command[0], run.folder, *command[1:])
        assert outcome.code == 0, outcome.err


@pytest.mark.parametrize("command", [["calibrate"], ["thresholds", "--recall", 0.5]])
def test_a_command_that_needs_scores_asks_for_labelled_pictures(cli, run, command):
    outcome = cli(command[0], run.folder, *command[1:])
    assert outcome.code == 2 and "give labelled images" in outcome.err


@pytest.mark.parametrize("file", ["model.pt2", pytest.param("model.onnx", marks=pytest.mark.slow)])
def test_it_exports(run, tmp_path, file):
    assert mf.inference.export(run, tmp_path / file).difference < 0.25
    described = json.loads((tmp_path / f"{file}.json").read_text())
    assert described["labels"] == described["by_name"] == run.labels


def test_the_command_takes_words_or_a_file(cli, tmp_path):
    (file := tmp_path / "names.txt").write_text("dog\nred car\n")
    assert cli("from-names", "dog", "red car", "--out", tmp_path / "a").code == 0
    assert cli("from-names", "--names", file, "--out", tmp_path / "b").code == 0
    first, second = (mf.load(tmp_path / name) for name in "ab")
    assert first.labels == second.labels == ["dog", "red car"]
    assert first.model.head.classifiers().equal(second.model.head.classifiers())
    for words, said in [([], "either"), (["dog,cat"], "comma"), ([file], "--names")]:
        outcome = cli("from-names", *words, "--out", tmp_path / "c")
        assert outcome.code == 2 and said in outcome.err


def test_it_overwrites_nothing_and_needs_a_text_tower(run, tmp_path):
    with pytest.raises((ValueError, FileExistsError), match="run"):
        mf.from_names(["dog"], run.folder)
    assert mf.load(run.folder).labels == run.labels
    with pytest.raises(ValueError, match="pretrained SigLIP"):
        mf.from_names(["dog"], tmp_path / "other", backbone="test_vit")
