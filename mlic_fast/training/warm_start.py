"""Training on from an earlier run: what is taken from it, and what must stay as it is."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlic_fast import ops
from mlic_fast._embedded import is_file
from mlic_fast._fingerprint import fingerprint, named
from mlic_fast._json import plain
from mlic_fast._labels import UNKNOWN
from mlic_fast._progress import Note
from mlic_fast.data import LabelSet
from mlic_fast.data.images import StrPath
from mlic_fast.data.names import counted, listing, name_key
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.grouping import Known
from mlic_fast.inference.loading import read_run, restore_run
from mlic_fast.inference.processes import Processes
from mlic_fast.inference.run import Run
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.metrics.calibration import Calibration
from mlic_fast.models import Model
from mlic_fast.models._growing import Builder, grown
from mlic_fast.runs import folder as files
from mlic_fast.training.deciding import Decisions
from mlic_fast.training.losses import list_losses
from mlic_fast.training.network import settings_of
from mlic_fast.training.recipe import LOSS_FIELDS, Choices, Recipe
from mlic_fast.training.splits import Past, Splits


@dataclass(frozen=True)
class WarmStart:
    """Only the main process reads the run's folder, since other machines may not have it."""

    run: Run
    processes: Processes

    @classmethod
    def of(cls, init: StrPath | Run, processes: Processes) -> Self:
        if not isinstance(init, str | os.PathLike | Run):
            raise TypeError(f"init must be a run or its folder, got {type(init).__name__}")
        if not isinstance(run := init, Run):
            folder = Path(run)
            run = restore_run(processes.on_main(lambda: read_run(folder, "torch")), engine="torch")
        if isinstance(run.engine.model(), WholeNetwork):
            raise ValueError("init cannot add labels to a network of your own: pass it as model=")
        return cls(run, processes)

    @property
    def model(self) -> Model:
        return self.run.engine.model()

    @property
    def folder(self) -> Path | None:
        """Where the run's past is recorded, if it has one."""
        return self.run.folder

    @property
    def has_learned_backbone(self) -> bool:
        """Whether the run, or one before it, may have fitted the features to its images."""
        summary, frozen = self.run.summary, self.run.recipe["freeze_backbone"]
        inherited = summary.get("init_tuned", "init" in summary)
        return self.run.feature_shape is None and (inherited or not frozen)

    def inherited_settings(self) -> dict[str, Any]:
        """A label can keep its scores only if its features are computed as they were."""
        recipe, kept = self.run.recipe, ["freeze_backbone", "int8", "fused"]
        if recipe["loss"] in list_losses():  # it says what the labels mean
            kept += ["loss", "loss_options", *LOSS_FIELDS]
        return {key: recipe[key] for key in kept}

    def fused_record(self) -> dict[str, Any] | None:
        """That which the run stored, unless its backbone has been changed since it was loaded."""
        run = self.run
        stored = self.processes.on_main(lambda: files.read_description(run.folder).get("fused"))
        return None if run.engine.change(run.preprocessing) else stored

    def fixed_settings(self, choices: Choices) -> dict[str, Any]:
        """The run's model and backbone. A choice of any other is refused."""
        fixed = settings_of(self.model) | {"image_size": self.run.recipe["image_size"]}
        chosen = {**choices.values.get("options", {}), **choices.values}
        for key, value in (fixed | fixed["options"]).items():
            if key != "options" and (given := plain(chosen.get(key, value))) != value:
                raise ValueError(
                    f"--init takes {key} from {self.run.folder}: it is {value!r}, not {given!r}"
                )
        return fixed

    def check_inputs(self, has_features: bool) -> None:
        if has_features != (self.run.feature_shape is not None):
            kind = "images" if has_features else "precomputed features"
            raise ValueError(f"{self.run.folder} was trained on {kind}, so --init needs those too")

    def over_all_labels(self, data: LabelSet, min_count: int, note: Note) -> LabelSet:
        """The run's labels and then the new ones. One that ``data`` lacks is unknown."""
        known, counts = set(map(name_key, self.run.labels)), data.counts.tolist()
        new = {n: c for n, c in zip(data.names, counts, strict=True) if name_key(n) not in known}
        if rare := [name for name, count in new.items() if count < min_count]:
            note(f"Left out new labels with under {counted(min_count, 'image')}: {listing(rare)}.")
        names = self.run.labels + [name for name, count in new.items() if count >= min_count]
        return data.aligned(names, absent=UNKNOWN)

    def past(self, sets: Splits, known: Known) -> Past:
        """Of the images of all ``sets`` in turn."""
        paths = [path for data in sets.named().values() for path in data.paths]
        return self.processes.on_main(lambda: self._past(paths, known))

    def model_for(
        self, train: LabelSet, recipe: Recipe, vectors: Tensor | None, bare: Builder | None = None
    ) -> Model:
        torch.manual_seed(recipe.seed)
        counts, size = ops.cooccurrence(train.positives), self.run.preprocessing.size
        model = grown(self.model, train.names, ~self._staying(train), size, counts, vectors, bare)
        hardware.place(model, devices.default_device())
        return model

    def announce(self, train: LabelSet, recipe: Recipe, note: Note, *, vectors: bool) -> None:
        """Say what is taken over, and what is not. ``vectors`` is whether the labels have any."""
        old, stays = self.run, self._staying(train) & ~self.by_name(train)
        new = train.names[len(old.labels) :]
        added = f", and adding {listing(new)}" if new else ""
        note(f"Starting from the {counted(len(old.labels), 'label')} of {old.folder}{added}.")
        if staying := [name for name, kept in zip(train.names, stays, strict=True) if kept]:
            fate = "so they stay as they are"
            if not recipe.freeze_backbone and old.feature_shape is None:
                fate = "and tuning the backbone may harm them; --freeze-backbone would not"
            note(f"The data lacks images with or without {listing(staying)}, {fate}.")
        if old.summary.get("embeddings") and not vectors:
            note(f"{old.folder} had label vectors; --embeddings gives them to the new graph too.")
        kept = self._goals(train, recipe)
        if lapsed := [name for name in old.threshold_goals if name not in kept]:
            note(
                f"The thresholds that you set for {listing(lapsed)} do not carry over, as their "
                "scores will change; run thresholds again."
            )
        if (old.folder / files.INT8).exists() and not recipe.int8:
            note("The int8 backbone is not taken over; quantize measures one for the new run.")

    def by_name(self, train: LabelSet) -> Tensor:
        """[C]: the labels that still go by their names, lacking positives or negatives."""
        named = set(self.run.summary.get("by_name", ()))
        return torch.tensor([name in named for name in train.names]) & _is_one_sided(train)

    def carried(self, train: LabelSet, recipe: Recipe) -> dict[str, Any]:
        """What the new run's description takes over."""
        kept: dict[str, Any] = {}
        if (counts := self.run.label_counts) is not None:
            # The larger count, since the new data may or may not hold the earlier images.
            kept["label_counts"] = _padded(counts, train.counts).maximum(train.counts)
        return kept | ({"threshold_goals": goals} if (goals := self._goals(train, recipe)) else {})

    def decisions(self, new: Decisions, train: LabelSet) -> Decisions:
        """A label that stays keeps its threshold and its calibration."""
        if not (stays := self._staying(train)).any():
            return new

        def mixed(old: Tensor, own: Tensor) -> Tensor:
            return _padded(old, own).where(stays, own)

        old = self.run.calibration or Calibration.neutral(len(self.run.labels))
        own = new.calibration or Calibration.neutral(len(stays))
        both = Calibration(mixed(old.scale, own.scale), mixed(old.shift, own.shift))
        cuts = mixed((self.run.cuts - old.shift) / old.scale, new.cuts)
        return Decisions(cuts, (self.run.calibration or new.calibration) and both, new.reliability)

    def digest(self) -> str:
        return fingerprint(named(self.model.state_dict()))

    def _staying(self, train: LabelSet) -> Tensor:
        """Answers that are all yes, or all no, would teach a label to say nothing else."""
        is_old = torch.arange(len(train.names)) < len(self.run.labels)
        return is_old & _is_one_sided(train)

    def _goals(self, train: LabelSet, recipe: Recipe) -> dict[str, Any]:
        """A promise holds only for a label whose scores cannot change."""
        stays = dict(zip(train.names, self._staying(train) & recipe.freeze_backbone, strict=True))
        return {name: goal for name, goal in self.run.threshold_goals.items() if stays[name]}

    def _past(self, paths: list[Path], known: Known) -> Past:
        evaluation = self.run.evaluation
        held_out = evaluation.paths if evaluation and self.run.summary["validation_images"] else []
        trained = known.among(self.run.folder, paths)
        here = [path.absolute() for path in paths]
        exact, tails = set(held_out), Counter(path.parts[-2:] for path in set(here))
        # The data may have moved since. Without a record, a wrong match would have been trained on.
        gone = (path for path in exact.difference(here) if trained is not None or not is_file(path))
        moved = {path.parts[-2:] for path in gone if tails[path.parts[-2:]] == 1}
        validated = np.array([path in exact or path.parts[-2:] in moved for path in here])
        if trained is None:
            return Past(self.run.folder, ~validated, validated, recorded=False)
        return Past(self.run.folder, trained, validated & ~trained, recorded=True)


def _is_one_sided(train: LabelSet) -> Tensor:
    return (train.counts == 0) | (train.counts + train.unknown_counts == len(train))


def _padded(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old, new[len(old) :]])
