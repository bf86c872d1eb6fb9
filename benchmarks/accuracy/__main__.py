"""Trains the models on VOC 2007, and writes their tables."""

import argparse
from pathlib import Path

from benchmarks.accuracy.plan import TABLES
from benchmarks.accuracy.runs import measure
from benchmarks.accuracy.sets import Voc
from benchmarks.accuracy.tables import RESULTS, publish, runs_of
from benchmarks.recording import in_parallel, record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its test split")
    parser.add_argument("--features", type=Path, required=True, help="a folder with 20 GB free")
    parser.add_argument("--glove", type=Path, help="GloVe vectors, for the one run that reads them")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="these tables")
    arguments = parser.parse_args()

    voc = Voc(arguments.voc, arguments.features, arguments.glove)
    missing = [
        (voc, variant, seed)
        for name in arguments.only
        for variant in TABLES[name]
        for seed in sorted(set(range(variant.seeds)) - {row["seed"] for row in runs_of(variant)})
        if voc.glove or "embeddings" not in variant.settings
    ]
    record(RESULTS, in_parallel(measure, missing, arguments.jobs))
    publish()


if __name__ == "__main__":
    main()
