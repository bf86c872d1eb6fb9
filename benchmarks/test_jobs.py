"""The machinery of ``python -m benchmarks.jobs``, on tiny networks."""

import pytest
import timm
import torch

import mlic_fast as mf
from benchmarks.jobs import closeness, upkeep
from benchmarks.jobs.backbone import step_times
from benchmarks.jobs.commands import Commands
from benchmarks.jobs.default import DefaultJobs
from benchmarks.jobs.forms import FORMS
from benchmarks.jobs.measures import Jobs, enlarged
from benchmarks.jobs.tables import STEPS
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
    flags = "--backbone", backbone, "--no-report", *jobs.our_flags
    commands = jobs.commands
    default = DefaultJobs(jobs.data, commands, 40, 1, backbone, flags, camera=(800, 600))
    rows = list(default.whole_jobs())
    assert [row["images"] for row in rows] == [40, 20, 1, 5]
    head = commands.head_of(default.run)
    _, theirs = commands.peer("predict", backbone, jobs.test, "--head", head, "--float32")
    _, ours = commands.our_predictions(default.run, jobs.test, "--engine", "onnx")
    theirs = mf.load(default.run).calibration(theirs)
    torch.testing.assert_close(ours.sigmoid(), theirs.sigmoid(), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_no_step_is_quicker_than_its_floor(jobs, tmp_path):
    data, recipe = jobs[0].test, mf.training.load_recipe(**SMALL | {"backbone": "test_vit"})
    run = mf.training.train(data, tmp_path / "run", recipe)
    for row in step_times(run.folder, data.paths[:5]):
        assert row["ms"].keys() == STEPS.keys()
        assert all(0 < floor < row["ms"][name] for name, floor in row["floors"].items())
    rows = list(closeness.beside_float32(run.folder, data))
    assert all(0 < row["moved"][0] <= row["moved"][1] < 0.2 for row in rows)
    assert len({tuple(row["moved"]) for row in rows}) == len(closeness.KINDS)


@pytest.mark.slow
def test_only_the_files_that_are_reduced_count_for_reduced_decoding(jobs, tmp_path):
    data = jobs[0].test
    small = enlarged(data.subset(range(8)), tmp_path / "small", (40, 40))
    large = enlarged(data.subset(range(8, 20)), tmp_path / "large", (400, 400))
    data = mf.LabelSet.from_targets([*small.paths, *large.paths], data.targets, data.names)
    (row,) = closeness.beside_whole_decoding(data, data, **SMALL)
    assert row["images"] == 12 and row["moved"][0] > 0


def test_every_form_is_timed(tmp_path):
    rows = list(upkeep.reading(tmp_path, [30, 60]))
    assert {row["form"]: list(row["seconds"]) for row in rows} == {f: [30, 60] for f in FORMS}


def test_new_labels_alone_leave_the_old_ones_score(jobs):
    recipe = mf.training.load_recipe(freeze_backbone=True, model="linear", **SMALL)
    first, alone, both = upkeep.more_labels(jobs[0], recipe, added=1, images=20)
    assert first["old"] == alone["old"] and first["added"] is None and both["added"] > 0
