"""The two commands as processes, and a run that has learned the squares."""

import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

import mlic_fast as mf
from tests.fixtures import make_squares

NAMES = ("<img src=x onerror=alert(1)>", "=1+1", "train")


@contextmanager
def running(*arguments):
    """Gives the process and its address, and kills it at the end."""
    command = [sys.executable, "-m", "mlic_fast.cli", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """The folder of a default run with awkward label names, and its label file. Shared."""
    folder = tmp_path_factory.mktemp("learned")
    labels = make_squares(folder / "squares", 60, names=NAMES)
    settings = {"backbone": "test_vit", "pretrained": False, "image_size": 48, "min_steps": 60}
    recipe = mf.training.load_recipe(freeze_backbone=True, **settings)
    return mf.training.train(mf.read_labels(labels), folder / "run", recipe).folder, labels
