"""The asymmetric loss, with its gradient computed in the same pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._checks import check_tensor
from mlic_fast._torch import backward_keeps_graph
from mlic_fast.kernels import BACKENDS, REFERENCE, choose
from mlic_fast.kernels.contracts import TARGET_DTYPES, Loss, Rescale
from mlic_fast.ops._operator import Operator, Outputs, Plan, is_direct
from mlic_fast.reference.asymmetric_loss import check_options, check_tensors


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
    """The asymmetric loss of Ridnik et al. (2021), in float32.

    With p = sigmoid(x) and q = max(p - clip, 0), an element costs ``weight[c]`` times
    ``-pos_weight[c] * y * (1 - p)**gamma_pos * log(p) - (1 - y) * q**gamma_neg * log(1 - q)``.

    Args:
        logits: [..., C].
        targets: the same shape; float, integer or bool; in [0, 1], or ``UNKNOWN`` to skip one.
        gamma_pos, gamma_neg: how much easy positives and negatives are played down; at least 0.
        clip: the probability below which a negative costs nothing, in [0, 1).
        weight: [C], a constant factor per label.
        pos_weight: [C], a constant factor on each label's positives alone.
        reduction: ``none``, ``sum``, ``mean`` over known elements, or ``batchmean`` over rows.
        detach_focus: treat the two powers as constants in the gradient.
    """
    check_tensors(logits, targets, weight, pos_weight)
    check_options(gamma_pos, gamma_neg, clip, reduction, detach_focus)
    backend = choose("asymmetric_loss", logits, logits.numel())
    if backend == REFERENCE:
        return reference.asymmetric_loss(
            logits,
            targets,
            gamma_pos=gamma_pos,
            gamma_neg=gamma_neg,
            clip=clip,
            weight=weight,
            pos_weight=pos_weight,
            reduction=reduction,
            detach_focus=detach_focus,
        )
    # float16 would lose small gradients before a loss scaler's factor arrives, so it recomputes.
    with_grad = (
        logits.requires_grad
        and torch.is_grad_enabled()
        and reduction != "none"
        and logits.dtype != torch.float16
    )
    options = float(gamma_pos), float(gamma_neg), float(clip), detach_focus, reduction
    return _forward.forward(logits, targets, weight, pos_weight, *options, with_grad, backend)


class _Options(NamedTuple):
    gamma_pos: float
    gamma_neg: float
    clip: float
    detach_focus: bool
    reduction: str


def _call(
    logits: Tensor,
    targets: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    options: _Options,
    **rest: Any,
) -> Loss:
    if targets.dtype not in TARGET_DTYPES and targets.dtype != logits.dtype:
        targets = targets.float()
    labels = logits.shape[-1]
    rows = logits.numel() // labels
    gamma_pos, gamma_neg, clip, detach_focus, reduction = options
    scale = 1 / rows if reduction == "batchmean" else 1.0
    return Loss(
        logits,
        targets,
        None if weight is None else weight.float(),
        None if pos_weight is None else pos_weight.float(),
        rows,
        labels,
        gamma_pos,
        gamma_neg,
        clip,
        detach_focus,
        scale,
        **rest,
    )


def _check(*arguments: Any) -> None:
    logits, targets, weight, pos_weight, *options, _with_grad, _backend = arguments
    check_tensors(logits, targets, weight, pos_weight)
    check_options(**_Options._make(options)._asdict())


def _plan(*arguments: Any) -> Plan:
    logits, targets, weight, pos_weight, *given, with_grad, _backend = arguments
    options = _Options._make(given)
    if options.reduction == "none":
        elements = logits.new_empty(logits.shape, dtype=torch.float32)
        return (elements, None, None), _call(
            logits, targets, weight, pos_weight, options, elements=elements
        )
    total, mean = logits.new_empty((), dtype=torch.float32), options.reduction == "mean"
    factor = total.new_empty(()) if mean else None
    grad = logits.new_empty(*logits.shape) if with_grad else None
    call = _call(
        logits,
        targets,
        weight,
        pos_weight,
        options,
        mean=mean,
        total=total,
        mean_factor=factor,
        grad=grad,
    )
    return (total, factor, grad), call


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: Outputs) -> None:
    logits, targets, weight, pos_weight, *ctx.options, _with_grad, ctx.backend = arguments
    _loss, mean_factor, grad = outputs
    ctx.save_for_backward(logits, targets, weight, pos_weight, mean_factor, grad)


def _differentiate(ctx: Any, upstream: Tensor) -> Outputs:
    logits, targets, weight, pos_weight, mean_factor, grad = ctx.saved_tensors
    recompute = grad is None or torch.is_grad_enabled()
    if not recompute and is_direct((upstream, mean_factor, grad)) and not backward_keeps_graph():
        # Nothing will read the saved gradient again, so it is scaled in place and returned. On
        # the CPU, to see that the factor is 1 costs less than a call that does nothing.
        if ctx.backend != "cpu" or mean_factor is not None or upstream.item() != 1:
            call = Rescale(grad, upstream, mean_factor, grad.numel())
            BACKENDS[ctx.backend].launch(call, grad.device)
        return (grad,)
    if mean_factor is not None:
        upstream = upstream * mean_factor
    if recompute:
        return _backward.backward(
            logits, targets, weight, pos_weight, upstream, *ctx.options, ctx.backend
        )
    return (grad * upstream,)


def _check_backward(*arguments: Any) -> None:
    logits, targets, weight, pos_weight, upstream, *options, backend = arguments
    _check(logits, targets, weight, pos_weight, *options, False, backend)
    shape = logits.shape if _Options._make(options).reduction == "none" else ()
    check_tensor("upstream", upstream, (torch.float32,), shape, logits.device)


def _plan_backward(*arguments: Any) -> Plan:
    logits, targets, weight, pos_weight, upstream, *given, _backend = arguments
    options, grad = _Options._make(given), logits.new_empty(*logits.shape)
    step = int(options.reduction == "none")
    call = _call(
        logits,
        targets,
        weight,
        pos_weight,
        options,
        upstream=upstream,
        upstream_step=step,
        grad=grad,
    )
    return (grad,), call


_TENSORS = "Tensor logits, Tensor targets, Tensor? weight, Tensor? pos_weight"
_OPTIONS = "float gamma_pos, float gamma_neg, float clip, bool detach_focus, str reduction"
_forward = Operator(
    f"asymmetric_loss({_TENSORS}, {_OPTIONS}, bool with_grad, str backend)"
    " -> (Tensor loss, Tensor mean_factor, Tensor grad)",
    check=_check,
    plan=_plan,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    f"asymmetric_loss_backward({_TENSORS}, Tensor upstream, {_OPTIONS}, str backend) -> Tensor",
    check=_check_backward,
    plan=_plan_backward,
)
