"""Makes each run that benchmarks/papers/results.jsonl lacks, and writes docs/papers.md."""

import argparse
import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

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
    parser.add_argument(
        "--full", action="store_true", help="the papers' own settings; the page goes into WORK"
    )
    parser.add_argument(
        "--only", default="", help="a regular expression for 'PAPER SET BUDGET RUN', or 'steps'"
    )
    given = parser.parse_args()

    runner = Runner(Sets(given.data.resolve(), given.work.resolve()), given.full)
    device, failed = devices.default_device(), False
    if given.full and device.type == "cpu":
        parser.error("--full needs a GPU, as a CPU would take months")
    try:
        wanted = missing(runner, given.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    except (OSError, ValueError, ParseError) as error:
        parser.error(str(error))
    given.work.mkdir(parents=True, exist_ok=True)
    # On a CPU, two runs at a time get through more than one with all the threads.
    jobs = min(torch.get_num_threads(), 2) if device.type == "cpu" else 1
    threads = (max(torch.get_num_threads() // jobs, 1),)
    with ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, threads) as pool:
        runs = {pool.submit(runner.measure, *each): each for each in wanted}
        try:
            for run in as_completed(runs):
                if error := run.exception():
                    failed, (arm, seed) = True, runs[run]
                    print(f"{arm.title(given.full)}, seed {seed}: {error}", file=sys.stderr)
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
    """The runs that have no row. Those that lack a file are left out, and the file is named."""
    if not runner.sets.folder.is_dir():
        raise ValueError(f"{runner.sets.folder} is not a folder")
    results = Results(runner.full)
    arms = [arm for paper in CLAIMS for arm in arms_of(paper, full=runner.full)]
    arms = [arm for arm in arms if re.search(pattern, arm.title(runner.full))]
    if not arms and not re.search(pattern, "steps"):
        raise ValueError(f"no run matches {pattern!r}; the papers are {', '.join(CLAIMS)}")
    absent = {file for arm in arms for file in runner.files(arm) if not file.exists()}
    for file in sorted(absent):
        print(f"{file} is missing, so the runs that read it are left out.", file=sys.stderr)
    runs = [
        (arm, seed)
        for arm in arms
        for seed in SEEDS
        if absent.isdisjoint(runner.files(arm))
        and seed not in [row["seed"] for row in results.of(arm)]
    ]
    for name in {arm.data for arm, _ in runs}:
        runner.sets.pair(name)  # a set that cannot be read is refused once, and at once
    return runs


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
