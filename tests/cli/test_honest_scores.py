"""No score flatters: guessing stands beside it, and what would inflate it is named."""

import json
import math
import shutil

import pytest
import torch

import mlic_fast as mf
from mlic_fast.metrics.tallying import tally
from tests.fixtures import make_squares

TARGETS = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 0], [mf.UNKNOWN, 0, 0]])


def test_a_label_with_no_negatives_is_named_and_not_scored():
    yes = torch.ones(4, 3)
    scores, labels = mf.metrics.evaluate(yes, TARGETS), mf.metrics.per_label(yes, TARGETS)
    assert scores["labels_without_negatives"] == [0] and scores["mAP"] == scores["CP"] == 0.5
    assert labels["base_rate"].tolist() == [1, 0.75, 0.25] and math.isnan(labels["F1"][0])


def test_guessing_is_what_a_blind_model_scores_at_best():
    targets = (
        torch.rand(50, 6, generator=torch.Generator().manual_seed(0)) < torch.linspace(0.9, 0.1, 6)
    ).long()
    blind = targets.float().mean(0).expand(50, 6)
    tried = [
        mf.metrics.evaluate(blind, targets, threshold=t / 100, probabilities=True)
        for t in range(100)
    ]
    guessing = tally(blind, targets).guessing()
    assert guessing == pytest.approx({key: max(row[key] for row in tried) for key in guessing})


@pytest.mark.parametrize("function", ["evaluate", "per_label", "tune_thresholds", "decide"])
def test_probabilities_give_what_their_logits_do(function):
    logits = torch.randn(60, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rest, call = (
        [] if function == "decide" else [logits.roll(1, 1) < logits],
        getattr(mf.metrics, function),
    )
    torch.testing.assert_close(
        call(logits.sigmoid(), *rest, probabilities=True), call(logits, *rest)
    )
    with pytest.raises(ValueError, match="from 0 to 1"):
        call(logits, *rest, probabilities=True)


def test_training_images_are_known_wherever_they_have_moved(cli, trained_run, squares, tmp_path):
    moved, fresh = (
        shutil.copytree(squares.parent, tmp_path / "moved"),
        make_squares(tmp_path / "new", 8, seed=1),
    )
    outcome = cli("evaluate", trained_run, moved, "--json")
    assert json.loads(outcome.out)["trained_on"] == 36 and "trained on 36 of" in outcome.err
    assert "trained on 36 of" in cli("compare", trained_run, trained_run, "--data", moved).err
    outcome = cli("evaluate", trained_run, fresh, "--per-label")
    assert "trained on" not in outcome.err and "overlap" not in outcome.err
    assert (
        "base rate" in outcome.out and "Guessing without the images would score mAP" in outcome.out
    )

    older = shutil.copytree(trained_run, tmp_path / "older")
    (older / "images.npy").write_bytes(b"damaged")
    assert mf.load(older).trained_on([squares.with_name("000.png")]) is None
    (older / "images.npy").unlink()
    assert "any overlap is unknown" in cli("evaluate", older, moved).err


def test_the_report_says_the_same(cli, trained_run, squares, tmp_path):
    rows = [f"{squares.parent / row}|red" for row in squares.read_text().splitlines()[1:]]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["image,labels", *rows]))
    outcome = cli("report", trained_run, labels, "--trained-too", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Never negative" in outcome.err and "no image lacks them: &#39;red&#39;" in page
    assert "trained on 36 of" in page and "guessing gives" in page and "Base rate" in page


def test_training_images_are_left_out_unless_there_are_no_others(
    cli, trained_run, squares, tmp_path
):
    run = mf.load(trained_run)
    held_out = mf.metrics.evaluate(run.evaluation.logits, run.evaluation.targets)["mAP"]
    scores = json.loads(cli("evaluate", trained_run, squares, "--json").out)
    assert scores["mAP"] == pytest.approx(held_out)
    assert "12 images" in cli("evaluate", trained_run, squares).out
    compared = cli("compare", trained_run, trained_run, "--data", squares, "--json").out
    assert json.loads(compared)["runs"][0]["mAP"] == pytest.approx(held_out)
    assert cli("report", trained_run, squares, "--out", page := tmp_path / "page.html").code == 0
    assert "12 given images" in page.read_text()

    rows = [str(squares.parent / row) for row in squares.read_text().splitlines()[1:]]
    rows = [row for row in rows if run.trained_on([row.partition(",")[0]])]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["image,labels", *rows]))
    assert "36 training images" in cli("evaluate", trained_run, labels).out
