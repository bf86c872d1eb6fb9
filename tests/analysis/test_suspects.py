"""What ``audit`` doubts, and what it does not."""

import pytest
import torch

import mlic_fast as mf
from mlic_fast.analysis.suspects import surest_disagreements
from tests.training.sets import labelled, learnable, on_features


@pytest.mark.parametrize("seed", range(3))
def test_clean_labels_are_seldom_doubted_and_flipped_ones_come_first(tmp_path, seed):
    data, x = learnable(300, seed, strength=4)
    clean = mf.analysis.audit(on_features(data, x, tmp_path / "a"), data, features=x)
    assert len({each["image"] for each in clean["suspects"]}) < 15

    targets = data.targets.clone()
    targets[range(12), torch.arange(12) % 4] ^= 1
    noisy = labelled(targets)
    found = mf.analysis.audit(on_features(noisy, x, tmp_path / "b"), noisy, features=x)
    assert sum(int(each["image"].stem) < 12 for each in found["suspects"][:12]) >= 7


@pytest.mark.parametrize("rate", [0.03, 0.97])
def test_a_label_is_not_doubted_for_being_rare_or_common(rate):
    """The model knows the first three labels, and nothing of the last."""
    data, x = learnable(300, rates=(0.4, 0.3, 0.3, rate), strength=4)
    logits = torch.cat([2 * x[:, :3] - 4, x[:, 9:10] + torch.tensor(rate).logit()], 1)
    logits[0, 0] *= -1
    found = surest_disagreements(logits, data.targets, 200)
    assert found[0][:2] == (0, 0) and all(label < 3 for _, label, *_ in found)
