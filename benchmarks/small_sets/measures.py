"""One default run on a draw of images, scored on images that it never saw."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import mlic_fast as mf
from benchmarks.accuracy.sets import drawn

_FEWEST_EXAMPLES = 5  # a label with so many must be predicted somewhere


@dataclass(frozen=True)
class Trials:
    """Runs train on images that are drawn from ``pool``. Only a test gives ``settings``."""

    pool: mf.LabelSet
    unseen: mf.LabelSet
    cache: Path
    settings: dict[str, Any] = field(default_factory=dict)

    def scores(self, images: int, seed: int) -> dict[str, Any]:
        data, targets = drawn(self.pool, images, seed), self.unseen.targets
        with tempfile.TemporaryDirectory() as folder:
            run = self._train(data, folder, seed)
            logits = run.logits(self.unseen.paths, feature_cache=self.cache)
        rule = run.decision_rule() | {"probabilities": False}
        true, labels = (
            f(logits, targets, **rule) for f in (mf.metrics.evaluate, mf.metrics.per_label)
        )
        known, rate = targets != mf.UNKNOWN, float(labels["base_rate"].nanmean())
        return {
            **{f"shown {key}": run.summary["metrics"][key] for key in ("mAP", "CF1")},
            "interval": run.summary.get("intervals", {}).get("mAP"),
            **{key: true[key] for key in ("mAP", "CF1", "OF1")},
            "yes CF1": 2 * rate / (1 + rate),
            "never": int(((labels["predicted"] == 0) & (data.counts >= _FEWEST_EXAMPLES)).sum()),
            "expected": float(logits.sigmoid()[known].sum() / (targets == 1).sum()),
        }

    def audit(self, images: int, seed: int, flips: int = 20) -> dict[str, Any]:
        """Half of the ``flips`` take a label away, and half add one."""
        data, random = drawn(self.pool, images, seed), np.random.default_rng(seed)
        targets = data.targets.clone()
        places = [random.permutation(np.flatnonzero(targets == y))[: flips // 2] for y in (0, 1)]
        targets.view(-1)[flipped := np.concatenate(places)] ^= 1
        rows, labels = np.divmod(flipped, len(data.names))
        faults = {(data.paths[row], data.names[c]) for row, c in zip(rows, labels, strict=True)}
        clean = self._suspects(data, seed)
        noisy = self._suspects(mf.LabelSet.from_targets(data.paths, targets, data.names), seed)
        return {
            "doubted": len({image for image, _ in clean}) / images,
            "found": len(faults.intersection(noisy[:flips])),
        }

    def _suspects(self, data: mf.LabelSet, seed: int) -> list[tuple[Path, str]]:
        with tempfile.TemporaryDirectory() as folder:
            run = self._train(data, folder, seed)
            found = mf.analysis.audit(run, data, feature_cache=self.cache)
        return [(each["image"], each["label"]) for each in found["suspects"]]

    def _train(self, data: mf.LabelSet, folder: str, seed: int) -> mf.inference.Run:
        recipe = mf.training.load_recipe(seed=seed, **self.settings)
        return mf.training.train(data, folder, recipe, feature_cache=self.cache)


def commonest(data: mf.LabelSet, count: int) -> list[str]:
    return [data.names[label] for label in np.argsort(-data.counts.numpy(), kind="stable")[:count]]
