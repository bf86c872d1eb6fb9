"""Measures what benchmarks/jobs/results.jsonl lacks for this processor, and writes its tables."""

import argparse
import json
import os
from importlib.metadata import version
from pathlib import Path

import timm
import torch

from benchmarks.jobs import upkeep
from benchmarks.jobs.commands import Commands
from benchmarks.jobs.measures import DINO, MODEL, RESNET, Jobs
from benchmarks.jobs.tables import RESULTS, all_rows, publish
from benchmarks.results import machine
from mlic_fast.training import load_recipe


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 folder, with its test split")
    parser.add_argument("--work", type=Path, required=True, help="a folder with 6 GB free")
    parser.add_argument("--tune-minutes", type=float, default=4, help="for the peer's fine-tuning")
    parser.add_argument("--only", nargs="+", help="these steps")
    given = parser.parse_args()

    given.work.mkdir(parents=True, exist_ok=True)
    os.environ["MLIC_FAST_CACHE"] = str(given.work.resolve() / "graphs")
    jobs = Jobs(given.voc.resolve(), Commands(given.work.resolve()))
    steps = {
        "resnet": jobs.predict(RESNET),
        "train": jobs.train(DINO),
        "dino": jobs.predict(DINO),
        "large": jobs.large(RESNET),
        "one_image": jobs.one_image(DINO),
        "to_accuracy": jobs.to_accuracy(DINO, (200, 400, 1000), 60 * given.tune_minutes),
        "more_labels": upkeep.more_labels(jobs, load_recipe(model=MODEL, freeze_backbone=True)),
        "library": upkeep.library(jobs, jobs.commands.work / "runs" / f"{DINO}-quantized"),
        "reading": upkeep.reading(jobs.commands.work),
    }
    for backbone in (RESNET, DINO):
        timm.create_model(backbone, pretrained=True)  # downloads it, so that no timed command does
    has = torch.cpu.get_capabilities()
    facts = machine(torch.device("cpu")) | {
        "VNNI": bool(has.get("avx512_vnni") or has.get("avx_vnni")),
        "bfloat16": bool(has.get("avx512_bf16")),
        "onnxruntime": version("onnxruntime"),
    }
    for name in given.only or steps:
        if (name, facts["device"]) not in {(r["step"], r["machine"]["device"]) for r in all_rows()}:
            lines = [json.dumps({"step": name} | row | {"machine": facts}) for row in steps[name]]
            print(*lines, sep="\n", flush=True)
            with RESULTS.open("a", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)
    publish()


if __name__ == "__main__":
    main()
