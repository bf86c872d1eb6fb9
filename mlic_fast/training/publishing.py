"""From the best weights and their scores to decisions, and to the run that `load` opens."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlic_fast.data import LabelSet
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.features import Features
from mlic_fast.inference.processes import Processes
from mlic_fast.inference.scoring import feature_logits
from mlic_fast.metrics.matrices import Rows
from mlic_fast.metrics.ranking import Ranking, rank
from mlic_fast.metrics.tallying import tally
from mlic_fast.metrics.thresholds import tuned_thresholds
from mlic_fast.runs import folder as files
from mlic_fast.runs import training_images
from mlic_fast.runs.evaluation import Evaluation, lazy_evaluation
from mlic_fast.runs.writer import RunWriter
from mlic_fast.training.batches import FeatureBatches
from mlic_fast.training.fit import Fit
from mlic_fast.training.plan import Plan
from mlic_fast.training.selection import Candidate

TRAINING_SAMPLE = 500
"""With no validation set, this many training images are scored for the report."""


class Scores(NamedTuple):
    """The logits of ``data``. ``features`` are the precomputed ones that they are of, if any."""

    data: LabelSet
    logits: Rows
    features: Tensor | Features | None
    ranking: Ranking | None = None


@dataclass
class Publisher:
    """Every process calls its methods; the main one's ``writer`` is open.

    Attributes:
        identity: The settings and data that a resumed run must share with this one.
        facts: These go into the run's summary as they are.
        started: ``time.monotonic()`` at the run's start.
        published: The weights that the folder holds.
    """

    plan: Plan
    writer: RunWriter
    processes: Processes
    identity: Mapping[str, Any]
    facts: dict[str, Any]
    int8: Converted | None
    started: float
    published: Candidate | None = None

    def __post_init__(self) -> None:
        self._fixed_files = self.processes.on_main(self._files_that_never_change)

    def publish(self, fit: Fit) -> None:
        """Store the best weights so far, as an unfinished run."""
        if (best := fit.best) is not None and best is not self.published:
            self.processes.on_main(lambda: self._write(best, self._held_out(best)))
            self.published = best

    def finish(self, fit: Fit) -> None:
        best, test = fit.keep_best(), self.plan.splits.test
        scores = self._held_out(best) or self._on_training_sample(fit)
        end = {"finished": True, "test_metrics": None if test is None else fit.judge.on_test(test)}
        self.processes.on_main(lambda: self._write(best, scores, **end))

    def _held_out(self, best: Candidate) -> Scores | None:
        if (data := self.plan.splits.validation) is None or best.logits is None:
            return None
        return Scores(data, best.logits, self.plan.precomputed.get(data), best.ranking)

    def _on_training_sample(self, fit: Fit) -> Scores:
        batches, random = fit.trainer.batches, np.random.default_rng(self.plan.recipe.seed)
        rows = np.sort(random.permutation(len(batches.data))[:TRAINING_SAMPLE])
        sample = batches.data.subset(rows)
        if not isinstance(batches, FeatureBatches):
            return Scores(sample, fit.judge.scorer(sample)(), None)
        logits = feature_logits(self.plan.model, features := batches.features[rows])
        return Scores(sample, logits, features if self.plan.precomputed else None)

    def _write(self, best: Candidate, scores: Scores | None, **end: Any) -> None:
        plan, decisions = self.plan, self._decisions(scores)
        description = {
            "model": plan.model.config,
            "preprocessing": dataclasses.asdict(plan.preprocessing),
            **({} if plan.feature_shape is None else {"feature_shape": plan.feature_shape}),
            **decisions,
            "thresholds_tuned": bool((decisions["thresholds"] != 0.5).any()),
            **self.identity,
            "summary": self._summary(best) | end,
        }
        evaluation = scores and self._evaluation(scores, decisions["thresholds"])
        state, features = plan.model.state_dict() | best.state, scores and scores.features
        self.writer.save_model(description, state, evaluation, features, self._fixed_files)
        self._fixed_files = {}

    def _decisions(self, scores: Scores | None) -> dict[str, Any]:
        """Thresholds are tuned on held-out scores only."""
        splits, earlier = self.plan.splits, self.plan.own.earlier
        counts, thresholds = splits.train.counts, torch.full([len(splits.train.names)], 0.5)
        if scores is not None and scores.data is splits.validation:
            logits, targets = scores.logits, scores.data.lazy_targets
            ranking = scores.ranking or rank("logits", logits, targets)
            thresholds = tuned_thresholds(logits, targets, ranking, counts)
        if earlier is not None:
            return earlier.decisions(thresholds, splits.train, self.plan.recipe)
        return {"thresholds": thresholds, "label_counts": counts}

    def _evaluation(self, scores: Scores, thresholds: Tensor) -> Evaluation:
        data, logits = scores.data, scores.logits
        counted = thresholds, tally(logits, data.lazy_targets, thresholds, ranking=scores.ranking)
        paths, held_out = (
            [path.absolute() for path in data.paths],
            data is self.plan.splits.validation,
        )
        return lazy_evaluation(logits, data.lazy_targets, paths, held_out, counted)

    def _summary(self, best: Candidate) -> dict[str, Any]:
        splits = self.plan.splits
        return {
            "finished": False,
            "epoch": best.epoch,
            "weights": best.kind,
            "train_images": len(splits.train),
            "validation_images": len(splits.validation or ()),
            "test_images": len(splits.test or ()),
            "metrics": best.metrics,
            "test_metrics": None,
            "seconds": round(time.monotonic() - self.started, 1),
            **self.facts,
        }

    def _files_that_never_change(self) -> dict[str, bytes]:
        plan, found = self.plan, {}
        if self.int8 is not None:
            found[files.INT8] = self.int8.serialised()
        earlier, paths = plan.own.earlier_folder, plan.splits.train.paths
        if not plan.precomputed and (record := training_images.record(paths, earlier)):
            found[files.TRAINING_IMAGES] = record
        return found
