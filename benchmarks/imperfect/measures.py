"""What ``audit``, ``--missing-labels``, ``thresholds``, ``calibrate`` and ``suggest`` achieve."""

import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import mlic_fast as mf
from benchmarks.jobs.commands import points
from mlic_fast.analysis import held_out
from mlic_fast.analysis.suspects import surest_disagreements
from mlic_fast.metrics.calibration import counted_logits, reliability

Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Trials:
    """Runs train on ``data`` behind a frozen backbone, and are scored on ``test``."""

    data: mf.LabelSet
    test: mf.LabelSet
    work: Path
    settings: Mapping[str, Any] = field(default_factory=dict)

    def audit(self, seed: int, flips: int = 100, *, with_cleanlab: bool = True) -> Rows:
        """So many positives and so many negatives are flipped, and twice as many are listed."""
        targets, random = self.data.targets.clone(), np.random.default_rng(seed)
        places = [random.permutation(np.flatnonzero(targets == y))[:flips] for y in (0, 1)]
        for given, own in zip((1, 0), places, strict=True):
            targets.view(-1)[own] = given
        noisy, flipped = self._with(targets), set(np.concatenate(places).tolist())
        run, started = self._train(noisy), time.perf_counter()
        scores = held_out.held_out_scores(run, noisy, feature_cache=self._cache)
        seconds, logits = time.perf_counter() - started, scores.logits[:]

        def found(scored: Tensor) -> int:
            listed = surest_disagreements(scored, targets, 2 * flips)
            return sum(row * targets.shape[1] + label in flipped for row, label, *_ in listed)

        row = {"audit": found(logits), "own_scores": found(self._logits(run, noisy))}
        if with_cleanlab:
            ranked = _cleanlab(logits.sigmoid().double().numpy(), targets.numpy())
            row["cleanlab"] = len(flipped.intersection(ranked[: 2 * flips]))
        yield row | {"seconds": round(seconds, 1)}

    def missing(self, seed: int) -> Rows:
        """Each image keeps one of its positives, and the others become negatives."""
        targets, draw = self.data.targets, torch.Generator().manual_seed(seed)
        kept = (torch.rand(targets.shape, generator=draw) + (targets == 1)).argmax(1, keepdim=True)
        single = targets.where(targets != 1, 0).scatter(1, kept, targets.gather(1, kept))
        yield {
            f"{name}{' with' * bool(loss)}": self._score(self._train(data, seed=seed, **loss))
            for name, data in {"complete": self.data, "single": self._with(single)}.items()
            for loss in ({}, {"loss": "missing_labels"})
        }

    def decisions(self, seed: int, goal: float = 0.95) -> Rows:
        """All images are cut in two at random. One half trains and sets, and the other checks."""
        whole = self.data + self.test
        order = np.random.default_rng(seed).permutation(len(whole))
        data, unseen = (whole.subset(np.sort(half)) for half in np.array_split(order, 2))
        run = self._train(data, seed=seed)
        scores = held_out.held_out_scores(run, data, feature_cache=self._cache)
        logits = self._logits(run, unseen)
        for measure, other in (("recall", "precision"), ("precision", "recall")):
            rows = mf.analysis.set_thresholds(run, scores, **{measure: goal})["labels"]
            done = torch.tensor([row["set"] for row in rows.values()])
            figures = mf.metrics.per_label(logits, unseen.targets, **run.decision_rule())
            met = int((figures[measure][done] >= goal).sum())
            means = {key: float(figures[key][done].mean()) for key in (measure, other)}
            yield {"goal": measure, "labels": len(done), "set": int(done.sum()), "met": met} | means
        yield self._calibrated("The default, cross-entropy", run, unseen)
        if not seed:
            run = self._train(data, gamma_neg=4.0, clip=0.05)
            yield self._calibrated("`gamma_neg=4`, `clip=0.05`", run, unseen)

    def _calibrated(self, loss: str, run: mf.inference.Run, unseen: mf.LabelSet) -> dict[str, Any]:
        def errors(stage: str) -> dict[str, float]:
            logits, targets = self._logits(run, unseen), unseen.targets
            expected = logits.sigmoid()[targets != mf.UNKNOWN].sum() / (targets == 1).sum()
            error = reliability(counted_logits((logits, targets)))["error"]
            return {f"error {stage}": error, f"expected {stage}": float(expected)}

        after = errors("after")
        mf.analysis.reset_calibration(run)
        return {"loss": loss} | errors("before") | after

    @property
    def _cache(self) -> Path:
        return self.work / "features"

    def _with(self, targets: Tensor) -> mf.LabelSet:
        return mf.LabelSet.from_targets(self.data.paths, targets, self.data.names)

    def _train(self, data: mf.LabelSet, **settings: Any) -> mf.inference.Run:
        shutil.rmtree(folder := self.work / "run", ignore_errors=True)
        chosen = {"freeze_backbone": True, **self.settings, **settings, "val_fraction": 0.0}
        recipe = mf.training.load_recipe(**chosen)
        return mf.training.train(data, folder, recipe, feature_cache=self._cache)

    def _logits(self, run: mf.inference.Run, data: mf.LabelSet) -> Tensor:
        return run.logits(data.paths, feature_cache=self._cache)

    def _score(self, run: mf.inference.Run) -> float:
        return points(self._logits(run, self.test), self.test)


def _cleanlab(probabilities: np.ndarray, targets: np.ndarray) -> list[int]:
    """The flat places that it flags, worst first by its own score. It knows no unknown targets."""
    from cleanlab.multilabel_classification import filter, rank

    labels = [np.flatnonzero(row == 1).tolist() for row in targets]
    flagged = filter.find_multilabel_issues_per_class(labels, probabilities, n_jobs=1)
    quality = rank.get_label_quality_scores_per_class(labels, probabilities).ravel()
    places = np.flatnonzero(flagged & (targets != mf.UNKNOWN))
    return places[quality[places].argsort()].tolist()
