"""``make gpu-check``: build, test, sanitize and time on a GPU, within eight minutes.

It needs no network and no install. Without a GPU it rehearses: every step runs in a small form on
the CPU, and the results file says so.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
BUDGET = 465
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
ON_GPU = "(triton or cuda)"
SMALL_CASES = "test_backward_twice or test_hubs_are_split or test_schemes or test_layouts"
INFO = """
import json, sys, torch
from mlic_fast.kernels import backend_report
report = backend_report()
print(json.dumps(report))
sys.exit(torch.cuda.is_available() and not all(status["usable"] for status in report.values()))
"""


class Check:
    """Runs steps under one deadline, and rewrites the results file after each."""

    def __init__(self, path: Path, facts: dict[str, Any]) -> None:
        self.path, self.results = path, facts | {"steps": {}}
        self.deadline = time.monotonic() + BUDGET
        self.lock = threading.Lock()

    def step(self, name: str, command: list[str], limit: float = BUDGET, **variables: str) -> None:
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | variables | {"PYTHONUNBUFFERED": "1"},
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                log.write(str(error))
                outcome = "failed"
            else:
                try:
                    failed = process.wait(min(limit, self.deadline - start))
                    outcome = "failed" if failed else "passed"
                except subprocess.TimeoutExpired:
                    outcome = "out of time"
                finally:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            output = log.read()[-20_000:].splitlines()
        seconds = round(time.monotonic() - start, 1)
        print(f"{name}: {outcome} in {seconds} s", flush=True)
        with self.lock:
            self.results["steps"][name] = {"outcome": outcome, "seconds": seconds, "output": output}
            self.write()

    def write(self) -> None:
        self.path.write_text(json.dumps(self.results, indent=1, ensure_ascii=False), "utf-8")


def correctness(check: Check, gpu: bool) -> None:
    """The matrix and the sanitizers, side by side, as none of them is timed."""
    workers = str(max(1, min((os.cpu_count() or 1) - 4, 12)))
    matrix = ["-k", f"{ON_GPU} and not test_streams", "-n", workers] if gpu else ["-k", "triton"]
    tests = "tests/ops" if gpu else "tests/ops/test_every_op.py"
    small = [*PYTEST, "tests/ops", "-m", "not wide", "-k"]
    small.append(f"{ON_GPU} and ({SMALL_CASES})" if gpu else f"cpu-baseline and ({SMALL_CASES})")
    with ThreadPoolExecutor(None if gpu else 1) as pool:
        command = [*PYTEST, tests, "-m", "not slow", *matrix]
        jobs = [pool.submit(check.step, "test matrix", command, 170, OMP_NUM_THREADS="1")]
        for tool in ("memcheck", "racecheck", "initcheck", "synccheck") if gpu else ("memcheck",):
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            # Without the cache each tensor is an allocation of its own, whose ends are watched.
            variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            command = sanitizer + small if gpu else small
            jobs.append(pool.submit(check.step, tool, command, 170, **variables))
        for job in jobs:
            job.result()
    streams = [*PYTEST, "tests/ops/test_streams.py", "-k", ON_GPU]
    check.step("capture, streams and syncs", streams, 60, MLIC_FAST_REHEARSE="1")


def timings(check: Check, gpu: bool) -> None:
    """The peers are compiled side by side first. One after another they would outlast the rest."""
    command = [*PYTEST, "benchmarks/test_floor.py", "benchmarks/test_ops.py"]
    command += ["-k", "not odd and not head and not map", *([] if gpu else ["--quick"])]
    with tempfile.TemporaryDirectory() as folder:
        cache = {"TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        room = torch.cuda.mem_get_info()[0] // 6_000_000_000 if gpu else 1
        side_by_side = ["--benchmark-disable", "-n", str(max(min(room, os.cpu_count() or 1), 1))]
        side_by_side += ["--dist", "worksteal"]
        check.step("compile", [*command, *side_by_side], 120, OMP_NUM_THREADS="1", **cache)
        for choice in Path(folder).rglob("*.best_config"):  # timed on a card that was shared
            choice.unlink()
        path = Path(folder, "timings.json")
        check.step("timings", [*command, f"--results={path}", "--seconds=0.3"], **cache)
        if path.exists():
            check.results["timings"] = json.loads(path.read_text("utf-8"))
            check.write()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--no-build", action="store_true", help="use the modules that are there")
    arguments = parser.parse_args()
    gpu = torch.cuda.is_available()
    facts = {
        "gpu": torch.cuda.get_device_name() if gpu else None,
        "rehearsal": not gpu,
        "torch": torch.__version__,
        "compute-sanitizer": shutil.which("compute-sanitizer"),
    }
    if not gpu:
        print("No GPU: this is a rehearsal on the CPU, and shows nothing about a GPU.")
    check = Check(arguments.out, facts)
    if not arguments.no_build:
        check.step("build", [sys.executable, "setup.py", "build_ext", "--inplace"], 180)
    check.step("back ends", [sys.executable, "-c", INFO], 40)
    correctness(check, gpu)
    timings(check, gpu)
    print(f"Results: {arguments.out}")
    return any(step["outcome"] != "passed" for step in check.results["steps"].values())


if __name__ == "__main__":
    sys.exit(main())
