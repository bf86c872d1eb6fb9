import json

import pytest

from mlic_fast import metrics
from mlic_fast.data import read_labels
from mlic_fast.inference import load
from tests.fixtures import make_squares


@pytest.fixture(scope="module")
def scored(trained_run, squares):
    run = load(trained_run)
    data = read_labels(squares).aligned(run.labels)
    return run, run.logits(data.paths), data.targets


@pytest.mark.parametrize(
    ("flags", "rule", "used", "words"),
    [
        ([], {}, "tuned", "the run's own thresholds"),
        (["--threshold", 0.7], {"threshold": 0.7}, 0.7, "at threshold 0.7"),
        (["--top-k", 2], {"threshold": None, "top_k": 2}, None, "top 2 labels of each\n"),
        (["--top-k", 1, "--threshold", 0.5], {"threshold": 0.5, "top_k": 1}, 0.5, "above 0.5"),
    ],
)
def test_scores_and_the_rule_that_gave_them(
    cli, trained_run, squares, scored, flags, rule, used, words
):
    run, logits, targets = scored
    expected = metrics.evaluate(logits, targets, **{"threshold": run.thresholds, **rule})
    scores = json.loads(
        cli("evaluate", trained_run, squares, "--trained-too", "--json", *flags).out
    )
    assert scores.items() >= {**expected, "images": 48, "thresholds": used}.items()
    if used is None:
        assert [scores[k] for k in ("P", "R", "F1")] == [expected[k] for k in ("CP", "CR", "CF1")]
    table = cli("evaluate", trained_run, squares, "--trained-too", *flags).out
    assert words in table and f"{expected['CF1']:.3f}" in table


def test_labels_are_matched_by_name(cli, trained_run, tmp_path):
    labels = make_squares(tmp_path, 16, names=("RED", "yellow", "blue"), seed=2)
    outcome = cli("evaluate", trained_run, labels, "--json", "--per-label")
    scores = json.loads(outcome.out)
    assert scores["labels_without_positives"] == ["green"]
    assert scores["per_label"]["green"]["AP"] is None
    run, data = load(trained_run), read_labels(labels)
    logits = run.logits(data.paths)[:, [run.labels.index("red")]]
    red = metrics.evaluate(logits, data.targets[:, [data.names.index("RED")]])
    assert scores["per_label"]["red"]["AP"] == pytest.approx(red["mAP"])
    assert "'yellow'" in outcome.err
    assert "no positives: 'green'" in cli("evaluate", trained_run, labels, "--per-label").out


def test_a_missing_image_is_named_or_skipped(cli, trained_run, tmp_path):
    labels = make_squares(tmp_path, 6)
    (tmp_path / "002.png").unlink()
    outcome = cli("evaluate", trained_run, labels, "--json")
    assert (outcome.code, outcome.out) == (2, "")
    assert "002.png" in outcome.err and "--skip-broken" in outcome.err
    outcome = cli("evaluate", trained_run, labels, "--trained-too", "--json", "--skip-broken")
    assert json.loads(outcome.out)["images"] == 5


def test_a_folder_that_is_no_run(cli, squares):
    outcome = cli("evaluate", squares.parent, squares)
    assert outcome.code == 2 and "is not a run folder" in outcome.err
