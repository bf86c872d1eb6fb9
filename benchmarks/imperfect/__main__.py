"""Measures what benchmarks/imperfect/results.jsonl lacks, and writes its tables."""

import argparse
from pathlib import Path

import numpy as np

import mlic_fast as mf
from benchmarks.imperfect.measures import Trials
from benchmarks.imperfect.tables import RESULTS, publish, rows_with
from benchmarks.recording import record

SEEDS = {"audit": 3, "missing": 2, "decisions": 5}
TEST_IMAGES = 2000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.imperfect", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its test split")
    parser.add_argument("--work", type=Path, required=True, help="a folder with 2 GB free")
    parser.add_argument("--only", nargs="+", choices=SEEDS, default=SEEDS, help="these steps")
    given = parser.parse_args()

    data, test = (mf.read_labels(given.voc, split=split) for split in ("trainval", "test"))
    test = test.subset(np.random.default_rng(0).permutation(len(test))[:TEST_IMAGES])
    trials = Trials(data, test, given.work)
    done = {(row["step"], row["seed"]) for row in rows_with("step")}
    for step in given.only:
        for seed in (seed for seed in range(SEEDS[step]) if (step, seed) not in done):
            rows = getattr(trials, step)(seed)
            record(RESULTS, [{"step": step, "seed": seed} | row for row in rows])
    publish()


if __name__ == "__main__":
    main()
