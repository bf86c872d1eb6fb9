"""The probabilities and the thresholds that training leaves."""

import numpy as np
import pytest
import torch

import mlic_fast as mf
from mlic_fast.training import Recipe, load_recipe, train
from mlic_fast.training.deciding import decided
from tests.fixtures import TINY, make_squares
from tests.training.common import tiny_recipe
from tests.training.sets import labelled, learnable, on_features

RATES = (0.5, 0.3, 0.1, 0.04)


@pytest.mark.parametrize("seed", range(3))
def test_weak_and_rare_labels_are_predicted_and_beat_guessing(tmp_path, seed):
    data, features = learnable(300, seed, RATES, strength=1.2)
    run = on_features(data, features, tmp_path)
    new, x = learnable(4000, 99, RATES, strength=1.2)
    logits, rate = run.logits(features=x), np.mean(RATES)
    predicted = mf.metrics.per_label(logits, new.targets, **run.decision_rule())["predicted"]
    assert predicted[data.counts >= 5].all()
    figures = mf.metrics.evaluate(logits, new.targets, **run.decision_rule())
    assert figures["CF1"] > 2 * rate / (1 + rate)


def test_the_best_patch_does_not_inflate_the_probabilities(tmp_path):
    def in_patches(images, seed):
        data, x = learnable(images, seed, RATES, strength=4)
        others = torch.randn(images, 24, 32, generator=torch.Generator().manual_seed(seed + 1))
        return data, torch.cat([x[:, None], others], 1)

    run, (new, x) = on_features(*in_patches(300, 0), tmp_path, peak_share=0.7), in_patches(2000, 5)
    rate = new.targets.float().mean().item()
    assert run.model(x).sigmoid().mean() > 1.25 * rate
    assert run.probabilities(features=x).mean() == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.01, -2), (0.001, 3), (40, 10)])
def test_decisions_do_not_depend_on_the_scale_of_the_logits(scale, offset):
    data, x = learnable(400, rates=RATES, strength=7)
    logits = scale * (x[:, :4] - 3.5) + offset
    found = decided([(logits, data, None)], data, Recipe(), calibrates=True)
    assert found.tally(logits, data).figures()["OF1"] > 0.99
    assert found.calibration(logits).sigmoid().mean() == pytest.approx(
        data.targets.float().mean().item(), rel=0.05
    )


def test_a_label_that_no_image_has_is_not_predicted(tmp_path):
    data, x = learnable(100, rates=(0.5, 0.0))
    run = on_features(data, x, tmp_path)
    assert {label for labels in run.predict(features=x) for label in labels} == {"a"}


def test_missing_labels_keep_their_recall_and_their_loss(tmp_path):
    rates = (0.5, 0.5, 0.4, 0.4)
    (data, x), (new, unseen) = learnable(800, 0, rates, 3), learnable(3000, 1, rates, 3)
    tagged = labelled(
        data.targets * (torch.rand(800, 4, generator=torch.Generator().manual_seed(0)) < 0.4)
    )
    run = on_features(tagged, x, tmp_path / "a", loss="missing_labels", least_tagged=0.3)
    logits = run.logits(features=unseen)
    assert (run.thresholds == 0.5).all() and run.calibration is None
    assert mf.metrics.evaluate(logits, new.targets, **run.decision_rule())["CR"] > 0.7
    with pytest.raises(ValueError, match="the chance of a tag"):
        mf.analysis.calibrate(run, mf.analysis.held_out_scores(run))
    mf.analysis.calibrate(run, mf.analysis.held_out_scores(run, new, features=unseen))

    later = train(tagged, tmp_path / "b", load_recipe(epochs=1), features=x, init=run).recipe
    assert (later["loss"], later["loss_options"]["least_tagged"]) == ("missing_labels", 0.3)
    other = train(tagged, tmp_path / "c", load_recipe(epochs=1, loss="bce"), features=x, init=run)
    assert (other.recipe["loss"], other.recipe["loss_options"]) == ("bce", {})


def test_a_new_label_needs_images_without_it(cli, squares, trained_run, tmp_path):
    new = make_squares(tmp_path / "new", 15, seed=7)
    new.write_text("\n".join(["image,labels", *(f"{n:03}.png,helmet" for n in range(15))]))
    quick = ["--out", tmp_path / "run", "--epochs", 1, "--no-report"]
    for words in ([squares, new, *TINY], [new, "--init", trained_run]):
        outcome = cli("train", *words, *quick)
        assert (
            outcome.code == 2 and "'helmet'" in outcome.err and "--absent negative" in outcome.err
        )
    assert "--absent" in cli("train", squares, new, *quick, "--absent", "no").err
    assert cli("train", squares, new, *TINY, *quick, "--absent", "negative").code == 0
    assert (mf.load(tmp_path / "run").evaluation.targets != mf.UNKNOWN).all()


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0.3}])
def test_held_out_scores_follow_the_int8_that_predict_runs(auto, squares, tmp_path, settings):
    data = mf.read_labels(squares)
    exact = train(data, tmp_path / "run", tiny_recipe(freeze_backbone=True, **settings))
    stored, paths = exact.evaluation.logits, exact.evaluation.paths
    before = exact.logits(paths)
    mf.inference.quantize(exact, data, max_drop=100)
    run = mf.load(tmp_path / "run")
    moved = run.logits(paths) - before
    assert moved.abs().max() > 0.02
    torch.testing.assert_close(
        mf.analysis.held_out_scores(run).logits[:], stored + moved, atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    "settings", [{"val_fraction": 0.0, "folds": 0}, {"loss": "missing_labels"}]
)
def test_only_a_run_that_is_calibrated_has_a_fixed_bias(tmp_path, settings):
    data, x = learnable(100)
    patches = torch.stack([x, x.roll(1, 1)], 1)
    assert on_features(data, patches, tmp_path / "a").recipe["bias_lr_scale"] == 0
    assert on_features(data, patches, tmp_path / "b", **settings).recipe["bias_lr_scale"] == 1


def test_pictures_with_no_target_fill_the_gaps_between_picked_ones():
    random = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(600, 30, generator=random) - 5
    truth = logits.sigmoid().bernoulli(generator=random)
    picked = torch.cat([logits.topk(10, 0).indices, logits.topk(10, 0, largest=False).indices])
    picked = torch.cat([picked, logits.abs().topk(6, 0, largest=False).indices])
    targets = torch.full_like(truth, mf.UNKNOWN).scatter(0, picked, truth.gather(0, picked))
    data = mf.LabelSet.from_targets(map(str, range(600)), targets, [f"a{c}" for c in range(30)])
    found = decided([(logits, data, None)], data, mf.training.load_recipe(), calibrates=True)
    assert 0.2 < found.thresholds.min() < found.thresholds.max() < 0.7
