"""What is particular to `csra`."""

import math

import pytest
import torch
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models._summary import Summary
from tests.models.common import perturbed


def test_a_case_worked_by_hand():
    head = mf.create_head("csra", 1, 2, heads=2, lam=0.5)
    head.load_state_dict({"weight": torch.tensor([[[3.0, 0.0]], [[0.0, -0.1]]])})
    tokens = torch.tensor([[[0.0, 1.0], [math.log(3), -5.0]]])
    first = math.log(3) / 2 + 0.5 * 0.75 * math.log(3)  # the softmax is 1/4 and 3/4
    second = (-1 + 5) / 2 + 0.5 * 5
    assert_close(head(tokens), torch.tensor([[first + second]]))


def test_the_default_is_the_papers_form_whatever_the_data():
    head, tokens = mf.create_head("csra", 3, 8), torch.randn(2, 5, 8)
    before = head(tokens)
    head.start_from(Summary(torch.ones(8), 7.0, torch.ones(3)))
    assert list(head.state_dict()) == ["weight"]
    assert torch.equal(head(tokens), before)


@pytest.mark.parametrize(
    ("heads", "finite"), [(2, [1]), (4, [1, 2, 4]), (6, range(1, 6)), (8, range(1, 8))]
)
def test_only_the_last_head_is_a_maximum_and_it_is_fused(heads, finite, monkeypatch):
    calls, fused = [], mf.ops.peak_scores
    monkeypatch.setattr(mf.ops, "peak_scores", lambda *both: calls.append(both) or fused(*both))
    head = mf.create_head("csra", 3, 8, heads=heads)
    head(torch.randn(2, 5, 8))
    assert head.temperatures == (*finite, math.inf) and len(calls) == 1


def started(maps):
    torch.manual_seed(0)
    model = mf.models.create_feature_model("csra", 3, 8, heads=4, lam=0.5, affine=True)
    summary = Summary.of([maps], torch.tensor([0, 1, 3]), torch.tensor([4, 4, 4]))
    with torch.no_grad():
        model.head.start_from(summary)
    return model, summary


def test_the_affine_form_starts_alike_on_features_of_any_size_and_offset():
    maps = torch.randn(4, 8, 3, 2)
    moved = 30 * maps + 10 * torch.randn(8, 1, 1)
    (plain, _), (model, summary) = started(maps), started(moved)
    assert_close(model(moved), plain(maps), rtol=1e-4, atol=1e-4)
    assert_close(model(summary.mean.expand(1, 6, 8))[0], summary.log_odds, rtol=0, atol=1e-4)
    assert_close(perturbed(model)(moved), mf.reference.twin(model)(moved), rtol=1e-4, atol=1e-4)


def test_features_that_never_vary_give_a_finite_start():
    maps = torch.ones(4, 8, 3, 2)
    model, summary = started(maps)
    assert_close(model(maps)[0], summary.log_odds)


def test_mixed_precision_rounds_the_features_only_once_they_are_centred():
    maps = torch.randn(4, 8, 3, 2) + 100 * torch.randn(8, 1, 1)
    model, _ = started(maps)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(maps)
    assert_close(rounded.float(), model(maps), rtol=0, atol=0.2)
