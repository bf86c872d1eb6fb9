"""Measures what benchmarks/many_labels/results.jsonl lacks, and writes its tables."""

import argparse
from pathlib import Path

from benchmarks.many_labels import accuracy, scale, speed, top_five
from benchmarks.many_labels.tables import RESULTS, publish, rows_with
from benchmarks.recording import in_parallel, record

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_labels", description=__doc__)
    parser.add_argument("labels", type=Path, help="Flickr8k's label table, with a split column")
    parser.add_argument("--features", type=Path, required=True, help="a folder with 3 GB free")
    parser.add_argument("--vectors", default=MINI_LM, help="that model, or a .npy of its vectors")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    names = [*accuracy.TABLES, "top_five", "speed", "scale"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these tables")
    given = parser.parse_args()

    missing = [
        (given.labels, given.features, given.vectors, variant, seed)
        for name in given.only
        for variant in accuracy.TABLES.get(name, [])
        for seed in range(variant.seeds)
        if not rows_with(run=variant.name, seed=seed)
    ]
    record(RESULTS, in_parallel(accuracy.measure, missing, given.jobs))
    for name in top_five.RUNS if "top_five" in given.only else []:
        for seed in range(top_five.SEEDS):
            if not rows_with(table="top_five", of=name, seed=seed):
                rows = top_five.measure(given.labels, given.features, name, seed)
                record(RESULTS, [{"table": "top_five"} | row for row in rows])
    if "speed" in given.only and not rows_with(table="speed"):
        record(RESULTS, [{"table": "speed"} | speed.timed(given.labels)])
    for images, labels in scale.SIZES if "scale" in given.only else []:
        if not rows_with(table="scale", images=images, labels=labels):
            record(RESULTS, [{"table": "scale"} | scale.measure(images, labels)])
    publish()


if __name__ == "__main__":
    main()
