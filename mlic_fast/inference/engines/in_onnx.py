"""Passing pictures through a converted backbone, with a thread for each picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast.inference.batching import Function
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.extractor import Extractor, Stage, threads_apart
from mlic_fast.inference.hardware import device_of, send
from mlic_fast.inference.pictures import normalised
from mlic_fast.models.backbones import evaluating

_MOST_PIXELS = 32 * 224 * 224  # of the images in a batch, whose maps all wait in memory


@dataclass(frozen=True, kw_only=True)
class OnnxExtractor(Extractor):
    """Each thread takes one picture from its file to its maps.

    So decoding always overlaps with computing, and no thread waits for another after a layer.

    Attributes:
        built_in: Whether the graph comes from no code of the user's.
    """

    converted: Converted
    built_in: bool = True

    @property
    def computation(self) -> tuple[str, ...]:
        facts = self.converted.facts
        as_torch = self.built_in and facts.int8 is None
        return (facts.source,) if as_torch else (facts.source, self.converted.digest)

    @property
    def covered_share(self) -> float:
        return self.converted.facts.covered_share

    def stage(self, function: Function, count: int) -> Stage:
        (threads, each), steps = threads_apart(count), self.preprocessing
        self.converted.session(each)  # opened here, and not by each thread at once

        def maps(pixels: Tensor) -> list[np.ndarray]:
            return self.converted.maps(normalised(pixels, steps), each)

        def finish(loaded: Sequence[list[np.ndarray]]) -> Tensor:
            with evaluating(self.head):
                maps = [send(stage, device_of(self.head)) for stage in stacked(loaded)]
                return function(as_features(maps)).float()

        size = min(self.batch_size, max(_MOST_PIXELS // steps.size**2, 1))
        return Stage(maps, finish, threads, size)


def stacked(images: Sequence[list[np.ndarray]]) -> tuple[Tensor, ...]:
    """From a graph's maps of each image, those [B, h, w, D] of all."""
    return tuple(torch.from_numpy(np.concatenate(stage)) for stage in zip(*images, strict=True))


def as_features(maps: Sequence[Tensor]) -> Any:
    """A graph's maps [B, h, w, D], as ``forward_features`` gives them."""
    stages = [stage.permute(0, 3, 1, 2) for stage in maps]
    return stages[0] if len(stages) == 1 else stages
