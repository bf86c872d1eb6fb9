"""Which engine runs a backbone. ``docs/engines.md`` gives the rule."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mlic_fast import _torch
from mlic_fast._checks import check_choice
from mlic_fast._progress import Note, Track
from mlic_fast.data import Preprocessing
from mlic_fast.inference import hardware
from mlic_fast.inference.batching import ImageBatcher
from mlic_fast.inference.engines import cache
from mlic_fast.inference.engines.batching import ConvertedBatcher
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import convert
from mlic_fast.models import Model

ENGINES = ("auto", "torch", "onnx", "int8")
"""``torch`` and ``onnx`` compute in float32."""

# Converting takes one core about seven seconds, which ONNX Runtime wins back on so many images.
_IMAGES_PER_THREAD, _FEWEST_IMAGES = 250, 500


def engine_named(name: str) -> str:
    """``name``, checked. The variable ``MLIC_FAST_ENGINE`` takes the place of ``auto``."""
    check_choice("engine", name, ENGINES)
    if name == "auto":
        name = os.environ.get("MLIC_FAST_ENGINE") or name
        check_choice("MLIC_FAST_ENGINE", name, ENGINES[:3])
    return name


def scoring_type(name: str, device: torch.device, half_scoring: bool) -> torch.dtype | None:
    """bfloat16, if a run with this setting is scored in it. It beats float32 in any engine."""
    wanted = half_scoring and name == "auto" and device.type == "cpu"
    return hardware.half_precision(device) if wanted else None


def is_worth_converting(images: int) -> bool:
    return images >= max(_IMAGES_PER_THREAD * torch.get_num_threads(), _FEWEST_IMAGES)


def converted_backbone(
    model: Model, steps: Preprocessing, source: str, note: Note, *, use_cache: bool
) -> Converted:
    """The float32 graph. Raises ValueError for a backbone that does not convert.

    Only a model whose ``source`` says all that it computes may ``use_cache``. The user's code
    could change between two commands while its weights stay the same.
    """
    if not use_cache:
        return convert(model, steps, source)
    if (converted := cache.cached(source, steps.size)) is None:
        cache.keep(converted := convert(model, steps, source), note)
    return converted


def stays_on_torch(error: ValueError) -> str:
    return f"The backbone stays on torch, as it does not convert to ONNX: {error}"


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)


class Engine:
    """Runs the backbone of a loaded run.

    Building a timm network, and importing timm, take longer than labelling a few dozen images. So
    while a graph stands in for the backbone, the model is built only when somebody asks for it.

    Args:
        name: One of `ENGINES`.
        build: Builds the run's model.
        source: The `source_digest` of that model.
        converted: The graph to use, if there is one already.
        rest: The model without its backbone, if ``build`` may wait.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[], Model],
        source: str,
        converted: Converted | None = None,
        rest: Model | None = None,
        note: Note = warn,
    ) -> None:
        self.name, self.source, self.converted, self._note = name, source, converted, note
        self._build: Callable[[], Model] | Model = build
        self._rest = rest
        self._as_loaded: Any = None
        self._converts = name != "torch"

    def model(self) -> Model:
        """The model as it was loaded, or as its user has changed it since."""
        if not isinstance(self._build, Model):
            self._build, self._rest = self._build(), None
            self._as_loaded = self._converts and _fingerprint(self._build)
        return self._build

    def outline(self) -> Model:
        """A model with the run's name, labels and head, which may lack the backbone."""
        return self._rest or self.model()

    def batcher(
        self, model: Model | None, steps: Preprocessing, batch_size: int, track: Track, count: int
    ) -> ImageBatcher:
        """For ``count`` images in float32 or int8. ``model`` is the run's, if it has been built."""
        converted = self._graph(model, steps, count)
        if converted is None:
            return ImageBatcher(model or self.model(), steps, batch_size, track=track)
        if self._rest is None:
            return ConvertedBatcher.of(self.model(), converted, steps, track, batch_size)
        return ConvertedBatcher(
            self._rest, steps, batch_size, track=track, converted=converted, original=self.model
        )

    def _graph(self, model: Model | None, steps: Preprocessing, count: int) -> Converted | None:
        converted, asked = self.converted, self.name != "auto"
        if not self._converts or not (converted or asked or is_worth_converting(count)):
            return None
        fits = converted is not None and converted.facts.size == steps.size
        if fits and model is None and self._rest is not None:
            return converted
        loaded = self.model()
        if (model or loaded) is not loaded or _fingerprint(loaded) != self._as_loaded:
            self._set_aside("its backbone has been changed or moved since it was loaded")
            return None
        if converted is not None:
            if not fits:
                self._set_aside("its image size has been changed")
            return converted if fits else None
        if hardware.device_of(loaded).type != "cpu" or not (asked or loaded.is_built_in):
            return None
        try:
            self.converted = converted_backbone(
                loaded, steps, self.source, self._note, use_cache=loaded.is_built_in
            )
        except ValueError as error:
            self._note(stays_on_torch(error))
            self._converts = False
        return self.converted

    def _set_aside(self, why: str) -> None:
        if self.name == "int8":
            raise ValueError(f"this run cannot use its int8 backbone: {why}")
        if self.name == "onnx" or (self.converted and self.converted.facts.int8 is not None):
            self._note(f"This run goes on in torch, as {why}.")


def _fingerprint(model: Model) -> Any:
    """Differs once the backbone has other weights, layers, settings or hooks, or has moved."""
    backbone = model.backbone
    sums = [
        tensor.detach().numpy().view(np.uint32).sum(dtype=np.uint64)
        if tensor.is_cpu and tensor.dtype == torch.float32
        else (tensor.device, tensor.dtype)
        for tensor in (*backbone.parameters(), *backbone.buffers())
    ]
    layers = [(len(vars(layer)), _torch.forward_hooks(layer)) for layer in backbone.modules()]
    return sums, layers, repr(backbone), len(vars(model))
