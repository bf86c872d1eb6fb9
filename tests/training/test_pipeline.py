import gc

import pytest
import torch

from mlic_fast import UNKNOWN, metrics
from mlic_fast.data import read_labels, split_labels
from mlic_fast.metrics import calibration
from mlic_fast.metrics.smoothed import f1_cuts
from mlic_fast.models import create_model, list_models
from mlic_fast.training import keeping, load, load_recipe, scores, selection, train
from tests.fixtures import make_squares
from tests.training.common import HOLD_OUT, tiny_recipe, train_tiny, uncalibrated


def assert_repeats_its_logged_score(run):
    stored, logged = run.evaluation, run.history[run.summary["epoch"] - 1]
    logits = run.logits(stored.paths)
    rounded = run.recipe["freeze_backbone"] and run.recipe.get("half_maps")
    torch.testing.assert_close(logits, stored.logits, atol=5e-3 if rounded else 1e-4, rtol=1e-4)
    assert metrics.evaluate(logits, stored.targets)["mAP"] == pytest.approx(logged["mAP"])
    assert logged["weights"] == run.summary["weights"]


def test_a_run_learns(squares, tmp_path):
    data, validation = split_labels(read_labels(squares), 0.25, 0)
    recipe = tiny_recipe(model="ml_gcn", hidden=[32], epochs=12, batch_size=6)
    assert train(data, tmp_path, recipe, validation=validation).history[-1]["mAP"] > 0.95


def test_a_run_keeps_its_best_epoch(trained_run, squares):
    run = load(trained_run)
    best = max(run.history, key=lambda record: (record["mAP"], -record["val_loss"]))
    assert [record["epoch"] for record in run.history] == list(range(1, run.recipe["epochs"] + 1))
    assert (run.summary["epoch"], run.summary["finished"]) == (best["epoch"], True)
    assert_repeats_its_logged_score(run)
    stored = run.evaluation
    assert stored.held_out and run.thresholds_tuned
    shipped = metrics.evaluate(stored.logits, stored.targets, threshold=run.thresholds)
    assert [run.summary["metrics"][key] for key in ("CF1", "OF1")] == [
        shipped["CF1"],
        shipped["OF1"],
    ]
    own = uncalibrated(run).logits(stored.paths)
    counts = read_labels(squares).counts - stored.targets.sum(0)
    assert torch.equal(run.label_counts, counts) and counts.min() >= 5
    bins = calibration.counted_logits((own, stored.targets))
    fit = calibration.fitted(bins)
    torch.testing.assert_close(run.cuts, fit(torch.tensor(f1_cuts(bins, fit))), atol=0.01, rtol=0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("winner", [(2, "raw"), (2, "ema")])
def test_the_kept_weights_are_the_ones_that_won(squares, tmp_path, monkeypatch, winner, frozen):
    merit = property(lambda kept: ((kept.epoch, kept.kind) == winner, 0))
    monkeypatch.setattr(selection.Candidate, "merit", merit)
    settings = {"epochs": 3, "ema": 0.9, "lr": 0.02, "freeze_backbone": frozen, "half_maps": False}
    run = train_tiny(squares, tmp_path, rows=20, **settings, **HOLD_OUT)
    assert (run.summary["epoch"], run.summary["weights"]) == winner
    assert_repeats_its_logged_score(run)


def test_without_validation_the_last_epoch_and_one_half_are_kept(squares, tmp_path, monkeypatch):
    monkeypatch.setattr(scores, "TRAINING_SAMPLE", 10)
    exact = {"mixed_precision": False, "half_maps": False}
    run = train_tiny(squares, tmp_path, val_fraction=0, folds=0, freeze_backbone=True, **exact)
    assert (run.summary["epoch"], run.summary["train_images"]) == (2, 48)
    assert run.thresholds.tolist() == [0.5] * 3 and not run.thresholds_tuned
    assert len(run.evaluation.paths) == 10 and not run.evaluation.held_out
    torch.testing.assert_close(run.logits(run.evaluation.paths), run.evaluation.logits)

    torch.manual_seed(0)
    start = create_model("linear", 3, backbone="test_resnet", pretrained=False)
    torch.testing.assert_close(run.model.cpu().backbone.state_dict(), start.backbone.state_dict())
    assert run.model.head.wrapped.weight.any()  # it started at zero


def test_a_seed_settles_the_weights(squares, tmp_path):
    first, again, other = (
        train_tiny(squares, tmp_path / str(i), rows=10, epochs=1, augment="crop_flip", seed=seed)
        for i, seed in enumerate([1, 1, 2])
    )
    torch.testing.assert_close(first.model.state_dict(), again.model.state_dict())
    assert not torch.equal(first.model.head.wrapped.weight, other.model.head.wrapped.weight)


@pytest.mark.parametrize(("rows", "batch_size"), [(5, 4), (3, 2), (3, 1), (1, 4)])
def test_a_batch_of_one_image_does_not_break_batch_norm(squares, tmp_path, rows, batch_size):
    data = read_labels(squares).subset(range(1, 1 + rows))
    run = train(data, tmp_path, tiny_recipe(batch_size=batch_size, epochs=1, val_fraction=0))
    assert run.logits(run.evaluation.paths).isfinite().all()


def test_a_test_part_is_held_out_and_scored(squares, tmp_path):
    run = train_tiny(squares, tmp_path, rows=25, epochs=1, test_fraction=0.2)
    assert [run.summary[f"{part}_images"] for part in ("train", "validation", "test")] == [16, 4, 5]
    assert 0 < run.summary["test_metrics"]["mAP"] <= 1


def test_unknown_unseen_and_validation_only_labels(squares, tmp_path):
    def labels(name, header, rows):
        lines = [f"{squares.parent}/{index:03}.png,{row}" for index, row in rows]
        (tmp_path / name).write_text("\n".join([header, *lines]))
        return read_labels(tmp_path / name)

    data = labels("a.csv", "image,a,b,never", enumerate(["1,0,0", ",1,0", "0,-1,0", "1,1,"] * 2))
    rows = ["0,0,0", "1,0,1", "0,1,", "1,,0"]  # the first is a training image
    validation = labels("b.csv", "image,new,b,a", enumerate(rows, 7))
    run = train(
        data, tmp_path / "run", tiny_recipe(model="ml_gcn", hidden=8), validation=validation
    )
    assert run.labels == ["a", "b", "never"]
    assert run.evaluation.targets[:, :2].tolist() == [[1, 0], [UNKNOWN, 1], [0, UNKNOWN]]
    assert None not in [value for record in run.history for value in record.values()]
    notes = "\n".join(run.summary["notes"])
    assert "cannot be learned: 'never'" in notes
    assert "no such label: 'new'" in notes
    assert "Left out 1 validation image" in notes and run.summary["validation_images"] == 3


def test_all_broken_images_are_named_before_training_or_skipped(tmp_path):
    labels = make_squares(tmp_path / "data", 12)
    (labels.parent / "003.png").unlink()
    (labels.parent / "007.png").write_bytes((labels.parent / "007.png").read_bytes()[:900])
    both = r"(?s)2 images.*003\.png: file not found.*007\.png: broken"
    with pytest.raises(ValueError, match=both):
        train_tiny(labels, tmp_path / "run")
    run = train_tiny(labels, tmp_path / "run", epochs=1, options={"skip_broken": True})
    assert run.summary["train_images"] + run.summary["validation_images"] == 10
    assert any("003.png" in note and "007.png" in note for note in run.summary["notes"])


def test_a_run_is_never_overwritten(squares, trained_run):
    before = {file: file.read_bytes() for file in trained_run.iterdir()}
    for taken in (trained_run, trained_run / "run.json"):
        with pytest.raises(ValueError, match="never overwritten"):
            train_tiny(squares, taken)
    assert {file: file.read_bytes() for file in trained_run.iterdir()} == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet51"}, "unknown backbone"),
        ({"pooling": "median"}, "pooling must be one of"),
        ({"optimizer": "sgd", "lr": 1e30, "batch_size": 4}, "diverged in epoch 1"),
        ({"model": "mlcnn_if", "backbone": "", "freeze_backbone": True}, "no backbone to freeze"),
        ({"lr": 1e20, "epochs": 1, "val_fraction": 0}, "diverged in epoch 1"),
        ({"patience": 2, "val_fraction": 0}, "needs a validation set"),
        ({"options": {"feature_cache": "cache"}}, "needs a frozen backbone"),
    ],
)
def test_a_failed_start_leaves_nothing(squares, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train_tiny(squares, tmp_path / "runs" / "first", rows=16, **settings)
    assert list(tmp_path.iterdir()) == []


def test_early_stopping_waits_its_patience(squares, tmp_path, monkeypatch):
    merits = {1: 0.5, 2: 0.4, 3: 0.6, 4: 0.6, 5: 0.1}
    monkeypatch.setattr(selection.Candidate, "merit", property(lambda c: (merits[c.epoch], 0)))
    run = train_tiny(squares, tmp_path, rows=10, epochs=9, patience=2, freeze_backbone=True)
    assert (len(run.history), run.summary["epoch"], run.summary["finished"]) == (5, 3, True)


def test_tensorboard_holds_the_history(squares, tmp_path):
    from tensorboard.backend.event_processing import event_accumulator as events

    run = train_tiny(squares, tmp_path, rows=10, options={"tensorboard": True})
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "mAP"):
        expected = {record["epoch"]: record[name] for record in run.history}
        assert {point.step: point.value for point in logged.Scalars(name)} == pytest.approx(
            expected
        )


def test_no_tensor_outlives_its_epoch(squares, tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "NOTE_EVERY", 0)
    counts = []

    def count_tensors(text):
        if text.startswith(("Epoch 2", "Epoch 6")):
            counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))

    options = {"note": count_tensors, "checkpoint_every": 0}
    train_tiny(squares, tmp_path, rows=6, epochs=7, ema=0.9, options=options)
    assert counts[1] <= counts[0]


@pytest.mark.slow
def test_worker_processes_load_the_same_images(squares, tmp_path):
    alone, helped = (
        train_tiny(squares, tmp_path / str(n), augment="randaugment", options={"workers": n})
        for n in (0, 1)
    )
    torch.testing.assert_close(alone.model.state_dict(), helped.model.state_dict())


NARROW = {
    "ml_gcn": {"hidden": 16},
    "dfa": {"dim": 16, "image_layers": 1, "joint_layers": 1},
    "ml_decoder": {"dim": 16, "feed_forward": 16},
    "mlcnn_if": {"backbone": "", "blocks": 1},
    "sk_fusion": {"image_size": 128, "width": 16, "hidden": 16},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "model"),
    [("default", name) for name in list_models()]
    + [("paper", name) for name in list_models() if name != "neighbours"],  # it has no paper
)
def test_every_model_trains_by_each_recipe_and_reloads(squares, tmp_path, source, model):
    settings = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "epochs": 2}
    settings["freeze_backbone"] = source == "default" and model != "mlcnn_if"
    recipe = load_recipe(source, model=model, **settings | HOLD_OUT | NARROW.get(model, {}))
    assert_repeats_its_logged_score(train(read_labels(squares).subset(range(15)), tmp_path, recipe))
