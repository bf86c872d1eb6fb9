"""Argument checks whose errors name the argument."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
REALS = (*FLOATS, *INTEGERS, torch.bool)
_NUMBERS = (float, int, torch.SymFloat, Real)


def check_tensor(
    name: str,
    value: object,
    dtypes: Collection[torch.dtype] = FLOATS,
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
    *,
    constant: bool = False,
    sparse_ok: bool = False,
) -> None:
    """Refuse all but a tensor of these properties. A ``constant`` takes no gradient."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or not (sparse_ok or value.layout == torch.strided):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if value.dtype not in dtypes:
        allowed = " or ".join([str(dtype).removeprefix("torch.") for dtype in dtypes])
        raise TypeError(f"{name} must have dtype {allowed}, got {value.dtype}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other inputs are on {device}")
    if constant and value.requires_grad:
        raise ValueError(f"{name} requires a gradient, but is a constant here: detach it")


def check_number(
    name: str, value: float, low: float, high: float, *, high_included: bool = False
) -> None:
    """Refuse all but a real number in [low, high), or in [low, high]. NaN is in neither."""
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (low <= value < high or (high_included and value == high)):
        bracket = "]" if high_included else ")"
        raise ValueError(f"{name} must be in [{low:g}, {high:g}{bracket}, got {value}")


def check_amount(name: str, value: float, below: float = math.inf, *, zero_ok: bool = True) -> None:
    """Refuse all but a number in [0, below), as a setting is: true and false are not numbers."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value}")
    check_number(name, value, 0, below)
    if value == 0 and not zero_ok:
        raise ValueError(f"{name} must be above 0, got {value}")


def check_count(name: str, value: int, low: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_features(name: str, value: Tensor, features: int, *, min_dims: int = 1) -> None:
    """Refuse all but a layer's input whose last dimension is ``features``."""
    check_tensor(name, value)
    if value.dim() < min_dims or value.shape[-1] != features:
        expected = f"[..., {'N, ' * (min_dims - 1)}{features}]"
        raise ValueError(f"{name} must have shape {expected}, got {list(value.shape)}")
