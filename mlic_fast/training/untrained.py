"""A run that is made from its labels' names, and has seen no image."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mlic_fast._json import plain
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.data.images import StrPath
from mlic_fast.data.label_texts import Names, label_texts
from mlic_fast.inference.decisions import stored_cuts
from mlic_fast.inference.devices import follow_quota
from mlic_fast.inference.engines import fused
from mlic_fast.inference.loading import Stored, read_run, restore_run
from mlic_fast.inference.run import Run
from mlic_fast.inference.scoring import preprocessing_for
from mlic_fast.models import create_model
from mlic_fast.models._published import PREFIXES, Published, loading
from mlic_fast.runs import folder as files
from mlic_fast.runs import training_images
from mlic_fast.runs.writer import RunWriter
from mlic_fast.training import naming
from mlic_fast.training.choices import load_recipe
from mlic_fast.training.recipe import Recipe


def from_names(
    names: Names,
    out: StrPath,
    *,
    backbone: str | None = None,
    image_size: int | None = None,
    track: Track = untracked,
    note: Note = unnoted,
) -> Run:
    """Write a run that tags these labels with no training, into the new folder ``out``.

    Args:
        names: A list of names, a dict from each name to a description or to a list of them, or
            a file with a line ``name`` or ``name: description | description`` for each.
        out: A folder that is absent or empty.
        backbone: Another SigLIP, as ``hf-hub:NAME`` or ``local-dir:FOLDER``. The thresholds were
            chosen for the default one.
        image_size: Another side than the backbone's own.
        track: Draws progress bars.
        note: Receives what the user should know.
    """
    follow_quota()
    started, folder, texts = time.monotonic(), Path(out), label_texts(names)
    chosen = {"backbone": backbone, "image_size": image_size}
    recipe = load_recipe(use_names=True, **{k: v for k, v in chosen.items() if v is not None})
    with RunWriter(folder) as writer:
        writer.open()
        stored = untrained_run(folder, texts, recipe, track)
        run, description = restore_run(stored, "cpu", engine="torch"), stored.description
        try:
            checked = fused.Fused.checked(run.engine.model(), run.preprocessing, [])
            description["fused"] = checked.record
        except ValueError as error:
            note(f"This run stays in float32, as {error}.")
        description["summary"]["seconds"] = round(time.monotonic() - started, 1)
        others = {files.TRAINING_IMAGES: training_images.none()}
        writer.save_model(description, stored.weights, None, others=others)
    return restore_run(read_run(folder, note=note))


def untrained_run(
    folder: Path, texts: Mapping[str, Sequence[str]], recipe: Recipe, track: Track
) -> Stored:
    """What ``folder`` would hold for these labels, on the recipe's backbone."""
    source = Published.fetch(recipe.backbone) if recipe.backbone.startswith(PREFIXES) else None
    if source is None or not (source.windows and recipe.pretrained):
        raise ValueError(
            "names need a pretrained SigLIP with its text tower, as hf-hub:NAME or "
            f"local-dir:FOLDER, and not {recipe.backbone!r}"
        )
    if recipe.model != "linear" or recipe.options.get("pooling") != "peaks":
        raise ValueError("names start only the default model: linear, with pooling=peaks")
    with torch.random.fork_rng(devices=[]):
        model = create_model("linear", texts, backbone=recipe.backbone, **recipe.options)
    steps = preprocessing_for(model, recipe.image_size).reduced()
    with loading(source.name):
        weight, bias = naming.classifiers(*naming.meanings(source.location, texts, track))
    weights = model.state_dict() | {"head.wrapped.weight": weight, "head.wrapped.bias": bias}
    used = dataclasses.replace(recipe, image_size=steps.size, freeze_backbone=True)
    summary: dict[str, Any] = {
        "finished": True,
        "epoch": 0,
        "weights": "raw",
        **dict.fromkeys(("train_images", "validation_images", "test_images", "seconds"), 0),
        **dict.fromkeys(("metrics", "intervals", "test_metrics", "test_intervals")),
        "notes": [],
        "texts": texts,
        "by_name": list(texts),
    }
    description = {
        "model": model.config,
        "preprocessing": dataclasses.asdict(steps),
        **stored_cuts(torch.zeros(len(texts))),
        "thresholds_tuned": False,
        "recipe": used.as_dict(),
        "summary": summary,
    }
    return Stored(folder, plain(description), weights, None)
