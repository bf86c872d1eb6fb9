"""The stages of a run, each with a short trial that tells how long it takes here."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from mlic_fast.inference import devices, hardware
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.features import Extracted, Features
from mlic_fast.models.backbones import copied
from mlic_fast.training import folds
from mlic_fast.training.batches import Batches, FeatureBatches
from mlic_fast.training.cache_budget import blank_features
from mlic_fast.training.forecast import Stage
from mlic_fast.training.job import Job
from mlic_fast.training.keeping import FIRST_STAGE
from mlic_fast.training.loop import Trainer
from mlic_fast.training.phases import extractor_of, image_batches, in_torch
from mlic_fast.training.plan import Plan
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.resolving import head_recipe, scored_folds
from mlic_fast.training.sampling import Steps, epoch_rows
from mlic_fast.training.stand_ins import StandIn

_TRIAL_IMAGES = 4  # a CPU's time grows with the batch, so a small one stands for any
_TRIAL_SECONDS, _TRIES = 0.3, 3


def stages_of(
    plan: Plan, job: Job, stand_in: StandIn, checkpoint: Mapping[str, Any] | None
) -> list[Stage]:
    """Those that lie ahead. No trial is made until its seconds are asked for."""
    recipe, splits, train = plan.recipe, plan.splits, plan.splits.train
    rows, per_epoch = len(epoch_rows(train, recipe)), Steps(train, recipe).per_epoch
    at = checkpoint["trainer"] if checkpoint else {"epoch": 1, "step": 0}
    epochs = recipe.epochs - at["epoch"] + 1 - at["step"] / per_epoch
    if recipe.backbone_first and (checkpoint is None or checkpoint.get(FIRST_STAGE)):
        epochs += recipe.epochs
    scoring, learning = cache(partial(_scoring, plan)), cache(partial(_learning, plan, recipe))
    share, validation = 1 / job.processes.count, len(splits.validation or ())
    given = sum(map(len, plan.splitter.given.named().values()))

    stages = [Stage("Looking for copies", float)]  # no stage comes before it
    head_first = recipe.head_first and checkpoint is None
    if plan.features is None and (recipe.freeze_backbone or head_first):
        extracting = cache(partial(_scoring, plan, stand_in))
        stages.append(Stage("Extracting features", lambda: extracting() * given * share))
    if head_first:
        first = head_recipe(recipe.as_dict(), rows, len(train.names))
        stages.append(
            Stage("Fitting the head", lambda: _learning(plan, first) * rows * first.epochs)
        )
    stages.append(
        Stage("Epoch", lambda: learning() * rows * epochs * share, round(epochs * per_epoch))
    )
    scored = (epochs + head_first) * validation * (2 if recipe.ema else 1)
    if not recipe.freeze_backbone:
        stages.append(
            Stage("Validating", lambda: scoring() * (scored + len(splits.test or ())) * share)
        )
    elif validation:  # a step passes each image forward once, and backward twice
        stages.append(Stage("Validating", lambda: learning() * scored / 3))
    if count := scored_folds(recipe, len(train)):
        passes = count * recipe.epochs * rows * (1 - 1 / recipe.folds)
        stages.append(Stage(folds.TITLE, lambda: learning() * passes))
    return stages


def _scoring(plan: Plan, stand_in: StandIn = None) -> float:
    """The seconds in which an image file passes through the network."""
    on_cpu = devices.default_device().type == "cpu"
    paths = plan.splits.train.paths[: _TRIAL_IMAGES if on_cpu else 4 * plan.recipe.batch_size]
    extractor: Extractor = in_torch(plan, Job(), None)
    if stand_in is not None:
        extractor = extractor_of(plan, plan.model, len(paths), Job(), stand_in)
    compact = plan.model.head.compact if plan.model.can_freeze else plan.model.head
    return _shortest(lambda: list(extractor.outputs(compact, paths, range(len(paths))))) / len(
        paths
    )


def _learning(plan: Plan, recipe: Recipe) -> float:
    """The seconds that a training step spends on each of its images. A copy of the model learns."""
    train, device = plan.splits.train, devices.default_device()
    batches: Batches | None = image_batches(plan, Job()) if recipe is plan.recipe else None
    if batches is None:
        batches = FeatureBatches(train, _features(plan), plan.model.head.widened)
    elif device.type == "cpu":
        recipe = replace(recipe, batch_size=min(recipe.batch_size, _TRIAL_IMAGES), accumulate=1)
    shared = [plan.model.backbone] if recipe.freeze_backbone else []
    draws = next(iter(Steps(train, recipe)))
    with torch.random.fork_rng(), torch.enable_grad():
        trainer = Trainer(copied(plan.model, *shared), batches, recipe, cuda_graphs=False)
        loading, step = _shortest(lambda: batches[draws]), batches[draws]
        if isinstance(step, ValueError):
            raise step
        computing = _shortest(lambda: trainer.try_step(step))
    workers = 0 if recipe.freeze_backbone else hardware.default_workers(device)
    seconds = max(computing, loading / workers) if workers else computing + loading
    return seconds / sum(len(draw.rows) for draw in draws)


def _features(plan: Plan) -> Features:
    """The training set's, or else stand-ins of their form."""
    if plan.precomputed:
        return plan.precomputed[plan.splits.train]
    blank = blank_features(plan.model, plan.preprocessing.size).cpu()
    blank = blank.half() if plan.recipe.half_maps and blank.ndim == 4 else blank
    return Extracted(blank).take(np.zeros(len(plan.splits.train), np.int64))


def _shortest(work: Callable[[], object]) -> float:
    """The first try warms up, and others may share the processor with work that is still queued."""
    times: list[float] = []
    while len(times) < _TRIES or sum(times) < _TRIAL_SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
        if times[-1] > 10 * _TRIAL_SECONDS:  # warming up is then a small part
            break
    return min(times)
