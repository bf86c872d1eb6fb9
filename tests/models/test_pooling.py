import pytest
import torch
from torch.testing import assert_close

from mlic_fast.models._pooling import pool
from mlic_fast.models.base import LinearHead


def test_regions_by_hand():
    """One channel is 2 in a corner cell, and the other -1 throughout."""
    features = torch.zeros(1, 2, 3, 3)
    features[0, 0, 0, 0], features[0, 1] = 2, -1
    scale = 6 / (1 + (2 / 9) ** 2) ** 0.5
    logits = LinearHead("regions", torch.eye(2))(features)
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
