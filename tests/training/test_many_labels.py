"""Runs whose logits are never held or stored whole. The limits are lowered to suit small ones."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.metrics import matrices
from mlic_fast.runs import evaluation
from mlic_fast.training import load_recipe, train
from tests.fixtures import make_squares
from tests.marks import slow_except
from tests.models.common import SMALL, image_size
from tests.report.common import Page
from tests.training.common import HOLD_OUT, assert_same_run, long_tail, stop_in_epoch_2, tiny_recipe

AT_ONCE = 2000


def lower_limits(monkeypatch):
    monkeypatch.setattr(matrices, "READ_AT_ONCE", AT_ONCE)
    monkeypatch.setattr(evaluation, "_SMALL", 0)
    monkeypatch.setattr(evaluation, "_NARROW", 0)


@pytest.fixture
def bounded(monkeypatch):
    """Fails the test that makes the targets of a whole label set."""
    lower_limits(monkeypatch)
    monkeypatch.setattr(mf.LabelSet, "targets", property(lambda _: pytest.fail("dense targets")))


def make_pictures(folder, seed=0):
    """The label file of squares with 80 names for each colour."""
    squares = make_squares(folder, seed=seed)
    header, *rows = (line.split(",") for line in squares.read_text().splitlines())
    lines = [
        f"{image}," + "|".join(f"{c}{i}" for c in colours.split("|") if c for i in range(80))
        for image, colours in rows
    ]
    (folder / "labels.csv").write_text("\n".join([",".join(header), *lines]))
    return folder / "labels.csv"


@pytest.fixture
def pictures(tmp_path):
    return make_pictures(tmp_path / "pictures")


@pytest.fixture
def others(tmp_path):
    return mf.read_labels(make_pictures(tmp_path / "others", seed=1))


def on_features(folder, settings=HOLD_OUT, **options):
    data, features = long_tail()
    recipe = load_recipe(freeze_backbone=True, epochs=3, ema=0.5, **settings)
    return train(data, folder, recipe, features=features, **options)


@pytest.mark.parametrize(("settings", "width"), [(HOLD_OUT, 48), ({}, 240)], ids=["share", "folds"])
def test_scoring_in_blocks_gives_the_same_run_and_report(tmp_path, monkeypatch, settings, width):
    """A validation set's features are stored, and the logits of folds, whose heads are gone."""
    dense = on_features(tmp_path / "dense", settings)
    logits, targets = dense.evaluation.logits, dense.evaluation.targets
    expected = Page(mf.report.write_report(dense))
    lower_limits(monkeypatch)
    run = mf.load(on_features(tmp_path / "run", settings).folder)
    assert run.summary["metrics"] == pytest.approx(dense.summary["metrics"], abs=1e-4)
    assert_close(run.thresholds, dense.thresholds)
    rows = zip(Page(mf.report.write_report(run)).rows, expected.rows, strict=True)
    assert sum(found != row for found, row in rows) <= 1  # the last bit may part two tied logits
    assert np.load(run.folder / "evaluation.npy").shape == (len(logits), width)
    assert_close(run.evaluation.logits, logits)
    assert torch.equal(run.evaluation.targets, targets)


def test_a_checkpoint_holds_no_logits_and_resumes_exactly(tmp_path, bounded):
    with pytest.raises(KeyboardInterrupt):
        on_features(tmp_path / "run", track=stop_in_epoch_2)
    checkpoint = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)
    assert checkpoint["best"].keys() == {"epoch", "kind", "state", "metrics"}
    resumed, unbroken = on_features(tmp_path / "run", resume=True), on_features(tmp_path / "whole")
    assert_same_run(resumed, unbroken)
    for name in ("evaluation.npy", "evaluation.safetensors"):
        assert (resumed.folder / name).read_bytes() == (unbroken.folder / name).read_bytes()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_stored_scores_are_the_best_epochs_and_not_the_last(
    pictures, others, tmp_path, bounded, frozen
):
    data = mf.read_labels(pictures)
    opposite = mf.LabelSet.from_targets(others.paths, 1 - others.rows(range(48)), others.names)
    recipe = tiny_recipe(freeze_backbone=frozen, epochs=4, closed_form=False, batch_size=8, folds=0)
    run = train(data, tmp_path / "run", recipe, validation=opposite)
    assert run.summary["epoch"] < 4
    stored = evaluation.tally_of(
        run.evaluation, run.cuts, run.rare_weight, run.label_counts
    ).figures()
    again = mf.metrics.evaluate(run.evaluation.logits, opposite.lazy_targets)
    assert stored["mAP"] == run.summary["metrics"]["mAP"] == pytest.approx(again["mAP"], abs=0.005)


def test_a_report_needs_neither_logits_nor_images(pictures, tmp_path, bounded):
    run = train(mf.read_labels(pictures), tmp_path / "run", tiny_recipe(model="ml_m_gat"))
    assert not (run.folder / "evaluation.npy").exists()
    assert_close(run.evaluation.logits, run.logits(run.evaluation.paths))
    before = Page(mf.report.write_report(mf.load(run.folder))).rows
    run.thresholds = torch.zeros(240)  # other thresholds need the logits, and get them
    assert {row[5] for row in Page(mf.report.write_report(run)).rows} == {"1.000"}

    shutil.rmtree(pictures.parent)
    moved = mf.load(run.folder)
    assert Page(mf.report.write_report(moved)).rows == before
    assert moved.evaluation.targets.shape == (10, 240)
    with pytest.raises(ValueError, match=r"does not store its logits.*not found"):
        _ = moved.evaluation.logits


def test_the_commands_give_the_dense_figures(cli, pictures, tmp_path, monkeypatch):
    runs = [tmp_path / "a", tmp_path / "b"]
    for seed, folder in enumerate(runs):
        train(mf.read_labels(pictures), folder, tiny_recipe(seed=seed))

    def results():
        evaluated = cli("evaluate", runs[0], pictures, "--json", "--per-label").out
        compared = cli("compare", *runs, "--data", pictures, "--json").out
        assert cli("report", runs[0], pictures).code == 0
        return json.loads(evaluated), json.loads(compared), Page(runs[0] / "report.html").text

    expected = results()
    assert {"P@1", "P@3", "P@5", "nDCG@5", "mAP_rare"} <= expected[0].keys()
    lower_limits(monkeypatch)
    monkeypatch.setattr(mf.LabelSet, "targets", property(lambda _: pytest.fail("dense targets")))
    assert results() == expected


def test_unknown_targets_of_joined_sets_are_stored_in_little_room(tmp_path, bounded):
    data, features = long_tail()
    other = mf.LabelSet.from_lists([f"other{i}" for i in range(600)], [["new"], []] * 300)
    recipe = load_recipe(freeze_backbone=True, epochs=1, val_fraction=0.9)
    run = train(data + other, tmp_path, recipe, features=torch.cat([features, -features[:600]]))
    targets = run.evaluation.targets
    joined = [path.name.startswith("other") for path in run.evaluation.paths]
    assert (targets[joined, :-1] == mf.UNKNOWN).all()
    assert set(targets[joined, -1].tolist()) == {0, 1}
    stored = evaluation.matrices_of(mf.load(tmp_path).evaluation)[1].arrays()
    assert len(stored["values"]) == (targets == 1).sum()


@pytest.mark.parametrize(
    "name", ["ranking.images", *slow_except(["best", "targets.labels", "targets.ptr", "hits"])]
)
@pytest.mark.parametrize("change", [lambda a: a + 10**6, lambda a: a[1:], lambda a: a.float()])
def test_a_damaged_tally_is_named(tmp_path, bounded, name, change):
    import safetensors.torch

    file = on_features(tmp_path).folder / "evaluation.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    file.write_bytes(safetensors.torch.save(tensors | {name: change(tensors[name])}))
    with pytest.raises(ValueError, match=r"evaluation\.safetensors is damaged"):
        _ = mf.load(tmp_path).evaluation


def test_a_cut_file_of_rows_is_named(tmp_path, bounded):
    file = on_features(tmp_path).folder / "evaluation.npy"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"evaluation\.npy is damaged"):
        _ = mf.load(tmp_path).evaluation


def test_min_count_leaves_out_labels_and_their_vectors(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{i}.jpg,all|{'ab'[i % 2]}|only{i}" for i in range(40)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,labels", *rows]))
    np.save("x.npy", np.eye(2)[np.arange(40) % 2])
    np.save("vectors.npy", np.arange(43.0)[:, None])
    data = "labels.csv", "--features", "x.npy"
    flags = (
        "--model",
        "ml_gcn",
        "--no-report",
        "--epochs",
        1,
        "--embeddings",
        "vectors.npy",
        "--min-count",
    )
    outcome = cli("train", *data, "--out", "run", *flags, 20)
    assert "Left out 40 labels with under 20 images: 'only0'" in outcome.err
    run = mf.load("run")
    assert run.labels == [
        "a",
        "all",
        "b",
    ] and run.model.head.wrapped.wrapped.embeddings.tolist() == [
        [0],
        [1],
        [2],
    ]
    assert json.loads(cli("evaluate", "run", *data, "--json").out)["mAP"] == 1

    outcome = cli("train", *data, "--out", "none", *flags, 41)
    assert outcome.code == 2 and "most frequent label has only 40 images" in outcome.err
    inspect = "inspect", "labels.csv", "--no-check-images"
    assert json.loads(cli(*inspect, "--json", "--min-count", 21).out)["counts"] == {"all": 40}
    assert ["10", "3", "0.667"] in [line.split() for line in cli(*inspect).out.splitlines()]


def test_a_line_of_predict_names_twenty_labels_unless_more_are_asked_for(cli, tmp_path):
    run = on_features(tmp_path / "run")
    np.save(tmp_path / "x.npy", long_tail()[1][:1])
    predict = "predict", run.folder, "--features", tmp_path / "x.npy"
    assert cli(*predict, "--threshold", 0).out.rstrip().endswith(" and 220 more")
    assert cli(*predict, "--top-k", 30).out.count(",") == 29
    assert len(json.loads(cli(*predict, "--threshold", 0, "--json").out)[0]["labels"]) == 240


def test_a_run_and_its_evaluation_can_be_pickled(pictures, tmp_path, bounded):
    run = train(mf.read_labels(pictures), tmp_path / "run", tiny_recipe())
    scored, again = pickle.loads(pickle.dumps((run.evaluation, run)))
    assert torch.equal(scored.logits, again.evaluation.logits)
    assert torch.equal(scored.targets, again.evaluation.targets)


def test_min_count_says_how_to_build_a_model_of_your_own(tmp_path):
    data, features = long_tail()
    model = mf.models.create_feature_model("linear", data.names, 48)
    with pytest.raises(ValueError, match=r"without_rare\(min_count\).names"):
        train(data, tmp_path, load_recipe(min_count=20), model=model, features=features)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["neighbours", "ml_gcn", "sk_fusion"])
def test_a_frozen_run_learns_and_exports(pictures, others, tmp_path, name):
    data, small = mf.read_labels(pictures), SMALL[name] if name == "sk_fusion" else {}
    recipe = tiny_recipe(model=name, freeze_backbone=True, image_size=image_size(name), **small)
    run = train(data, tmp_path / "run", recipe, validation=others)
    assert run.summary["metrics"]["mAP"] > 0.8
    mf.inference.export(run, tmp_path / "model.pt2")  # which compares its scores with the run's
    assert (tmp_path / "model.pt2").exists()
