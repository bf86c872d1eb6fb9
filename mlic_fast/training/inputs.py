"""Where a phase's inputs come from: features, or images."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mlic_fast.data import LabelSet, train_transform
from mlic_fast.data.transforms import Transform
from mlic_fast.inference.engines.in_torch import TorchExtractor
from mlic_fast.inference.features import Features
from mlic_fast.inference.hardware import device_of, has_room
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.inference.scoring import feature_logits, image_logits
from mlic_fast.metrics.matrices import Rows
from mlic_fast.models import Model
from mlic_fast.training.batches import (
    Batches,
    FeatureBatches,
    FrozenImageBatches,
    ImageBatches,
    PixelBatches,
)

_ROWS_AT_ONCE = 1024


class Inputs(ABC):
    @abstractmethod
    def batches(self, data: LabelSet) -> Batches:
        """Inputs and targets to train on."""

    @abstractmethod
    def scorer(self, data: LabelSet) -> Callable[[], Rows]:
        """A function that gives the logits [N, C] of the model as it then is.

        They are computed as a loaded run's are, so that it repeats the logged score.
        With ``half_maps`` the features are then rounded, which moves a logit by about 0.001.
        """


@dataclass(frozen=True)
class FeatureInputs(Inputs):
    """For a head alone. Each set's features are fetched once, and kept on a GPU that has room.

    Attributes:
        features: Gives those of a set: precomputed ones, or a frozen backbone's.
        rows: Picks the training set's from more features, as a fold does.
    """

    model: Model
    features: Callable[[LabelSet], Tensor | Features]
    batch_size: int = 32
    rows: np.ndarray | None = None

    def batches(self, data: LabelSet) -> Batches:
        return FeatureBatches(data, self._placed(data), self.model.head.widened, self.rows)

    def scorer(self, data: LabelSet) -> Callable[[], Rows]:
        return functools.partial(feature_logits, self.model, self._placed(data), self.batch_size)

    def _placed(self, data: LabelSet) -> Tensor | Features:
        features, device = self.features(data), device_of(self.model)
        if not has_room(device, len(features) * features[:1].nbytes):
            return features
        if isinstance(features, Tensor):
            return features.to(device)
        kept = torch.empty(len(features), *features[:1].shape[1:], device=device)
        for start in range(0, len(features), _ROWS_AT_ONCE):  # a mapped file may outgrow the host
            kept[start : start + _ROWS_AT_ONCE] = features[start : start + _ROWS_AT_ONCE]
        return kept


@dataclass(frozen=True, kw_only=True)
class TransformedInputs(FeatureInputs):
    """For a head alone, on images that the user's ``transform`` changes in every epoch."""

    transform: Transform
    extractor: TorchExtractor

    def batches(self, data: LabelSet) -> Batches:
        images = ImageBatches(data, self.transform, None, self.extractor.preprocessing.levels)
        extract = functools.partial(self.extractor.apply, self.model.head.compact)
        return FrozenImageBatches(images, extract)


@dataclass(frozen=True)
class ImageInputs(Inputs):
    """For the whole network, which is that of ``extractor``.

    Attributes:
        transform: Takes the place of ``augment``, and is given each image at its full size.
        augments_on_host: A seed gives other pictures there, so a run must go on as it began.
    """

    extractor: TorchExtractor
    augment: str
    transform: Transform | None = None
    augments_on_host: bool = False
    processes: Processes = ALONE

    def batches(self, data: LabelSet) -> Batches:
        steps = self.extractor.preprocessing
        if self.transform is not None:
            return ImageBatches(data, self.transform, None, steps.levels)
        if self.augments_on_host:
            return ImageBatches(
                data, train_transform(steps, self.augment), steps.size, steps.levels
            )
        return PixelBatches(data, steps, self.augment)

    def scorer(self, data: LabelSet) -> Callable[[], Rows]:
        return lambda: image_logits(self.extractor, data.paths, len(data.names), self.processes)
