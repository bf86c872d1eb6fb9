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
    """The settings of one run. ``load_recipe`` makes one.

    The values here are neutral ones, for what a recipe file leaves unsaid. The tuned defaults
    are in ``recipes/default.toml``. A recipe that you build or copy yourself takes none of those.

    Attributes:
        model, backbone: The network. An empty backbone is the model's own.
        pretrained: Start from the backbone's published weights.
        freeze_backbone: Train only the head, on features that are extracted once.
        head_first: Fit the head on frozen features before the backbone is tuned. ``lr`` is that of
            the tuning alone, so without this, raise it and lower ``backbone_lr_scale``.
        backbone_first: First train the backbone under a linear classifier, for as many epochs
            again, as ML-M-GAT's paper does. It does nothing with a frozen backbone or ``--init``.
        tune_stages: Tune only this many last stages or blocks, where 0 is all. The others keep
            their batch statistics. The stages of your own backbone are its children with weights.
        closed_form: Solve for the head before the first step. A head with no linear classifier for
            each label gets only its biases, and features wider than 4,096 count as uncorrelated.
        use_names: Start from the labels' names, on SigLIP.
        image_size: The side of the square input. Unset, it is the size that the backbone was
            pretrained at, but the default recipe gives DINOv2 224.
        reduced_decoding: When scoring, decode a large JPEG at a half to an eighth of its size.
        augment: ``none``, ``flip``, ``crop_flip``, ``randaugment`` (with flips), or
            ``affine_noise`` (shift, rotation, brightness, contrast, noise and flip).
        balance: Repeat each image until its rarest label is about as frequent as the commonest.
        min_count: Leave out the labels that fewer images have, counted before any are held out.
        val_fraction, test_fraction: The shares to hold out. The test part is taken first.
        folds: The number of folds, or 0 for none.
        half_maps: Keep a frozen backbone's maps in float16, which moves a logit by about 0.001.
        cache_gb: The most gigabytes that they may take, where 0 is no limit. Past it the model's
            ``grid`` is halved, or a head that is only a start learns from a sample.
        onnx: On a CPU, extract a large set's frozen features on ONNX Runtime.
        int8: Extract them there in int8.
        fused: On a CPU, run a plain vision transformer on the fused int8 kernels.
        loss: ``bce`` or ``soft_margin`` (the mean over elements), ``summed_bce`` (the sum over an
            image's labels), ``asymmetric``, ``cost_sensitive``, ``missing_labels``, or one that you
            registered.
        loss_options: Options of the loss, for any that share a name with a setting or a model's
            option.
        gamma_pos, gamma_neg, clip: The options of ``asymmetric``.
        beta, gamma: The options of ``cost_sensitive``.
        optimizer: ``adamw``, which spares biases and norms from decay, ``adam`` or ``sgd``.
        lr, weight_decay: The optimiser's rate and decay.
        backbone_lr_scale: The backbone's rate over the head's.
        bias_lr_scale: The rate of biases and norms over that of the other weights.
        momentum: SGD's momentum, or Adam's first beta.
        clip_norm: The largest norm of the gradient, or 0 for no limit.
        ema: The decay per step of an average of the weights, or 0 for none. The average competes
            with the raw weights, and without a validation set it is kept.
        schedule: ``constant``, ``cosine``, ``one_cycle``, ``step``, or ``time_decay``, which is lr
            / (1 + step · lr / epochs).
        warmup: The share of all steps over which the rate rises.
        step_epochs, step_factor: With ``step``, the rate is multiplied by the factor every so many
            epochs.
        epochs, min_steps: A small set gets more epochs, up to 100, until it has had ``min_steps``
            steps. Giving ``epochs`` turns that off.
        patience: Stop after this many epochs without a better validation score. 0 never stops.
        batch_size, accumulate: The most images in a batch, and the most batches in a step.
        max_batch_size: On a GPU, a tuned run's batch doubles up to this for each process, while it
            keeps 2,000 steps and the card has 1 GiB for each image of 224 px. ``lr`` grows with it
            for SGD, and with its root for Adam, which are customary rules and not tuned ones.
            Giving ``batch_size`` or ``lr`` turns that off.
        mixed_precision: Train in bfloat16 where the hardware has it, and in float16 on older GPUs.
            A GPU also extracts frozen features in that type.
        seed: For the split, the folds, the first weights, the order, augmentation and dropout.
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
