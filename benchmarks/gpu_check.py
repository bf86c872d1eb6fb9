"""Build, test, train, sanitize and time on a GPU: a little of everything first, then depth.

It needs no network and no install. Without a GPU it rehearses: every step runs in a small form on
the CPU, and the results file says so.
"""

import argparse
import contextlib
import importlib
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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
CARRIED = ROOT / "gpu-packages"
"""``make gpu-packages`` fills this folder, by default with the packages of `MAY_BE_MISSING`."""
MAY_BE_MISSING = ("pydantic", "platformdirs")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
RESULTS = "{results}"
"""In a command, the name of a JSON file that it writes, which joins the check's results."""
SMALL = (
    "(test_backward_twice or test_hubs_are_split or test_schemes or test_linear_on_tiles"
    " or (test_features and 134) or (test_peak_scores and (133 or test_a_tie)))"
)
INFO = """
import json, sys, torch
from mlic_fast.kernels import backend_report
report = backend_report()
print(json.dumps(report))
sys.exit(torch.cuda.is_available() and not all(status["usable"] for status in report.values()))
"""


@dataclass
class Step:
    """A command, the most seconds that it may take, and variables to set for it."""

    name: str
    command: list[str]
    limit: float
    variables: dict[str, str] = field(default_factory=dict)


def stages(gpu: bool, cache: str) -> list[list[Step]]:
    """The steps in order. Those of one stage run side by side, so a timed one stands alone."""
    backends = ("cuda", "triton") if gpu else ("cpu-baseline",)
    on_any, quick = f"({' or '.join(backends)})", [] if gpu else ["--quick"]
    one_thread, compiled = {"OMP_NUM_THREADS": "1"}, {"TORCHINDUCTOR_CACHE_DIR": cache}
    card = "{}.{}".format(*torch.cuda.get_device_capability()) if gpu else ""

    def tests(*selection: str, share: float = 0) -> list[str]:
        workers = int(share * (os.cpu_count() or 1)) if gpu else 0
        return [*PYTEST, *selection, "-n", str(min(workers, 12)), "--dist", "worksteal"]

    def timed(*selection: str) -> list[str]:
        return [*PYTEST, *selection, *quick, f"--results={RESULTS}", "--seconds=0.3"]

    def sanitized(tool: str, backend: str) -> Step:
        command = tests("tests/ops", "-m", "not slow", "-k", f"{backend} and {SMALL}")
        if gpu:
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *command]
        # Without the cache each tensor is an allocation of its own, whose ends are watched.
        variables = one_thread | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "MLIC_FAST_NO_POISON": "1"}
        return Step(f"{tool}-{backend}", command, 150, variables)

    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    ops = tests("tests/ops", "-m", "not slow", "-k", f"{on_any} and {SMALL}", share=0.25)
    models = tests("tests/gpu", "-m", "not slow", share=0.6)
    first = timed("benchmarks/test_floor.py", "benchmarks/test_ops.py", "-k", "floor or first")
    chosen = f"({on_any} or test_paths or test_torch_names) and not test_streams"
    matrix = ["tests/ops", "tests/test_torch_names.py"] if gpu else ["tests/ops/test_paths.py"]
    tools = ("memcheck", "racecheck", "initcheck", "synccheck") if gpu else ("memcheck",)
    streams = tests("tests/ops/test_streams.py", "-k", on_any)
    sizes = ["benchmarks/test_ops.py", "-k", "not first and not odd and not head and not map"]
    warm = tests(*sizes, *quick, "--benchmark-disable", share=0.5)
    routes = [sys.executable, "-m", "benchmarks.thresholds", "--measure", RESULTS]
    return [
        [Step("build", build, 360, {"TORCH_CUDA_ARCH_LIST": card})],
        [
            Step("backends", [sys.executable, "-c", INFO], 40),
            Step("ops", ops, 100, one_thread),
            Step("models", models, 115, one_thread),
        ],
        [Step("first-timings", first, 55)],
        [Step("routes", routes, 90)],
        [Step("feeding", timed("benchmarks/test_feeding.py"), 180)],
        [
            Step(
                "matrix", tests(*matrix, "-m", "not slow", "-k", chosen, share=0.5), 150, one_thread
            ),
            *(sanitized(tool, backend) for tool in tools for backend in backends),
        ],
        [
            Step("streams", streams, 60, {"MLIC_FAST_REHEARSE": "1"}),
            # One after another, the peers' compilations would outlast all the other steps.
            Step(
                "compile", warm, 120, one_thread | compiled | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
            ),
        ],
        [Step("timings", timed(*sizes), 150, compiled)],
    ]


class Check:
    """Runs steps under one deadline, and rewrites the results file after each."""

    def __init__(self, path: Path, facts: dict[str, Any], seconds: float) -> None:
        self.path, self.results = path, facts | {"steps": {}}
        self.deadline = time.monotonic() + seconds
        self.lock = threading.Lock()

    def run(self, step: Step) -> None:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            log, written = Path(folder, "log"), Path(folder, "results.json")
            command = [word.replace(RESULTS, str(written)) for word in step.command]
            outcome = _execute(command, step.variables, min(step.limit, self.deadline - start), log)
            output = log.read_text("utf-8", "replace")[-40_000:].splitlines()
            found = {step.name: json.loads(written.read_bytes())} if written.exists() else {}
        seconds = round(time.monotonic() - start, 1)
        print(f"{step.name}: {outcome} in {seconds} s", flush=True)
        with self.lock:
            record = {"outcome": outcome, "seconds": seconds, "output": output}
            self.results["steps"][step.name] = record
            self.results |= found
            self.path.write_text(json.dumps(self.results, indent=1, ensure_ascii=False), "utf-8")


def _execute(command: list[str], variables: dict[str, str], limit: float, log: Path) -> str:
    environment = os.environ | variables | {"PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        except OSError as error:
            file.write(str(error))
            return "failed"
    try:
        return "failed" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then reports the failures that it has met
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def use_packages(folder: Path, needed: tuple[str, ...]) -> None:
    """Put ``folder`` last on the path, here and in each step. Exit if a package is missing."""
    if folder.is_dir():
        sys.path.append(str(folder))
        # The variable comes before a process's own packages, so it must name those first.
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    faults = []
    for name in needed:
        try:
            importlib.import_module(name)
        except ImportError as error:
            faults.append(f"{name} ({error})")
    if faults:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"Cannot import {', '.join(faults)}. On a machine with a network, run "
            f"`make gpu-packages GPU_PYTHON={version}`, and copy the folder {folder.name} "
            "here with the tree."
        )


def main() -> int:
    gpu, cache = torch.cuda.is_available(), tempfile.TemporaryDirectory()
    plan = stages(gpu, cache.name)
    names = [step.name for stage in plan for step in stage]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the results file")
    parser.add_argument("--steps", nargs="+", choices=names, default=names, help="run only these")
    parser.add_argument("--seconds", type=float, default=1200, help="the limit for all steps")
    parser.add_argument("--no-build", action="store_true", help="use the modules that are there")
    arguments = parser.parse_args()
    use_packages(CARRIED, MAY_BE_MISSING)
    wanted = set(arguments.steps) - ({"build"} if arguments.no_build else set())
    facts = {
        "gpu": torch.cuda.get_device_name() if gpu else None,
        "rehearsal": not gpu,
        "torch": torch.__version__,
        "compute-sanitizer": shutil.which("compute-sanitizer"),
    }
    if not gpu:
        print("No GPU: this is a rehearsal on the CPU, and shows nothing about a GPU.")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    check = Check(arguments.out, facts, arguments.seconds)
    with cache, ThreadPoolExecutor(len(names) if gpu else 1) as pool:
        for stage in plan:
            list(pool.map(check.run, [step for step in stage if step.name in wanted]))
            for choice in Path(cache.name).rglob("*.best_config"):
                choice.unlink()  # Inductor tuned it on a card that other steps were using
    print(f"Results: {arguments.out}")
    return any(step["outcome"] != "passed" for step in check.results["steps"].values())


if __name__ == "__main__":
    sys.exit(main())
