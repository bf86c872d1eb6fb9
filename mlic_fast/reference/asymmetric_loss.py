"""The asymmetric loss (Ridnik et al., 2021), in log space."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._checks import REALS, check_choice, check_flag, check_number, check_tensor
from mlic_fast._labels import UNKNOWN
from mlic_fast._torch import in_function_transform

REDUCTIONS = ("none", "sum", "mean", "batchmean")
BAD_TARGET = f"targets must be in [0, 1], or UNKNOWN ({UNKNOWN})"
_MAX_FLOAT32 = torch.finfo(torch.float32).max


def check_options(
    gamma_pos: float, gamma_neg: float, clip: float, reduction: str, detach_focus: bool
) -> None:
    check_number("gamma_pos", gamma_pos, 0.0, _MAX_FLOAT32)
    check_number("gamma_neg", gamma_neg, 0.0, _MAX_FLOAT32)
    check_number("clip", clip, 0.0, 1.0)
    check_choice("reduction", reduction, REDUCTIONS)
    check_flag("detach_focus", detach_focus)


def check_tensors(
    logits: Tensor, targets: Tensor, weight: Tensor | None, pos_weight: Tensor | None
) -> None:
    check_tensor("logits", logits)
    shape, device = logits.shape, logits.device
    if not shape:
        raise ValueError("logits must have shape [..., C], got a scalar")
    check_tensor("targets", targets, REALS, shape, device, constant=True)
    for name, factors in (("weight", weight), ("pos_weight", pos_weight)):
        if factors is not None:
            check_tensor(name, factors, REALS, shape[-1:], device, constant=True)
            if _can_be_read(factors) and type(factors) is Tensor:
                check_weight(name, factors)


def check_weight(name: str, factors: Tensor) -> None:
    low, high = map(float, factors.aminmax()) if factors.numel() else (0.0, 0.0)
    if low < 0:
        raise ValueError(f"{name} must not be negative, which would reward a label's mistakes")
    if not high < math.inf:
        raise ValueError(f"{name} must be finite: was it divided by a label's count of 0?")


def _can_be_read(tensor: Tensor) -> bool:
    """Whether its values can be checked without waiting for a GPU, or breaking a trace."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not in_function_transform()


def asymmetric_loss(
    logits: Tensor,
    targets: Tensor,
    *,
    gamma_pos: float = 0.0,
    gamma_neg: float = 4.0,
    clip: float = 0.05,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "batchmean",
    detach_focus: bool = False,
) -> Tensor:
    """See :func:`mlic_fast.ops.asymmetric_loss`."""
    check_tensors(logits, targets, weight, pos_weight)
    check_options(gamma_pos, gamma_neg, clip, reduction, detach_focus)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    x, y = logits.to(dtype), targets.to(dtype)
    known = y != UNKNOWN
    invalid = known & ~((y >= 0) & (y <= 1))
    if _can_be_read(y) and invalid.any():
        raise ValueError(BAD_TARGET)

    # A positive is a negative of the opposite logit, with no clip.
    positive = y if pos_weight is None else y * pos_weight.to(dtype)
    loss = _term(torch.where(known, positive, 0), -x, gamma_pos, 0.0, detach_focus)
    loss = loss + _term(torch.where(known, 1 - y, 0), x, gamma_neg, clip, detach_focus)
    loss = loss * torch.where(invalid, math.nan, 1.0)
    if weight is not None:
        loss = loss * weight.to(dtype)

    if reduction == "none":
        return loss
    if reduction == "mean":
        return loss.sum() / known.sum().clamp(min=1)
    if reduction == "batchmean":
        return loss.sum() / max(math.prod(logits.shape[:-1]), 1)
    return loss.sum()


def _term(share: Tensor, z: Tensor, gamma: float, clip: float, detach_focus: bool) -> Tensor:
    """-share · q^gamma · log(1 - q), with q = max(sigmoid(z) - clip, 0)."""
    # Inputs are masked rather than results: 0 · inf in a masked branch would reach the gradient.
    z = torch.where(share == 0, 0, z)
    if clip == 0:
        cost = -F.logsigmoid(-z)
        log_q = F.logsigmoid(z.clamp(-1e4, 1e4))  # q is 0 or 1 out there, and cost may be inf
    else:
        clip = max(clip, torch.finfo(z.dtype).tiny)  # the gradient holds 1 / clip
        q = torch.sigmoid(z) - clip
        easy = q <= 0
        cost = torch.where(easy, 0, -torch.log(torch.sigmoid(-z) + clip))
        log_q = torch.log(torch.where(easy, 1, q))
    if gamma == 0:
        return share * cost
    focus = torch.exp(gamma * log_q)
    return share * cost * (focus.detach() if detach_focus else focus)
