"""The parts that a user hands to ``train`` in place of what a recipe names."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from mlic_fast.data import LabelSet
from mlic_fast.data.images import StrPath
from mlic_fast.inference.features import FeatureSource, open_features
from mlic_fast.models import Model, list_models
from mlic_fast.training.data_defaults import for_data
from mlic_fast.training.losses import Loss
from mlic_fast.training.recipe import Recipe, for_built_model, is_default, load_recipe
from mlic_fast.training.warm_start import WarmStart, inherited_settings

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class Own:
    """``train`` describes each. Their types, and whether they go together, are checked here."""

    model: nn.Module | None
    loss: Loss | None
    transform: Callable[[Image.Image], Any] | None
    features: FeatureSource | None
    validation_features: FeatureSource | None
    embeddings: StrPath | Tensor | np.ndarray | None
    earlier: WarmStart | None = None

    def __post_init__(self) -> None:
        if self.model is not None and not isinstance(self.model, nn.Module):
            raise TypeError(
                f"model must be a built torch.nn.Module, got {type(self.model).__name__}; "
                "a name goes to load_recipe(model=...)"
            )
        for name, key in {"loss": "loss", "transform": "augment"}.items():
            value = getattr(self, name)
            if isinstance(value, type):
                raise TypeError(f"{name} is the class {value.__name__}: give {value.__name__}()")
            if value is not None and not callable(value):
                raise TypeError(
                    f"{name} must be callable, got {type(value).__name__}; "
                    f"a name goes to load_recipe({key}=...)"
                )
        if not isinstance(self.embeddings, str | os.PathLike | Tensor | np.ndarray | None):
            kind = type(self.embeddings).__name__
            raise TypeError(f"embeddings must be a tensor, an array or a file, got {kind}")
        if self.model is not None and self.embeddings is not None:
            raise ValueError("a built model has its label vectors: give embeddings to create_model")
        if self.earlier is not None:
            if self.model is not None:
                raise ValueError("give either a model or a run to start from")
            self.earlier.check_inputs(self.features is not None)
        if self.features is not None and self.transform is not None:
            raise ValueError("give either features or a transform, which needs images")
        if self.features is not None and not isinstance(self.model, Model | None):
            raise TypeError("with features, model must come from models.create_feature_model")
        headless = isinstance(self.model, Model) and self.model.in_features is not None
        if headless and self.features is None:
            raise ValueError("the model has no backbone, so it needs features")

    def default_recipe(self) -> Recipe:
        if self.earlier is not None:
            return load_recipe(**inherited_settings(self.earlier.run.recipe))
        name = Recipe.model
        if self.model is not None:
            name = self.model.name if isinstance(self.model, Model) else ""
        frozen = self.features is not None
        return load_recipe(
            model=name if name in list_models() else "linear", freeze_backbone=frozen
        )

    def suited(self, recipe: Recipe, data: LabelSet) -> Recipe:
        """``recipe``, with the defaults for this data, or for the model that takes its place."""
        if self.earlier is not None:
            recipe = self.earlier.suited(recipe)
            data = self.earlier.over_all_labels(data)
        if self.model is None:
            vectors = self.features is not None and len(open_features(self.features).row_shape) == 1
            labels = int((data.counts >= recipe.min_count).sum())
            suited = for_data(recipe, len(data), labels, vectors=vectors)
            suited = suited if self.earlier is None else replace(suited, options=recipe.options)
            if self.transform is not None and is_default(recipe, "batch_size"):
                return replace(suited, batch_size=recipe.batch_size)  # its batches are of images
            return suited
        if not isinstance(self.model, Model):
            return for_built_model(recipe, None)
        return for_built_model(recipe, self.model.config["backbone"] or "")

    def described(self) -> dict[str, str]:
        """The loss and the transform as text, by which another process can recognise them."""
        given = {"loss": self.loss, "transform": self.transform}
        texts = {name: repr(value) for name, value in given.items() if value is not None}
        return {name: " ".join(_ADDRESS.sub("", text).split()) for name, text in texts.items()}

    def facts(self) -> dict[str, Any]:
        """What the run's summary says of these parts."""
        source = self.embeddings
        if isinstance(source, Tensor | np.ndarray):
            source = f"an array {list(source.shape)}"
        facts: dict[str, Any] = {"embeddings": source}
        facts |= {"init": self.earlier.run.folder} if self.earlier else {}
        facts |= {} if self.model is None else {"built": True}
        return facts | ({"own": own} if (own := self.described()) else {})
