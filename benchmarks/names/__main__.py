"""Measures runs from names, and writes their tables."""

import argparse
from pathlib import Path

import torch

import mlic_fast as mf
from benchmarks.names.measures import Named, Rows
from benchmarks.names.tables import RESULTS, publish
from benchmarks.papers.arms import SEEDS
from benchmarks.papers.sets import COCO, VOC, Sets
from benchmarks.recording import read_rows, record
from benchmarks.results import machine

TRAINED = [(20, "names"), (100, "names"), (300, "names"), (300, "meaningless"), (300, "nothing")]
TIMED_IMAGES = 200


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.names", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the sets, as docs/papers.md has it")
    parser.add_argument("--work", type=Path, required=True, help="a folder with 3 GB free")
    parser.add_argument("--only", choices=("accuracy", "speed"))
    given = parser.parse_args()

    sets = Sets(given.data.resolve(), given.work.resolve())
    voc, coco = (Named(name, sets.pair(name)[1], sets.work) for name in (VOC, COCO))

    def accuracy() -> Rows:
        yield from coco.alone()
        yield from voc.alone()
        pool = mf.read_labels(sets.source(VOC), split="train")
        yield from (voc.trained(pool, *case, seed) for case in TRAINED for seed in SEEDS)

    def speed() -> Rows:
        yield voc.speed(TIMED_IMAGES) | {"machine": machine(torch.device("cpu"))}

    for step, key in ((accuracy, "start"), (speed, "timed")):
        if given.only in (None, step.__name__) and not any(key in r for r in read_rows(RESULTS)):
            record(RESULTS, list(step()))
    publish()


if __name__ == "__main__":
    main()
