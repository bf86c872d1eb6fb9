"""Measures what benchmarks/jobs/results.jsonl lacks for this processor, and writes its tables."""

import argparse
import os
from importlib.metadata import version
from pathlib import Path

import timm
import torch

from benchmarks.jobs import backbone, closeness, upkeep
from benchmarks.jobs.commands import Commands
from benchmarks.jobs.default import DefaultJobs
from benchmarks.jobs.measures import CONVOLUTIONAL, DINO, RESNET, Jobs
from benchmarks.jobs.quantisers import compared
from benchmarks.jobs.tables import RESULTS, publish
from benchmarks.recording import read_rows, record
from benchmarks.results import machine
from mlic_fast.training import load_recipe

RAM_DISK = Path("/dev/shm")  # a real disk takes most of an hour over the millions of small files


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its test split")
    parser.add_argument("--work", type=Path, required=True, help="a folder with 6 GB free")
    parser.add_argument("--only", nargs="+", help="these steps")
    given = parser.parse_args()

    given.work.mkdir(parents=True, exist_ok=True)
    os.environ["MLIC_FAST_CACHE"] = str(given.work.resolve() / "graphs")
    jobs = Jobs(given.voc.resolve(), Commands(given.work.resolve()))
    default = DefaultJobs(jobs.data, jobs.commands)
    train, val, test = map(default.drawn, ("train", "val", "test"))
    some, upkeeping = test.paths[:64], load_recipe(val_fraction=0.2)
    steps = {  # the first makes the run that most of the others use
        "default": default.whole_jobs(),
        "steps": backbone.step_times(default.run, some),
        "alone": backbone.beside_peers(default.run, some),
        "closeness": closeness.beside_float32(default.run, test),
        "decoding": closeness.beside_whole_decoding(train, test, image_size=112),
        "quantisers": (row for name in CONVOLUTIONAL for row in compared(train, val, name)),
        "resnet": jobs.predict(RESNET),
        "more_labels": upkeep.more_labels(jobs, upkeeping),
        "library": upkeep.library(jobs, default.run),
        "reading": upkeep.reading(RAM_DISK),
    }
    for name in (RESNET, DINO):
        timm.create_model(name, pretrained=True)  # downloads it, so that no timed command does
    has = torch.cpu.get_capabilities()
    facts = machine(torch.device("cpu")) | {
        "VNNI": bool(has.get("avx512_vnni") or has.get("avx_vnni")),
        "bfloat16": bool(has.get("avx512_bf16")),
        "onnxruntime": version("onnxruntime"),
    }
    for name in given.only or steps:
        done = {(row["step"], row["machine"]["device"]) for row in read_rows(RESULTS)}
        if (name, facts["device"]) not in done:
            record(RESULTS, [{"step": name} | row | {"machine": facts} for row in steps[name]])
    publish()


if __name__ == "__main__":
    main()
