"""One run of the package's own trainer, scored on a split that it never saw."""

import tempfile
from typing import Any

import mlic_fast as mf
from benchmarks.accuracy.logistic import best_logits
from benchmarks.accuracy.plan import LOGISTIC, Variant
from benchmarks.accuracy.sets import Voc
from mlic_fast.training import Recipe


def recipe_of(variant: Variant, seed: int = 0, **changes: Any) -> Recipe:
    """A run that is scored on part of a split holds out a fifth."""
    model = "linear" if variant.model == LOGISTIC else variant.model
    settings = {"freeze_backbone": True, "seed": seed} | variant.settings
    settings.pop("embeddings", None)
    settings |= {"val_fraction": 0.2 if variant.data.scored_images else 0.0}
    return mf.training.load_recipe(model=model, **settings | changes)


def measure(voc: Voc, variant: Variant, seed: int) -> dict[str, Any]:
    """The model's own metrics at threshold 0.5, and the epoch that was kept."""
    recipe, (train, scored) = recipe_of(variant, seed), voc.sets(variant.data, seed)
    row = {"run": variant.name, "data": list(variant.data), "seed": seed}
    if variant.model == LOGISTIC:
        logits = best_logits(train, scored, recipe, voc.cache)
    else:
        cache = voc.cache if recipe.freeze_backbone or recipe.head_first else None
        vectors = voc.glove if "embeddings" in variant.settings else None
        with tempfile.TemporaryDirectory() as folder:
            run = mf.training.train(train, folder, recipe, feature_cache=cache, embeddings=vectors)
        run.calibration = None
        logits = run.logits(scored.paths, feature_cache=cache if recipe.freeze_backbone else None)
        row["epoch"] = run.summary["epoch"]
    scores = mf.metrics.evaluate(logits, scored.targets)
    return row | {key: round(scores[key], 5) for key in ("mAP", "CF1", "OF1")}
