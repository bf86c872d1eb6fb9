"""Runs from names, with no flag, scored on images that chose nothing."""

import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mlic_fast as mf
from benchmarks.accuracy.sets import drawn
from benchmarks.jobs.commands import Commands, points
from mlic_fast._progress import untracked
from mlic_fast.training import naming

Rows = Iterator[dict[str, Any]]
_PEER = Path(__file__).with_name("peer.py")


@dataclass(frozen=True)
class Named:
    """The labels of ``test``, as the set spells them. Runs and features are kept in ``work``."""

    name: str
    test: mf.LabelSet
    work: Path

    def run(self, *, meaningless: bool = False) -> mf.inference.Run:
        """If ``meaningless``, the text tower reads ``label_1`` and so on in place of the names."""
        folder = self.work / f"{self.name}{' meaningless' * meaningless}"
        names = {n: f"label_{i}" if meaningless else n for i, n in enumerate(self.test.names, 1)}
        return mf.load(folder) if folder.exists() else mf.from_names(names, folder)

    def alone(self) -> Rows:
        """With all the names, and then with each as if it had been the only one."""
        run = self.run()
        yield self._scored(run) | {"start": "names", "images": 0}
        texts = run.summary["texts"]
        labels, common = naming.meanings(_location(run), texts, untracked)
        weights = [naming.classifiers(one, common)[0] for one in labels.split(1)]
        run.model.head.wrapped.weight.data.copy_(torch.cat(weights))
        yield self._scored(run) | {"start": "one name", "images": 0}

    def trained(self, pool: mf.LabelSet, images: int, start: str, seed: int) -> dict[str, Any]:
        """On a draw from ``pool``. The ``start`` is ``names``, ``meaningless`` or ``nothing``."""
        data = drawn(pool, images, seed)
        named = self.run(meaningless=start == "meaningless")
        recipe = mf.training.load_recipe(seed=seed, backbone=named.recipe["backbone"])
        with tempfile.TemporaryDirectory() as folder:
            init, cache = None if start == "nothing" else named, self.work / "features"
            run = mf.training.train(data, folder, recipe, init=init, feature_cache=cache)
            return self._scored(run) | {"start": start, "images": images, "seed": seed}

    def speed(self, images: int, rounds: int = 3) -> dict[str, Any]:
        """Whole processes, in turns. The peer takes the batch size at which it is quickest."""
        run, commands, out = self.run(), Commands(self.work), self.work / "peer.pt"
        data, head = drawn(self.test, images), commands.head_of(run.folder)

        def peer(size: int, count: int = images) -> float:
            flags = [_location(run), head, out, *data.paths[:count], "--batch-size", size]
            return commands.timed([_PEER, *flags], self.work)[0]

        best = min((4, 8, 16), key=lambda size: peer(size, 32))
        times = [
            (commands.ours("predict", run.folder, *data.paths)[0], peer(best))
            for _ in range(rounds)
        ]
        seconds, theirs = map(statistics.median, zip(*times, strict=True))
        scores = {"mAP": points(self._logits(run, data), data)}
        scores["peer_mAP"] = points(torch.load(out), data)
        return {"timed": len(data), "seconds": seconds, "peer_seconds": theirs} | scores

    def _logits(self, run: mf.inference.Run, data: mf.LabelSet) -> Tensor:
        return run.logits(data.paths, feature_cache=self.work / "features")

    def _scored(self, run: mf.inference.Run) -> dict[str, Any]:
        test, rule = self.test.aligned(run.labels), run.decision_rule() | {"probabilities": False}
        found = mf.metrics.evaluate(self._logits(run, test), test.targets, **rule)
        return {"set": self.name} | {key: round(found[key], 5) for key in ("mAP", "CF1", "OF1")}


def _location(run: mf.inference.Run) -> str:
    return run.recipe["backbone"].partition(":")[2]
