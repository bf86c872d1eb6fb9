"""What is particular to the CPU kernels."""

import pytest
import torch

import mlic_fast as mf
from mlic_fast.kernels import BACKENDS


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_round_as_torch_does(monkeypatch, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = torch.stack([every, every[torch.randperm(2**16)], every.roll(1)], dim=1)
    expected = mf.reference.interaction_features(x)
    for variant in BACKENDS["cpu"].variants:
        monkeypatch.setattr(BACKENDS["cpu"], "variant", variant)
        got = mf.ops.interaction_features(x)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_offsets_past_32_bits():
    labels = 2**16
    rows = 2**31 // labels + 2
    logits = torch.zeros(rows, labels, dtype=torch.bfloat16)
    targets = torch.full((rows, labels), mf.UNKNOWN, dtype=torch.int8)
    logits[-1, -1], targets[-1, -1] = -3, 1
    loss = mf.ops.asymmetric_loss(logits, targets, reduction="sum")
    assert loss.item() == pytest.approx(3.048587)
