"""All that is settled, and checked, before the first step of training."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlic_fast._progress import Note, Track
from mlic_fast.data import LabelSet, Preprocessing, label_vectors, load_image
from mlic_fast.data.images import StrPath, fitting_levels
from mlic_fast.data.names import counted
from mlic_fast.inference.features import Features
from mlic_fast.inference.hardware import default_device
from mlic_fast.inference.processes import Processes
from mlic_fast.inference.scoring import check_fit, preprocessing_for
from mlic_fast.models import Model
from mlic_fast.training import own_transform, resume
from mlic_fast.training.cache_budget import blank_features, fit_to_budget
from mlic_fast.training.inputs import Inputs
from mlic_fast.training.network import own_model, recipe_model
from mlic_fast.training.objective import check_loss, make_loss
from mlic_fast.training.own import Own
from mlic_fast.training.precomputed import split_with_features
from mlic_fast.training.recipe import Recipe, is_default
from mlic_fast.training.sampling import Steps
from mlic_fast.training.splits import Splits, make_splits
from mlic_fast.training.stages import early_layers


@dataclass(frozen=True)
class Plan:
    """``recipe`` is the one that is used, with what it left to the model and the data filled in."""

    recipe: Recipe
    splits: Splits
    precomputed: dict[LabelSet, Features]
    vectors: Tensor | None
    model: Model
    preprocessing: Preprocessing
    loss: nn.Module
    own: Own

    def identity(self) -> dict[str, Any]:
        given_frozen = self.own.model is not None and self.recipe.freeze_backbone
        return resume.identity(
            self.recipe,
            self.splits,
            self.vectors,
            precomputed=self.precomputed,
            frozen=self.model.backbone if given_frozen else None,
            own=self.own.described(),
            earlier=self.own.earlier.digest if self.own.earlier else "",
        )

    def resuming(self, checkpoint: Mapping[str, Any]) -> "Plan":
        """The plan with the scaling of deep images that the run began with."""
        steps = dataclasses.replace(self.preprocessing, levels=checkpoint.get("levels", "full"))
        return dataclasses.replace(self, preprocessing=steps)

    def inputs(self, cache: StrPath | None, track: Track, processes: Processes) -> Inputs:
        model, steps, transform = self.model, self.preprocessing, self.own.transform
        if transform is not None:
            transform = own_transform.OwnTransform(transform, steps)
        return Inputs(
            model,
            steps,
            self.recipe,
            cache,
            track,
            processes,
            transform,
            self.precomputed,
            earlier=self.own.earlier,
        )

    def announcement(self, processes: int) -> str:
        recipe, train, device = self.recipe, self.splits.train, default_device().type
        network = recipe.model
        if self.precomputed:
            network += f" on features of shape {list(self.precomputed[train].row_shape)}"
        else:
            if recipe.backbone:
                network += f" on {'a frozen ' if recipe.freeze_backbone else ''}{recipe.backbone}"
            network += f" at {recipe.image_size} px"
        if processes > 1:
            device += f", {processes} processes"
        scaling, levels = "", self.preprocessing.levels
        if isinstance(levels, tuple):
            scaling = " In images of over 8 bits, {:g} is black and {:g} is white.".format(*levels)
        held = {name: part for name, part in self.splits.named().items() if part is not train}
        return (
            f"Training {network} ({device}): "
            f"{counted(len(train.names), 'label')}, {counted(len(train), 'image')}"
            + "".join(f", {len(part):,} for {name}" for name, part in held.items())
            + "."
            + scaling
        )


def make_plan(
    data: LabelSet, validation: LabelSet | None, recipe: Recipe, own: Own, note: Note
) -> Plan:
    """Split the data, then build the model, its preprocessing and its loss."""
    earlier, past = own.earlier, own.earlier.past if own.earlier else None
    if earlier is not None:  # a label of the earlier run stays, however rare it is now
        data = earlier.over_all_labels(data, recipe.min_count, note)
    model, vectors = None, _vectors(own.embeddings, data, note)
    if earlier is None and (common := data.without_rare(recipe.min_count)) is not data:
        note(common.notes[-1])
        if vectors is not None:  # an array of them has a row for each label of the file
            vectors = vectors[data.counts >= recipe.min_count]
        if isinstance(own.model, Model) and len(own.model.labels) != len(common.names):
            raise ValueError(
                f"min_count leaves {counted(len(common.names), 'label')}, and the model has "
                f"{len(own.model.labels):,}: build it with data.without_rare(min_count).names"
            )
        data = common
    if own.model is not None:
        model, data = own_model(own.model, data)
    if validation is not None:
        recipe = dataclasses.replace(recipe, val_fraction=0.0)
    precomputed: dict[LabelSet, Features] = {}
    if own.features is None:
        splits = make_splits(data, validation, recipe, note, past)
    else:
        splits, precomputed = split_with_features(
            data, own.features, validation, own.validation_features, recipe, note, past
        )
    train, features = splits.train, precomputed.get(splits.train)
    if earlier is not None:
        model = earlier.model_for(train, recipe, vectors, note)
    elif model is None:
        model = recipe_model(train, recipe, vectors, note, features)
    if features is not None:
        check_fit(model, features)
    preprocessing = _preprocessing(model, recipe, own, train, note)
    if features is None and earlier is None:  # an earlier run's classifiers need its own inputs
        preprocessing = dataclasses.replace(preprocessing, levels=fitting_levels(train.paths))
        if recipe.freeze_backbone and own.transform is None and model.can_freeze:
            fit_to_budget(model, preprocessing.size, splits, recipe, note)
    recipe = _as_used(recipe, model, preprocessing, splits, own, note)

    loss = make_loss(recipe, train.counts, own.loss).to(default_device())
    unknowns = any(part.unknown_counts.any() for part in splits.named().values())
    check_loss(loss, len(train.names), default_device(), unknowns=unknowns)
    return Plan(recipe, splits, precomputed, vectors, model, preprocessing, loss, own)


def _vectors(
    source: StrPath | Tensor | np.ndarray | None, data: LabelSet, note: Note
) -> Tensor | None:
    if source is None:
        return None
    if isinstance(source, Tensor | np.ndarray):
        if source.ndim != 2 or len(source) != len(data.names):
            raise ValueError(
                f"embeddings must be [{len(data.names)}, width], a row for each label in the "
                f"order of data.names; got {list(source.shape)}"
            )
        dense = source.to_dense() if isinstance(source, Tensor) else source.astype(np.float32)
        return torch.as_tensor(dense).detach().to("cpu", torch.float32)
    vectors, notes = label_vectors(source, data.names)
    for text in notes:
        note(text)
    return vectors


def _preprocessing(
    model: Model, recipe: Recipe, own: Own, data: LabelSet, note: Note
) -> Preprocessing:
    if own.earlier is not None:
        return own.earlier.run.preprocessing
    if model.in_features is not None:
        return Preprocessing()  # every run stores one, though this run never sees an image
    if own.transform is None:
        steps = preprocessing_for(model, recipe.image_size)
        return steps.reduced() if recipe.reduced_decoding else steps
    image, size = load_image(data.paths[0]), recipe.image_size
    if size is None or is_default(recipe, "image_size"):
        size = own_transform.output_size(own.transform, image) or size
    return own_transform.matching(preprocessing_for(model, size), own.transform, image, note)


def _as_used(
    recipe: Recipe, model: Model, preprocessing: Preprocessing, splits: Splits, own: Own, note: Note
) -> Recipe:
    frozen = recipe.freeze_backbone or own.features is not None
    if frozen and not model.can_freeze:
        raise ValueError(f"{model.name} is its own network, and has no backbone to freeze")
    if recipe.tune_stages and (frozen or not model.can_freeze):
        raise ValueError("tune_stages needs a backbone that is tuned, and this run has none")
    early_layers(model.backbone, recipe.tune_stages)  # refuses more stages than there are
    if recipe.patience and splits.validation is None:
        raise ValueError("early stopping (patience) needs a validation set")
    if frozen and recipe.augment != "none" and own.transform is None:
        note(f"Frozen features are computed once, so augment={recipe.augment} is not used.")
    if recipe.int8 and not (frozen and own.features is None and own.transform is None):
        raise ValueError(
            "int8 extracts the features of images once, so it needs --freeze-backbone, and "
            "neither precomputed features nor a transform"
        )
    if recipe.int8 and default_device().type != "cpu":
        note("int8 is for a CPU, so this GPU extracts the features without it.")
    steps = Steps(splits.train, recipe)
    if recipe.balance:
        note(f"Balancing makes each epoch {counted(len(steps.rows), 'image')}.")
    return dataclasses.replace(
        recipe,
        model=model.name,
        backbone=model.config["backbone"] or "",
        options=model.config["options"],
        freeze_backbone=frozen,
        head_first=recipe.head_first and not frozen and _head_fits_alone(model, preprocessing.size),
        image_size=preprocessing.size if model.in_features is None else None,
        augment="none" if frozen or own.transform is not None else recipe.augment,
        epochs=steps.epochs,
        half_scoring=recipe.half_scoring and recipe.mixed_precision,
        int8=recipe.int8 and default_device().type == "cpu",
    )


def _head_fits_alone(model: Model, size: int) -> bool:
    """A user's head may have nothing to learn, or read several maps that it does not compact."""
    learns = any(parameter.requires_grad for parameter in model.head.parameters())
    return model.can_freeze and learns and isinstance(blank_features(model, size), Tensor)
