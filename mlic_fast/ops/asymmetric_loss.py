"""The asymmetric loss, with its gradient computed in the same pass."""

from typing import Any

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._checks import check_tensor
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
    reduction: str = "batchmean",
    detach_focus: bool = False,
) -> Tensor:
    """The asymmetric loss of Ridnik et al. (2021), in float32.

    With p = sigmoid(x) and q = max(p - clip, 0), an element costs
    ``weight[c] * (-y * (1 - p)**gamma_pos * log(p) - (1 - y) * q**gamma_neg * log(1 - q))``.

    Args:
        logits: [..., C].
        targets: the same shape; float, integer or bool; in [0, 1], or ``UNKNOWN`` to skip one.
        gamma_pos, gamma_neg: how much easy positives and negatives are played down; at least 0.
        clip: the probability below which a negative costs nothing, in [0, 1).
        weight: [C], a constant factor per label.
        reduction: ``none``, ``sum``, ``mean`` over known elements, or ``batchmean`` over rows.
        detach_focus: treat the two powers as constants in the gradient.
    """
    check_tensors(logits, targets, weight)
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
    options = (float(gamma_pos), float(gamma_neg), float(clip), detach_focus, reduction)
    return _forward.forward(logits, targets, weight, *options, with_grad, backend)


def _inputs(logits: Tensor, targets: Tensor, weight: Tensor | None, options: Any) -> Any:
    """The fields of ``Loss`` up to ``scale``."""
    if targets.dtype not in TARGET_DTYPES and targets.dtype != logits.dtype:
        targets = targets.float()
    labels = logits.shape[-1]
    rows = logits.numel() // labels
    scale = 1 / rows if options[4] == "batchmean" else 1.0
    weight = None if weight is None else weight.float()
    return logits, targets, weight, rows, labels, *options[:4], scale


def _check(logits: Tensor, targets: Tensor, weight: Tensor | None, *options: Any) -> None:
    gamma_pos, gamma_neg, clip, detach_focus, reduction = options[:5]
    check_tensors(logits, targets, weight)
    check_options(gamma_pos, gamma_neg, clip, reduction, detach_focus)


def _plan(logits: Tensor, targets: Tensor, weight: Tensor | None, *options: Any) -> Plan:
    reduction, with_grad, _ = options[4:]
    inputs = _inputs(logits, targets, weight, options)
    if reduction == "none":
        elements = logits.new_empty(logits.shape, dtype=torch.float32)
        return (elements, None, None), Loss(*inputs)._replace(elements=elements)
    total, mean = logits.new_empty((), dtype=torch.float32), reduction == "mean"
    pending = total.new_empty(()) if mean else None
    grad = logits.new_empty(*logits.shape) if with_grad else None
    unused = None, 0, None  # upstream, its step, and elements
    return (total, pending, grad), Loss._make((*inputs, mean, *unused, total, pending, grad))


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: Outputs) -> None:
    ctx.save_for_backward(*arguments[:3], *outputs[1:])
    ctx.options, ctx.backend = arguments[3:-2], arguments[-1]


def _differentiate(ctx: Any, upstream: Tensor) -> Outputs:
    logits, targets, weight, pending, grad = ctx.saved_tensors
    recompute = grad is None or torch.is_grad_enabled()
    if (
        not recompute
        and is_direct((upstream, pending, grad))
        and not torch._C._autograd._get_current_graph_task_keep_graph()
    ):  # nothing will read the saved gradient again, so it becomes the result
        # On the CPU, to see that the factor is 1 costs less than a call that does nothing.
        if ctx.backend != "cpu" or pending is not None or upstream.item() != 1:
            call = Rescale(grad, upstream, pending, grad.numel())
            BACKENDS[ctx.backend].launch(call, grad.device)
        return (grad,)
    if pending is not None:
        upstream = upstream * pending
    if recompute:
        return _backward.backward(logits, targets, weight, upstream, *ctx.options, ctx.backend)
    return (grad * upstream,)


def _check_backward(
    logits: Tensor, targets: Tensor, weight: Tensor | None, upstream: Tensor, *options: Any
) -> None:
    _check(logits, targets, weight, *options)
    shape = logits.shape if options[4] == "none" else ()
    check_tensor("upstream", upstream, (torch.float32,), shape, logits.device)


def _plan_backward(
    logits: Tensor, targets: Tensor, weight: Tensor | None, upstream: Tensor, *options: Any
) -> Plan:
    grad = logits.new_empty(*logits.shape)
    call = Loss(*_inputs(logits, targets, weight, options))
    return (grad,), call._replace(
        upstream=upstream, upstream_step=int(options[4] == "none"), grad=grad
    )


_TENSORS = "Tensor logits, Tensor targets, Tensor? weight"
_OPTIONS = "float gamma_pos, float gamma_neg, float clip, bool detach_focus, str reduction"
_forward = Operator(
    f"asymmetric_loss({_TENSORS}, {_OPTIONS}, bool with_grad, str backend)"
    " -> (Tensor loss, Tensor pending, Tensor grad)",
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
