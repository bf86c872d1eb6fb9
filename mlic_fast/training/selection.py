"""Scoring an epoch's weights, so that the best can be kept."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlic_fast.data import LabelSet
from mlic_fast.inference.hardware import device_of
from mlic_fast.inference.scoring import feature_logits
from mlic_fast.metrics.matrices import LazyMatrix, Rows, held_if_small, whole
from mlic_fast.metrics.ranking import Ranking
from mlic_fast.metrics.tallying import BANDS, UNSCORED, Tally, tally
from mlic_fast.models.backbones import evaluating
from mlic_fast.training.batches import FeatureBatches
from mlic_fast.training.job import Job
from mlic_fast.training.loop import Trainer
from mlic_fast.training.phases import Phase


@dataclass(frozen=True)
class Candidate:
    """One epoch's weights, with their logits and metrics if there is a validation set."""

    epoch: int
    kind: str  # "raw" or "ema"
    state: dict[str, Tensor]
    logits: Rows | None = None
    metrics: dict[str, float] | None = None
    ranking: Ranking | None = None

    def saved(self) -> dict[str, Any]:
        """What a checkpoint keeps. `Judge.restored` computes the logits again."""
        return {key: getattr(self, key) for key in ("epoch", "kind", "state", "metrics")}

    @property
    def merit(self) -> tuple[float, float]:
        """Higher is better: mAP, with ties broken by the loss. With no scores, the later wins."""
        if self.metrics is None:
            return self.epoch, self.kind == "ema"
        score = self.metrics["mAP"]
        return 0.0 if math.isnan(score) else score, -self.metrics["val_loss"]


def measured(counted: Tally, train: LabelSet) -> dict[str, float]:
    """The figures that a run stores: only numbers, and no band of labels that has none."""
    figures = counted.figures(train.counts)
    for key in [*UNSCORED, *(band for band in BANDS if math.isnan(figures[band]))]:
        del figures[key]
    return figures


class Judge:
    """Scores the weights of ``trainer``."""

    def __init__(self, trainer: Trainer, phase: Phase, job: Job) -> None:
        self._trainer, self._phase, validation = trainer, phase, phase.splits.validation
        self.scorer = partial(phase.scorer, job=job)
        self._logits = None if validation is None else self.scorer(validation)

    def best_of_epoch(self) -> Candidate:
        """The raw or the averaged weights as they are now, whichever are better."""
        return max(map(self._candidate, self._trainer.kinds), key=lambda c: c.merit)

    def restored(self, saved: Mapping[str, Any]) -> Candidate:
        """The candidate of a checkpoint. This leaves its weights in the model."""
        self._phase.model.load_state_dict(saved["state"], strict=False)
        logits = None if self._logits is None else self._logits()
        return Candidate(
            saved["epoch"], saved["kind"], self._trainer.state(), logits, saved["metrics"]
        )

    def _candidate(self, kind: str) -> Candidate:
        trainer, validation = self._trainer, self._phase.splits.validation
        with trainer.weights(kind) as state:
            trainer.check_weights(state)
            if self._logits is None or validation is None:
                trainer.check_finite(self._trial_logits())
                return Candidate(trainer.epoch, kind, state)
            logits = self._logits()
        device, losses = device_of(self._phase.model), {}

        def watched(rows: slice) -> Tensor:
            """The loss is taken as the metrics read the logits, which saves computing them anew."""
            block = logits[rows]
            if rows.start not in losses:
                trainer.check_finite(block)
                with evaluating(trainer.loss):
                    loss = trainer.loss(block.to(device), validation.lazy_targets[rows].to(device))
                losses[rows.start] = loss.item() * (len(block) / len(validation))
            return block

        shape = validation.lazy_targets.shape
        figures, ranking = self._figures(held_if_small(LazyMatrix(shape, watched)), validation)
        figures = {"val_loss": sum(losses.values())} | figures
        return Candidate(trainer.epoch, kind, state, logits, figures, ranking)

    def _figures(self, logits: Rows, data: LabelSet) -> tuple[dict[str, float], Ranking]:
        counted = tally(logits, held_if_small(data.lazy_targets))
        return measured(counted, self._phase.splits.train), counted.ranking

    def _trial_logits(self) -> Tensor:
        """The logits of one input. Weights that are finite may still overflow on any image."""
        model, batches = self._phase.model, self._trainer.batches
        if isinstance(batches, FeatureBatches):
            return whole(feature_logits(model, batches.features[:1]))
        size = self._phase.recipe.image_size
        assert size is not None  # a run on images has one
        with evaluating(model):
            return model(torch.zeros(1, 3, size, size, device=device_of(model)))
