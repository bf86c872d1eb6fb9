"""Passing pictures through the fused transformer, with a thread for each picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mlic_fast.inference.batching import Function, OnError, Rows
from mlic_fast.inference.engines.extractor import Extractor, Stage, threads_apart
from mlic_fast.inference.engines.fused import Fused
from mlic_fast.inference.hardware import device_of, send
from mlic_fast.inference.pictures import Picture, normalised
from mlic_fast.models.backbones import evaluating, share_of_cells

_MOST_PIXELS = 16 * 224 * 224  # of the images in a batch, whose maps all wait in memory


@dataclass(frozen=True, kw_only=True)
class FusedExtractor(Extractor):
    """An image stays on one core from its file to its map.

    Attributes:
        source: The `backbone_key`.
    """

    fused: Fused
    source: str

    @property
    def computation(self) -> tuple[str, ...]:
        return self.source, "fused", *self.fused.record["wide"]

    @property
    def covered_share(self) -> float:
        record = self.fused.record
        return share_of_cells(self.preprocessing.size, record["patch"], "windows" in record)

    def outputs(
        self,
        function: Function,
        images: Sequence[Picture],
        indices: Sequence[int],
        on_error: OnError = None,
    ) -> Iterator[Rows]:
        """The head takes one image at a time, as torch's products round by the size of a batch."""
        return super().outputs(partial(_one_by_one, function), images, indices, on_error)

    def stage(self, function: Function, count: int) -> Stage:
        (threads, each), steps = threads_apart(count), self.preprocessing
        map_of = self.fused.mapper(each)  # built here, and not by each thread at once

        def finish(maps: Sequence[np.ndarray]) -> Tensor:
            patches = torch.from_numpy(np.concatenate(maps)).permute(0, 3, 1, 2)
            with evaluating(self.head):
                return function(send(self.fused.finished(patches), device_of(self.head))).float()

        size = min(self.batch_size, max(_MOST_PIXELS // steps.size**2, 1))
        return Stage(lambda pixels: map_of(normalised(pixels, steps)), finish, threads, size)


def _one_by_one(function: Function, features: Tensor) -> Tensor:
    return torch.cat([function(one) for one in features.split(1)])
