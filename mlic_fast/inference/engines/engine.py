"""A run's model, built when it is needed, and whatever stands in for its backbone."""

import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from mlic_fast import _torch
from mlic_fast._fingerprint import fingerprint, named
from mlic_fast._json import to_json
from mlic_fast._progress import Note
from mlic_fast.data import Preprocessing
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.fused import Fused
from mlic_fast.models import Model
from mlic_fast.models.registry import backbone_description

BACKBONE = "backbone."
"""How the backbone's keys begin in a model's state dict."""

_BUILDING = threading.Lock()


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)


def backbone_key(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> str:
    """The identity of a model's backbone, from what a run stores. Every cache goes by it."""
    own = {name: weights[name] for name in sorted(weights) if name.startswith(BACKBONE)}
    return fingerprint(to_json(backbone_description(config)), named(own))


@dataclass(eq=False, repr=False)
class Engine:
    """Building a timm network, and importing timm, take longer than labelling dozens of images.

    So while something stands in for the backbone, the model is built only when it is asked for.

    Attributes:
        name: One of ``choice.ENGINES``.
        config: The model's.
        build: Builds the model. It is dropped, with the weights that it holds, once it has run.
        given_code: Whether the user supplied a module, of which ``config`` may not tell all.
        converted: The graph, once there is one.
        fused: The backbone on the fused transformer, if the run uses that.
        headless: The model without its backbone, until the whole one is built.
        lent: The model's `_layers` when the user took it, who may have changed it since.
        set_aside: Why the last job could not use its stand-in, if it could not.
    """

    name: str
    config: Mapping[str, Any]
    build: Callable[[], Model] | None
    given_code: bool = False
    converted: Converted | None = None
    fused: Fused | None = None
    note: Note = warn
    headless: Model | None = None
    lent: list[Any] | None = None
    set_aside: str = ""
    _model: Model = field(init=False)

    @classmethod
    def of(cls, model: Model, name: str = "torch", **fields: Any) -> Self:
        """For a model that is built already."""
        engine = cls(name, model.config, None, **fields)
        engine._model = model
        return engine

    @cached_property
    def key(self) -> str:
        """The `backbone_key`. Whoever has the stored weights sets it, which spares building."""
        return backbone_key(self.config, self.model().state_dict())

    @property
    def has_int8(self) -> bool:
        return self.converted is not None and self.converted.facts.int8 is not None

    @property
    def insists(self) -> bool:
        """Whether a stand-in must serve every job. Otherwise a graph is only a saving of time."""
        return self.name == "onnx" or self.has_int8 or self.fused is not None

    @property
    def is_built_in(self) -> bool:
        """Whether the key says all. The user's code could change while its weights do not."""
        return not self.given_code and self.outline().is_built_in

    def model(self) -> Model:
        with _BUILDING:
            if self.build is not None:
                with torch.inference_mode(False):  # whoever asks first must not decide for all
                    self._model = self.build()
                self.build = self.headless = None
        return self._model

    def outline(self) -> Model:
        """A model with the run's name, labels and head, which may lack the backbone."""
        return self.headless or self.model()

    def lend(self) -> Model:
        """The model, for the user."""
        self.lent = self.lent or _layers(self.model())
        return self.model()

    def change(self, steps: Preprocessing) -> str:
        """How the run has come to differ from what its stand-in computes, if it has."""
        if self.converted is not None and self.converted.facts.size != steps.size:
            return "its image size has been changed"
        same = self.lent is None or (
            self.lent == _layers(self.model())
            and self.key == backbone_key(self.config, self.model().state_dict())
        )
        return "" if same else "its backbone has been changed or moved since it was loaded"


def _layers(model: Model) -> list[Any]:
    """The backbone's devices, and each of its layers with its hooks and its settings.

    The names of the attributes show a method that has been replaced on one object.
    """
    found: list[Any] = [{weight.device for weight in model.parameters()}]
    for layer in [model, *model.backbone.modules()]:
        own = {name: value for name, value in vars(layer).items() if name != "training"}
        settings = [value for value in own.values() if isinstance(value, int | float | str | tuple)]
        found.append((type(layer), _torch.forward_hooks(layer), list(own), repr(settings)))
    return found
