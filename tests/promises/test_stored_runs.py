"""Run folders and checkpoints of every format that was released, through the documented API."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import mlic_fast as mf
from tests.promises import store
from tests.promises.store import CALLS, STORED

FORMATS = sorted(folder.name for folder in STORED.glob("format*"))
ALL = [f"{folder}/{name}" for folder in FORMATS for name in CALLS[folder]]
STOPPED = [run for run in ALL if store.is_stopped(Path(run).name)]
UNTRAINED = ["format3/names-fused"]
FINISHED = [run for run in ALL if run not in STOPPED + UNTRAINED]
UNFINISHED = [run for run in STOPPED if (STORED / run / "run.json").exists()]
INT8 = [run for run in FINISHED if run.endswith(("int8", "quantized"))]


class Stored:
    """A copy of a stored run, with its call and the results of the release that wrote it."""

    def __init__(self, run, tmp_path):
        original = STORED / run
        self.name = original.name
        self.folder = shutil.copytree(original, tmp_path / self.name)
        self.call = CALLS[original.parent.name][self.name]
        self.data = mf.read_labels(self.call.labels)
        self.expected = torch.tensor(store.entries(Path("probabilities.json"))[self.name])
        self.is_int8 = self.name.endswith(("int8", "quantized"))
        # Another processor may round a byte of an int8 backbone the other way.
        self.tolerance = 0.02 if self.is_int8 else 1e-3 if store.is_stopped(self.name) else 1e-4

    def assert_predicted_by(self, run):
        assert self.expected.std(0).max() > 0.01  # a model that ignored its input proves nothing
        assert run.uses_int8 == self.is_int8 and run.uses_fused == self.name.endswith("fused")
        found = self.call.probabilities(run)
        torch.testing.assert_close(found, self.expected, rtol=0, atol=self.tolerance)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir((STORED / request.param).parent)  # the stored paths are relative
    with store.plain_cpu():
        yield Stored(request.param, tmp_path)


def each(runs):
    return pytest.mark.parametrize("stored", runs, indirect=True)


def test_every_model_has_a_stored_run():
    models = {call.model for folder in FORMATS for call in CALLS[folder].values()}
    assert set(mf.list_models()) <= models


@pytest.mark.parametrize("folder", FORMATS)
def test_every_stored_run_is_in_the_table(folder):
    found = {path.name for path in (STORED / folder).iterdir() if path.is_dir()}
    assert found - {"images"} == set(CALLS[folder])


@each(FINISHED)
def test_a_finished_run_opens_whole_and_predicts_the_same(stored):
    run = mf.load(stored.folder)
    stored.assert_predicted_by(run)
    written = json.loads((stored.folder / "run.json").read_text())
    assert run.labels == written["model"]["labels"]
    assert run.summary["finished"]
    epochs = [record["epoch"] for record in run.history]
    assert epochs == list(range(1, stored.call.settings["epochs"] + 1))

    names = [path.name for path in stored.data.paths]
    rows = [names.index(path.name) for path in run.evaluation.paths]
    targets = stored.data.aligned(run.labels, absent=mf.UNKNOWN).targets
    # Folds cannot judge the positives of a label that has them all in one.
    unjudged = (run.evaluation.targets == mf.UNKNOWN) & bool(run.summary.get("folds"))
    assert ((run.evaluation.targets == targets[rows]) | unjudged).all()
    # The stored scores are from before any calibration or later quantizing.
    is_own = not run.summary.get("folds")
    if is_own and run.calibration is None and not stored.name.endswith("quantized"):
        scores = run.evaluation.logits.sigmoid()
        torch.testing.assert_close(scores, stored.expected[rows], rtol=0, atol=0.02)


@each(UNTRAINED)
def test_a_run_from_names_opens_and_predicts_the_same(stored):
    stored.assert_predicted_by(run := mf.load(stored.folder))
    assert run.by_name == run.labels == stored.data.names


def test_a_finished_run_opens_under_the_name_of_its_model():
    runs = {name: mf.load(STORED / name, "cpu", engine="torch") for name in FINISHED}
    found = {name: (run.recipe["model"], run.model.name) for name, run in runs.items()}
    calls = {name: CALLS[Path(name).parent.name][Path(name).name] for name in FINISHED}
    assert found == {name: (call.model, call.model) for name, call in calls.items()}


@each([run for run in FINISHED if run.endswith("decided")])
def test_goals_and_calibration_are_kept(stored):
    run = mf.load(stored.folder)
    written = json.loads((stored.folder / "run.json").read_text())
    assert {name: goal["recall"] for name, goal in run.threshold_goals.items()} == dict.fromkeys(
        run.labels, 0.6
    )
    scale, shift = (torch.tensor(written["calibration"][key]) for key in ("scale", "shift"))
    expected = (torch.tensor(written["thresholds"]).logit() * scale + shift).sigmoid()
    torch.testing.assert_close(run.thresholds, expected, rtol=0, atol=1e-4)


@each(["format1/linear", "format2/ml_gcn-neighbours"])
def test_the_report_reads_the_stored_scores(stored, cli):
    """The second run stores a tally in place of its logits, as a large one does."""
    outcome = cli("report", stored.folder)
    assert outcome.code == 0, outcome.err
    score = mf.metrics.evaluate(stored.expected.logit(1e-6), stored.data.targets)["mAP"]
    page = (stored.folder / "report.html").read_text("utf-8")
    assert re.search(rf">mAP<\D*{score:.3f}", page)


@each(STOPPED)
def test_the_same_call_resumes_a_stopped_run_and_ends_where_its_release_did(stored):
    notes = []
    run = stored.call.train(stored.folder, resume=True, note=notes.append)
    assert any(note.startswith("Resuming epoch 2") for note in notes)
    assert run.summary["finished"]
    # The kept epoch may be an early one, so the losses must vouch for the others.
    losses = store.entries(Path("losses.json"))[stored.name]
    found = [record["loss"] for record in run.history]
    assert found == pytest.approx(losses, rel=stored.tolerance)
    stored.assert_predicted_by(run)
    stored.assert_predicted_by(mf.load(stored.folder))


@each([run for run in STOPPED if run.endswith(("default", "many", "neighbours"))])
def test_a_resumed_run_has_the_name_of_the_model_that_it_began_with(stored):
    run = stored.call.train(stored.folder, resume=True)
    assert run.recipe["model"] == run.model.name == stored.call.model


@each(UNFINISHED)
def test_an_unfinished_run_opens(stored):
    run = mf.load(stored.folder)
    assert not run.summary["finished"] and run.uses_int8 == stored.is_int8
    assert stored.call.probabilities(run).std(0).max() > 0.01


@each(["format1/stopped", "format2/stopped-default-many"])
def test_a_stopped_run_refuses_another_call(stored):
    recipe = mf.training.load_recipe(**stored.call.settings, lr=0.123)
    with pytest.raises(ValueError, match="lr was"):
        mf.training.train(stored.data, stored.folder, recipe, resume=True, **stored.call.keywords)


@each(["format1/mlcnn_if", "format1/ml_gcn-many", "format2/default-many", "format2/dfa-second"])
@pytest.mark.parametrize("source", ["call", "run"])
def test_resuming_a_finished_run_trains_nothing(stored, source):
    notes = []
    if source == "call":
        recipe = mf.training.load_recipe(**stored.call.settings)
    else:
        recipe = mf.training.Recipe(**mf.load(stored.folder).recipe)
    keywords = stored.call.keywords | {"resume": True, "note": notes.append}
    run = mf.training.train(stored.data, stored.folder, recipe, **keywords)
    assert any("already finished" in note for note in notes)
    stored.assert_predicted_by(run)


@each(
    [
        "format1/ml_gcn-frozen",
        "format2/ml_gcn-neighbours",
        "format2/ml_m_gat-neighbours",
        "format2/linear-int8",
        "format2/linear-second",
        "format2/dfa-second",
    ]
)
def test_a_new_run_goes_on_from_a_stored_one(stored, tmp_path):
    labels = mf.load(stored.folder).labels
    recipe = mf.training.load_recipe(freeze_backbone=True, epochs=1, batch_size=8)
    data = mf.read_labels(store.THIRD)
    run = mf.training.train(data, tmp_path / "next", recipe, init=stored.folder)
    assert run.labels == labels + [name for name in data.names if name not in labels]
    staying = [labels.index("green"), labels.index("red")]
    found = stored.call.probabilities(mf.load(run.folder))[:, staying]
    torch.testing.assert_close(found, stored.expected[:, staying], rtol=0, atol=stored.tolerance)


@each(["format1/ml_gcn", "format2/ml_m_gat-neighbours"])
def test_a_run_that_records_no_images_takes_thresholds_only_by_hand(stored, cli):
    outcome = cli("thresholds", stored.folder, store.THIRD, "--recall", 0.5)
    assert outcome.code == 2 and "does not record what it trained on" in outcome.err
    assert cli("thresholds", stored.folder, "--set", "blue=0.25").code == 0
    run = mf.load(stored.folder)
    assert run.thresholds[run.labels.index("blue")].item() == pytest.approx(0.25)
    stored.assert_predicted_by(run)


@each(["format2/default-quantized", "format2/linear-int8", "format2/dfa-third"])
def test_new_thresholds_leave_a_stored_run_predicting_the_same(stored, cli):
    outcome = cli("thresholds", stored.folder, store.SQUARES, "--recall", 0.5, "--label", "blue")
    assert outcome.code == 0, outcome.err
    run = mf.load(stored.folder)
    assert run.threshold_goals["blue"]["recall"] == 0.5
    stored.assert_predicted_by(run)


@each(INT8)
def test_a_stored_run_exports_with_int8(stored, tmp_path):
    run, file = mf.load(stored.folder), tmp_path / "model.onnx"
    mf.inference.export(run, file, int8=True)
    assert json.loads(file.with_suffix(".onnx.json").read_text())["int8"]
    prepare = mf.data.eval_transform(run.preprocessing)
    images = np.stack([prepare(mf.load_image(path)) for path in stored.data.paths])
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {session.get_inputs()[0].name: images})
    torch.testing.assert_close(torch.tensor(found), stored.expected, rtol=0, atol=stored.tolerance)


def test_storing_adds_only_the_runs_that_are_missing(tmp_path):
    current = store.current_format()
    assert current in FORMATS, "run python -m tests.promises.store"
    shutil.copytree(STORED / "inputs", tmp_path / "inputs")
    folder = shutil.copytree(STORED / current, tmp_path / current)
    shutil.rmtree(folder / "default-many")
    kept = {file: file.read_bytes() for file in folder.glob("*/*")}
    scores = store.entries(folder / "probabilities.json")
    del scores["default-many"]
    (folder / "probabilities.json").write_text(json.dumps(scores))
    store.main(tmp_path)
    assert {file: file.read_bytes() for file in kept} == kept
    assert store.entries(folder / "probabilities.json").items() > scores.items()
    assert mf.load(folder / "default-many").summary["finished"]
    assert not any(bytes(tmp_path) in file.read_bytes() for file in folder.glob("default-many/*"))
