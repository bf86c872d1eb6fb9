"""Options, the `race` fixture, and the results file. docs/results.md gives the method."""

import ctypes
import shlex
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.results import Results
from benchmarks.timing import Race

RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run each kind once, at a small size")
    parser.addoption("--results", type=Path, help="write the results to this JSON file")
    parser.addoption("--device", help="cpu or cuda; the default is a GPU if there is one")
    parser.addoption("--seconds", type=float, default=4, help="how long to time each case")


def pytest_configure(config):
    if sys.platform == "linux":
        # As MALLOC_MMAP_MAX_=0 and a huge MALLOC_TRIM_THRESHOLD_. Without them the page faults of
        # its temporaries slow eager PyTorch several times over, which would flatter the kernels.
        m_mmap_max, m_trim_threshold = -4, -1
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)
    name = config.getoption("device") or ("cuda" if torch.cuda.is_available() else "cpu")
    command = shlex.join(["pytest", *config.invocation_params.args])
    config.stash[RESULTS] = Results(config.getoption("results"), torch.device(name), command)


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash[RESULTS].summary():
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def quick(pytestconfig):
    return pytestconfig.getoption("quick")


@pytest.fixture(scope="session")
def results(pytestconfig):
    return pytestconfig.stash[RESULTS]


@pytest.fixture(scope="session")
def device(results):
    return results.device


@pytest.fixture
def race(benchmark, results, quick, pytestconfig):
    torch.manual_seed(0)
    torch.compiler.reset()  # so that each case compiles for its own static shapes
    return Race(benchmark, results, 0 if quick else pytestconfig.getoption("seconds"))
