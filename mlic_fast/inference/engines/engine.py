"""The engine of a loaded run, which holds its model and any graph that stands in for it."""

import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mlic_fast import _torch
from mlic_fast._progress import Note, Track
from mlic_fast.data import Preprocessing
from mlic_fast.inference.batching import ImageBatcher
from mlic_fast.inference.engines import choice
from mlic_fast.inference.engines.batching import ConvertedBatcher
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import source_digest
from mlic_fast.models import Model

_BUILDING = threading.Lock()


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)


@dataclass(eq=False, repr=False)
class Engine:
    """Building a timm network, and importing timm, take longer than labelling dozens of images.

    So while a graph stands in for the backbone, the model is built only when somebody asks for it.

    Attributes:
        name: One of ``choice.ENGINES``.
        config: The model's, as the run stores it.
        source: The `source_digest` of the stored model.
        build: Builds the model. It is dropped, with the weights that it holds, once it has run.
        given_code: Whether the caller supplied a module, of which ``config`` may not tell all.
        converted: The graph, once there is one.
        rest: The model without its backbone, until the whole one is built.
        set_aside: Why the last job could not use the graph, if it could not.
    """

    name: str
    config: Mapping[str, Any]
    source: str
    build: Callable[[], Model] | None
    given_code: bool = False
    converted: Converted | None = None
    rest: Model | None = None
    note: Note = warn
    set_aside: str = ""
    _model: Model = field(init=False)
    _structure: Any = field(init=False)

    def model(self) -> Model:
        with _BUILDING:
            if self.build is not None:
                with torch.inference_mode(False):  # whoever asks first must not decide for all
                    self._model = self.build()
                self._structure, self.build, self.rest = _structure(self._model), None, None
        return self._model

    def outline(self) -> Model:
        """A model with the run's name, labels and head, which may lack the backbone."""
        return self.rest or self.model()

    def batcher(
        self, taken: Model | None, steps: Preprocessing, batch_size: int, track: Track, count: int
    ) -> ImageBatcher:
        """For ``count`` images. ``taken`` is the run's model, if its user may have changed it."""
        converted, rest = self._graph(taken, steps, count), self.rest
        if converted is None:
            return ImageBatcher(taken or self.model(), steps, batch_size, track=track)
        if rest is None:
            return ConvertedBatcher.of(self.model(), converted, steps, track, batch_size)
        return ConvertedBatcher(
            rest, steps, batch_size, track=track, converted=converted, original=self.model
        )

    def _graph(self, taken: Model | None, steps: Preprocessing, count: int) -> Converted | None:
        """None stands for torch.

        A graph that was asked for, or is in int8, serves every job. One in float32 is only a
        saving, so a small job uses it only if it needs neither converting nor checking.
        """
        ready = self.converted
        asked = self.name in ("onnx", "int8") or (ready is not None and bool(ready.facts.int8))
        large = choice.is_worth_converting(count) and not self.given_code
        if self.name == "torch" or not (asked or large or (ready and taken is None)):
            return None
        if why := self._change(taken, steps):
            if self.name == "int8":
                raise ValueError(f"this run cannot use its int8 backbone: {why}")
            if asked and why != self.set_aside:
                self.note(f"This run goes on in torch, as {why}.")
        self.set_aside = why
        if not why and ready is None and (asked or self.model().is_built_in):
            self._convert(steps)
        return None if why else self.converted

    def _change(self, taken: Model | None, steps: Preprocessing) -> str:
        """How the run has come to differ from what was loaded, if it has."""
        if self.converted is not None and self.converted.facts.size != steps.size:
            return "its image size has been changed"
        same = taken is None or (
            taken is self.model()
            and _structure(taken) == self._structure
            and source_digest(self.config, taken.state_dict()) == self.source
        )
        return "" if same else "its backbone has been changed or moved since it was loaded"

    def _convert(self, steps: Preprocessing) -> None:
        model = self.model()
        use_cache = model.is_built_in and not self.given_code
        try:
            self.converted = choice.converted_backbone(
                model, steps, self.source, self.note, use_cache=use_cache
            )
        except ValueError as error:
            self.note(choice.stays_on_torch(error))
            self.name = "torch"


def _structure(model: Model) -> Any:
    """The backbone's layers, their settings and hooks, and its devices.

    The names of the attributes show a method that has been replaced on one object.
    """
    layers = [model, *model.backbone.modules()]
    return (
        repr(model.backbone),
        [(list(vars(layer)), _torch.forward_hooks(layer)) for layer in layers],
        {weight.device for weight in model.parameters()},
    )
