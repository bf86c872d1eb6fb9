import dataclasses

import pytest
import torch

from mlic_fast import UNKNOWN, load, metrics
from mlic_fast.cli.closing import print_closing
from mlic_fast.metrics import LazyMatrix
from mlic_fast.metrics.tallying import tally
from mlic_fast.runs.evaluation import lazy_evaluation
from tests.report.common import scored_run, with_positives


@pytest.fixture
def closing(capsys):
    """The lines that are printed, and the same as one line with single spaces."""

    def call(run):
        capsys.readouterr()
        print_closing(run)
        out = capsys.readouterr().out
        return out.splitlines(), " ".join(out.split())

    return call


def test_one_table_at_the_thresholds_that_ship(closing, tmp_path):
    logits, targets = with_positives(4, 40, 20, 95)
    logits[40:50, 1], logits[:10, 1] = 1.5, 0.5
    names = ["cat", "science fiction", "helmet", "sky"]
    run = scored_run(tmp_path, logits, targets, names=names, intervals={"mAP": [0.8, 0.99]})
    run.thresholds, run.thresholds_tuned = torch.tensor([0.5, 0.7, 0.95, 0.5]), True
    lines, text = closing(run)
    assert lines[0] == f"Saved {tmp_path}: the model learned from all 100 images."
    assert max(map(len, lines[1:])) <= 80 and "epoch" not in text
    assert (
        "sky 95 1.000 0.500 1.000 1.000 too common "
        "science fiction 40 0.950 0.700 0.750 0.750 "
        "helmet 20 1.000 0.950 - 0.000 all missed "
        "cat 4 1.000 0.500 1.000 1.000 too rare"
    ) in text
    figures = metrics.evaluate(logits, targets, threshold=run.thresholds)
    expected = "mAP {mAP:.3f} (90% interval 0.800 to 0.990), CF1 {CF1:.3f}, OF1 {OF1:.3f}."
    assert expected.format(**figures) in lines
    assert f"Guessing would score mAP {targets.double().mean():.3f}," in text
    assert "100 images, each by a head that did not see it" in text
    assert "would help: 'helmet' (+20)." in text and "Add examples: 'cat' (+6)." in text
    assert "reads too low" not in text


def test_a_stored_run_with_a_validation_set(closing, trained_run):
    run = load(trained_run)
    lines, text = closing(run)
    assert lines[0].startswith(f"Saved {trained_run}: epoch {run.summary['epoch']} of 12")
    assert "Scored on 12 validation images" in text
    run.summary["epoch"] = 0
    assert "the head alone, as tuning the backbone scored no better." in closing(run)[0][0]


def test_the_test_set_and_missing_labels(closing, tmp_path):
    test = {"test_metrics": {"mAP": 0.7, "CF1": 0.6, "OF1": 0.5}, "test_images": 1200}
    run = scored_run(tmp_path, *with_positives(40), test_intervals={"mAP": [0.6, 0.8]}, **test)
    run.recipe["loss"] = "missing_labels"
    _, text = closing(run)
    assert "Test set (1,200): mAP 0.700 (90% interval 0.600 to 0.800), CF1 0.600" in text
    assert "Precision reads too low" in text


def test_training_scores_are_not_shown(closing, tmp_path):
    run = scored_run(tmp_path, *with_positives(40), folds=0)
    run.evaluation = dataclasses.replace(run.evaluation, held_out=False)
    _, text = closing(run)
    assert "No image was held out" in text and "mAP" not in text and "1.000" not in text


def test_a_process_that_cannot_see_the_folder(closing, tmp_path):
    run = scored_run(tmp_path, *with_positives(40), metrics={"mAP": 0.7, "CF1": 0.6, "OF1": None})
    run.evaluation = None
    assert closing(run)[0][1:2] == ["On held-out images: mAP 0.700, CF1 0.600, OF1 -."]


def test_many_labels_are_cut_short_and_not_scored_again(closing, tmp_path):
    logits, targets = with_positives(*[2] * 2999, 50)
    run = scored_run(tmp_path, logits, targets)
    lazy = LazyMatrix(logits.shape, lambda _: pytest.fail("scored again"))
    counted = run.thresholds, tally(logits, targets), 0.0
    run.evaluation = lazy_evaluation(lazy, lazy, run.evaluation.paths, True, counted)
    lines, text = closing(run)
    assert len(lines) < 50 and lines[4].startswith("tag 2999")
    assert not any(line.endswith("'tag") or line.startswith("(+") for line in lines)
    assert "30 most frequent of 3,000 labels" in text and "(+8) and 2,991 more." in text


def test_names_stay_text(closing, tmp_path):
    names = ["\x1b[2J[bold]a", "b" * 5000]
    lines, text = closing(scored_run(tmp_path, *with_positives(2, 2), names=names))
    assert "\x1b" not in text and text.count(r"\x1b[2J[bold]a") == 2
    assert max(map(len, lines[1:])) < 120


def test_an_earlier_runs_examples_are_not_counted_among_these(closing, tmp_path):
    logits, targets = with_positives(1, 40)
    targets[targets[:, 0] == 1, 0] = UNKNOWN  # its one example lay in one fold
    run = scored_run(tmp_path, logits, targets, names=["chair", "dog"])
    run.label_counts = torch.tensor([92, 40])
    text = closing(run)[1]
    assert " chair 1 - " in text and "'chair' (+9)" in text and "common" not in text
