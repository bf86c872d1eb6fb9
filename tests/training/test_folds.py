"""The default run: frozen, with every image scored by a head that did not see it."""

import numpy as np
import pytest
import torch

import mlic_fast as mf
from mlic_fast.data.split import fold_numbers, held_out
from mlic_fast.training import Recipe, load_recipe, resolving, train
from mlic_fast.training.scores import _answerable
from tests.training.common import assert_same_run
from tests.training.sets import learnable, noise, on_features, stop_at


@pytest.mark.parametrize(
    ("source", "settings", "frozen"),
    [
        ("default", {}, True),
        ("default", {"backbone": "resnet18", "model": "dfa"}, True),
        ("default", {"freeze_backbone": False}, False),
        ("default", {"tune_stages": 2}, False),
        ("default", {"pretrained": False}, False),
        ("default", {"model": "mlcnn_if"}, False),
        ("paper", {}, False),
    ],
)
def test_only_a_named_pretrained_backbone_is_frozen_by_default(source, settings, frozen):
    assert load_recipe(source, **settings).freeze_backbone == frozen


def test_a_model_that_you_built_is_still_tuned(squares, tmp_path):
    data = mf.read_labels(squares)
    model = mf.create_model("linear", data.names, backbone="test_resnet", pretrained=False)
    run = train(data, tmp_path, load_recipe(epochs=1, image_size=32), model=model)
    assert not run.recipe["freeze_backbone"] and run.summary["validation_images"] == 10


def test_every_image_is_scored_and_teaches_the_head(tmp_path):
    data, x = learnable(120)
    run = on_features(data, x, tmp_path / "a")
    summary, stored = run.summary, run.evaluation
    assert (summary["train_images"], summary["validation_images"], summary["folds"]) == (120, 0, 5)
    assert stored.held_out and torch.equal(stored.targets, data.targets)
    assert summary["epoch"] == len(run.history)
    figures = mf.metrics.evaluate(stored.logits, stored.targets, **run.decision_rule())
    assert summary["metrics"] == pytest.approx(
        {key: figures[key] for key in summary["metrics"] if key in figures}
        | {k: v for k, v in summary["metrics"].items() if k.startswith("mAP_")}
    )
    low, high = summary["intervals"]["mAP"]
    assert 0.6 < low < summary["metrics"]["mAP"] < high <= 1

    alone = on_features(data, x, tmp_path / "b", folds=0, val_fraction=0.0)
    torch.testing.assert_close(run.model.state_dict(), alone.model.state_dict(), atol=0, rtol=0)
    assert alone.summary["metrics"] is None and alone.calibration is None
    assert_same_run(train(data, tmp_path / "c", Recipe(**run.recipe), features=x), run)


@pytest.mark.parametrize(
    ("model", "options"), [("linear", {}), ("ml_gcn", {"hidden": 8, "epochs": 20, "lr": 1e-3})]
)
def test_a_head_that_has_learned_noise_by_heart_is_shown_chance(tmp_path, model, options):
    data, x = noise(200)
    run = on_features(data, x, tmp_path, model=model, **options)
    assert mf.metrics.evaluate(run.logits(features=x), data.targets)["mAP"] > 0.9
    assert run.summary["metrics"]["mAP"] < 0.42


def test_no_label_graph_knows_the_images_that_it_scores(tmp_path, monkeypatch):
    counted, count = [], mf.ops.cooccurrence
    monkeypatch.setattr(mf.ops, "cooccurrence", lambda y: counted.append(len(y)) or count(y))
    on_features(*learnable(50), tmp_path, model="neighbours", epochs=1)
    assert counted == [50, *[40] * 5]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, (80, 20, 0, 20)),
        ({"val_fraction": 0.0}, (100, 0, 1, 20)),
        ({"folds": 4}, (100, 0, 1, 25)),
    ],
)
def test_a_large_set_holds_one_part_out(tmp_path, monkeypatch, settings, sizes):
    monkeypatch.setattr(resolving, "SMALL_SET", 99)
    summary = on_features(*learnable(100), tmp_path, epochs=1, **settings).summary
    keys = "train_images", "validation_images", "folds", "decided_on"
    assert tuple(summary[key] for key in keys) == sizes


@pytest.mark.parametrize("settings", [{"val_fraction": 0.3}, {"patience": 2}, {"folds": 0}])
def test_a_validation_set_can_be_asked_for(tmp_path, settings):
    run = on_features(*learnable(60), tmp_path, epochs=2, **settings)
    assert run.summary["validation_images"] >= 12 and run.recipe["folds"] == 0


def test_a_handful_of_validation_images_is_shown_and_chooses_nothing(tmp_path):
    data, x = learnable(110)
    few = data.subset(range(100, 110))
    wrong = mf.LabelSet.from_targets(few.paths, 1 - few.targets, few.names)
    given = {"validation": wrong, "validation_features": x[100:], "features": x[:100]}
    run = train(data.subset(range(100)), tmp_path, load_recipe(lr=0.01, epochs=8), **given)
    assert (run.summary["epoch"], run.summary["decided_on"]) == (8, 110)
    assert len(run.evaluation.paths) == 10 and run.summary["metrics"]["mAP"] < 0.7


def test_a_run_that_is_stopped_among_its_folds_ends_the_same(tmp_path):
    data, x = learnable(60)
    recipe = load_recipe(epochs=2)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "a", recipe, features=x, track=stop_at("Scoring folds"))
    assert not mf.load(tmp_path / "a").summary["finished"]
    run = train(data, tmp_path / "a", recipe, features=x, resume=True)
    assert_same_run(run, whole := train(data, tmp_path / "b", recipe, features=x))
    assert torch.equal(run.evaluation.logits, whole.evaluation.logits)


def test_a_label_with_one_example_is_named_and_not_scored(cli, tmp_path):
    data, x = learnable(60)
    rows = ["|".join(np.array(data.names)[row == 1]) for row in data.targets.numpy()]
    rows[0] += "|once"
    lines = ["image,labels", *(f"{i}.jpg,{row}" for i, row in enumerate(rows))]
    (tmp_path / "l.csv").write_text("\n".join(lines))
    np.save(tmp_path / "x.npy", x)
    outcome = cli(
        "train",
        tmp_path / "l.csv",
        "--features",
        tmp_path / "x.npy",
        "--out",
        tmp_path / "run",
        "--no-report",
    )
    (row,) = (line.split() for line in outcome.out.splitlines() if line.startswith("once"))
    assert row[:3] == ["once", "1", "-"] and "'once' (+9)" in outcome.out
    assert "Epoch" not in outcome.out + outcome.err and outcome.out.count("precision") == 1


@pytest.mark.parametrize("images", [1, 2, 3])
def test_the_smallest_sets_train(tmp_path, images):
    data = mf.LabelSet.from_lists([f"{i}.jpg" for i in range(images)], [["a"], ["b"], []][:images])
    run = on_features(data, torch.eye(3)[:images], tmp_path, epochs=2)
    assert run.summary["folds"] == (images if images > 1 else 0)
    assert run.probabilities(features=torch.eye(3)).isfinite().all()


@pytest.mark.parametrize("seed", range(5))
def test_folds_spread_a_rare_label_and_split_no_group(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(60, size=150)
    targets = random.random((150, 4)) < 0.3
    targets[:, 3] = np.isin(groups, np.unique(groups)[:5])
    data = mf.LabelSet.from_targets([f"{i}.jpg" for i in range(150)], targets, ["a", "b", "c", "d"])
    folds, held = (
        fold_numbers(data, 5, seed, groups),
        held_out(data, 0.2, seed, groups, stable=True),
    )
    for side in (folds, held):
        assert len(set(zip(groups, side, strict=True))) == len(set(groups))
    assert set(folds[targets[:, 3]]) == set(range(5))
    assert 28 <= held.sum() <= 30 and 0 < targets[held, 3].sum() < targets[:, 3].sum()


def test_a_label_whose_negatives_lie_in_one_fold_is_not_judged():
    targets = [[0, 0, 1], [1, 1, 0], [1, 0, 0], [1, 1, 0]]
    data = mf.LabelSet.from_targets(["a", "b", "c", "d"], targets, ["x", "y", "z"])
    found = _answerable(data, np.array([0, 0, 1, 1])).targets.T.tolist()
    assert found == [[mf.UNKNOWN] * 4, [0, 1, 0, 1], [mf.UNKNOWN, 0, 0, 0]]
