import json
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_check import ROOT, Check


def test_a_step_that_fails_or_hangs_does_not_stop_the_next(tmp_path):
    check = Check(tmp_path / "results.json", {})
    check.step("fails", [sys.executable, "-c", "raise SystemExit('no kernel image')"])
    check.step("missing", [str(tmp_path / "nothing")])
    check.step("hangs", [sys.executable, "-c", "import time; time.sleep(60)"], 0.2)
    check.step("passes", [sys.executable, "-c", ""])
    steps = json.loads(check.path.read_text())["steps"]
    assert [s["outcome"] for s in steps.values()] == ["failed", "failed", "out of time", "passed"]
    assert steps["fails"]["output"] == ["no kernel image"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="run make gpu-check itself")
def test_rehearsal(tmp_path):
    path = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--no-build", "--out", path]
    code = subprocess.run(command, cwd=ROOT).returncode
    results = json.loads(path.read_text())
    assert code == 0, results["steps"]
    assert results["rehearsal"] and results["timings"]["rows"]
