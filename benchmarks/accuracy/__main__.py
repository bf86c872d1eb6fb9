"""Trains each model and ablation on VOC 2007, and writes the tables of docs/accuracy.md."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

import torch

import mlic_fast as mf
from benchmarks.accuracy.plan import SEEDS, TABLES
from benchmarks.accuracy.runs import Voc, measure
from benchmarks.accuracy.tables import RESULTS, publish, read_results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its test split")
    parser.add_argument("--glove", type=Path, required=True, help="GloVe vectors for its labels")
    parser.add_argument("--features", type=Path, required=True, help="a folder with 14 GB free")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    arguments = parser.parse_args()

    voc = Voc(arguments.voc, arguments.features, ("trainval", "test"))
    mf.data.label_vectors(arguments.glove, voc.labels)  # a bad file should not show an hour in
    voc.extract(mf.training.load_recipe(freeze_backbone=True))
    done = {(row["run"], row["seed"]) for row in read_results()}
    variants = [variant for rows in TABLES.values() for variant in rows]
    wanted = {(v.name, seed): v for v in variants for seed in range(SEEDS)}
    missing = sorted((key for key in wanted if key not in done), key=lambda key: key[1])
    spawn = get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        runs = [pool.submit(measure, voc, arguments.glove, wanted[key], key[1]) for key in missing]
        for run in as_completed(runs):
            print(line := json.dumps(run.result()), flush=True)
            with RESULTS.open("a", encoding="utf-8") as file:
                file.write(f"{line}\n")
    publish()


if __name__ == "__main__":
    main()
