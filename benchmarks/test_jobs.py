"""The machinery of ``python -m benchmarks.jobs``, on tiny networks."""

import pytest
import timm
import torch

import mlic_fast as mf
from benchmarks.jobs import upkeep
from benchmarks.jobs.commands import Commands
from benchmarks.jobs.forms import FORMS
from benchmarks.jobs.measures import Jobs
from tests.fixtures import make_squares
from tests.inference.common import SMALL


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """Both sides load the same untrained backbone, as if it had been published."""
    monkeypatch.setenv("MLIC_FAST_CACHE", str(tmp_path / "graphs"))
    file = make_squares(tmp_path / "images", 80)
    header, *rows = file.read_text().splitlines()
    splits = ["train", "train", "val", "test"] * 20
    file.write_text("\n".join([f"{header},split", *map(",".join, zip(rows, splits, strict=True))]))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "network")
    flags = "--image-size", 224, "--model", "linear", "--epochs", 20
    return Jobs(file, Commands(tmp_path), 10, 2, flags), "local-dir:network"


@pytest.mark.slow
def test_the_peer_computes_the_scores_that_we_do(jobs):
    jobs, backbone = jobs
    (row,) = jobs.train(backbone, int8=False)
    run, commands = jobs.commands.work / "runs" / backbone, jobs.commands
    _, theirs = commands.peer(
        "predict", backbone, jobs.test, "--head", commands.head_of(run), "--float32"
    )
    _, ours = commands.our_predictions(run, jobs.test, "--engine", "onnx")
    torch.testing.assert_close(ours.sigmoid(), theirs.sigmoid(), atol=1e-3, rtol=0)
    assert row["mAP"] == pytest.approx(
        100 * mf.metrics.evaluate(theirs, jobs.test.targets)["mAP"], abs=5
    )


def test_every_form_is_timed(tmp_path):
    rows = list(upkeep.reading(tmp_path, [30, 60]))
    assert {row["form"]: list(row["seconds"]) for row in rows} == {f: [30, 60] for f in FORMS}


def test_new_labels_alone_leave_the_old_ones_score(jobs):
    recipe = mf.training.load_recipe(freeze_backbone=True, model="linear", **SMALL)
    first, alone, both = upkeep.more_labels(jobs[0], recipe, added=1, images=20)
    assert first["old"] == alone["old"] and first["added"] is None and both["added"] > 0
