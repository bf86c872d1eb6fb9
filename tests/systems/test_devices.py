"""The choice of a device and of the number of threads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mlic_fast as mf
from mlic_fast import _system
from mlic_fast.inference import devices, hardware
from tests.systems import device

TOO_OLD = "CUDA error: no kernel image is available for execution on the device\nMore advice."


@pytest.fixture
def card(monkeypatch):
    """`card(function)` makes up a GPU, on which the trial gives `function` of the CPU's results."""
    trial = devices._trial

    def plug_in(function):
        def tried(on):
            return [each if on.type == "cpu" else function(each) for each in trial(devices._CPU)]

        monkeypatch.setattr(devices, "_trial", tried)
        monkeypatch.setattr(devices, "_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)

    monkeypatch.delenv(devices.VARIABLE, raising=False)
    devices.automatic.cache_clear()
    yield plug_in
    devices.automatic.cache_clear()


@pytest.fixture
def afresh():
    """The cores are counted anew in the test, and again after it."""
    for function in (functions := (_system.cores, devices.follow_quota)):
        function.cache_clear()
    yield
    for function in functions:
        function.cache_clear()


def raising(text):
    def function(_):
        raise RuntimeError(text)

    return function


@pytest.mark.parametrize("function", [lambda x: x.half().float(), raising("CUDA out of memory")])
def test_a_card_that_works_is_taken_and_no_random_number_is_drawn(card, function):
    card(function)
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert devices.default_device().type == "cuda"
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (raising(TOO_OLD), "no kernel image is available for execution on the device. --device"),
        (lambda x: x * 1.1, "other results"),
        (lambda x: x * torch.nan, "other results"),
    ],
)
def test_a_card_that_fails_gives_way_to_the_cpu(card, cli, trained_run, squares, function, reason):
    card(function)
    outcome = cli("predict", trained_run, squares.with_name("000.png"))
    assert outcome.code == 0 and outcome.err.count(reason) == 1
    devices.automatic.cache_clear()
    with pytest.warns(RuntimeWarning, match=reason):
        assert devices.default_device().type == "cpu"


def test_the_trial_ignores_autocast():
    with torch.autocast("cpu"):
        inside = devices._trial(devices._CPU)
    torch.testing.assert_close(inside, devices._trial(devices._CPU), rtol=0, atol=0)


def test_one_of_several_processes_does_not_leave_its_card_alone(card, monkeypatch):
    card(raising(TOO_OLD))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"no kernel image.*--device cpu"):
        devices.default_device()


def test_a_named_card_is_taken_without_a_trial(card, monkeypatch):
    card(raising(TOO_OLD))
    monkeypatch.setenv(devices.VARIABLE, "cuda")
    assert devices.default_device().type == "cuda"


@pytest.mark.parametrize("name", ["mps", "gpu"])
def test_a_device_that_is_not_there_is_refused_before_any_work(card, cli, squares, tmp_path, name):
    card(lambda x: x)
    outcome = cli("train", squares, "--out", tmp_path / "run", "--device", name)
    assert outcome.code == 2 and "auto, cpu or cuda" in outcome.err and repr(name) in outcome.err
    assert not (tmp_path / "run").exists() and devices.named_device() is None


@pytest.mark.parametrize(
    ("quota", "variable", "threads"),
    [(2, None, 2), (64, None, 8), (2, "OMP_NUM_THREADS", 8), (1, "OMP_PLACES", 8)],
)
def test_threads_and_workers_follow_a_quota(
    monkeypatch, set_threads, afresh, quota, variable, threads
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("joblib.cpu_count", lambda: quota)
    monkeypatch.setattr(os, "environ", {variable: "8"} if variable else {})
    set_threads(8)
    devices.follow_quota()
    assert torch.get_num_threads() == threads
    assert hardware.default_workers(torch.device("cuda")) == min(max(quota - 1, 1), 24)


@pytest.mark.parametrize("entry", ["command", "load", "train"])
def test_each_way_in_heeds_the_quota(monkeypatch, set_threads, trained_run, cli, afresh, entry):
    devices.follow_quota.cache_clear()
    for name in devices._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    set_threads(8)
    if entry == "train":
        with pytest.raises(TypeError, match="read_labels"):
            mf.training.train(None, "unused")
    else:
        cli("info") if entry == "command" else mf.load(trained_run)
    assert torch.get_num_threads() == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++")
def test_whole_jobs_on_a_device_without_float64(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", device.__name__]
    command += [f"--device-library={device.build(tmp_path)}", "tests/systems/on_device.py"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "MLIC_"))}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
