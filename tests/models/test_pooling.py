import pytest
import torch
from torch.testing import assert_close

from mlic_fast.models import Summary, create_head
from mlic_fast.models._pooling import peak_logits, pool
from mlic_fast.models._readout import Matrix, Reading, Readout
from mlic_fast.models.base import PooledHead


def linear(pooling, weight, bias=None, **options):
    return Readout(Matrix(weight, bias), weight.shape[1], Reading(pooling, **options))


def test_regions_by_hand():
    """One channel is 2 in a corner cell, and the other -1 throughout."""
    features = torch.zeros(1, 2, 3, 3)
    features[0, 0, 0, 0], features[0, 1] = 2, -1
    scale = 6 / (1 + (2 / 9) ** 2) ** 0.5
    logits = linear("regions", torch.eye(2))(features)
    assert_close(logits, scale * torch.tensor([[2 / 9 + 0.5 * 2, -1.5]]))


@pytest.mark.parametrize(("sides", "count"), [((1, 1), 1), ((2, 7), 6), ((18, 5), 9)])
def test_the_regions_cover_a_map_of_any_size(sides, count):
    features = (1 + torch.rand(2, 4, *sides)).requires_grad_()
    regions = pool(features, "regions")
    assert regions.shape == (2, count, 4)
    assert torch.autograd.grad(regions[..., 0].sum(), features)[0].all()


@pytest.mark.parametrize("value", [0.0, 60_000.0])
def test_blank_and_huge_half_precision_maps_stay_finite(value):
    features = torch.full((1, 4, 7, 7), value, dtype=torch.float16)
    assert pool(features, "regions").isfinite().all()
    exact = features.float().requires_grad_()
    assert torch.autograd.grad(pool(exact, "regions").sum(), exact)[0].isfinite().all()


def test_peaks_by_hand():
    features = torch.zeros(1, 2, 2, 4)
    features[0, 0, 1, 2], features[0, 1, 0, 3] = 8, -8
    head = linear(
        "peaks", torch.tensor([[1.0, 0], [0, -2]]), torch.tensor([2.0, 0]), peak_share=0.75
    )
    assert head(features).tolist() == [[0.75 * 8 + 1 / 4 + 2, 0.75 * 16 + 2 / 4]]
    assert head(features.half()).tolist() == head(features).tolist()
    assert head.locate(features).tolist() == [[[2.5 / 4, 1.5 / 2], [3.5 / 4, 0.5 / 2]]]


def test_a_coarser_grid_averages_the_patches_and_places_a_label_in_its_window():
    features = torch.zeros(1, 1, 4, 4)
    features[0, 0, 3, 0] = 16
    head = linear("peaks", torch.ones(1, 1), grid=2, peak_share=0.5)
    assert head.compact(features).flatten().tolist() == [0, 0, 4, 0]
    assert head(features).item() == (4 + 1) / 2
    assert head.locate(features).tolist() == [[[0.25, 0.75]]]


def test_a_head_that_is_not_linear_scores_each_patch():
    class Squares(PooledHead):
        def score(self, x):
            return x.square()

    features = torch.tensor([1.0, -3, 1, 1]).view(1, 1, 2, 2)
    assert Squares("peaks")(features).item() == pytest.approx(0.2 * 9 + 0.8 * 3)


def test_a_summary_of_batches_is_that_of_all_their_patches():
    maps = 3 * torch.randn(7, 4, 2, 3) + torch.arange(7.0).view(7, 1, 1, 1)
    summary = Summary.of(maps.split(3), torch.tensor([0, 3]), torch.tensor([7, 4]))
    patches = maps.permute(0, 2, 3, 1).flatten(0, 2)
    assert_close(summary.mean, patches.mean(0))
    assert summary.spread == pytest.approx(patches.var(0, correction=0).sum().sqrt().item())
    assert_close(summary.log_odds, torch.tensor([0.5 / 7.5, 3.5 / 1.5]).log())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peak_share": 1.5}, "peak_share"),
        ({"grid": 2}, "goes with pooling=peaks"),
        ({"pooling": "peaks", "grid": 0}, "grid"),
    ],
)
def test_a_wrong_grid_or_share_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        create_head("linear", 2, 4, **options)


@pytest.mark.parametrize("weight_type", [torch.float32, torch.bfloat16])
def test_mixed_precision_does_not_round_scores_that_the_bias_cancels(weight_type):
    torch.manual_seed(0)
    features, weight = torch.randn(4, 6, 16) + 100, torch.randn(3, 16).to(weight_type)
    bias, exact = -100 * weight.float().sum(1), (features.double() - 100) @ weight.double().T
    with torch.autocast("cpu", torch.bfloat16):
        logits = peak_logits(features, weight, bias, 0.5)
    torch.testing.assert_close(
        logits, (exact.mean(1) + exact.amax(1)).float() / 2, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 256, 24), (1, 1, 5), (0, 4, 8)])
def test_the_mean_of_16_bit_patches_neither_overflows_nor_loses_digits(dtype, shape):
    torch.manual_seed(0)
    features = (1000 + 50 * torch.randn(shape)).to(dtype)
    means = peak_logits(features, torch.eye(shape[2]), None, 0.0)
    torch.testing.assert_close(means, features.double().mean(1).to(dtype).float(), rtol=0, atol=0)
