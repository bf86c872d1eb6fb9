"""The asymmetric loss, with its gradient computed in the same pass."""

from typing import Any

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._checks import check_tensor
from mlic_fast.kernels import BACKENDS, REFERENCE, choose
from mlic_fast.kernels.contracts import TARGET_DTYPES, Loss, Rescale
from mlic_fast.ops._operator import Operator, Outputs, empty_like, if_wanted, is_direct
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


def _call(
    logits: Tensor, targets: Tensor, weight: Tensor | None, options: Any, **rest: Any
) -> Loss:
    *shaping, reduction = options
    if targets.dtype not in TARGET_DTYPES and targets.dtype != logits.dtype:
        targets = targets.float()
    labels = logits.shape[-1]
    rows = logits.numel() // labels
    return Loss(  # type: ignore[misc]
        logits,
        targets,
        None if weight is None else weight.float(),
        rows,
        labels,
        *shaping,
        scale=1 / rows if reduction == "batchmean" else 1.0,
        **rest,
    )


def _check(logits: Tensor, targets: Tensor, weight: Tensor | None, *options: Any) -> None:
    gamma_pos, gamma_neg, clip, detach_focus, reduction = options[:5]
    check_tensors(logits, targets, weight)
    check_options(gamma_pos, gamma_neg, clip, reduction, detach_focus)


def _allocate(logits: Tensor, *arguments: Any) -> Outputs:
    reduction, with_grad, _ = arguments[-3:]
    reduced = reduction != "none"
    loss = logits.new_empty(() if reduced else logits.shape, dtype=torch.float32)
    return loss, loss.new_empty(() if reduced else 0), empty_like(logits, with_grad and reduced)


def _fill(outputs: Outputs, logits: Tensor, targets: Tensor, weight: Any, *arguments: Any) -> None:
    loss, pending, grad = outputs
    *options, _, backend = arguments
    if options[-1] == "none":
        call = _call(logits, targets, weight, options, elements=loss)
    else:
        call = _call(
            *(logits, targets, weight, options),
            mean=options[-1] == "mean",
            total=loss,
            pending=pending,
            grad=if_wanted(grad),
        )
    BACKENDS[backend].launch(call, logits.device)


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: Outputs) -> None:
    ctx.save_for_backward(*arguments[:3], *outputs[1:])
    ctx.options, ctx.backend = arguments[3:-2], arguments[-1]


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor]:
    logits, targets, weight, pending, grad = ctx.saved_tensors
    if grad.numel() == 0 or torch.is_grad_enabled():
        if ctx.options[-1] == "mean":
            upstream = upstream * pending
        return (
            _backward.backward(logits, targets, weight, upstream, *ctx.options, ctx.backend)[0],
        )
    if (
        not is_direct(upstream, pending, grad)
        or torch._C._autograd._get_current_graph_task_keep_graph()
    ):
        return (grad * (upstream * pending),)
    # Nothing will read the saved gradient again, so it becomes the result.
    BACKENDS[ctx.backend].launch(Rescale(grad, upstream, pending, grad.numel()), grad.device)
    return (grad,)


def _check_backward(
    logits: Tensor, targets: Tensor, weight: Tensor | None, upstream: Tensor, *options: Any
) -> None:
    _check(logits, targets, weight, *options)
    shape = logits.shape if options[-2] == "none" else ()
    check_tensor("upstream", upstream, (torch.float32,), shape, logits.device)


def _fill_backward(
    outputs: Outputs, logits: Tensor, targets: Tensor, weight: Any, upstream: Tensor, *rest: Any
) -> None:
    *options, backend = rest
    call = _call(
        *(logits, targets, weight, options),
        upstream=upstream,
        upstream_step=int(options[-1] == "none"),
        grad=outputs[0],
    )
    BACKENDS[backend].launch(call, logits.device)


_TENSORS = "Tensor logits, Tensor targets, Tensor? weight"
_OPTIONS = "float gamma_pos, float gamma_neg, float clip, bool detach_focus, str reduction"
_forward = Operator(
    f"asymmetric_loss({_TENSORS}, {_OPTIONS}, bool with_grad, str backend)"
    " -> (Tensor loss, Tensor pending, Tensor grad)",
    check=_check,
    allocate=_allocate,
    fill=_fill,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    f"asymmetric_loss_backward({_TENSORS}, Tensor upstream, {_OPTIONS}, str backend) -> Tensor",
    check=_check_backward,
    allocate=lambda logits, *_: (empty_like(logits),),
    fill=_fill_backward,
)
