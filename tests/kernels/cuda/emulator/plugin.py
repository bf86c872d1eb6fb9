"""A pytest plugin that puts the emulator in the place of the `cuda` back end. host.py loads it."""

import os

import pytest

from mlic_fast.kernels import BACKENDS
from tests.kernels.cuda.emulator.backend import EmulatedBackend


def pytest_addoption(parser):
    parser.addoption("--emulated-module", required=True)
    parser.addoption("--multiprocessors", type=int, required=True)


def pytest_configure(config):
    os.environ.pop("LD_PRELOAD", None)  # the sanitizer is not for compilers that torch starts
    BACKENDS["cuda"] = EmulatedBackend(config.option.emulated_module, config.option.multiprocessors)


@pytest.fixture
def emulated():
    return BACKENDS["cuda"]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"emulated: {' '.join(sorted(BACKENDS['cuda'].calls))}")
