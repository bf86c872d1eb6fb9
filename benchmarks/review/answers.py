"""What a person's answers are worth in each order, with the true labels standing in for them."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import mlic_fast as mf
from benchmarks.names.measures import Named, Rows
from mlic_fast._progress import unnoted
from mlic_fast.analysis.ordering import SCREEN
from mlic_fast.analysis.reviewing import Review
from mlic_fast.data.tags.answers import Answer, Answers


@dataclass(frozen=True)
class Person:
    """Answers for pictures of ``pool``. Runs are scored on ``test``, and kept in ``work``."""

    pool: mf.LabelSet
    test: mf.LabelSet
    work: Path

    def from_names(self, counts: list[int], seed: int) -> Rows:
        """Each seed draws four fifths of the pool."""
        named = Named("VOC", self.test, self.work).run()
        rows = np.random.default_rng(seed).permutation(len(self.pool))[: len(self.pool) * 4 // 5]
        pool = self.pool.subset(np.sort(rows))
        for count in counts:
            for order, data in self._both_orders(named, pool, count, seed).items():
                scores = self._scores(self._trained(data, seed, named))
                yield {"answers": count, "order": order} | scores

    def rare_positives(self, count: int, seed: int) -> Rows:
        pool = thinned(self.pool, seed)
        named = Named("rare", self.test.aligned(pool.names), self.work).run()
        for order, data in self._both_orders(named, pool, count, seed).items():
            yield {"rare answers": count, "order": order, "positives": int(data.counts.sum())}

    def more_pictures(self, start: int, added: int, seed: int) -> Rows:
        """A default run on a rare pool gets all the labels of more pictures, or as many answers."""
        pool = thinned(self.pool, seed)
        order = np.random.default_rng(seed).permutation(len(pool))
        first, rest = pool.subset(order[:start]), pool.subset(order[start:])
        run, rows = self._trained(first, seed), {path: at for at, path in enumerate(rest.paths)}
        chosen = mf.analysis.suggest(run, rest.paths, top_k=added, feature_cache=self._cache)
        ways = {
            "random": rest.subset(range(added)),
            "suggest": rest.subset([rows[path] for path in chosen]),
            "review": self._reviewed(run, rest, added * len(pool.names)),
        }
        yield {"more": "none", "positives": 0} | self._scores(run)
        for way, data in ways.items():
            scores = self._scores(self._trained(first + data, seed))
            yield {"more": way, "positives": int(data.counts.sum())} | scores

    @property
    def _cache(self) -> Path:
        return self.work / "features"

    def _both_orders(
        self, run: mf.inference.Run, pool: mf.LabelSet, count: int, seed: int
    ) -> dict[str, mf.LabelSet]:
        """In the random order too, each screen is of one label, and the labels take turns."""
        random, targets = np.random.default_rng(seed), torch.full_like(pool.targets, mf.UNKNOWN)
        labels = np.resize(random.permutation(len(pool.names)), count // SCREEN)
        for label, screens in zip(*np.unique(labels, return_counts=True), strict=True):
            rows = random.permutation(len(pool))[: screens * SCREEN]
            targets[rows, label] = pool.targets[rows, label]
        drawn = mf.LabelSet.from_targets(pool.paths, targets, pool.names)
        by_lot = drawn.subset((targets != mf.UNKNOWN).any(1))
        return {"review": self._reviewed(run, pool, count), "random": by_lot}

    def _reviewed(self, run: mf.inference.Run, pool: mf.LabelSet, count: int) -> mf.LabelSet:
        with tempfile.TemporaryDirectory() as folder:
            answers = Answers(Path(folder, "table.csv"), run.labels, [], pool.paths, unnoted)
            (review := Review(run, answers, self._cache, unnoted)).score()
            truth = pool.aligned(run.labels).targets
            for _ in range(count // SCREEN):
                label, rows = screen = review.screen()
                review.save(screen, [Answer(row, label, int(truth[row, label])) for row in rows])
            return mf.read_labels(answers.file)

    def _trained(self, data: mf.LabelSet, seed: int, init: Any = None) -> mf.inference.Run:
        shutil.rmtree(folder := self.work / "trained", ignore_errors=True)
        recipe = mf.training.load_recipe(seed=seed)
        return mf.training.train(data, folder, recipe, init=init, feature_cache=self._cache)

    def _scores(self, run: mf.inference.Run) -> dict[str, float]:
        test, rule = self.test.aligned(run.labels), run.decision_rule() | {"probabilities": False}
        logits = run.logits(test.paths, feature_cache=self._cache)
        found = mf.metrics.evaluate(logits, test.targets, **rule)
        return {key: round(found[key], 5) for key in ("mAP", "CF1")}


def thinned(data: mf.LabelSet, seed: int, share: float = 0.01) -> mf.LabelSet:
    """The rarer half of the labels, each on that ``share`` of the pictures that are kept."""
    rarest = np.sort(np.argsort(data.counts.numpy(), kind="stable")[: len(data.names) // 2])
    data = data.aligned([data.names[label] for label in rarest])
    targets, random = data.targets.numpy(), np.random.default_rng(seed)
    plain, alone = np.flatnonzero((targets == 0).all(1)), (targets != 0).sum(1) == 1
    each = round(share * len(plain) / (1 - share * len(data.names)))
    ones = [random.permutation(np.flatnonzero(alone & (y == 1)))[:each] for y in targets.T]
    return data.subset(np.sort(np.concatenate([plain, *ones])))
