"""Passing pictures through a converted backbone, with a thread for each picture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlic_fast import _torch
from mlic_fast._progress import Track
from mlic_fast.data import Preprocessing, split_transform
from mlic_fast.inference.batching import Function, ImageBatcher, Stage, resized
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.pictures import Picture
from mlic_fast.models import Model
from mlic_fast.models._precomputed import Precomputed
from mlic_fast.models.backbones import evaluating

_MOST_PIXELS = 32 * 224 * 224  # of the images in a batch, whose maps all wait in memory


@dataclass(frozen=True, kw_only=True)
class ConvertedBatcher(ImageBatcher):
    """Here ``model`` has no backbone, and a function is given the maps in place of the images.

    Each thread takes one picture from its file to its maps. So decoding always overlaps with
    computing, and no thread waits for another at the end of a layer.

    Attributes:
        original: Gives the model with its backbone, which may have yet to be built.
    """

    converted: Converted
    original: Callable[[], Model] = field(repr=False)

    @classmethod
    def of(
        cls,
        model: Model,
        converted: Converted,
        steps: Preprocessing,
        track: Track,
        batch_size: int = 32,
    ) -> Self:
        """For a whole ``model``, whose backbone ``converted`` was made from."""
        rest = behind_backbone(model, converted.facts.widths)
        return cls(
            rest, steps, batch_size, None, track, converted=converted, original=lambda: model
        )

    @property
    def whole_model(self) -> Model:
        return self.original()

    @property
    def covered_share(self) -> float:
        return self.converted.facts.covered_share

    @property
    def arithmetic(self) -> object:
        return None if self.converted.facts.int8 is None else self.converted.digest

    def frozen_features(self, inputs: Any) -> Tensor:
        return self.model.head.compact(inputs)

    def _stage(self, function: Function, count: int) -> Stage:
        cores, steps = torch.get_num_threads(), self.preprocessing
        each = cores if 2 * count <= cores else 1  # a few pictures would leave cores idle
        host = split_transform(steps)[0]
        self.converted.session(each)  # opened here, and not by each thread at once

        def maps(picture: Picture) -> list[np.ndarray]:
            return self.converted.maps(normalised(resized(host, picture)[0], steps), each)

        def finish(loaded: Sequence[list[np.ndarray]]) -> Tensor:
            stacked = (torch.from_numpy(np.concatenate(part)) for part in zip(*loaded, strict=True))
            stages = [stage.permute(0, 3, 1, 2) for stage in stacked]
            with evaluating(self.model):
                return function(stages[0] if len(stages) == 1 else stages).float()  # type: ignore[arg-type]

        size = min(self.batch_size, max(_MOST_PIXELS // steps.size**2, 1))
        return Stage(maps, finish, cores // each, size)


def normalised(pixels: Tensor, steps: Preprocessing) -> np.ndarray:
    """Bytes [S, S, 3] as a graph's input. torch would start a team of threads in every caller."""
    mean, std = np.array([steps.mean, steps.std], np.float32)[..., None, None]
    planes = pixels.numpy().transpose(2, 0, 1).astype(np.float32, order="C")
    planes *= np.float32(1 / 255)
    planes -= mean
    planes /= std
    return planes[None]


def behind_backbone(model: Model, widths: Sequence[int]) -> Model:
    """``model`` as one that takes maps of these widths. The two share their head."""
    return _torch.with_child(model, "backbone", Precomputed(list(widths)))
