"""The time of each model's training step, beside its twin's."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.cases import Setting, models
from benchmarks.papers.arms import CNN, DFA, GAT, GCN, SK, Arm
from benchmarks.papers.runs import recipe_of, rival
from benchmarks.papers.sets import COCO
from benchmarks.timing import Case, Run, assert_same_answers

_BATCH, _ROUNDS = 32, 7
# Each arm with its number of labels, its backbone, and the image size that gives its map.
_HEADS = [
    (GCN[COCO], 80, "resnet50", 256),
    (GAT[COCO], 80, "resnet50", 256),
    (DFA[COCO], 80, "resnet50", 256),
    (SK, 291, "vgg16", 112),
]


def timed(device: torch.device) -> Iterator[dict[str, Any]]:
    """Forward, loss and backward in float32. Behind a frozen backbone, that is the head's."""
    setting = Setting(device)
    for arm, labels, backbone, size in _HEADS:
        case = models.head_case(
            setting, arm.model, labels, _BATCH, size, backbone=backbone, **_options(arm)
        )
        yield _row(arm, case, device, {})
    case = models.model_case(setting, CNN.model, True, _BATCH, 96, **_options(CNN))
    images, targets = (
        torch.randn(_BATCH, 3, 96, 96, device=device),
        torch.zeros(_BATCH, 80, device=device),
    )
    networks = {name: rival(name, 80).to(device) for name in ("alexnet", "vgg16")}
    steps = {
        n: models.training_steps(each, each, images, targets)[1] for n, each in networks.items()
    }
    yield _row(CNN, case, device, steps)


def _options(arm: Arm) -> dict[str, Any]:
    return dict(recipe_of(arm, 0, full=False).options)


def _row(arm: Arm, case: Case, device: torch.device, others: dict[str, Run]) -> dict[str, Any]:
    assert_same_answers(case, case.peers)
    runs = {"ours": case.ours, **case.peers, **others}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times[name].append(1000 * (time.perf_counter() - started))
    return {"step": arm.paper, "ms": {n: round(statistics.median(t), 2) for n, t in times.items()}}
