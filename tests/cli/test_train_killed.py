"""Real ``train`` processes, killed or signalled, and then resumed."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from mlic_fast.inference import load
from tests.fixtures import TINY, make_squares
from tests.training.common import assert_same_run

FLAGS = [
    *TINY,
    "--epochs",
    "8",
    "--batch-size",
    "4",
    "--model",
    "ml_gcn",
    "--set",
    "hidden=8",
    "--set",
    "ema=0.9",
]
FLAGS += ["--no-report", "--resume"]


def start(labels, folder, *flags):
    command = [sys.executable, "-m", "mlic_fast.cli", "train", labels, "--out", folder]
    return subprocess.Popen(
        [*command, *FLAGS, *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def exists(folder, pattern):
    with contextlib.suppress(FileNotFoundError):  # a save's hidden folder goes at any moment
        return any(folder.glob(pattern))


def finish(labels, folder):
    with start(labels, folder) as process:
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors
    return load(folder), errors


def test_a_killed_run_resumes_exactly(cli, tmp_path):
    labels, folder = make_squares(tmp_path, 10), tmp_path / "run"
    with start(labels, folder, "--checkpoint-every", "0") as process:
        try:
            wait_for(process, (folder / "run.json").exists)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming" in cli("train", labels, "--out", folder, *FLAGS).err
    cli("train", labels, "--out", tmp_path / "unbroken", *FLAGS)
    assert_same_run(load(folder), load(tmp_path / "unbroken"))
    assert not list(folder.glob(".*"))


@pytest.fixture(scope="module")
def unbroken(squares, tmp_path_factory):
    return finish(squares, tmp_path_factory.mktemp("unbroken"))[0]


@pytest.mark.slow
def test_kills_at_random_moments_and_during_saves(squares, tmp_path, unbroken):
    chance = random.Random(0)
    moments = [".lock", ".*/checkpoint.pt", None, ".*/model.safetensors", None]
    for name in moments:
        with start(squares, tmp_path, "--checkpoint-every", "0") as process:
            try:
                if name != ".lock":  # from this line on, no file of the last kill is left
                    assert any(line.startswith("Training") for line in process.stderr)
                wait_for(process, partial(exists, tmp_path, name or ".*/checkpoint.pt"))
                time.sleep(0 if name else chance.uniform(0, 0.4))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        if (tmp_path / "run.json").exists():
            assert not load(tmp_path).summary["finished"]
    run, errors = finish(squares, tmp_path)
    assert "Resuming" in errors
    assert_same_run(run, unbroken)


def signal_every_process(pid, number):  # as a scheduler does
    for process in [*psutil.Process(pid).children(), psutil.Process(pid)]:
        process.send_signal(number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),  # as a terminal does
        (os.killpg, signal.SIGTERM),
        (signal_every_process, signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_and_exits_cleanly(squares, tmp_path, unbroken, send, number):
    with start(squares, tmp_path, "--workers", "1") as process:
        try:
            wait_for(process, (tmp_path / "run.json").exists)
            send(process.pid, number)
            errors = process.communicate(timeout=300)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert "--resume goes on" in errors and "Traceback" not in errors
    assert_same_run(finish(squares, tmp_path)[0], unbroken)
