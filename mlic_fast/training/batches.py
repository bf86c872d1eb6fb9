"""From the rows of a step to its tensors: first on the host, and then on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mlic_fast.data import LabelSet, Preprocessing, load_image, split_transform
from mlic_fast.data.loading import RawBatch
from mlic_fast.data.pixels import Levels
from mlic_fast.data.transforms import Transform
from mlic_fast.inference.features import Features
from mlic_fast.inference.hardware import has_room
from mlic_fast.training.sampling import Draw

_ROWS_AT_ONCE = 1024


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]
    targets: Tensor
    draw: Draw


class Batches(Dataset[list[Batch] | ValueError]):
    """Indexed by a whole step, so that an image that fails does so before the step begins."""

    data: LabelSet

    def __getitem__(self, step: list[Draw]) -> list[Batch] | ValueError:
        try:
            return [Batch(self.inputs(draw), self.data.rows(draw.rows), draw) for draw in step]
        except ValueError as error:  # raised in a worker, it would arrive inside a traceback
            return error

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        """What the host sends to the device."""
        raise NotImplementedError

    def finisher(self, device: torch.device) -> Callable[..., Tensor]:
        """The function that makes the network's input of that, on ``device``."""
        return lambda inputs: inputs


class PixelBatches(Batches):
    """Over image files, which travel as bytes and are augmented and normalised on the device."""

    def __init__(self, data: LabelSet, preprocessing: Preprocessing, augment: str) -> None:
        self.data, self._settings = data, (preprocessing, augment)
        self._host, _ = split_transform(preprocessing, augment)

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return self._host([self.data.paths[row] for row in draw.rows], draw.seeds)

    def finisher(self, device: torch.device) -> Callable[..., Tensor]:
        finish = split_transform(*self._settings)[1].to(device)
        return lambda *parts: finish(RawBatch(*parts))


@dataclass
class ImageBatches(Batches):
    """Over image files, with all of ``transform`` on the host.

    With ``size``, a large JPEG is decoded smaller, down to that side. ``then`` is given each batch,
    and may be a frozen backbone.
    """

    data: LabelSet
    transform: Transform
    size: int | None
    levels: Levels = "file"
    then: Callable[[Tensor], Tensor] | None = None

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        images = []
        for row, seed in zip(draw.rows, draw.seeds, strict=True):
            torch.default_generator.manual_seed(seed)
            image = load_image(self.data.paths[row], min_side=self.size, levels=self.levels)
            images.append(self.transform(image))
        batch = torch.stack(images).contiguous(memory_format=torch.channels_last)
        return (batch if self.then is None else self.then(batch),)


class FeatureBatches(Batches):
    """Over features [N, ...]: a frozen backbone's, or precomputed ones.

    Of a tensor that is on the device already, only the numbers of the rows are sent. ``widened`` is
    the head's method of that name.
    """

    def __init__(
        self,
        data: LabelSet,
        features: Tensor | Features,
        widened: Callable[[Tensor], Tensor] = lambda features: features,
    ) -> None:
        self.data, self.features, self._widened = data, features, widened
        self._resident = isinstance(features, Tensor) and not features.is_cpu

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return (torch.tensor(draw.rows) if self._resident else self.features[draw.rows],)

    def finisher(self, device: torch.device) -> Callable[..., Tensor]:
        return lambda sent: self._widened(self.features[sent] if self._resident else sent)


def placed(features: Tensor | Features, device: torch.device) -> Tensor | Features:
    """The features on ``device``, if that is a GPU with room for them."""
    if not has_room(device, len(features) * features[:1].nbytes):
        return features
    if isinstance(features, Tensor):
        return features.to(device)
    first = features[:1]
    layout = torch.channels_last if first.ndim == 4 else torch.contiguous_format
    shape = len(features), *first.shape[1:]
    kept = torch.empty(shape, dtype=first.dtype, device=device, memory_format=layout)
    for start in range(0, len(features), _ROWS_AT_ONCE):  # a mapped file may outgrow the host
        kept[start : start + _ROWS_AT_ONCE] = features[start : start + _ROWS_AT_ONCE]
    return kept
