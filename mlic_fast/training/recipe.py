"""Every setting of a training run, and the values that each may take."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from mlic_fast.training import losses

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(gt=0)]

LOSS_FIELDS = ("gamma_pos", "gamma_neg", "clip", "beta", "gamma")
"""The options of the losses ``asymmetric`` and ``cost_sensitive``, which are settings."""


@dataclass(frozen=True)
class Choices:
    """What the user asked for: ``values``, on top of the built-in recipe ``base`` if any."""

    name: str
    base: str | None
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """The settings of one run. ``docs/training.md`` explains each; ``load_recipe`` makes one.

    The values here are neutral ones, for what a recipe file leaves unsaid. The tuned defaults
    are in ``recipes/default.toml``. A recipe that you build or copy yourself takes none of those.
    """

    name: str = "custom"

    model: str = "linear"
    options: Mapping[str, Any] = field(default_factory=dict)
    backbone: str = ""  # the model's own
    pretrained: bool = True
    freeze_backbone: bool = False
    head_first: bool = False
    backbone_first: bool = False
    tune_stages: Count = 0
    closed_form: bool = False
    use_names: bool = False

    image_size: Size | None = None
    reduced_decoding: bool = False
    augment: Literal["none", "flip", "crop_flip", "randaugment", "affine_noise"] = "none"
    balance: bool = False
    min_count: Count = 0
    val_fraction: Share = 0.2
    test_fraction: Share = 0.0
    folds: Count = 0

    half_maps: bool = False
    cache_gb: Amount = 0.0
    onnx: bool = False
    int8: bool = False
    fused: bool = False

    loss: str = "bce"
    loss_options: Mapping[str, Any] = field(default_factory=dict)
    gamma_pos: Amount = 0.0
    gamma_neg: Amount = 4.0
    clip: Share = 0.05
    beta: Amount = 0.5
    gamma: Amount = 2.0

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: Rate = 1e-3
    backbone_lr_scale: Amount = 1.0
    bias_lr_scale: Amount = 1.0
    momentum: Share = 0.9
    weight_decay: Amount = 0.0
    clip_norm: Amount = 0.0
    ema: Share = 0.0

    schedule: Literal["constant", "cosine", "step", "one_cycle", "time_decay"] = "constant"
    warmup: Share = 0.0
    step_epochs: Size = 40
    step_factor: Rate = 0.1

    epochs: Size = 10
    min_steps: Count = 0
    patience: Count = 0
    batch_size: Size = 32
    max_batch_size: Count = 0
    accumulate: Size = 1
    mixed_precision: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    # Set by `load_recipe`. It is no argument, so that a changed copy never has stale ones.
    _choices: Choices | None = field(default=None, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for key in _CHECKS:
            object.__setattr__(self, key, checked(key, getattr(self, key)))
        if self.folds == 1:
            raise ValueError("folds must be 2 or more, or 0 for none, got 1")
        known = losses.loss_options(self.loss)
        if unknown := [key for key in self.loss_options if key not in known]:
            raise ValueError(
                f"the loss {self.loss} has no option {unknown[0]!r}; "
                f"its options are {', '.join(known) or 'none'}"
            )

    def as_dict(self) -> dict[str, Any]:
        """The keywords that build this recipe again."""
        return {key: value for key, value in dataclasses.asdict(self).items() if key in _CHECKS}

    def loss_settings(self) -> dict[str, Any]:
        """The value of each option of the loss."""
        defaults = losses.loss_options(self.loss)
        fields = {key: getattr(self, key) for key in LOSS_FIELDS if key in defaults}
        changed = {key: value for key, value in fields.items() if value != getattr(Recipe, key)}
        return defaults | changed | dict(self.loss_options)


_CHECKS: dict[str, TypeAdapter[Any]] = {
    key: TypeAdapter(kind)
    for key, kind in get_type_hints(Recipe, include_extras=True).items()
    if not key.startswith("_")
}
SETTINGS = [key for key in _CHECKS if key not in ("name", "options", "loss_options")]


def checked(key: str, value: Any) -> Any:
    """A setting's value as a plain Python one. Raises TypeError or ValueError, which name it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        return _CHECKS[key].validate_python(value, strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        kind = TypeError if fault["type"].endswith("_type") else ValueError
        raise kind(f"{fault['msg'].replace('Input', key, 1)}, got {value!r}") from None
