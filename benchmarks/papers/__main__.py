"""Makes each run that benchmarks/papers/results.jsonl lacks, and writes docs/papers.md."""

import argparse
import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.papers import steps
from benchmarks.papers.arms import SEEDS, Arm
from benchmarks.papers.claims import CLAIMS, arms_of
from benchmarks.papers.plots import plot
from benchmarks.papers.runs import Runner
from benchmarks.papers.sets import Sets
from benchmarks.papers.tables import PAGE, RESULTS, Results, blocks
from benchmarks.publish import fill, write
from benchmarks.results import machine
from mlic_fast.inference import devices


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the sets, as docs/papers.md has it")
    parser.add_argument("--work", type=Path, required=True, help="a folder with 20 GB free")
    parser.add_argument("--full", action="store_true", help="the papers' own settings, for a GPU")
    parser.add_argument(
        "--only", default="", help="a pattern for 'PAPER SET BUDGET RUN', or 'steps'"
    )
    given = parser.parse_args()

    given.work.mkdir(parents=True, exist_ok=True)
    runner = Runner(Sets(given.data.resolve(), given.work.resolve()), given.full)
    device, failed = devices.default_device(), False
    # On a CPU, two runs at a time get through more than one with all the threads.
    jobs = min(torch.get_num_threads(), 2) if device.type == "cpu" else 1
    threads = (max(torch.get_num_threads() // jobs, 1),)
    with ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, threads) as pool:
        runs = {pool.submit(runner.measure, *each): each for each in missing(runner, given.only)}
        try:
            for run in as_completed(runs):
                if error := run.exception():
                    failed, (arm, seed) = True, runs[run]
                    print(f"{arm.key(given.full)}, seed {seed}: {error}", file=sys.stderr)
                else:
                    _record(run.result() | {"device": machine(device)["device"]})
        finally:
            pool.shutdown(cancel_futures=True)
    if re.search(given.only, "steps") and not any("step" in row for row in Results().rows):
        for row in steps.timed(device):
            _record(row | {"machine": machine(device)})
    publish(Results(given.full), given.work if given.full else PAGE.parent)
    sys.exit(failed)


def missing(runner: Runner, pattern: str) -> list[tuple[Arm, int]]:
    """The runs that have no row. A set that is not there is named, and left out."""
    results = Results(runner.full)
    arms = [arm for paper in CLAIMS for arm in arms_of(paper, full=runner.full)]
    arms = [arm for arm in arms if re.search(pattern, " ".join(arm.key(runner.full).values()))]
    absent = {arm.data for arm in arms if not runner.sets.source(arm.data).exists()}
    for name in sorted(absent):
        print(f"{runner.sets.source(name)} is missing, so {name} is left out.", file=sys.stderr)
    return [
        (arm, seed)
        for arm in arms
        for seed in SEEDS
        if arm.data not in absent and seed not in [row["seed"] for row in results.of(arm)]
    ]


def publish(results: Results, folder: Path) -> None:
    (folder / PAGE.name).write_text(fill(PAGE.read_text("utf-8"), blocks(results)), "utf-8")
    if folder == PAGE.parent:
        write(blocks(results))
    for paper in CLAIMS:
        plot(results, paper, folder / f"{paper}.png")


def _record(row: dict[str, Any]) -> None:
    print(json.dumps({k: v for k, v in row.items() if k != "mAP by epoch"}), flush=True)
    with RESULTS.open("a", encoding="utf-8") as file:
        file.write(f"{json.dumps(row)}\n")


if __name__ == "__main__":
    main()
