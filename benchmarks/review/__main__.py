"""Measures what benchmarks/review/results.jsonl lacks, and writes its tables."""

import argparse
from pathlib import Path
from typing import Any

import torch

import mlic_fast as mf
from benchmarks.accuracy.sets import shuffled
from benchmarks.papers.arms import SEEDS
from benchmarks.papers.sets import COCO, VOC, Sets
from benchmarks.recording import read_rows, record
from benchmarks.results import machine
from benchmarks.review import servers, unfamiliar
from benchmarks.review.answers import Person, Rows
from benchmarks.review.tables import RESULTS, publish


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.review", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the sets, as docs/papers.md has it")
    parser.add_argument("--work", type=Path, required=True, help="a folder with 4 GB free")
    parser.add_argument("--only", nargs="+", help="these steps")
    given = parser.parse_args()

    work = given.work.resolve()
    sets, cache = Sets(given.data.resolve(), work), work / "features"
    train, test = (mf.read_labels(sets.source(VOC), split=split) for split in ("train", "test"))
    some = shuffled(test, 2000)

    def run_on(name: str, data: mf.LabelSet, **settings: Any) -> mf.inference.Run:
        recipe = mf.training.load_recipe(**settings)
        return mf.training.train(data, work / name, recipe, feature_cache=cache, resume=True)

    def marks() -> Rows:
        scenes = unfamiliar.drawn_scenes(work)
        kinds = {"VOC `test`": some.paths, "COCO": sets.pair(COCO)[1].paths[:300]}
        kinds |= {"The tutorial's scenes": scenes.paths[150:]}
        kinds |= {"The demo's digits": unfamiliar.digits(work), **unfamiliar.empty_frames(100)}
        runs = {f"{count:,} of VOC": shuffled(train, count) for count in (1000, 100)}
        for name, data in (runs | {"150 scenes": scenes.subset(range(150))}).items():
            yield {
                "trained on": name,
                "shares": unfamiliar.shares(run_on(name, data), kinds, cache),
            }

    def speeds() -> Rows:
        run, facts = run_on("1,000 of VOC", shuffled(train, 1000)), machine(torch.device("cpu"))
        tiny = {"backbone": "test_vit", "pretrained": False, "freeze_backbone": True}
        small = run_on("small", shuffled(train, 100), **tiny, image_size=48)
        yield servers.screens(run.folder, some.paths[:200], 100_000, work) | {"machine": facts}
        yield servers.rates(run.folder, some.paths[:400]) | {"machine": facts}
        yield servers.memory(small.folder, some.paths[0], 10_000)

    whole, brief = Person(train, test, work), Person(train, some, work)
    steps = {
        "answers": (row for seed in SEEDS for row in whole.from_names([200, 500, 1000], seed)),
        "rare": (row for seed in SEEDS for row in whole.rare_positives(200, seed)),
        "suggest": (row for seed in range(5) for row in brief.more_pictures(300, 100, seed)),
        "unfamiliar": marks(),
        "speed": speeds(),
    }
    for name in given.only or steps:
        if name not in {row["step"] for row in read_rows(RESULTS)}:
            record(RESULTS, [{"step": name} | row for row in steps[name]])
    publish()


if __name__ == "__main__":
    main()
