"""Measures what benchmarks/resolution/results.jsonl lacks, and writes its table and its plot."""

import argparse
from pathlib import Path

import mlic_fast as mf
from benchmarks.accuracy.sets import drawn
from benchmarks.jobs.measures import NAMES
from benchmarks.recording import read_rows, record
from benchmarks.resolution.measures import SETTINGS, measure
from benchmarks.resolution.tables import RESULTS, publish


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resolution", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its full-size pictures")
    voc = parser.parse_args().voc

    train, test = (drawn(mf.read_labels(voc, split=split), 1000) for split in ("train", "test"))
    for backbone, size in SETTINGS:
        name = NAMES[backbone]
        if (name, size) not in {(row["backbone"], row["size"]) for row in read_rows(RESULTS)}:
            found = measure(train, test, backbone=backbone, image_size=size)
            record(RESULTS, [{"backbone": name, "size": size} | found])
    publish()


if __name__ == "__main__":
    main()
