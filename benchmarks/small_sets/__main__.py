"""Measures the default run on small sets, and writes its tables."""

import argparse
import itertools
from pathlib import Path

import mlic_fast as mf
from benchmarks.recording import read_rows, record
from benchmarks.small_sets.measures import Trials, commonest
from benchmarks.small_sets.tables import RESULTS, publish

SEEDS, WORDS = 3, 30


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.small_sets", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its test split")
    parser.add_argument("flickr", type=Path, help="Flickr8k's table of caption words, with splits")
    parser.add_argument("--features", type=Path, required=True, help="a folder with 2 GB free")
    given = parser.parse_args()

    voc, flickr = (
        [mf.read_labels(source, split=s) for s in ("train", "test")]
        for source in (given.voc, given.flickr)
    )
    words = commonest(flickr[0], WORDS)
    objects = Trials(voc[0], voc[1], given.features)
    captions = Trials(flickr[0].aligned(words), flickr[1].aligned(words), given.features)
    cases = [
        ("VOC 2007", 100, objects.scores),
        ("VOC 2007", 300, objects.scores),
        (f"Flickr8k, {WORDS} words", 300, captions.scores),
        ("VOC 2007", 300, objects.audit),
    ]
    done = len(read_rows(RESULTS))
    for (name, images, measure), seed in list(itertools.product(cases, range(SEEDS)))[done:]:
        record(RESULTS, [{"set": name, "images": images, "seed": seed} | measure(images, seed)])
    publish()


if __name__ == "__main__":
    main()
