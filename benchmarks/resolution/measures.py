"""The default run at another size or on another backbone: its mAP, and its images a second."""

import tempfile
import time
from typing import Any

import torch

import mlic_fast as mf
from benchmarks.jobs.commands import points
from benchmarks.jobs.measures import CONVNEXT, DINO, DINO_BASE, RESNET
from benchmarks.results import machine

SETTINGS = [
    *((DINO, size) for size in (112, 224, 336, 448)),
    *((backbone, 224) for backbone in (DINO_BASE, CONVNEXT, RESNET)),
]


def measure(train: mf.LabelSet, test: mf.LabelSet, **settings: Any) -> dict[str, Any]:
    """The rate is from files to logits. A few pictures go first, to start the engine."""
    with tempfile.TemporaryDirectory() as folder:
        mf.training.train(train, folder, mf.training.load_recipe(**settings))
        (run := mf.load(folder)).logits(test.paths[:8])
        started = time.perf_counter()
        logits = run.logits(test.paths)
        rate = round(len(test) / (time.perf_counter() - started), 1)
    return {"mAP": points(logits, test), "rate": rate, "machine": machine(torch.device("cpu"))}
