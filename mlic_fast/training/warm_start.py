"""Training on from an earlier run: what is taken from it, and what must stay as it is."""

import dataclasses
import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlic_fast import ops
from mlic_fast._labels import UNKNOWN
from mlic_fast._progress import Note, unnoted
from mlic_fast.data import LabelSet
from mlic_fast.data.images import StrPath
from mlic_fast.data.names import counted, listing, name_key
from mlic_fast.inference import hardware
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.extraction import weights_digest
from mlic_fast.inference.loading import read_int8, read_run, restore_run
from mlic_fast.inference.processes import Processes
from mlic_fast.inference.run import Run
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.models import Head, Model
from mlic_fast.models._growing import carry_over, grown
from mlic_fast.runs import folder as files
from mlic_fast.runs import training_images
from mlic_fast.training.recipe import Recipe, for_built_model, is_default
from mlic_fast.training.splits import Past

Earlier = StrPath | Run


def inherited_settings(run_recipe: dict[str, Any]) -> dict[str, Any]:
    """Those that a recipe takes from the earlier run, unless the user chooses others."""
    return {key: run_recipe[key] for key in ("model", "freeze_backbone") if key in run_recipe}


@dataclass(frozen=True)
class WarmStart:
    """Only the main process reads the run's folder, since other machines may not have it."""

    run: Run
    processes: Processes

    @classmethod
    def of(cls, init: Earlier, processes: Processes) -> Self:
        if not isinstance(init, str | os.PathLike | Run):
            raise TypeError(f"init must be a run or its folder, got {type(init).__name__}")
        if not isinstance(run := init, Run):
            folder = Path(run)
            run = restore_run(folder, *processes.on_main(lambda: read_run(folder)), engine="torch")
        if isinstance(run.model, WholeNetwork):
            raise ValueError("init cannot add labels to a network of your own: pass it as model=")
        return cls(run, processes)

    def suited(self, recipe: Recipe) -> Recipe:
        """``recipe``, with the run's model and backbone, and the defaults that go with them."""
        config, folder = self.run.model.config, self.run.folder
        fixed = {
            "model": config["name"],
            "backbone": config["backbone"] or "",
            "image_size": self.run.recipe.get("image_size"),
        }
        for key, value in (fixed | config["options"]).items():
            given = getattr(recipe, key) if key in fixed else recipe.options.get(key, value)
            usual = getattr(Recipe, key) if key in fixed else value
            chosen = given != recipe.defaulted.get(key, usual) and recipe.name != "paper"
            if chosen and given != value:
                raise ValueError(
                    f"--init takes {key} from {folder}: it is {value!r}, not {given!r}"
                )
        recipe = for_built_model(recipe, fixed["backbone"], fixed["model"])
        # A label can keep its scores only if its features are computed as they were.
        arithmetic = {"half_scoring": self.run.recipe.get("half_scoring", False)}
        arithmetic = arithmetic if is_default(recipe, "half_scoring") else {}
        if recipe.freeze_backbone and self.run.recipe.get("int8"):
            arithmetic["int8"] = True
        return dataclasses.replace(recipe, options=config["options"], **fixed | arithmetic)

    def check_inputs(self, has_features: bool) -> None:
        if has_features != (self.run.feature_shape is not None):
            kind = "images" if has_features else "precomputed features"
            raise ValueError(f"{self.run.folder} was trained on {kind}, so --init needs those too")

    def over_all_labels(self, data: LabelSet, min_count: int = 0, note: Note = unnoted) -> LabelSet:
        """The run's labels and then the new ones. One that ``data`` lacks is unknown."""
        known, counts = set(map(name_key, self.run.labels)), data.counts.tolist()
        new = {n: c for n, c in zip(data.names, counts, strict=True) if name_key(n) not in known}
        if rare := [name for name, count in new.items() if count < min_count]:
            note(f"Left out new labels with under {counted(min_count, 'image')}: {listing(rare)}.")
        names = self.run.labels + [name for name, count in new.items() if count >= min_count]
        return data.aligned(names, absent=UNKNOWN)

    def past(self, data: LabelSet) -> Past:
        return self.processes.on_main(lambda: self._past(data))

    def model_for(
        self, train: LabelSet, recipe: Recipe, vectors: Tensor | None, note: Note
    ) -> Model:
        torch.manual_seed(recipe.seed)
        old, stays = self.run, self._staying(train)
        counts = ops.cooccurrence(train.positives)
        model = grown(old.model, train.names, ~stays, old.preprocessing.size, counts, vectors)
        hardware.place(model, hardware.default_device())
        new = train.names[len(old.labels) :]
        added = f", and adding {listing(new)}" if new else ""
        note(f"Starting from the {counted(len(old.labels), 'label')} of {old.folder}{added}.")
        if staying := [name for name, kept in zip(train.names, stays, strict=True) if kept]:
            fate = "so they stay as they are"
            if not recipe.freeze_backbone and old.feature_shape is None:
                fate = "and tuning the backbone may harm them; --freeze-backbone would not"
            note(f"The data says nothing of {listing(staying)}, {fate}.")
        if old.summary.get("embeddings") and vectors is None:
            note(f"{old.folder} had label vectors; --embeddings gives them to the new graph too.")
        kept = self._goals(train, recipe)
        if lapsed := [name for name in old.threshold_goals if name not in kept]:
            note(f"The goals of {listing(lapsed)} do not carry over; run thresholds again.")
        if old.calibration is not None and not stays.all():
            note("The labels that are trained lose their calibration; run calibrate again.")
        if (old.folder / files.INT8).exists() and not recipe.int8:
            note("The int8 backbone is not taken over; quantize measures one for the new run.")
        return model

    def carry_into(self, head: Head) -> None:
        """Call this after any start from the data, which then counts for the new labels alone."""
        carry_over(self.run.model.head, head)

    def thresholds(self, tuned: Tensor, train: LabelSet) -> Tensor:
        """A label that stays keeps its threshold too."""
        old, fit = self.run.thresholds, self.run.calibration
        if fit is not None:  # a run stores those of its model's own probabilities
            old = ((old.double().logit() - fit.shift) / fit.scale).sigmoid().float()
        return torch.where(self._staying(train), _padded(old, tuned), tuned)

    def decisions(self, train: LabelSet, recipe: Recipe) -> dict[str, Any]:
        """For the new run's description: the calibration and the goals of the labels that stay."""
        fit, stays, goals = self.run.calibration, self._staying(train), self._goals(train, recipe)
        kept: dict[str, Any] = {"threshold_goals": goals} if goals else {}
        if fit is not None and stays.any():
            ones = torch.ones(len(stays), dtype=torch.float64)
            scale, shift = (_padded(values, ones) for values in (fit.scale, fit.shift))
            kept["calibration"] = {"scale": scale.where(stays, 1), "shift": shift * stays}
        return kept

    def label_counts(self, train: LabelSet) -> Tensor:
        """The larger count, since the new data may or may not hold the earlier images."""
        earlier = self.run.label_counts
        return (
            train.counts
            if earlier is None
            else _padded(earlier, train.counts).maximum(train.counts)
        )

    def int8(self, note: Note) -> Converted | None:
        """The graph that the earlier head was fitted to."""
        return read_int8(self.run.folder, "auto", note) if self.run.recipe.get("int8") else None

    @cached_property
    def digest(self) -> str:
        return weights_digest(self.run.model)

    def _staying(self, train: LabelSet) -> Tensor:
        is_old = torch.arange(len(train.names)) < len(self.run.labels)
        return is_old & (train.unknown_counts == len(train))

    def _goals(self, train: LabelSet, recipe: Recipe) -> dict[str, Any]:
        """A promise holds only for a label whose scores cannot change."""
        stays = dict(zip(train.names, self._staying(train) & recipe.freeze_backbone, strict=True))
        return {name: goal for name, goal in self.run.threshold_goals.items() if stays[name]}

    def _past(self, data: LabelSet) -> Past:
        evaluation, paths = self.run.evaluation, list(data.paths)
        held_out = evaluation.paths if evaluation is not None and evaluation.held_out else []
        trained = training_images.among(self.run.folder, paths)
        here = [path.absolute() for path in paths]
        exact, tails = set(held_out), Counter(path.parts[-2:] for path in set(here))
        # The data may have moved since. Without a record, a wrong match would have been trained on.
        gone = (path for path in exact.difference(here) if trained is not None or not path.exists())
        moved = {path.parts[-2:] for path in gone if tails[path.parts[-2:]] == 1}
        validated = np.array([path in exact or path.parts[-2:] in moved for path in here])
        if trained is None:
            return Past(self.run.folder, ~validated, validated, recorded=False)
        return Past(self.run.folder, trained, validated & ~trained, recorded=True)


def _padded(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old, new[len(old) :]])
