"""Runs on Flickr8k, which train on ``train``, choose an epoch on ``val`` and report ``test``."""

import tempfile
from pathlib import Path
from typing import Any

import mlic_fast as mf
from benchmarks.accuracy.plan import Variant

RESNET = {"backbone": "resnet18.a1_in1k"}
FIGURES = ("mAP", "P@5", "nDCG@5", "mAP_frequent", "mAP_middling", "mAP_rare")
TABLES = {
    "resnet": [
        Variant("neighbours", RESNET, seeds=3),
        Variant("neighbours", RESNET | {"p": 0.0}, seeds=3),
        Variant("neighbours", RESNET | {"embeddings": "MiniLM"}, seeds=3),
        Variant("linear", RESNET, seeds=3),
        Variant("neighbours", RESNET | {"closed_form": False}),
        Variant("neighbours", RESNET | {"pooling": "peaks"}),
        Variant("ml_decoder", RESNET),
        Variant("csra", RESNET | {"epochs": 2}),
    ],
    "default": [
        Variant("neighbours", {}, seeds=3),
        Variant("neighbours", {"p": 0.0}, seeds=3),
    ],
}


def measure(labels: Path, cache: Path, vectors: str, variant: Variant, seed: int) -> dict[str, Any]:
    train, val, test = (mf.read_labels(labels, split=split) for split in ("train", "val", "test"))
    settings = {"freeze_backbone": True, "seed": seed} | variant.settings
    embeddings = vectors if settings.pop("embeddings", None) else None
    recipe = mf.training.load_recipe(model=variant.model, **settings)
    with tempfile.TemporaryDirectory() as folder:
        run = mf.training.train(
            train, folder, recipe, validation=val, feature_cache=cache, embeddings=embeddings
        )
    run.calibration = None
    logits, targets = run.logits(test.paths, feature_cache=cache), test.aligned(run.labels).targets
    scores = mf.metrics.evaluate(logits, targets, counts=run.label_counts)
    row = {"run": variant.name, "seed": seed, "epoch": run.summary["epoch"]}
    return row | {key: round(scores[key], 5) for key in FIGURES}
