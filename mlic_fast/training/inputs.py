"""What the network is fed in training: images, or features."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mlic_fast._progress import Track
from mlic_fast.data import LabelSet, Preprocessing, train_transform
from mlic_fast.data.transforms import Transform
from mlic_fast.inference.batching import ImageBatcher
from mlic_fast.inference.engines.batching import ConvertedBatcher
from mlic_fast.inference.engines.choice import engine_named, scoring_type
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.extraction import extract_features
from mlic_fast.inference.features import Features
from mlic_fast.inference.hardware import device_of, half_precision, has_room
from mlic_fast.inference.processes import Processes
from mlic_fast.inference.scoring import feature_logits, lazy_feature_logits, lazy_image_logits
from mlic_fast.metrics.matrices import Rows
from mlic_fast.models import Model
from mlic_fast.models.backbones import evaluating
from mlic_fast.training.batches import (
    Batches,
    FeatureBatches,
    FrozenImageBatches,
    ImageBatches,
    PixelBatches,
)
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.warm_start import WarmStart

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Inputs:
    """Feeds ``model`` as ``recipe`` says.

    Attributes:
        transform: Takes the place of the recipe's augmentation.
        precomputed: The features of each of the run's sets, if they take the place of its images.
        augments_on_device: False for a run whose checkpoint is older than `PixelBatches`. A seed
            gives other pictures there, and the run must go on with its own.
        converted: Stands in for the backbone while that is frozen.
        earlier: The run that this one starts from.
    """

    model: Model
    preprocessing: Preprocessing
    recipe: Recipe
    feature_cache: str | os.PathLike[str] | None
    track: Track
    processes: Processes
    transform: Transform | None = None
    precomputed: Mapping[LabelSet, Features] = field(default_factory=dict)
    augments_on_device: bool = True
    converted: Converted | None = None
    earlier: WarmStart | None = None

    def batches(self, data: LabelSet) -> Batches:
        """Inputs and targets to train on."""
        frozen, levels = self.recipe.freeze_backbone, self.preprocessing.levels
        half = half_precision(device_of(self.model)) if self.recipe.mixed_precision else None
        if self.transform is not None:
            images = ImageBatches(data, self.transform, None, levels)  # it may need the full size
            extract = functools.partial(self._batcher(half).apply, self.model.frozen_features)
            return FrozenImageBatches(images, extract) if frozen else images
        if frozen:
            return FeatureBatches(data, self._features(data, half), self.model.head.widened)
        if self.augments_on_device:
            return PixelBatches(data, self.preprocessing, self.recipe.augment)
        transform = train_transform(self.preprocessing, self.recipe.augment)
        return ImageBatches(data, transform, self.preprocessing.size, levels)

    def scorer(self, data: LabelSet) -> Callable[[], Rows]:
        """A function that gives the logits [N, C] of the model as it then is.

        They are computed as a loaded run's are, so that it repeats the logged score.
        With ``half_maps`` the features are then rounded, which moves a logit by about 0.001.
        """
        half = scoring_type(engine_named("auto"), device_of(self.model), self.recipe.half_scoring)
        if self.recipe.freeze_backbone:
            features = self._features(data, half)
            return lambda: lazy_feature_logits(self.model, features, self.recipe.batch_size)
        return lambda: lazy_image_logits(self._batcher(half), data.paths, self.processes)

    def trial_logits(self) -> Tensor:
        """The logits of one input. Weights that are finite may still overflow on any image."""
        if self.precomputed:
            return feature_logits(self.model, next(iter(self.precomputed.values()))[:1])
        size = self.preprocessing.size
        with evaluating(self.model):
            return self.model(torch.zeros(1, 3, size, size, device=device_of(self.model)))

    @property
    def feature_shape(self) -> tuple[int, ...] | None:
        """That of one image's features, if the model has no backbone."""
        if self.model.in_features is None:
            return None
        return next(iter(self.precomputed.values())).row_shape

    def _features(self, data: LabelSet, autocast: torch.dtype | None) -> Tensor | Features:
        """The features of ``data``, on the device if they fit there."""
        features: Tensor | Features
        if self.precomputed:
            features = self.precomputed[data]
        else:
            features = extract_features(
                self._batcher(autocast),
                data.paths,
                self.feature_cache,
                self.processes,
                half_maps=self.recipe.half_maps,
            )
        device = device_of(self.model)
        if not has_room(device, len(features) * features[:1].nbytes):
            return features
        if isinstance(features, Tensor):
            return features.to(device)
        kept = torch.empty(len(features), *features[:1].shape[1:], device=device)
        for start in range(0, len(features), _ROWS_AT_ONCE):  # a mapped file may outgrow the host
            kept[start : start + _ROWS_AT_ONCE] = features[start : start + _ROWS_AT_ONCE]
        return kept

    def _batcher(self, autocast: torch.dtype | None) -> ImageBatcher:
        if self.converted is not None and self.recipe.freeze_backbone:
            return ConvertedBatcher.of(self.model, self.converted, self.preprocessing, self.track)
        size = self.recipe.batch_size
        if self.recipe.freeze_backbone and self.recipe.closed_form:  # its batch suits a head alone
            size = min(size, 32)
        return ImageBatcher(self.model, self.preprocessing, size, autocast, self.track)
