import json

import numpy as np
import pytest

from mlic_fast.inference import load
from tests.fixtures import TINY, make_squares
from tests.training.common import cached

QUICK = [*TINY, "--epochs", 1, "--no-report"]


def test_flags_and_settings_override_the_recipe_and_are_recorded(cli, squares, tmp_path):
    np.save(tmp_path / "vectors.npy", np.eye(3, 5))
    outcome = cli(
        *["train", squares, "--out", tmp_path / "run", *QUICK, "--recipe", "paper", "--seed", 4],
        *["--set", "hidden=8,16", "--set", "tau=.3", "--set", "loss=asymmetric"],
        *["--set", "balance=true", "--embeddings", tmp_path / "vectors.npy"],
    )
    assert outcome.code == 0, outcome.err
    assert "Training ml_gcn" in outcome.err and "Training ml_gcn" not in outcome.out
    assert "mAP" in outcome.out
    run = load(tmp_path / "run")
    expected = {"name": "paper", "optimizer": "sgd", "loss": "asymmetric", "seed": 4, "epochs": 1}
    assert run.recipe.items() >= {**expected, "balance": True}.items()
    assert (
        run.recipe["options"].items() >= {"hidden": [8, 16], "tau": 0.3, "pooling": "max"}.items()
    )
    assert run.model.head.wrapped.embeddings.tolist() == np.eye(3, 5).tolist()


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    """``squares`` as a VOC folder, with 10 images in train and 6 in val."""
    root = tmp_path_factory.mktemp("VOC2007")
    rows = [row.split(".png,") for row in make_squares(root / "JPEGImages", 16).read_text().split()]
    for image in (root / "JPEGImages").glob("*.png"):
        image.rename(image.with_suffix(".jpg"))
    lists = root / "ImageSets" / "Main"
    lists.mkdir(parents=True)
    for split, part in {"train": rows[1:11], "val": rows[11:], "trainval": rows[1:]}.items():
        (lists / f"{split}.txt").write_text("".join(f"{name}\n" for name, _ in part))
        for label in ("red", "green", "blue"):
            marks = (f"{name} {1 if label in labels else -1}\n" for name, labels in part)
            (lists / f"{label}_{split}.txt").write_text("".join(marks))
    return root


def test_a_recipes_test_part_is_not_dropped_in_silence(cli, voc, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("test_fraction = 0.25")
    flags = [*QUICK, "--model", "linear", "--recipe", recipe, "--split", "trainval"]
    assert "--set test_fraction=0.25" in cli("train", voc, "--out", tmp_path / "run", *flags).err


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (["--split", "trainval"], (16, 0)),
        (["--split", "trainval", "--val-fraction", 0.25], (12, 4)),
        (["--split", "train", "--val-split", "val"], (10, 6)),
        (["--val-split", "val"], (10, 6)),
    ],
)
def test_what_is_held_out(cli, voc, tmp_path, flags, sizes):
    outcome = cli("train", voc, "--out", tmp_path, *QUICK, "--model", "linear", *flags)
    assert outcome.code == 0, outcome.err
    summary = json.loads((tmp_path / "run.json").read_text())["summary"]
    assert (summary["train_images"], summary["validation_images"]) == sizes


def test_train_and_evaluate_share_a_feature_cache(cli, squares, tmp_path):
    cache, validation = tmp_path / "cache", make_squares(tmp_path / "val", 6, seed=1)
    flags = ["--freeze-backbone", "--val", validation, "--feature-cache", cache]
    assert cli("train", squares, "--out", tmp_path / "run", *QUICK, *flags).code == 0
    assert len(cached(cache)) == 48 + 6
    before = (cache / "cache.sqlite").read_bytes()

    scores = cli("evaluate", tmp_path / "run", validation, "--json", "--feature-cache", cache).out
    assert json.loads(scores)["mAP"] == load(tmp_path / "run").summary["metrics"]["mAP"]
    assert (cache / "cache.sqlite").read_bytes() == before


def test_a_failed_report_does_not_lose_the_run(cli, squares, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("no fonts")

    monkeypatch.setattr("mlic_fast.report.write_report", fail)
    outcome = cli("train", squares, "--out", tmp_path, *TINY, "--epochs", 1, "--freeze-backbone")
    assert outcome.code == 0
    assert "could not be written: no fonts" in outcome.err
    assert load(tmp_path).summary["finished"]


@pytest.mark.slow
def test_a_report_is_written(cli, squares, tmp_path):
    outcome = cli("train", squares, "--out", tmp_path, *TINY, "--epochs", 1)
    assert str(tmp_path / "report.html") in outcome.out
    assert "<html" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "gcn"], "the models are"),
        (["--recipe", "papers"], "give default, paper or a TOML file"),
        (["--set", "tau"], "KEY=VALUE"),
        (["--set", "tua=1"], "Options of linear: pooling"),
        (["--set", "epochs=2"], "epochs is given twice"),
        (["--batch-size", 0], "batch_size should be greater than 0"),
        (["--val-fraction", 20], "val_fraction should be less than 1"),
        (["--val", "val.csv", "--val-fraction", 0.1], "either --val-fraction or"),
        (["--val", "absent.csv"], "absent.csv"),
    ],
)
def test_mistakes_exit_2_with_one_message(cli, squares, tmp_path, flags, message):
    outcome = cli("train", squares, "--out", tmp_path / "run", *QUICK, *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err and outcome.err.count("Error: ") == 1
    assert not (tmp_path / "run").exists()
