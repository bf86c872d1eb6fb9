"""Scoring an epoch's weights, so that the best can be kept."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlic_fast.data import LabelSet
from mlic_fast.inference.features import Features
from mlic_fast.inference.hardware import device_of
from mlic_fast.inference.scoring import lazy_feature_logits
from mlic_fast.metrics.matrices import LazyMatrix, Rows, held_if_small
from mlic_fast.metrics.ranking import Ranking, rank
from mlic_fast.metrics.tallying import BANDS, UNSCORED, tally
from mlic_fast.metrics.thresholds import tuned_thresholds
from mlic_fast.models.backbones import evaluating
from mlic_fast.runs.evaluation import Evaluation, lazy_evaluation
from mlic_fast.training.batches import FeatureBatches
from mlic_fast.training.inputs import Inputs
from mlic_fast.training.loop import Trainer

TRAINING_SAMPLE = 500
"""With no validation set, this many training images are scored for the report."""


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


class Scored(NamedTuple):
    """What a run stores of its scores. ``features`` are the precomputed ones that they are of."""

    evaluation: Evaluation
    thresholds: Tensor
    features: Tensor | Features | None


class Judge:
    """Scores the weights of ``trainer``."""

    def __init__(self, trainer: Trainer, inputs: Inputs, validation: LabelSet | None) -> None:
        self._trainer, self._inputs, self._validation = trainer, inputs, validation
        self._logits = None if validation is None else inputs.scorer(validation)
        self._counts = trainer.batches.data.counts

    def best_of_epoch(self) -> Candidate:
        """The raw or the averaged weights as they are now, whichever are better."""
        return max(map(self._candidate, self._trainer.kinds), key=lambda c: c.merit)

    def restored(self, saved: Mapping[str, Any]) -> Candidate:
        """The candidate of a checkpoint. This leaves its weights in the model."""
        candidate = Candidate(**saved)
        self._inputs.model.load_state_dict(candidate.state, strict=False)
        if self._logits is None or candidate.logits is not None:  # format 1 saved the logits
            return candidate
        return dataclasses.replace(candidate, logits=self._logits())

    def on_validation(self, candidate: Candidate) -> Scored | None:
        data, logits = self._validation, candidate.logits
        if data is None or logits is None:
            return None
        ranking = candidate.ranking or rank("logits", logits, data.lazy_targets)
        thresholds = tuned_thresholds(logits, data.lazy_targets, ranking, self._counts)
        thresholds = self.with_earlier(thresholds)
        evaluation = _evaluation(logits, data, thresholds, ranking, held_out=True)
        return Scored(evaluation, thresholds, self._inputs.precomputed.get(data))

    def on_training_sample(self) -> Scored:
        batches, features = self._trainer.batches, None
        random = np.random.default_rng(self._trainer.recipe.seed)
        rows = np.sort(random.permutation(len(batches.data))[:TRAINING_SAMPLE])
        sample, thresholds = batches.data.subset(rows), self.untuned()
        if isinstance(batches, FeatureBatches):
            logits = lazy_feature_logits(self._inputs.model, features := batches.features[rows])
        else:
            logits = self._inputs.scorer(sample)()
        evaluation = _evaluation(logits, sample, thresholds, None, held_out=False)
        return Scored(evaluation, thresholds, features if self._inputs.precomputed else None)

    def untuned(self) -> Tensor:
        return self.with_earlier(torch.full([len(self._counts)], 0.5))

    def with_earlier(self, thresholds: Tensor) -> Tensor:
        earlier, data = self._inputs.earlier, self._trainer.batches.data
        return thresholds if earlier is None else earlier.thresholds(thresholds, data)

    def on_test(self, test: LabelSet) -> dict[str, float]:
        return self._figures(self._inputs.scorer(test)(), test)[0]

    def _candidate(self, kind: str) -> Candidate:
        trainer, validation = self._trainer, self._validation
        with trainer.weights(kind) as state:
            trainer.check_weights(state)
            if self._logits is None or validation is None:
                trainer.check_finite(self._inputs.trial_logits())
                return Candidate(trainer.epoch, kind, state)
            logits = self._logits()
        device, losses = device_of(self._inputs.model), {}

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
        figures = counted.figures(self._counts)
        for key in [*UNSCORED, *(b for b in BANDS if math.isnan(figures[b]))]:
            del figures[key]
        return figures, counted.ranking


def _evaluation(
    logits: Rows, data: LabelSet, thresholds: Tensor, ranking: Ranking | None, *, held_out: bool
) -> Evaluation:
    counted = thresholds, tally(logits, data.lazy_targets, thresholds, ranking=ranking)
    paths = [path.absolute() for path in data.paths]
    return lazy_evaluation(logits, data.lazy_targets, paths, held_out, counted)
