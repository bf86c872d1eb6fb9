"""What is particular to the CPU kernels."""

import subprocess
import sys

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


def test_a_first_use_under_fake_tensors_leaves_later_calls_whole():
    script = """
import torch, mlic_fast as mf
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
sparse = torch.eye(3).to_sparse()
with FakeTensorMode():
    mf.ops.interaction_features(torch.zeros(2, 3))
with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
    assert mf.ops.reweight_adjacency(sparse).num_nodes == 3
print(mf.ops.reweight_adjacency(sparse, p=0).weight.tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1.0, 1.0, 1.0]\n"


@pytest.mark.parametrize("op", [mf.ops.interaction_features, mf.ops.reweight_adjacency])
def test_a_tensor_whose_storage_was_freed_is_refused(op):
    x = torch.ones(3, 3)
    x.untyped_storage().resize_(0)  # as FSDP leaves a parameter
    try:
        op(x)
    except ValueError as error:
        message = str(error)
    del x  # printing it would crash
    assert "freed" in message


def test_the_default_device_does_not_move_a_result():
    targets = torch.ones(2, 3).to_sparse()
    with torch.device("meta"):
        graph = mf.ops.reweight_adjacency(mf.ops.cooccurrence(targets))
    assert graph.device.type == "cpu" and graph.num_edges == 9
