"""Held-out scores, and the thresholds and the calibration that are made from them."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import stats

import mlic_fast as mf
from mlic_fast.analysis import (
    HeldOut,
    calibrate,
    held_out_scores,
    reset_calibration,
    reset_thresholds,
    set_thresholds,
)
from mlic_fast.analysis.thresholds import figures_at
from mlic_fast.data.copies import group_numbers, near_pairs
from mlic_fast.data.split import fold_numbers
from mlic_fast.inference.decisions import stored_cuts
from mlic_fast.metrics import calibration, matrices
from mlic_fast.metrics.goals import goal_cuts, positives_needed
from mlic_fast.metrics.ranking import rank
from mlic_fast.runs.evaluation import read_evaluation
from mlic_fast.training import load_recipe, train
from tests.fixtures import make_squares
from tests.inference.common import small_run
from tests.report.common import Page
from tests.training.common import HOLD_OUT


def sample(count, seed):
    """Features, and a label set that follows them with noise. The last label is noise alone."""
    draw = torch.Generator().manual_seed(seed)
    features, noise = (torch.randn(count, width, generator=draw) for width in (96, 3))
    targets = (features[:, :3] * torch.tensor([3, 3, 0]) + noise > 0.5).long()
    paths = [f"{seed}-{row}.jpg" for row in range(count)]
    return mf.LabelSet.from_targets(paths, targets, ["cat", "dog", "noise"]), features


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    (data, features), folder = sample(400, 0), tmp_path_factory.mktemp("runs") / "run"
    recipe = load_recipe(
        model="linear", freeze_backbone=True, gamma_neg=4, lr=0.01, epochs=8, **HOLD_OUT
    )
    run = train(data, folder, recipe, features=features)
    return folder, held_out_scores(run, data, features=features)


@pytest.fixture
def run(trained, tmp_path):
    return mf.load(shutil.copytree(trained[0], tmp_path / "run"))


def edited(run, change):
    file = run.folder / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change, allow_nan=False))
    return mf.load(run.folder)


def decided(run, features):
    rows = run.predict(features=features)
    return torch.tensor([[name in row for name in run.labels] for row in rows])


def test_folds_do_not_learn_what_they_score(run, trained):
    data, features = sample(400, 0)
    own, held = (
        mf.metrics.average_precision(logits, data.targets)
        for logits in (run.logits(features=features), trained[1].logits)
    )
    base = data.targets[:, 2].float().mean()
    assert own[2] > base + 0.1 and held[2] < base + 0.06 and held[0] > 0.7
    assert "320 images got scores from 4 folds, and 80 others" in trained[1].basis


def test_copies_share_a_fold_and_a_set_that_is_all_alike_is_still_divided():
    def folds_of(rows):
        rows = rows + 1e-3 * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
        groups = group_numbers(len(rows), [], [near_pairs(rows)])
        return fold_numbers(sample(len(rows), 0)[0], 4, 0, groups)

    features = sample(40, 0)[1]
    folds = folds_of(torch.cat([features, features]))
    assert folds[:40].tolist() == folds[40:].tolist() and np.bincount(folds).tolist() == [20] * 4
    assert np.bincount(folds_of(features[[0] * 40])).tolist() == [10] * 4


def test_training_features_are_known_without_the_validation_set(tmp_path, monkeypatch):
    (data, features), (other, more) = sample(80, 0), sample(20, 1)
    recipe = load_recipe(model="linear", freeze_backbone=True, epochs=1)
    given = {"features": features, "validation": other, "validation_features": more}
    run = train(data, tmp_path / "run", recipe, **given)
    monkeypatch.chdir(tmp_path)
    assert "80 images got scores" in held_out_scores(run, data, features=features).basis
    assert "the run's own" in held_out_scores(run, other, features=more).basis


def test_new_images_get_the_runs_own_scores(run):
    data, features = sample(50, 1)
    scores = held_out_scores(run, data, features=features)
    torch.testing.assert_close(scores.logits, run.logits(features=features))


def test_many_scores_are_never_held_whole(run, trained, monkeypatch):
    monkeypatch.setattr(matrices, "READ_AT_ONCE", 100)
    data, features = sample(400, 0)
    scores = held_out_scores(run, data, features=features)
    assert isinstance(scores.logits, mf.metrics.LazyMatrix)
    torch.testing.assert_close(matrices.whole(scores.logits), trained[1].logits)
    lazy, whole = (calibrate(run, each, store=False)["after"] for each in (scores, trained[1]))
    assert lazy["error"] == pytest.approx(whole["error"], abs=1e-3)


def test_a_tuned_run_is_judged_only_on_images_that_it_did_not_see(trained_run, squares):
    run, data = mf.load(trained_run), mf.read_labels(squares)
    assert list(held_out_scores(run, data).paths) == run.evaluation.paths
    seen = [row for row, path in enumerate(data.paths) if path not in run.evaluation.paths]
    with pytest.raises(ValueError, match="backbone was trained too"):
        held_out_scores(run, data.subset(seen))


@pytest.mark.parametrize("measure", ["recall", "precision"])
def test_the_cut_is_the_tightest_that_the_bound_allows(measure):
    draw = torch.Generator().manual_seed(0)
    targets = (torch.rand(900, 4, generator=draw) < torch.tensor([0.5, 0.2, 0.01, 0])).long()
    logits = (3 * targets + torch.randn(900, 4, generator=draw)).round(decimals=1)
    cuts = goal_cuts(rank("logits", logits, targets), measure, 0.9, 0.95)
    for scores, truth, cut in zip(logits.T, targets.T == 1, cuts, strict=True):
        passing = []
        for score in scores[truth].tolist():
            hits, trials = (scores[truth] >= score).sum(), truth
            trials = trials if measure == "recall" else scores >= score
            test = stats.binomtest(int(hits), int(trials.sum()), alternative="greater")
            passing += [score] * int(test.proportion_ci(0.95).low >= 0.9)
        best = (max if measure == "recall" else min)(passing, default=np.nan)
        assert cut == pytest.approx(best, abs=1e-3, nan_ok=True)
    assert np.isnan(cuts).tolist() == [False, False, True, True]
    assert [positives_needed(goal, 0.95) for goal in (0.8, 0.9, 0.95, 0.99)] == [14, 29, 59, 299]


def test_a_recall_holds_on_new_images_and_can_be_undone(cli, run, trained):
    before, (data, features) = run.thresholds.clone(), sample(4000, 2)
    for goal in (0.8, 0.9):
        result = set_thresholds(run, trained[1], recall=goal, labels=["DOG"])
    again = mf.load(run.folder)
    assert again.threshold_goals == {"dog": {"recall": 0.9, "confidence": 0.95}}
    assert again.thresholds.equal(run.thresholds) and again.thresholds[0] == before[0]
    found = mf.metrics.per_label(
        again.logits(features=features), data.targets, threshold=again.thresholds
    )
    assert 0.9 < found["recall"][1] < 0.99 and list(result["labels"]) == ["dog"]
    assert cli("thresholds", run.folder, "--reset").code == 0
    assert mf.load(run.folder).thresholds.equal(before)


def test_the_training_set_is_asked_for_only_if_it_would_add_images(cli, run, tmp_path):
    data, features = sample(60, 0)
    folded = train(data, tmp_path / "folded", load_recipe(epochs=1), features=features)
    with_a_share, with_folds = (
        cli("thresholds", r.folder, "--recall", 0.99) for r in (run, folded)
    )
    assert "Give the training set" in with_a_share.err
    assert "needs 299" in with_folds.err and "Give the training set" not in with_folds.err


def test_a_promise_that_cannot_be_made_changes_nothing(cli, run):
    before = (run.folder / "run.json").read_bytes()
    for flags, message in {
        "--recall 0.99": "needs 299 images",
        "--precision 0.8 --label noise": "No threshold shows that precision for 'noise'",
        "--recall 95": "between 0 and 1",
        "--recall 0.5 --precision 0.5": "either",
        "--recall 0.5 --label bird": "no label 'bird'",
    }.items():
        outcome = cli("thresholds", run.folder, *flags.split())
        assert outcome.code == 2 and message in outcome.err
    outcome = cli("thresholds", run.folder, "--recall", 0.7, "--dry-run", "--json")
    assert json.loads(outcome.out)["labels"]["cat"]["recall"] > 0.7
    assert (run.folder / "run.json").read_bytes() == before


def test_the_fit_finds_a_known_distortion():
    draw = torch.Generator().manual_seed(0)
    true = 2 * torch.randn(20_000, 4, generator=draw) - 1
    targets = (torch.rand(true.shape, generator=draw) < true.sigmoid()).to(torch.int8)
    targets[:, 3], targets[::7, 0] = mf.UNKNOWN, mf.UNKNOWN
    scale, shift = torch.tensor([2, 1, 0.5, 1]), torch.tensor([-3, 0, 1, 0])
    counts = calibration.counted_logits(((true - shift) / scale, targets))
    fit = calibration.fitted(counts)
    torch.testing.assert_close(fit.scale[:3].float(), scale[:3], atol=0, rtol=0.06)
    torch.testing.assert_close(fit.shift[:3].float(), shift[:3].float(), atol=0.12, rtol=0)
    before, after = (calibration.reliability(counts, each)["error"] for each in (None, fit))
    assert after < 0.01 < 0.05 < before and fit.scale[3] > 0


def test_calibration_changes_every_probability_and_no_decision(cli, run, trained, tmp_path):
    data, features = sample(2000, 3)
    reset_calibration(run)
    raw, earlier = run.probabilities(features=features), run.predict(features=features)
    calibrate(run, trained[1])
    run = mf.load(run.folder)
    chances, rows = run.probabilities(features=features), run.predict(features=features)
    rate = data.targets.float().mean()
    assert abs(chances.mean() - rate) < 0.03 < raw.mean() - rate
    assert list(map(set, rows)) == list(map(set, earlier))
    first = next(at for at, row in enumerate(rows) if "cat" in row)
    assert rows[first]["cat"] == pytest.approx(chances[first, 0].item(), abs=1e-6)
    stored = read_evaluation(run.folder, 3).logits
    torch.testing.assert_close(run.evaluation.logits, run.calibration(stored))

    result = set_thresholds(run, trained[1], recall=0.9)  # these scores are from before
    fresh = held_out_scores(run, sample(400, 0)[0], features=sample(400, 0)[1])
    again = set_thresholds(run, fresh, recall=0.9, store=False)["labels"]["cat"]
    assert again["threshold"] == pytest.approx(run.thresholds[0].item(), abs=1e-4)
    assert run.thresholds[0].item() == pytest.approx(result["labels"]["cat"]["threshold"], abs=1e-6)
    calibrate(run, trained[1])  # a second time changes next to nothing
    torch.testing.assert_close(run.probabilities(features=features), chances, atol=0.06, rtol=0)

    mf.inference.export(run, tmp_path / "m.onnx")
    (served,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"features": features.numpy()}
    )
    assert served == pytest.approx(run.probabilities(features=features).numpy(), abs=1e-4)
    description = json.loads((tmp_path / "m.onnx.json").read_text())
    assert description["thresholds"] == run.thresholds.tolist() and description["calibrated"]
    assert description["threshold_goals"]["cat"]["recall"] == 0.9
    assert cli("calibrate", run.folder, "--reset").code == 0
    assert mf.load(run.folder).probabilities(features=features).equal(raw)


def test_a_label_that_stays_in_a_warm_start_keeps_its_calibration(run, trained, tmp_path):
    calibrate(run, trained[1])
    set_thresholds(run, trained[1], recall=0.8)
    (data, features), notes = sample(60, 4), []
    data = data.aligned(["dog"])
    new = train(data, tmp_path / "next", features=features, init=run.folder, note=notes.append)
    assert list(new.threshold_goals) == ["cat", "noise"]
    assert "The thresholds that you set for 'dog' do not carry over" in " ".join(notes)
    torch.testing.assert_close(*(r.logits(features=features)[:, 0] for r in (new, run)))
    assert new.thresholds[0].item() == pytest.approx(run.thresholds[0].item(), abs=1e-5)
    assert new.calibration.scale[1] not in (1, run.calibration.scale[1])  # it is fitted anew
    scored = new.evaluation
    chances, rate = scored.logits[:, 1].sigmoid().mean(), scored.targets[:, 1].float().mean()
    assert abs(chances - rate) < 0.02


@pytest.mark.parametrize("cuts", [(40, -200, 0.3), (17.5, -17.5, 15), (np.inf, -np.inf, -95)])
def test_every_way_of_deciding_agrees_near_saturation(run, tmp_path, cuts):
    cuts = torch.tensor(cuts, dtype=torch.float64)
    fit = {"scale": [1.5, 1.0, 1.0], "shift": [-1.0, 0.0, 0.0]}
    run = edited(run, stored_cuts(cuts) | {"calibration": fit})
    assert run.cuts.equal(run.calibration(cuts))
    assert ((run.thresholds == 0) | (run.thresholds == 1)).equal(cuts.isinf())
    features = sample(3000, 5)[1] * torch.logspace(0, 3, 3000)[:, None]
    logits = run.logits(features=features)
    expected, chances = logits > run.cuts, run.probabilities(features=features)
    assert (expected.any(0) & ~expected.all(0)).equal(cuts.isfinite())
    assert decided(run, features).equal(expected) and (chances > run.thresholds).equal(expected)
    torch.testing.assert_close(chances, logits.sigmoid(), atol=2e-7, rtol=0)
    shown = [[row[name] for name in run.labels] for row in run.predict(features=features, top_k=3)]
    assert (torch.tensor(shown) > run.thresholds).equal(expected)
    assert figures_at(run, logits, expected)["accuracy"] == 1

    for name in ("m.onnx", "m.pt2"):
        mf.inference.export(run, file := tmp_path / name)
        if name == "m.onnx":
            session = onnxruntime.InferenceSession(file)
            served = torch.tensor(session.run(None, {"features": features.numpy()})[0])
        else:
            served = torch.export.load(file).module()(features)
        thresholds = json.loads((tmp_path / f"{name}.json").read_text())["thresholds"]
        for dtype in (torch.float32, torch.float64):
            assert (served > torch.tensor(thresholds, dtype=dtype)).equal(expected)
        assert 0 <= served.min() <= served.max() <= 1


@pytest.mark.parametrize("size", [20, 5000])
def test_an_easy_label_keeps_its_recall_through_calibration_and_reset(run, size):
    draw = torch.Generator().manual_seed(0)
    targets = (torch.rand(4000, 3, generator=draw) < 0.3).long()
    logits = size * (2 * targets - 1) + torch.randn(4000, 3, generator=draw)
    scores = HeldOut(logits, targets, [], "", None)
    reset_calibration(run)
    set_thresholds(run, scores, recall=0.9)
    before, cuts = logits > run.cuts, run.cuts
    assert (before.sum(0) / targets.sum(0) - 0.915).abs().max() < 0.015
    calibrate(run, scores)
    run = mf.load(run.folder)
    assert (run.calibration(logits) > run.cuts).equal(before) and (run.thresholds < 1).all()
    reset_calibration(run)
    torch.testing.assert_close(run.cuts, cuts, atol=1e-9, rtol=1e-12)


def test_an_edited_threshold_takes_the_place_of_its_logit(run):
    stored = stored_cuts(torch.tensor([40.0, 40, 40])) | {"calibration": None}
    run = edited(run, stored)
    run.thresholds[0] = 0.5
    assert run.cuts.tolist() == [0, 40, 40]
    run.thresholds = torch.tensor([1, 0.5, 0])
    assert run.cuts.tolist() == [np.inf, 0, -np.inf]
    stored["thresholds"][:2] = 1, 0.5
    run = edited(run, stored)
    assert run.cuts.tolist() == [np.inf, 0, 40]
    for value in (0.2, 0.3):
        set_thresholds(run, values=dict.fromkeys(run.labels, value))
    assert reset_thresholds(run) == run.labels and run.cuts.tolist() == [np.inf, 0, 40]


def test_thresholds_are_set_by_hand_and_reset(cli, run, trained):
    calibrate(run, trained[1])
    first, stored = run.cuts, run.evaluation
    set_thresholds(run, trained[1], recall=0.8, labels=["dog"])
    earlier, before = run.thresholds, (run.folder / "run.json").read_bytes()
    outcome = cli("thresholds", run.folder, "--set", "DOG=0.15", "--dry-run", "--json")
    row = json.loads(outcome.out)["labels"]["dog"]
    for suffix, threshold in {"": 0.15, "_before": earlier[1].item()}.items():
        expected = mf.metrics.per_label(stored.logits, stored.targets, threshold=threshold)
        assert row[f"threshold{suffix}"] == pytest.approx(threshold)
        for key in ("recall", "precision"):
            assert row[key + suffix] == pytest.approx(expected[key][1].item())
    assert (run.folder / "run.json").read_bytes() == before

    outcome = cli("thresholds", run.folder, "--set", "dog=0.15", "cat=0", "--set", "noise=1")
    assert outcome.code == 0 and "recall before" in outcome.out
    run, features = mf.load(run.folder), sample(500, 1)[1]
    assert run.thresholds.equal(torch.tensor([0, 0.15, 1]))
    assert run.threshold_goals["dog"] == {"threshold": 0.15}
    assert decided(run, features).equal(run.logits(features=features) > run.thresholds.logit())
    assert cli("thresholds", run.folder, "--reset").code == 0
    assert mf.load(run.folder).cuts.equal(first)


def test_setting_by_hand_needs_no_scores_and_takes_any_name(cli, run):
    model = json.loads((run.folder / "run.json").read_text())["model"]
    edited(run, {"model": model | {"labels": ["a=1", "b//c", "[red]d"]}})
    (run.folder / "evaluation.json").unlink()
    outcome = cli("thresholds", run.folder, "--set", "a=1=0.25", "b//c=0.5", "[red]d=0.75")
    assert outcome.code == 0 and "not known" in outcome.err and "recall" not in outcome.out
    assert "[red]d" in outcome.out and mf.load(run.folder).thresholds.tolist() == [0.25, 0.5, 0.75]


def test_a_mistaken_value_changes_nothing(cli, run):
    before = (run.folder / "run.json").read_bytes()
    for flags, message in {
        "--set dog": "takes LABEL=P",
        "--set 0.5": "takes LABEL=P",
        "--set dog=high": "takes LABEL=P",
        "--set dog=15": "'dog' must be in [0, 1]",
        "--set dog=nan": "'dog' must be in [0, 1]",
        "--set cat=0.1 bird=0.1": "no label 'bird'",
        "--set dog=0.1 dog=0.2": "more than one",
        "--set dog=0.1 Dog=0.2": "more than one",
        "--set dog=0.1 --recall 0.9": "by hand go with no",
        "--set dog=0.1 --label cat": "by hand go with no",
        "--set dog=0.1 --reset": "--reset goes with nothing",
        "--set dog=0.1 --split val": "needs DATA",
        "a.csv b.csv --recall 0.5": "one DATA",
    }.items():
        outcome = cli("thresholds", run.folder, *flags.split())
        assert outcome.code == 2 and message in outcome.err, flags
    assert (run.folder / "run.json").read_bytes() == before


@pytest.mark.parametrize(
    ("settings", "basis"),
    [({}, "60 images got scores from 5 folds"), (HOLD_OUT, "48 images got scores from 4 folds")],
    ids=["folds", "share"],
)
def test_the_commands_on_images(cli, tmp_path, settings, basis):
    labels = make_squares(tmp_path / "images", 60)
    folder = small_run(labels, tmp_path / "run", **settings)
    assert cli("report", folder).code == 0
    for command in (["calibrate"], ["thresholds", "--recall", 0.8]):
        outcome = cli(*command, folder, labels, "--feature-cache", tmp_path / "cache")
        assert outcome.code == 0 and basis in outcome.err
    page = Page(folder / "report.html")
    assert "keep a recall or a precision for 3 labels" in page.text
    assert any(image["alt"].startswith("Reliability") for image in page.find("img"))
    run, image = mf.load(folder), labels.with_name("000.png")
    (seen,) = run.predict(image, threshold=0, where=True)
    chances = [seen[name].probability for name in run.labels]
    assert chances == pytest.approx(run.probabilities(image)[0].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"calibration": {"scale": [1, 1, -1], "shift": [0, 0, 0]}}, "positive scale"),
        ({"calibration": {"scale": [1]}}, "damaged"),
        ({"threshold_goals": [1]}, "damaged"),
        ({"threshold_logits": [1]}, "a number for each threshold"),
        ({"threshold_logits": ["a", None, 1]}, "damaged"),
        ({"thresholds": [0.5, 2, 0.5]}, "threshold is a probability"),
    ],
)
def test_damaged_decisions_are_named(run, change, message):
    with pytest.raises(ValueError, match=message):
        edited(run, change)


def test_a_goal_that_ruins_the_precision_says_so(cli, run, monkeypatch):
    def outcome(cut):
        cuts = np.full(3, cut)
        monkeypatch.setattr("mlic_fast.analysis.decisions.goal_cuts", lambda *_: cuts.copy())
        return cli("thresholds", run.folder, "--recall", "0.5", "--label", "dog", "--dry-run").err

    assert "costs 'dog' over a third" in outcome(-50.0)
    assert "over a third" not in outcome(run.cuts[1].item())
