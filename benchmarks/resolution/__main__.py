"""Measures what benchmarks/resolution/results.jsonl lacks, and writes its table and its plot."""

import argparse
import itertools
import json
from pathlib import Path

import mlic_fast as mf
from benchmarks.accuracy.tables import read_rows
from benchmarks.resolution.measures import BACKBONES, SIZES, accuracy, speed
from benchmarks.resolution.tables import RESULTS, publish


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resolution", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its full-size pictures")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    given = parser.parse_args()

    train, test = (mf.read_labels(given.voc, split=split) for split in ("trainval", "test"))
    for name, size in itertools.product(given.backbones, given.sizes):
        setting = {"backbone": name, "size": size}
        for key, measure in {"mAP": accuracy, "rate": speed}.items():
            if not any(key in row and row.items() >= setting.items() for row in read_rows(RESULTS)):
                print(line := json.dumps(setting | measure(train, test, BACKBONES[name], size)))
                with RESULTS.open("a", encoding="utf-8") as file:
                    file.write(f"{line}\n")
    publish()


if __name__ == "__main__":
    main()
