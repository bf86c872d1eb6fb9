"""Passing pictures through the model's own backbone, a batch at a time."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from mlic_fast.data import split_transform
from mlic_fast.data.loading import RawBatch
from mlic_fast.inference.batching import Function
from mlic_fast.inference.engines.engine import backbone_key
from mlic_fast.inference.engines.extractor import Extractor, Stage
from mlic_fast.inference.hardware import default_workers, device_of, send
from mlic_fast.models import Model
from mlic_fast.models.backbones import covered_share, evaluating

# On a CPU, larger batches only push the activations out of the cache and the allocator's heap.
_CPU_PIXELS_PER_THREAD = 4 * 224 * 224


@dataclass(frozen=True, kw_only=True)
class TorchExtractor(Extractor):
    """Runs ``model`` as it is now, in eval mode, and in the 16-bit type ``autocast`` if given."""

    model: Model
    autocast: torch.dtype | None = None

    @property
    def computation(self) -> tuple[str, ...]:
        key = backbone_key(self.model.config, self.model.state_dict())
        # Two modules of the user's can share their class and their weights.
        layers = [repr(self.model.backbone)] if self.model.own_backbone else []
        return key, *layers, *([] if self.autocast is None else [str(self.autocast)])

    @property
    def covered_share(self) -> float:
        return covered_share(self.model.backbone, self.preprocessing.size)

    def stage(self, function: Function, count: int) -> Stage:
        device, size, threads = device_of(self.model), self.batch_size, torch.get_num_threads()
        if device.type == "cpu":
            size = min(size, max(threads * _CPU_PIXELS_PER_THREAD // self.preprocessing.size**2, 1))
        _, normalise = split_transform(self.preprocessing)
        normalise.to(device)

        def finish(loaded: Sequence[Tensor]) -> Tensor:
            no_choices = torch.empty(len(loaded), 0, device=device)
            raw = RawBatch(send(torch.stack([*loaded]), device), no_choices)
            return self.apply(function, normalise(raw))

        # torchrun gives torch one thread, which could not feed a GPU.
        return Stage(lambda pixels: pixels, finish, max(threads, default_workers(device)), size)

    def apply(self, function: Function, inputs: Tensor) -> Tensor:
        """``function`` of the maps of one batch of preprocessed images, on the model's device."""
        device = device_of(self.model)
        half = (
            nullcontext() if self.autocast is None else torch.autocast(device.type, self.autocast)
        )
        with evaluating(self.model), half:
            images = send(inputs, device).to(memory_format=torch.channels_last)
            return function(self.model.forward_features(images)).float()
