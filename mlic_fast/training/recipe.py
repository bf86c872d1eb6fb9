"""Every setting of a training run, and where its value comes from."""

import dataclasses
import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from mlic_fast._checks import check_amount, check_choice, check_count, check_flag, check_text
from mlic_fast._json import plain
from mlic_fast.models import list_models, model_options
from mlic_fast.training import losses

BUILT_IN = ("default", "paper")


@dataclass(frozen=True)
class Recipe:
    """The settings of one run. ``docs/training.md`` explains each; ``load_recipe`` makes one.

    The values here are neutral ones, for what a recipe file leaves unsaid. The tuned defaults
    are in ``recipes/default.toml``.
    """

    name: str = "custom"
    model: str = "ml_gcn"
    options: Mapping[str, Any] = field(default_factory=dict)
    backbone: str = ""  # the model's own
    pretrained: bool = True
    freeze_backbone: bool = False

    image_size: int | None = None
    augment: Literal["none", "flip", "crop_flip", "randaugment", "affine_noise"] = "none"
    balance: bool = False
    val_fraction: float = 0.2
    test_fraction: float = 0.0

    loss: str = "bce"
    # The options of two built-in losses. Those of any other are in loss_options.
    gamma_pos: float = 0.0
    gamma_neg: float = 4.0
    clip: float = 0.05
    beta: float = 0.5
    gamma: float = 2.0

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = 1e-3
    backbone_lr_scale: float = 1.0
    momentum: float = 0.9
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    ema: float = 0.0

    schedule: Literal["constant", "cosine", "step", "one_cycle", "time_decay"] = "constant"
    warmup: float = 0.0
    step_epochs: int = 40
    step_factor: float = 0.1

    epochs: int = 10
    min_steps: int = 0
    patience: int = 0
    batch_size: int = 32
    accumulate: int = 1
    mixed_precision: bool = True
    seed: int = 0

    loss_options: Mapping[str, Any] = field(default_factory=dict)
    max_batch_size: int = 0
    half_maps: bool = False
    cache_gb: float = 0.0
    head_first: bool = False
    tune_stages: int = 0

    edition: int = 0  # of the default recipe
    defaulted: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The settings and options that the default recipe gave. They are no part of a stored run."""

    min_count: int = 0
    closed_form: bool = False

    reduced_decoding: bool = False
    half_scoring: bool = False
    onnx: bool = False
    int8: bool = False
    stable_split: bool = False

    def __post_init__(self) -> None:
        for key, kind in _SETTINGS.items():
            _check(key, getattr(self, key), kind)
            object.__setattr__(self, key, plain(getattr(self, key)))
        known = losses.loss_options(self.loss)
        if not isinstance(self.loss_options, Mapping):
            raise TypeError(f"loss_options must be a dict, got {type(self.loss_options).__name__}")
        if unknown := [key for key in self.loss_options if key not in known]:
            raise ValueError(
                f"the loss {self.loss} has no option {unknown[0]!r}; "
                f"its options are {', '.join(known) or 'none'}"
            )

    def as_dict(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        del settings["defaulted"]
        for newer in _NEWER:
            if not settings[newer]:  # so that a release without this field can resume the run
                del settings[newer]
        return settings

    def loss_settings(self) -> dict[str, Any]:
        """The value of each option of the loss."""
        defaults = losses.loss_options(self.loss)
        fields = {key: getattr(self, key) for key in _LOSS_FIELDS if key in defaults}
        changed = {key: value for key, value in fields.items() if value != getattr(Recipe, key)}
        return defaults | changed | dict(self.loss_options)


_SETTINGS = {
    key: kind
    for key, kind in get_type_hints(Recipe).items()
    if key not in ("name", "options", "loss_options", "defaulted")
}
_NEWER = (
    "loss_options",
    "max_batch_size",
    "half_maps",
    "cache_gb",
    "head_first",
    "tune_stages",
    "edition",
    "min_count",
    "closed_form",
    "reduced_decoding",
    "half_scoring",
    "onnx",
    "int8",
    "stable_split",
)
_LOSS_FIELDS = ("gamma_pos", "gamma_neg", "clip", "beta", "gamma")
_LOSSES_WITH_FIELDS = ("asymmetric", "cost_sensitive")
_POSITIVE = {"lr", "epochs", "batch_size", "accumulate", "image_size", "step_epochs", "step_factor"}
_BELOW = {"seed": 2**32} | dict.fromkeys(
    ("val_fraction", "test_fraction", "clip", "momentum", "ema", "warmup"), 1
)


def _check(key: str, value: Any, kind: Any) -> None:
    if get_origin(kind) is Literal:
        check_choice(key, value, get_args(kind))
    elif kind is bool:
        check_flag(key, value)
    elif kind is str:
        check_text(key, value)
    elif value is not None or kind in (int, float):
        check_amount(key, value, _BELOW.get(key, math.inf), zero_ok=key not in _POSITIVE)
        if kind is not float:
            check_count(key, value)


def load_recipe(source: str | os.PathLike[str] = "default", /, **settings: Any) -> Recipe:
    """The recipe ``"default"``, ``"paper"`` or that of a TOML file, with ``settings`` on top.

    A key is a field of ``Recipe`` or an option of the model or the loss. A file builds on the
    default recipe, or on the one that its ``base`` names.
    """
    name = os.fspath(source)
    own = {"base": name} if name in BUILT_IN else _read_file(Path(name))
    base = own.pop("base", "default")
    if base not in BUILT_IN:
        raise ValueError(f"{name}: base must be one of {', '.join(BUILT_IN)}, not {base!r}")
    chosen = own | settings
    model = chosen.get("model", Recipe.model)
    if model not in list_models():
        raise ValueError(f"unknown model {model!r}; the models are {', '.join(list_models())}")

    values = _paper(model) if base == "paper" else default_values(model, chosen)
    defaulted = {} if base == "paper" else {k: v for k, v in values.items() if k not in chosen}
    loss = chosen.get("loss", values.get("loss", Recipe.loss))
    for_loss = _loss_options(loss, model, chosen)
    for layer in (own, settings):
        if "epochs" in layer:  # a number of epochs that was asked for is exact
            values.pop("min_steps", None)
        if layer.keys() & {"batch_size", "lr"}:  # so are a batch size and a rate
            values.pop("max_batch_size", None)
        values |= {key: value for key, value in layer.items() if key in chosen}
    options = {key: values.pop(key) for key in list(values) if key not in _SETTINGS}
    for key in options:
        if key not in model_options(model):
            raise ValueError(
                f"unknown setting {key!r}. Options of {model}: {', '.join(model_options(model))}. "
                f"Options of the loss {loss}: {', '.join(losses.loss_options(loss)) or 'none'}. "
                f"Training settings: {', '.join(_SETTINGS)}."
            )
    return Recipe(name=name, options=options, loss_options=for_loss, defaulted=defaulted, **values)


def is_default(recipe: Recipe, key: str) -> bool:
    """Whether the default recipe gave this setting, and nothing has changed it since."""
    return key in recipe.defaulted and getattr(recipe, key) == recipe.defaulted[key]


def for_built_model(recipe: Recipe, backbone: str | None, model: str = "") -> Recipe:
    """``recipe``, with the defaults of the ``backbone`` that takes the place of its own.

    None stands for a module that is a whole network. A ``model`` takes the place of the recipe's.
    """
    if not recipe.defaulted or recipe.model not in list_models():
        return recipe
    way = {"freeze_backbone": recipe.freeze_backbone, "pretrained": recipe.pretrained}
    named, given = (
        default_values(head, way | {"backbone": name})
        for head, name in ((recipe.model, recipe.backbone), (model or recipe.model, backbone))
    )
    if backbone is None:  # fine-tuning's low rate is for a head that has been fitted
        given["lr"] = _built_in("default.toml")["all"]["lr"]
    changed = {
        key: given.get(key, getattr(Recipe, key))
        for key in _SETTINGS
        if is_default(recipe, key) and named.get(key) != given.get(key)
    }
    return dataclasses.replace(recipe, defaulted={**recipe.defaulted, **changed}, **changed)


def _loss_options(loss: str, model: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """The recipe's ``loss_options``. Whatever goes into them is taken out of ``chosen``."""
    options = {} if loss in _LOSSES_WITH_FIELDS else losses.loss_options(loss)
    table = chosen.pop("loss_options", {})
    if not isinstance(table, Mapping):
        raise TypeError(f"loss_options must be a dict, got {type(table).__name__}")
    for key in [key for key in options if key in chosen and key not in table]:
        if key in model_options(model) or (key in _SETTINGS and key not in _LOSS_FIELDS):
            raise ValueError(
                f"{key} is both a setting of this run and an option of the loss {loss}: give the "
                f"loss's value as loss_options={{{key!r}: ...}}, and {key} then means the other"
            )
        options[key] = chosen.pop(key)
    return options | dict(table)


def _built_in(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files(__package__) / "recipes" / name).read_text("utf-8"))


def _paper(model: str) -> dict[str, Any]:
    papers = _built_in("paper.toml")
    if model not in papers:
        raise ValueError(f"{model} has no paper recipe; these have: {', '.join(papers)}")
    return papers[model]


def default_values(
    model: str, chosen: Mapping[str, Any], cases: Sequence[str] = ()
) -> dict[str, Any]:
    """The values for all runs, then for this way of training, this model and this backbone.

    The tables of each of the ``cases`` follow, in the same order.
    """
    tables = _built_in("default.toml")

    def of(table: dict[str, Any], way: str = "") -> dict[str, Any]:
        return {k: v for k, v in table.items() if not isinstance(v, dict)} | table.get(way, {})

    if chosen.get("freeze_backbone"):
        way = "frozen"
    else:
        pretrained = {**of(tables["model"].get(model, {})), **chosen}.get("pretrained", True)
        way = "fine_tune" if pretrained else "scratch"
    values: dict[str, Any] = {}
    known = _SETTINGS | model_options(model)
    for layer in [tables, *(tables[case] for case in cases)]:
        values |= layer.get("all", {}) | layer.get(way, {}) | of(layer["model"].get(model, {}), way)
        for pattern, table in layer.get("backbone", {}).items():
            if fnmatchcase(str(chosen.get("backbone", values["backbone"])), pattern):
                values |= {key: value for key, value in of(table, way).items() if key in known}
    return values


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"unknown recipe {str(path)!r}: give {', '.join(BUILT_IN)} or a TOML file")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML recipe: {error}") from error
