"""Trains the models on VOC 2007, and writes their tables."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy.plan import TABLES
from benchmarks.accuracy.runs import measure
from benchmarks.accuracy.sets import Voc
from benchmarks.accuracy.speed import speed
from benchmarks.accuracy.tables import RESULTS, SPEEDS, publish, read_rows, runs_of


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its test split")
    parser.add_argument("--features", type=Path, required=True, help="a folder with 20 GB free")
    parser.add_argument("--glove", type=Path, help="GloVe vectors, for the one run that reads them")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    names = [*TABLES, "speed"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these tables")
    arguments = parser.parse_args()

    voc = Voc(arguments.voc, arguments.features, arguments.glove)
    missing = [
        (variant, seed)
        for name in arguments.only
        for variant in TABLES.get(name, [])
        for seed in sorted(set(range(variant.seeds)) - {row["seed"] for row in runs_of(variant)})
        if voc.glove or "embeddings" not in variant.settings
    ]
    spawn = get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        for run in as_completed([pool.submit(measure, voc, *each) for each in missing]):
            _record(RESULTS, run.result())
    for variant in TABLES["backbones"] if "speed" in arguments.only else []:
        if variant.name not in {row["run"] for row in read_rows(SPEEDS)}:
            _record(SPEEDS, speed(voc, variant))
    publish()


def _record(path: Path, row: dict[str, Any]) -> None:
    print(line := json.dumps(row), flush=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


if __name__ == "__main__":
    main()
