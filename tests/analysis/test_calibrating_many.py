"""Calibration with many labels, which compete for each image's top places."""

import pytest
import torch

from mlic_fast.metrics import calibration


def test_few_held_out_images_do_not_reorder_the_top_labels():
    torch.manual_seed(0)
    true = torch.randn(3100, 300) - 4
    targets = (torch.rand_like(true) < true.sigmoid()).to(torch.int8)
    fit = calibration.fitted(calibration.counted_logits((true[:100] + 1, targets[:100])))
    found, chances = fit(true[100:] + 1), true[100:].sigmoid()
    assert chances.gather(1, found.topk(5).indices).mean() > 0.98 * chances.topk(5).values.mean()
    assert float(found.sigmoid().sum()) == pytest.approx(float(chances.sum()), rel=0.1)
