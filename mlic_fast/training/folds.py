"""Training a run's head again on parts of a data set, so that it can score the other parts."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from mlic_fast import ops
from mlic_fast._progress import Track
from mlic_fast.data import LabelSet
from mlic_fast.inference import hardware
from mlic_fast.inference.features import Features
from mlic_fast.inference.run import Run
from mlic_fast.models import Head, Model
from mlic_fast.models.registry import assemble_like
from mlic_fast.training.fit import Fit
from mlic_fast.training.job import Job
from mlic_fast.training.losses import list_losses
from mlic_fast.training.phases import Phase
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.resolving import head_recipe
from mlic_fast.training.splits import Splits


def why_not_repeatable(run: Run) -> str:
    """What keeps its head from being trained again in the same way, or "" if nothing does."""
    summary, recipe = run.summary, run.recipe
    reasons = {
        "its backbone was trained too": not recipe["freeze_backbone"],
        "it began from another run": summary.get("init"),
        "it began from a model that you built": summary.get("built"),
        "it had label vectors": summary.get("embeddings"),
        "it had a loss or a transform of your own": (
            summary.get("own") or recipe["loss"] not in list_losses()
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def fold_heads(
    run: Run,
    data: LabelSet,
    features: Tensor | Features,
    folds: np.ndarray,
    track: Track,
    *,
    like_the_run: bool,
) -> list[Head]:
    """Head k is trained on the rows of the other folds. ``folds`` is [N], with -1 for no fold."""
    count, heads = int(folds.max()) + 1, []
    with torch.random.fork_rng():
        for fold in track(range(count), "Cross-validating", count):
            rows = np.flatnonzero((folds >= 0) & (folds != fold))
            heads.append(_trained(run, data.subset(rows), features, rows, like_the_run))
    return heads


def _trained(
    run: Run, data: LabelSet, features: Tensor | Features, rows: np.ndarray, like_the_run: bool
) -> Head:
    if like_the_run:  # it stops where the run's kept weights are from, to score as they do
        recipe, epochs = Recipe(**run.recipe), run.summary["epoch"]
        if run.summary["weights"] == "raw":
            recipe = dataclasses.replace(recipe, ema=0.0)
    else:
        recipe = head_recipe(run.recipe | {"balance": False}, len(data), len(data.names))
        epochs = recipe.epochs
    torch.manual_seed(recipe.seed)
    model = _untrained(run.engine.model(), data)
    phase = Phase(model, recipe, Splits(data, None, None), lambda _: features, rows=rows)
    Fit(phase, Job()).run(epochs=epochs)
    return model.head.fold().requires_grad_(False)


def _untrained(like: Model, data: LabelSet) -> Model:
    module = like.backbone if like.own_backbone else None
    model = assemble_like(like.config, like.labels, module, ops.cooccurrence(data.positives), None)
    hardware.place(model, hardware.device_of(like))
    return model
