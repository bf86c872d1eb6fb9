"""The real CUDA sources on the host, under sanitizers, through the ops' own test matrix."""

import re
from typing import get_args

import pytest

from mlic_fast.kernels.contracts import Call
from tests.kernels.cuda.emulator import host

slow = pytest.mark.slow
NO_COMPILER = "cuda and not compiles and not opcheck"  # they are slow, and add no shapes
# Tests that need the emulator in their own process. pytest does not find them by their names.
INSIDE = sorted(str(path) for path in (host.HERE.parent / "inside").glob("check_*.py"))


@pytest.mark.parametrize(
    ("selection", "multiprocessors"),
    [
        pytest.param(["tests/ops", *INSIDE, "-m", "not slow"], 4, id="quick"),
        pytest.param(["tests/ops", *INSIDE, "-m", "slow"], 4, id="wide", marks=slow),
        pytest.param(["tests/ops", "-k", NO_COMPILER], 132, id="as-on-an-h100", marks=slow),
    ],
)
def test_the_matrix_passes(host_cache, selection, multiprocessors):
    selection = [*selection, "--ignore=tests/ops/test_streams.py"]  # only a card has streams
    run = host.run_pytest(host.build(host_cache), *selection, multiprocessors=multiprocessors)
    assert run.returncode == 0, run.stdout
    assert "skipped" not in run.stdout.splitlines()[-1], run.stdout
    emulated = re.search(r"^emulated: (.*)$", run.stdout, re.MULTILINE)[1].split()
    assert emulated == sorted(contract.__name__ for contract in get_args(Call))
