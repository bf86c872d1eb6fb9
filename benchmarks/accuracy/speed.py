"""How many images a second a model trains on, and labels from their files."""

import statistics
import tempfile
import time
import timeit
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import mlic_fast as mf
from benchmarks.accuracy.plan import Data, Variant
from benchmarks.accuracy.runs import recipe_of
from benchmarks.accuracy.sets import Voc

_T = TypeVar("_T")
IMAGES, REPEATS = 32, 3


def speed(voc: Voc, variant: Variant) -> dict[str, Any]:
    """The median step after the first epoch, and the median of a few passes over the files."""
    recipe = recipe_of(variant, epochs=1 + REPEATS, val_fraction=0.0, head_first=False, fused=False)
    data, _ = voc.sets(Data(images=IMAGES), 0)
    steps: list[float] = []

    def timed(items: Iterable[_T], description: str, total: int) -> Iterator[_T]:
        start = time.perf_counter()
        for item in items:
            yield item
            if description.startswith("Epoch") and not description.startswith("Epoch 1/"):
                steps.append((time.perf_counter() - start) * total)
            start = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        cache = voc.cache if recipe.freeze_backbone else None
        run = mf.training.train(data, folder, recipe, feature_cache=cache, track=timed)
    passes = timeit.repeat(lambda: run.logits(data.paths), number=1, repeat=REPEATS)
    rates = (round(IMAGES / statistics.median(seconds), 1) for seconds in (steps, passes))
    return {"run": variant.name, **dict(zip(("training", "predicting"), rates, strict=True))}
