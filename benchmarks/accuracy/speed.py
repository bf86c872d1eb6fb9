"""How many images a second a model labels from their files, in float32."""

import statistics
import tempfile
import timeit
from typing import Any

import mlic_fast as mf
from benchmarks.accuracy.plan import Data, Variant
from benchmarks.accuracy.runs import recipe_of
from benchmarks.accuracy.sets import Voc

IMAGES, REPEATS = 32, 3


def speed(voc: Voc, variant: Variant) -> dict[str, Any]:
    """The median of a few passes over the files."""
    recipe = recipe_of(variant, epochs=1, val_fraction=0.0, fused=False)
    data, _ = voc.sets(Data(images=IMAGES), 0)
    with tempfile.TemporaryDirectory() as folder:
        run = mf.training.train(data, folder, recipe)
    passes = timeit.repeat(lambda: run.logits(data.paths), number=1, repeat=REPEATS)
    return {"run": variant.name, "predicting": round(IMAGES / statistics.median(passes), 1)}
