import pytest
import torch
import torch.nn.functional as F

import mlic_fast as mf
from mlic_fast.training import keeping, load_recipe, train
from mlic_fast.training.stall import base_rate_loss, is_at_rest
from tests.training.sets import learnable, on_features

RATES = torch.tensor([0.5, 0.2, 0.05, 0.01])


def stalls(notes):
    return sum(note.startswith("Training has stalled") for note in notes)


@pytest.mark.parametrize(
    "loss", [F.binary_cross_entropy_with_logits, mf.AsymmetricLoss(reduction="mean")]
)
def test_the_base_rates_loss_is_that_of_the_best_constant_logits(loss):
    targets = (torch.arange(400)[:, None] < 400 * RATES).float()
    grid = torch.linspace(-7, 2, 181)
    best = [min(loss(x.expand(400), column).item() for x in grid) for column in targets.T]
    module = mf.training.objective._OnFloats(loss)
    assert base_rate_loss(module, targets) == pytest.approx(sum(best) / 4, rel=0.02)


@pytest.mark.parametrize("loss", [{}, {"gamma_neg": 4.0, "clip": 0.05}, {"loss": "cost_sensitive"}])
def test_only_a_run_that_learns_nothing_from_its_pictures_says_so(tmp_path, loss):
    data, features = learnable(600)
    blind = on_features(data, torch.randn(600, 2), tmp_path / "blind", folds=0, **loss)
    assert stalls(blind.summary["notes"]) == 1
    assert not stalls(
        on_features(data, features, tmp_path / "run", folds=0, **loss).summary["notes"]
    )


@pytest.mark.parametrize(
    ("losses", "at_rest"),
    [
        ([12.7, 1.08, 1.06, 1.04, 1.02, 1.01, 1.05, 1.02, 0.99], True),
        ([3.0, 2.0, 1.5, 1.2, 1.1, 1.0], False),
        ([1.0, 1.0, 1.0, 1.0, 0.98, 0.91], False),
        ([1.0, 3.0, 2.0, 1.5, 1.2, 0.95], False),
        ([0.5, 0.5], False),
    ],
)
def test_a_loss_that_jumps_about_the_base_rates_is_at_rest(losses, at_rest):
    assert is_at_rest(losses) == at_rest


def test_a_long_run_says_so_once_on_its_way(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "NOTE_EVERY", 0)
    notes, recipe = [], load_recipe(epochs=6, min_steps=0, folds=0)
    train(learnable(600)[0], tmp_path, recipe, features=torch.randn(600, 2), note=notes.append)
    third = next(i for i, note in enumerate(notes) if note.startswith("Epoch 3"))
    assert (stalls(notes[:third]), stalls(notes)) == (1, 2)
