"""Models by name."""

import inspect
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

from mlic_fast._checks import check_flag
from mlic_fast.models._budget import Budget
from mlic_fast.models.base import Model, Spec

_MODELS: dict[str, type[Model]] = {}
_M = TypeVar("_M", bound=type[Model])


def register(model_class: _M) -> _M:
    _MODELS[model_class.name] = model_class
    return model_class


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return sorted(_MODELS)


def model_options(name: str) -> dict[str, Any]:
    """A model's options, with their defaults."""
    parameters = inspect.signature(_model_class(name).__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def create_model(
    name: str,
    labels: int | Iterable[str],
    *,
    backbone: str | None = None,
    pretrained: bool = True,
    cooccurrence: Any = None,
    embeddings: Any = None,
    **options: Any,
) -> Model:
    """Build a model that maps images [B, 3, H, W] to logits [B, C].

    Args:
        name: One of `list_models`.
        labels: The label names, or their count.
        backbone: A timm model name. The default is the paper's.
        pretrained: Whether to download the backbone's weights.
        cooccurrence: Pair counts [C, C] from `ops.cooccurrence`, dense or sparse. Only the
            graph models read them; without counts their graph has only self-loops.
        embeddings: Label vectors [C, E], for the graph models. Without them each label gets a
            fixed vector of its own.
        **options: See `model_options`.
    """
    model = build_model(name, labels, backbone, pretrained, cooccurrence, embeddings, options)
    if model.uses_graph and cooccurrence is None:
        warnings.warn(
            f"{name} got no cooccurrence, so its label graph has no edges between labels; "
            "pass cooccurrence=mlic_fast.ops.cooccurrence(targets)",
            stacklevel=2,
        )
    return model


def restore_model(config: Mapping[str, Any], state_dict: Mapping[str, Tensor]) -> Model:
    """Rebuild a model, in eval mode, from its ``config`` and its state dict. Downloads nothing."""
    try:
        name, labels, backbone = config["name"], config["labels"], config["backbone"]
        options = dict(config["options"])
    except KeyError as error:
        raise ValueError(f"config has no {error}") from None
    if not isinstance(labels, list | tuple):
        raise TypeError(f"config must list the labels' names, got {type(labels).__name__}")
    embeddings = None if options.get("one_hot") else state_dict.get("head.embeddings")
    # Opening a model should not move the caller's seed.
    with torch.random.fork_rng(devices=[]), Budget(state_dict):
        model = build_model(name, labels, backbone, False, None, embeddings, options)
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ValueError(f"state_dict does not fit the {name} of its config: {error}") from error
    if (graph := model.label_graph) is not None and graph.num_nodes != len(labels):
        raise ValueError(f"state_dict has a graph of {graph.num_nodes} labels, not {len(labels)}")
    return model.eval()


def build_model(
    name: str,
    labels: int | Iterable[str],
    backbone: str | None,
    pretrained: bool,
    cooccurrence: Any,
    embeddings: Any,
    options: dict[str, Any],
) -> Model:
    """`create_model` without its warning, for callers that go on to load a graph."""
    model_class, defaults = _model_class(name), model_options(name)
    if unknown := sorted(options.keys() - defaults.keys()):
        raise ValueError(
            f"{name} has no option {', '.join(map(repr, unknown))}; "
            f"its options are {', '.join(defaults)}"
        )
    check_flag("pretrained", pretrained)
    if backbone is not None and not isinstance(backbone, str):
        raise TypeError(f"backbone must be a timm model name, got {type(backbone).__name__}")
    if backbone is not None and not model_class.default_backbone:
        raise ValueError(f"{name} is its own network and takes no backbone, got {backbone!r}")

    names = label_names(labels, model_class)
    options = {key: _as_json(key, value) for key, value in (defaults | options).items()}
    backbone = model_class.default_backbone if backbone is None else backbone
    return model_class(
        Spec(names, backbone, pretrained, cooccurrence, embeddings, options), **options
    )


def _model_class(name: str) -> type[Model]:
    if name not in list_models():
        raise ValueError(f"unknown model {name!r}; the models are {', '.join(list_models())}")
    return _MODELS[name]


def _as_json(key: str, value: Any) -> Any:
    """The value as a saved run will hold it, so that a restored model has the same config."""
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except AttributeError:
        raise TypeError(f"{key} cannot be a {type(value).__name__}") from None


def label_names(labels: Any, model_class: type[Model]) -> list[str]:
    """The checked names. A count gives "0", "1" and so on."""
    names: Any
    if isinstance(labels, Integral) and not isinstance(labels, bool):
        names = range(int(labels))
    elif isinstance(labels, str | bytes | set) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must be a list of names or a count, got {labels!r}")
    else:
        names = list(labels)
        if not all(isinstance(name, str) for name in names):
            raise TypeError("labels must be strings")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"labels must be distinct, but {repeated[0]!r} is repeated")

    if not names:
        raise ValueError("labels must hold at least one label")
    if model_class.max_labels is not None and len(names) > model_class.max_labels:
        raise ValueError(
            f"{model_class.name} takes at most {model_class.max_labels:,} labels, "
            f"got {len(names):,}; ml_gcn and linear have no limit"
        )
    return [str(name) for name in names]
