"""Each image's five best labels among Flickr8k's commonest words, at three rare weights."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlic_fast as mf
from benchmarks.small_sets.measures import commonest

WORDS, SEEDS = 291, 3
FIGURES = ("CP", "CR", "CF1", "N+", "OF1")
RUNS = {"default": {}, "loss=cost_sensitive": {"loss": "cost_sensitive"}}
_STRONG = 0.4


def measure(labels: Path, cache: Path, name: str, seed: int) -> Iterator[dict[str, Any]]:
    """A row for the weight that the run chose, for none, and for a strong one."""
    sets = [mf.read_labels(labels, split=split) for split in ("train", "val", "test")]
    train, val, test = (data.aligned(commonest(sets[0], WORDS), absent=0) for data in sets)
    with tempfile.TemporaryDirectory() as folder:
        recipe = mf.training.load_recipe(seed=seed, **RUNS[name])
        run = mf.training.train(train, folder, recipe, validation=val, feature_cache=cache)
        logits = run.logits(test.paths, feature_cache=cache)
    for kind, weight in {"none": 0.0, "chosen": run.rare_weight, "strong": _STRONG}.items():
        run.rare_weight = weight
        scores = mf.metrics.evaluate(logits, test.targets, **run.decision_rule(top_k=5))
        row = {"of": name, "kind": kind, "seed": seed, "weight": weight}
        yield row | {key: round(scores[key], 5) for key in FIGURES}
