"""Every model is trained and scored on the default device, and compared with the CPU.

Without a GPU both sides are the CPU, which rehearses these tests for the GPU check.
"""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch

import mlic_fast as mf
from mlic_fast.training.capture import Captured
from tests.models.common import MODELS, SMALL, image_size
from tests.training.common import HOLD_OUT

ON_GPU = torch.cuda.is_available()
JOBS = [
    pytest.param(
        name,
        frozen,
        marks=[] if ON_GPU or (name, frozen) == ("ml_gcn", True) else [pytest.mark.slow],
    )
    for name in MODELS
    for frozen in (True, False)
    if not (frozen and name == "mlcnn_if")
]
ON_THE_CPU = """
import sys
from tests.gpu.test_whole_jobs import without_dropout
without_dropout(*sys.argv[1:4], sys.argv[4] == "True", mixed_precision=False)
"""


def train(labels, folder, name, frozen, options=None, **settings):
    settings |= SMALL[name] | ({} if name == "mlcnn_if" else {"backbone": "test_resnet"})
    settings |= {"pretrained": False, "image_size": image_size(name), "freeze_backbone": frozen}
    settings |= HOLD_OUT
    recipe = mf.training.load_recipe(model=name, epochs=6, batch_size=8, ema=0.5, **settings)
    options = {"workers": int(ON_GPU)} | (options or {})
    return mf.training.train(mf.read_labels(labels), folder, recipe, **options)


def without_dropout(labels, folder, name, frozen, **settings):
    """A GPU draws other masks than the CPU does."""
    settings |= {option: 0.0 for option in mf.models.model_options(name) if "dropout" in option}
    with mock.patch.object(torch.nn.Dropout, "forward", lambda _, x: x):
        return train(labels, folder, name, frozen, **settings)


def losses(run):
    return torch.tensor([epoch["loss"] for epoch in run.history])


@pytest.mark.parametrize(("name", "frozen"), JOBS)
def test_training_and_scoring_follow_the_cpu(squares, tmp_path, monkeypatch, name, frozen):
    command = [sys.executable, "-c", ON_THE_CPU, squares, tmp_path / "cpu", name, str(frozen)]
    with subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as on_cpu:
        half = without_dropout(squares, tmp_path / "half", name, frozen)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        full = without_dropout(squares, tmp_path / "full", name, frozen, mixed_precision=False)
    assert on_cpu.returncode == 0
    assert next(full.model.parameters()).is_cuda == ON_GPU

    expected = losses(mf.load(tmp_path / "cpu", device="cpu"))
    torch.testing.assert_close(losses(full), expected, rtol=0.05, atol=0)
    torch.testing.assert_close(losses(half), expected, rtol=0.2, atol=0)

    paths = mf.read_labels(squares).paths
    on_the_cpu = mf.load(tmp_path / "half", device="cpu").logits(paths)
    torch.testing.assert_close(half.logits(paths), on_the_cpu, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "frozen"), [("ml_gcn", True), ("ml_m_gat", False), ("dfa", True)])
def test_graphs_and_a_resumed_run_take_the_steps_of_eager_mode(
    squares, tmp_path, monkeypatch, name, frozen
):
    def stop(line):
        if line.startswith("Epoch 3"):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("mlic_fast.training.keeping.NOTE_EVERY", 0)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    eager = train(squares, tmp_path / "eager", name, frozen, {"cuda_graphs": False})
    assert not replays
    with pytest.raises(KeyboardInterrupt):
        train(squares, tmp_path / "graphs", name, frozen, {"note": stop})
    resumed = train(squares, tmp_path / "graphs", name, frozen, {"resume": True})
    assert len(replays) == 6 * 5 - 4  # all but the first step of each size, in each sitting
    torch.testing.assert_close(losses(resumed), losses(eager), rtol=2e-3, atol=0)


@pytest.mark.gpu
def test_passes_that_wait_for_the_card_are_not_captured():
    weight = torch.nn.Parameter(torch.ones(3, device="cuda"))
    for scale, recordings in ((lambda x: x.sum().item(), 0), (lambda x: x.sum(), 1)):
        captured = Captured([weight])
        for value in range(4):
            x = torch.full([2], float(value), device="cuda")
            captured(lambda x, f=scale: (weight * f(x)).sum().backward(), x)
            assert weight.grad.tolist() == [2 * value] * 3
            weight.grad = None
        assert len(captured.recordings) == recordings
