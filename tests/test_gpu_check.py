import json
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_check import ROOT, Check, Step, use_packages
from benchmarks.thresholds import table
from mlic_fast.kernels.thresholds import Rule, read_rules


def test_thresholds_are_fitted_where_the_times_cross():
    def row(dtype, work, density):
        dense = 1 + 0.01 * work / density
        ms = {
            "cuda": 0.1 * work,
            "triton": 0.099 * work,
            "dense": dense * (dtype == "float16" or 1e6),
        }
        return {"op": "op", "dtype": dtype, "work": work, "shape": density, "ms": ms}

    sizes = [(work, density) for work in (1, 5, 123, 9000) for density in (0.01, 0.05, 0.5, 1)]
    rows = [row(dtype, *size) for dtype in ("float32", "float16") for size in sizes]
    assert read_rules(table(rows, "card")) == {"op": {torch.float16: [Rule("dense", 120, 0.5)]}}


def test_a_step_that_fails_or_hangs_does_not_stop_the_next(tmp_path):
    check = Check(tmp_path / "results.json", {}, 60)
    check.run(Step("fails", [sys.executable, "-c", "raise SystemExit('no kernel image')"], 30))
    check.run(Step("missing", [str(tmp_path / "nothing")], 30))
    check.run(Step("hangs", [sys.executable, "-c", "import time; time.sleep(60)"], 0.2))
    check.run(Step("passes", [sys.executable, "-c", ""], 30))
    steps = json.loads(check.path.read_text())["steps"]
    assert [s["outcome"] for s in steps.values()] == ["failed", "failed", "out of time", "passed"]
    assert steps["fails"]["output"] == ["no kernel image"]


def test_a_carried_package_serves_each_step_unless_the_machine_has_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    (tmp_path / "only_carried.py").touch()
    (tmp_path / "iniconfig.py").write_text("raise SystemExit('the carried copy was taken')")
    use_packages(tmp_path, ("only_carried",))
    check = Check(tmp_path / "results.json", {}, 60)
    check.run(Step("imports", [sys.executable, "-c", "import only_carried, iniconfig"], 30))
    assert check.results["steps"]["imports"]["outcome"] == "passed"


def test_missing_packages_are_named_in_one_message(tmp_path):
    with pytest.raises(SystemExit, match=r"import no_such .*, nor_this .*make gpu-packages"):
        use_packages(tmp_path / "gpu-packages", ("no_such", "json", "nor_this"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="run make gpu-check itself")
def test_rehearsal(tmp_path, monkeypatch):
    """It runs without the packages that a GPU machine is not expected to have."""
    absent = "openpyxl fastapi starlette uvicorn python_multipart pillow_heif selenium datasets"
    hiding = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", "import openpyxl"], capture_output=True).returncode
    path = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--no-build", "--out", path]
    code = subprocess.run(command, cwd=ROOT).returncode
    results = json.loads(path.read_text())
    assert code == 0, results["steps"]
    assert results["rehearsal"] and all(
        results[step]["rows"] for step in ("first-timings", "timings", "routes", "feeding")
    )
