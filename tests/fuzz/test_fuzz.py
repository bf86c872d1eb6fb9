"""A short run of the fuzzer, and checks that it can tell a fault."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS, run_input

INPUTS = {"labels": 2000, "workbooks": 400, "images": 1500, "vectors": 2000, "runs": 150}


@pytest.mark.parametrize("error", [IndexError("x"), ValueError("invalid literal for int()")])
def test_a_crash_or_a_message_from_elsewhere_is_a_fault(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    slots = TARGETS["labels"]()
    run_input(slots, tmp_path / "files", b"\0\0one cell")  # refused, and clearly
    monkeypatch.setattr("mlic_fast.data.readers.table.load_text", fail)
    with pytest.raises(type(error)):
        run_input(slots, tmp_path / "files", b"\0\0one cell")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs the fuzz extra")
@pytest.mark.parametrize("target", TARGETS)
def test_a_short_run_finds_nothing(tmp_path, target):
    command = [sys.executable, "-m", "tests.fuzz", target, tmp_path, f"--inputs={INPUTS[target]}"]
    root = Path(__file__).parents[2]
    result = subprocess.run([*command, "-seed=1"], cwd=root, capture_output=True, check=False)
    log = result.stderr.decode(errors="replace")
    assert result.returncode == 0, log[-4000:]
    assert not [path.read_text() for path in (tmp_path / "findings").glob("*.txt")]
    first, last = (int(re.search(rf"{when} +cov: (\d+)", log)[1]) for when in ("INITED", "DONE"))
    assert last > first, "it reached no code that the seeds do not"
