"""The default run at another size or on another backbone: its mAP, and its images a second."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import mlic_fast as mf
from benchmarks.jobs.commands import points
from benchmarks.results import machine

BACKBONES = {
    "DINOv2-S": "vit_small_patch14_dinov2.lvd142m",
    "DINOv2-B": "vit_base_patch14_dinov2.lvd142m",
}
SIZES = (224, 336, 448)
_TIMED_SECONDS = 3.0


def trained(data: mf.LabelSet, folder: Path, backbone: str, size: int, **more: Any) -> Any:
    recipe = mf.training.load_recipe(backbone=backbone, image_size=size, val_fraction=0.0, **more)
    return mf.training.train(data, folder, recipe)


def accuracy(train: mf.LabelSet, test: mf.LabelSet, backbone: str, size: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = trained(train, Path(folder), backbone, size)
    held_out = round(100 * run.summary["metrics"]["mAP"], 2)
    return {"held_out": held_out, "mAP": points(run.logits(test.paths), test)}


def speed(train: mf.LabelSet, test: mf.LabelSet, backbone: str, size: int) -> dict[str, Any]:
    """From files to logits, without start-up. The head's weights do not change the time."""
    with tempfile.TemporaryDirectory() as folder:
        few = train.subset(range(16))
        run = trained(few, Path(folder), backbone, size, epochs=1, folds=0)
    count, seconds = 1, 0.0
    while seconds < _TIMED_SECONDS and count < len(test):
        count, started = min(4 * count, len(test)), time.perf_counter()
        run.logits(test.paths[:count])
        seconds = time.perf_counter() - started
    return {"rate": round(count / seconds, 1), "machine": machine(torch.device("cpu"))}
