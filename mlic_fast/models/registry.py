"""Models by name."""

import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mlic_fast import _upgrade
from mlic_fast._checks import check_flag
from mlic_fast._json import plain
from mlic_fast.models._budget import Budget
from mlic_fast.models._precomputed import Precomputed
from mlic_fast.models._published import PREFIXES, Published
from mlic_fast.models._readout import Readout
from mlic_fast.models._wrappers import Anchored, Kept
from mlic_fast.models.backbones import OWN_MODULE, Source, copied, source_name
from mlic_fast.models.base import Check, Head, Model, OptionGroup, Spec

_MODELS: dict[str, type[Model]] = {}
_M = TypeVar("_M", bound=type[Model])


class MissingCode(ValueError):
    """A stored model needs the user's own class or module, which loading never imports."""


def register(model_class: _M) -> _M:
    """A decorator that adds a `Model` subclass under its ``name``, for every function here."""
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise TypeError(f"register takes a subclass of mf.models.Model, got {model_class!r}")
    title, name = model_class.__name__, getattr(model_class, "name", None)
    if not isinstance(name, str) or not name:
        raise TypeError(f'{title} needs a class attribute such as name = "my_model"')
    # A notebook defines its class anew each time that the cell runs, and that is allowed.
    taken = _MODELS.get(name, model_class)
    if taken.__name__ != title or (_is_built_in(taken) and not _is_built_in(model_class)):
        raise ValueError(f"the model name {name!r} is taken by {taken.__module__}.{taken.__name__}")
    options = _keywords(model_class)
    if odd := [p.name for p in options if p.kind is not p.KEYWORD_ONLY or p.default is p.empty]:
        raise TypeError(
            f"the options of {title} must be keyword-only and have defaults, as in "
            f"__init__(self, spec, *, {odd[0]}=...)"
        )
    _MODELS[name] = model_class
    return model_class


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return sorted(_MODELS)


def model_options(name: str) -> dict[str, Any]:
    """A model's options, with their defaults."""
    options = _options(_model_class(name))
    return {option.name: option.default for option in options if not is_retired(option.name)}


def is_retired(option: str) -> bool:
    """Whether only stored runs have this option. It is not listed, and a new config lacks it."""
    return option.startswith("_")


def _keywords(model_class: type[Model]) -> list[inspect.Parameter]:
    return list(inspect.signature(model_class.__init__).parameters.values())[2:]


def _options(model_class: type[Model]) -> Iterator[inspect.Parameter]:
    for each in _keywords(model_class):
        is_group = isinstance(each.default, OptionGroup)
        yield from inspect.signature(type(each.default)).parameters.values() if is_group else [each]


def create_model(
    name: str,
    labels: int | Iterable[str],
    *,
    backbone: str | nn.Module | None = None,
    pretrained: bool = True,
    cooccurrence: Any = None,
    embeddings: Any = None,
    **options: Any,
) -> Model:
    """Build a model that maps images [B, 3, H, W] to logits [B, C].

    Args:
        name: One of `list_models`.
        labels: The label names, or their count.
        backbone: A timm name, which may start with ``hf-hub:`` or ``local-dir:``, or a module that
            gives a map, tokens or a vector. The default is the paper's.
        pretrained: Whether to load the weights of a named backbone. A module keeps its own.
        cooccurrence: Pair counts [C, C] from `ops.cooccurrence`, dense or sparse. Only the
            graph models read them; without counts their graph has only self-loops.
        embeddings: Label vectors [C, E], for the graph models. Without them each label gets a
            fixed vector of its own.
        **options: See `model_options`.
    """
    model = assemble_model(name, labels, backbone, pretrained, cooccurrence, embeddings, options)
    return _warned_of_an_empty_graph(model, cooccurrence)


def create_head(
    name: str,
    labels: int | Iterable[str],
    in_features: int | Sequence[int],
    *,
    cooccurrence: Any = None,
    embeddings: Any = None,
    **options: Any,
) -> Head:
    """Build a model's head alone, from features [B, D], [B, P, D] or [B, D, h, w] to logits [B, C].

    ``in_features`` is D. For a head that reads several stages it lists their widths, and the head
    takes a list of maps. The other arguments are those of `create_model`.
    """
    source = Precomputed(in_features)
    model = assemble_model(name, labels, source, False, cooccurrence, embeddings, options)
    return _warned_of_an_empty_graph(model, cooccurrence).head


def create_feature_model(
    name: str,
    labels: int | Iterable[str],
    in_features: int | Sequence[int],
    *,
    cooccurrence: Any = None,
    embeddings: Any = None,
    **options: Any,
) -> Model:
    """As `create_head`, but a whole `Model`, which takes the features in place of images."""
    source = Precomputed(in_features)
    model = assemble_model(name, labels, source, False, cooccurrence, embeddings, options)
    return _warned_of_an_empty_graph(model, cooccurrence)


def restore_model(
    config: Mapping[str, Any],
    state_dict: Mapping[str, Tensor],
    *,
    backbone: nn.Module | None = None,
) -> Model:
    """Rebuild a model, in eval mode, from its ``config`` and its state dict.

    It downloads nothing, and imports no code that the config names.

    Args:
        config: The model's ``config``.
        state_dict: Its weights.
        backbone: For a model that was built on your own module, a module of the same structure.
            The weights are loaded into a copy of it.

    Raises:
        MissingCode: The model needs ``backbone``, or its class has not been registered.
    """
    try:
        config = _upgrade.model_config(config)
        name, labels = config["name"], config["labels"]
        if not isinstance(labels, list | tuple):
            raise TypeError(f"config must list the labels' names, got {type(labels).__name__}")
        if name not in list_models():
            raise MissingCode(_unknown_model(name))
        # Building draws initial weights, which must not change the caller's random numbers.
        with torch.random.fork_rng(devices=[]), Budget(state_dict):
            model = _as_stored(config, state_dict, backbone, "head.")
    except KeyError as error:
        raise ValueError(f"config has no {error}") from None
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        if backbone is not None:
            raise MissingCode(
                f"the {type(backbone).__name__} given as backbone= does not fit the stored "
                f"weights: {error}"
            ) from error
        raise ValueError(f"state_dict does not fit the {name} of its config: {error}") from error
    if (graph := model.label_graph) is not None and graph.num_nodes != len(labels):
        raise ValueError(f"state_dict has a graph of {graph.num_nodes} labels, not {len(labels)}")
    return model.eval()


def _as_stored(
    config: Mapping[str, Any], state_dict: Mapping[str, Tensor], module: nn.Module | None, head: str
) -> Model:
    """With the parts that a warm start added. ``head`` begins the keys of the head's weights."""
    wanted = _upgrade.flat_key(f"{head}embeddings")
    found = (tensor for key, tensor in state_dict.items() if _upgrade.flat_key(key) == wanted)
    vectors = None if dict(config["options"]).get("one_hot") else next(found, None)
    model = assemble_like(config, labels := config["labels"], module, None, vectors)
    if config.get("anchored") and isinstance(model.head, Readout):
        model.head = Anchored(model.head, torch.ones(len(labels)))
    if kept := dict(config.get("kept", {})):
        earlier = {key: config[key] for key in ("name", "options")} | kept
        earlier |= {"backbone": None, "labels": labels[: kept["labels"]]}
        old = _as_stored(earlier, state_dict, None, f"{head}kept_head.")
        model.head = Kept(model.head, old.head, torch.ones(len(labels)), kept)
    return model


def backbone_description(config: Mapping[str, Any]) -> dict[str, Any]:
    """JSON values that say which function of the backbone's weights ``forward_features`` is.

    Nothing is built. So a ``class_token`` counts even on a timm network that has no such token.
    """
    config = _upgrade.model_config(config)
    name, backbone, model_class = config["name"], config["backbone"], _MODELS.get(config["name"])
    options = plain((model_options(name) if model_class else {}) | config["options"])
    found = {
        "backbone": backbone,
        "timm": config.get("timm"),
        "patches": bool(config.get("patches")),
    }
    if model_class is None or not _is_built_in(model_class):
        return found | {"name": name, "options": {k: v for k, v in options.items() if k != "grid"}}
    if "in_features" in config:
        return found | {"in_features": Precomputed(config["in_features"]).widths}
    token = 0 if str(backbone).startswith(OWN_MODULE) else options.get("class_token", 0)
    return found | {"class_token": float(token), "maps": model_class._maps_read(options)}


def assemble_like(
    config: Mapping[str, Any],
    labels: Iterable[str],
    module: nn.Module | None,
    cooccurrence: Any,
    embeddings: Any,
) -> Model:
    """An untrained model of this config for ``labels``. It downloads nothing."""
    source, options = _stored_backbone(config, module), dict(config["options"])
    model = assemble_model(config["name"], labels, source, False, cooccurrence, embeddings, options)
    if not config.get("patches"):  # a model on PiT then reads the class token
        vars(model.backbone).pop("reads_patches", None)
    return model


def assemble_model(
    name: str,
    labels: int | Iterable[str],
    backbone: Source | None,
    pretrained: bool,
    cooccurrence: Any,
    embeddings: Any,
    options: dict[str, Any],
) -> Model:
    """`create_model` without its warning, for callers that go on to load a graph."""
    model_class, defaults = _model_class(name), model_options(name)
    if unknown := sorted(options.keys() - {p.name for p in _options(model_class)}):
        others = [other for other in list_models() if unknown[0] in model_options(other)]
        raise ValueError(
            f"{name} has no option {', '.join(map(repr, unknown))}; "
            + (f"its options are {', '.join(defaults)}" if defaults else "it has none")
            + (f". {unknown[0]} is an option of the model {' or '.join(others)}" if others else "")
        )
    check_flag("pretrained", pretrained)
    names = label_names(labels, model_class, options)
    options = {p.name: _checked(p, options.get(p.name, p.default)) for p in _options(model_class)}
    source = _source(model_class, backbone)
    arguments = {
        p.name: type(p.default)(**{field: options[field] for field in vars(p.default)})
        if isinstance(p.default, OptionGroup)
        else options[p.name]
        for p in _keywords(model_class)
    }
    options = {key: value for key, value in options.items() if value or not is_retired(key)}
    spec = Spec(names, source, pretrained, cooccurrence, embeddings, options)
    model = model_class(spec, **arguments)

    title = model_class.__name__
    if not isinstance(getattr(model, "head", None), Head) or not hasattr(model, "backbone"):
        raise TypeError(f"{title} must set self.backbone, and self.head to a mf.models.Head")
    if isinstance(source, nn.Module) and model.backbone is not source:
        raise ValueError(f"{title} builds its own backbone, so it takes no module and no features")
    if isinstance(source, Precomputed):
        model.head._input_widths = source.widths
    return model


def _source(model_class: type[Model], backbone: Source | None) -> Source:
    if backbone is None:
        backbone = model_class.default_backbone
    elif not isinstance(backbone, Source):
        raise TypeError(
            f"backbone must be a timm model name or an nn.Module, got {type(backbone).__name__}"
        )
    elif not model_class.default_backbone and not isinstance(backbone, Precomputed):
        raise ValueError(
            f"{model_class.name} is its own network and takes no backbone, "
            f"got {source_name(backbone)!r}"
        )
    is_published = isinstance(backbone, str) and backbone.startswith(PREFIXES)
    return Published.fetch(str(backbone)) if is_published else backbone


def _stored_backbone(config: Mapping[str, Any], module: nn.Module | None) -> Source | None:
    name = config["backbone"]
    if not isinstance(module, nn.Module | None):
        raise TypeError(f"backbone must be an nn.Module, got {type(module).__name__}")
    if str(name).startswith(OWN_MODULE):
        if module is None:
            raise MissingCode(
                f"this model was built on your own backbone, a {name.removeprefix(OWN_MODULE)}, "
                "whose code is not stored; build that module again in Python, and pass it as "
                "backbone="
            )
        return copied(module)
    if module is not None:
        raise MissingCode("this model was not built on a module of yours, so leave out backbone=")
    if "in_features" in config:
        return Precomputed(config["in_features"])
    if str(name).startswith(PREFIXES):
        return Published.from_config(name, config["timm"])
    return name


def _warned_of_an_empty_graph(model: Model, cooccurrence: Any) -> Model:
    if model.uses_graph and cooccurrence is None:
        warnings.warn(
            f"{model.name} got no cooccurrence, so its label graph has no edges between labels; "
            "pass cooccurrence=mlic_fast.ops.cooccurrence(targets)",
            stacklevel=3,
        )
    return model


def _is_built_in(model_class: type[Model]) -> bool:
    return model_class.__module__.startswith(f"{__package__}.")


def _model_class(name: str) -> type[Model]:
    if name not in list_models():
        raise ValueError(_unknown_model(name))
    return _MODELS[name]


def _unknown_model(name: str) -> str:
    return (
        f"unknown model {name!r}; the models are {', '.join(list_models())}. "
        "For a model of your own, first import the file that registers it"
    )


def _checked(option: inspect.Parameter, value: Any) -> Any:
    """The value as a saved run will hold it, so that a restored model has the same config."""
    if isinstance(value, float) and not math.isfinite(value):  # JSON would turn it into null
        raise ValueError(f"{option.name} must be a finite number, got {value}")
    try:
        value = plain(value)
    except TypeError:
        raise TypeError(f"{option.name} cannot be a {type(value).__name__}") from None
    for check in getattr(option.annotation, "__metadata__", ()):
        if isinstance(check, Check) and value is not option.default:
            check(option.name, value)
    return value


def label_names(
    labels: Any, model_class: type[Model], options: Mapping[str, Any] | None = None
) -> list[str]:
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
    if (limit := model_class.label_limit(options or {})) is not None and len(names) > limit:
        raise ValueError(
            f"{model_class.name} takes at most {limit:,} labels, got {len(names):,}; "
            "linear, neighbours and ml_gcn have no limit"
        )
    return [str(name) for name in names]
