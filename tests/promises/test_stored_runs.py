"""Run folders and checkpoints of every format that was released."""

import json
import shutil

import pytest
import torch

import mlic_fast as mf
from mlic_fast.runs.evaluation import tally_of
from mlic_fast.runs.folder import FORMAT_VERSION
from tests.promises import store
from tests.promises.store import STORED
from tests.training.common import assert_same_run

FORMATS = [STORED / f"format{version}" for version in range(1, FORMAT_VERSION + 1)]
RUNS = [path.parent for folder in FORMATS for path in sorted(folder.glob("*/run.json"))]


def test_every_model_has_a_stored_run():
    assert set(mf.list_models()) <= {run.name for run in RUNS}


@pytest.mark.parametrize("folder", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_a_stored_run_opens_whole_and_predicts_the_same(folder, monkeypatch):
    data = mf.read_labels(folder.parent / "images/labels.csv")
    expected = json.loads((folder.parent / "probabilities.json").read_text())[folder.name]
    expected = torch.tensor(expected)
    assert expected.std(0).max() > 0.01  # a model that ignored its input would prove nothing

    run = mf.load(folder, "cpu")
    torch.testing.assert_close(run.probabilities(data.paths), expected, rtol=0, atol=1e-4)
    assert run.labels == ["blue", "green", "red"]
    assert [record["epoch"] for record in run.history] == list(range(1, 26))
    assert torch.equal(run.evaluation.targets, data.targets)
    monkeypatch.chdir(folder.parent)  # the stored paths are relative
    torch.testing.assert_close(run.evaluation.logits.sigmoid(), expected, rtol=0, atol=0.02)
    scores = mf.metrics.evaluate(run.evaluation.logits, data.targets)
    stored = tally_of(mf.load(folder, "cpu").evaluation, run.thresholds).figures()
    assert stored["mAP"] == pytest.approx(scores["mAP"], abs=0.02)
    assert run.summary["finished"] and run.recipe["model"] == folder.name.partition("-")[0]


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_checkpoint_resumes(folder, tmp_path):
    out = shutil.copytree(folder / "stopped", tmp_path / "run")
    checkpoint = torch.load(out / "checkpoint.pt", weights_only=True)
    recipe, notes = mf.training.Recipe(**checkpoint["recipe"]), []
    data = mf.read_labels(folder / "images/labels.csv")
    run = mf.training.train(data, out, recipe, resume=True, note=notes.append)
    assert any(note.startswith("Resuming epoch 2") for note in notes)
    assert run.history[0]["loss"] == checkpoint["history"][0]["loss"]
    assert len(run.history) == 3 and run.summary["finished"]


def test_the_same_call_resumes_a_checkpoint_under_the_defaults_of_its_release(tmp_path):
    data = mf.read_labels(FORMATS[0] / "images/labels.csv")
    then = torch.load(FORMATS[0] / "stopped/checkpoint.pt", weights_only=True)["recipe"]
    assert store.stopped_recipe().options["pooling"] != then["options"]["pooling"]
    runs = [
        mf.training.train(
            data, shutil.copytree(FORMATS[0] / "stopped", tmp_path / name), recipe, resume=True
        )
        for name, recipe in [("now", store.stopped_recipe()), ("then", mf.training.Recipe(**then))]
    ]
    assert_same_run(*runs)


def test_a_run_that_is_older_than_one_of_its_models_options_resumes(tmp_path):
    out = shutil.copytree(FORMATS[0] / "mlcnn_if", tmp_path / "run")
    stored, notes = mf.load(out).recipe, []
    assert "normalize" not in stored["options"]
    data = mf.read_labels(FORMATS[0] / "images/labels.csv")
    mf.training.train(data, out, mf.training.Recipe(**stored), resume=True, note=notes.append)
    assert any("already finished" in note for note in notes)


def test_storing_adds_only_the_runs_that_are_missing(tmp_path):
    folder = shutil.copytree(FORMATS[-1], tmp_path / FORMATS[-1].name)
    shutil.rmtree(folder / "linear")
    kept = {file: file.read_bytes() for file in folder.glob("*/*")}
    scores = json.loads((folder / "probabilities.json").read_text())
    del scores["linear"]
    (folder / "probabilities.json").write_text(json.dumps(scores))
    store.main(tmp_path)
    assert {file: file.read_bytes() for file in kept} == kept
    assert json.loads((folder / "probabilities.json").read_text()).items() > scores.items()
    assert mf.load(folder / "linear").summary["finished"]
