"""The default run at another size or on another backbone: its mAP, and its images a second."""

import tempfile
import time
from typing import Any

import torch

import mlic_fast as mf
from benchmarks.jobs.commands import points
from benchmarks.results import machine

BACKBONES = {
    "DINOv2-S": "vit_small_patch14_dinov2.lvd142m",
    "DINOv2-B": "vit_base_patch14_dinov2.lvd142m",
    "ConvNeXt-T": "convnext_tiny.in12k_ft_in1k",
    "ResNet-50": "resnet50.a1_in1k",
}
SETTINGS = [
    *(("DINOv2-S", size) for size in (112, 224, 336, 448)),
    *((name, 224) for name in list(BACKBONES)[1:]),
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
