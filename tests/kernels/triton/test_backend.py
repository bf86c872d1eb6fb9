"""When the back end refuses, and that it trains as the CPU's does."""

import subprocess
import sys

import pytest
import torch
import triton

import mlic_fast as mf
import mlic_fast.kernels.triton as package
from mlic_fast.kernels.triton import TritonBackend, launch
from tests.fixtures import TINY

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """No interpreter, and an sm_80 card on which Triton works."""
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setenv("CC", "cc")
    package._import_failure.cache_clear()
    yield monkeypatch
    package._import_failure.cache_clear()


class Driver:
    def get_current_target(self):
        return "sm_80"


def refusal(device=GPU):
    return TritonBackend().refusal(torch.device(device))


def test_it_serves_gpus_alone(machine):
    assert refusal() is None
    assert "TRITON_INTERPRET=1" in refusal("cpu")
    assert "on meta" in refusal("meta")


def test_an_old_card(machine):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    assert refusal() == "it needs sm_75 or later, and cuda:0 is sm_70"


def test_triton_missing(machine):
    machine.setitem(sys.modules, "triton", None)
    assert "not installed" in refusal()
    assert TritonBackend().status() == {"built": False, "usable": False, "detail": refusal()}


def test_an_old_triton(machine):
    machine.setattr(triton, "__version__", "3.5.1")
    assert refusal() == "it needs Triton 3.6 or later, and this is 3.5.1"


def test_no_c_compiler(machine, tmp_path):
    machine.delenv("CC")
    machine.setenv("PATH", str(tmp_path))
    assert "needs a C compiler" in refusal()


def test_a_launcher_that_does_not_build(machine):
    def fail(self):
        raise subprocess.CalledProcessError(1, "gcc")

    machine.setattr(Driver, "get_current_target", fail)
    assert "Python.h" in refusal() and "gcc" in refusal()


@pytest.mark.slow
def test_importing_the_ops_does_not_import_triton():
    code = "import sys, mlic_fast.ops; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class Small(torch.nn.Module):
    """Label vectors refined by attention, matched with an interaction layer's output."""

    def __init__(self, labels):
        super().__init__()
        self.vectors = torch.nn.Parameter(torch.randn(labels, 4))
        self.attention = mf.nn.GraphAttention(4, 6, heads=2, dropout=0.1)
        self.first = torch.nn.Linear(9, 4)
        self.second = mf.nn.InteractionLinear(4, 6)

    def forward(self, x, graph):
        hidden = self.second(self.first(mf.ops.interaction_features(x)))
        return hidden @ self.attention(self.vectors, graph).T


def loss_curve(steps):
    torch.manual_seed(0)
    x = torch.randn(12, 3)
    targets = (x @ torch.randn(3, 4) > 0).float()
    graph = mf.ops.reweight_adjacency(mf.ops.cooccurrence(targets))
    model, curve = Small(4), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for _ in range(steps):
        loss = mf.AsymmetricLoss()(model(x, graph), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("steps", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_it_trains_as_the_cpu_back_end_does(steps):
    curve = loss_curve(steps)
    with mf.use_backend("cpu"):
        assert curve == pytest.approx(loss_curve(steps), rel=2e-5)
    assert curve[-1] < curve[0]


@pytest.mark.slow
def test_the_train_command_follows_the_cpu_back_end(cli, squares, tmp_path, monkeypatch):
    if not launch.INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    curves = {}
    for name in ("triton", "cpu"):
        monkeypatch.setenv("MLIC_FAST_BACKEND", name)
        flags = ["--model", "ml_m_gat", "--epochs", 3, "--batch-size", 12, *TINY]
        outcome = cli("train", squares, "--out", tmp_path / name, *flags)
        assert outcome.code == 0, outcome.err
        curves[name] = [epoch["loss"] for epoch in mf.load(tmp_path / name).history]
    assert len(curves["cpu"]) >= 3
    assert curves["triton"] == pytest.approx(curves["cpu"], rel=1e-4)
