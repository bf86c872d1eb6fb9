import pytest
import torch

from mlic_fast import UNKNOWN
from mlic_fast.analysis import verdicts
from mlic_fast.metrics.tallying import tally
from mlic_fast.runs.evaluation import tally_of
from tests.report.common import scored_run, with_positives


def judged(run):
    counted = tally_of(run.evaluation, run.thresholds)
    found = verdicts.judge(run, counted, verdicts.source_of(run, run.evaluation))
    return {each.remark: dict(zip(each.labels, each.more, strict=True)) for each in found}


def test_each_kind_of_label_gets_its_verdict(tmp_path):
    logits, targets = with_positives(10, 90, 9, 91, 25, 2, 0, 0, 0)
    logits[:, 4:6], targets[:, 7:] = -2, UNKNOWN
    counts = [10, 90, 9, 91, 25, 2, 0, 0, 30]
    assert judged(scored_run(tmp_path, logits, targets, counts=counts)) == {
        "unlearned": {6: 10},
        "all missed": {4: 25, 5: 8},
        "too rare": {2: 1, 5: 8},
        "too common": {3: 1},
        "not scored": {7: 0, 8: 0},
    }


@pytest.mark.parametrize(
    ("summary", "fraction", "more"),
    [
        ({}, 0.2, 6),
        ({"train_images": 500}, 0.2, 30),
        ({"folds": 0, "train_images": 400}, 0.2, 30),
        ({"folds": 0, "train_images": 400, "test_images": 100}, 0.2, 36),
        ({"folds": 0, "train_images": 400}, 0, 6),
        ({"folds": 0, "train_images": 400, "validation_given": True}, 0.2, 6),
    ],
)
def test_a_rare_label_is_told_enough_for_ten_to_be_held_out(tmp_path, summary, fraction, more):
    run = scored_run(tmp_path, *with_positives(4), **summary)
    run.recipe["val_fraction"] = fraction
    assert judged(run) == {"too rare": {0: more}}


def test_a_run_without_counts_calls_no_label_unlearned(tmp_path):
    run = scored_run(tmp_path, *with_positives(0))
    run.label_counts = None
    assert judged(run) == {"too rare": {0: 10}}


def test_a_confusion_counts_the_images_and_the_misses():
    targets = torch.eye(5, dtype=torch.int8).repeat_interleave(40, 0)
    targets[30:40, 3] = 1
    logits = 4.0 * targets - 2
    logits[:12, 3], logits[:7, 0], logits[50, 3] = 1, -1, 1
    expected = verdicts.Confusion(0, 3, 12, 30, pytest.approx(13 * 30 / 150), 7)
    assert verdicts.confusions(tally(logits, targets)) == [expected]
    targets[:12, 3] = UNKNOWN
    assert verdicts.confusions(tally(logits, targets)) == []


def test_false_alarms_that_fall_anywhere_are_no_confusion():
    found = 0
    for seed in range(20):
        torch.manual_seed(seed)
        targets = (torch.rand(600, 20) < torch.linspace(0.02, 0.7, 20)).to(torch.int8)
        found += bool(verdicts.confusions(tally(torch.randn(600, 20) + targets - 1, targets)))
    assert found <= 1


def test_the_basis_says_where_the_thresholds_come_from(tmp_path):
    run = scored_run(tmp_path, *with_positives(4), train_images=500, decided_on=100)
    run.thresholds_tuned = True
    assert verdicts.basis(run, 100, "folds").startswith(
        "Scored on 100 of the 500 images, each by a head that did not see it, "
        "at thresholds tuned on the same images"
    )
    assert "tuned on these and 80 other images" in verdicts.basis(run, 20, "validation")
    assert "tuned on held-out images" in verdicts.basis(run, 20, "given")
    run.threshold_goals = {"a": {}}
    assert verdicts.basis(run, 100, "folds").endswith("which were set by hand for 1 label.")
    run.threshold_goals |= {"b": {"recall": 0.9}, "c": {"precision": 0.9}}
    assert "precision for 2 labels and were set by hand for 1" in verdicts.basis(run, 9, "given")
