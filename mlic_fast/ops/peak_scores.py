"""Each label's best score over the patches of an image, without the scores of all patches."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._autocast import autocast
from mlic_fast._checks import check_flag, check_tensor
from mlic_fast.kernels import REFERENCE, choose
from mlic_fast.kernels.contracts import Peak, PeakBackward, PeakForward
from mlic_fast.ops._operator import Operator, Outputs, Plan
from mlic_fast.reference.peak_scores import check_arguments


@overload
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: Literal[False] = False
) -> Tensor: ...
@overload
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: Literal[True]
) -> tuple[Tensor, Tensor]: ...
@overload
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: bool
) -> Tensor | tuple[Tensor, Tensor]: ...
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """``(features @ weight.T).max(dim=1)``, fused: [B, C] scores in the dtype of ``weight``.

    A tie goes to the first patch, which gets the whole gradient. A NaN score gives NaN.

    Args:
        features: [B, P, D], for P > 0 patches. They may be float16 or bfloat16 beside a float32
            ``weight``.
        weight: [C, D].
        return_indices: also returns the patch that won each score, as [B, C] int64.
    """
    features, weight = autocast("features", features), autocast("weight", weight)
    check_arguments(features, weight)
    check_flag("return_indices", return_indices)
    labels = weight.shape[0]
    backend = choose("peak_scores", weight, features.numel() * labels, labels)
    if backend == REFERENCE:
        return reference.peak_scores(features, weight, return_indices=return_indices)
    if return_indices:
        return _forward.forward_all(features, weight, backend)
    return _forward.forward(features, weight, backend)


def _inputs(features: Tensor, weight: Tensor) -> Peak:
    batch, patches, depth = features.shape
    return Peak(features, weight, batch, patches, depth, weight.shape[0])


def _check(features: Tensor, weight: Tensor, *_: Any) -> None:
    check_arguments(features, weight)
    if weight.numel() == 0:
        raise ValueError("an empty weight runs only on the reference back end")


def _plan(features: Tensor, weight: Tensor, _: str) -> Plan:
    inputs = _inputs(features, weight)
    out = weight.new_empty(inputs.batch, inputs.labels)
    indices = weight.new_empty(inputs.batch, inputs.labels, dtype=torch.int64)
    return (out, indices), PeakForward(inputs, out, indices)


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: Outputs) -> None:
    features, weight, ctx.backend = arguments
    ctx.save_for_backward(features, weight, outputs[1])


def _differentiate(ctx: Any, grad_out: Tensor) -> Outputs:
    return _backward.backward(*ctx.saved_tensors, grad_out, *ctx.needs_input_grad[:2], ctx.backend)


def _check_backward(
    features: Tensor, weight: Tensor, indices: Tensor, grad_out: Tensor, *_: Any
) -> None:
    _check(features, weight)
    shape = (features.shape[0], weight.shape[0])
    check_tensor("indices", indices, (torch.int64,), shape, weight.device)
    check_tensor("grad_out", grad_out, (weight.dtype,), shape, weight.device)


def _plan_backward(
    features: Tensor,
    weight: Tensor,
    indices: Tensor,
    grad_out: Tensor,
    with_features: bool,
    with_weight: bool,
    _: str,
) -> Plan:
    grads = (
        features.new_empty(*features.shape) if with_features else None,
        weight.new_empty(*weight.shape) if with_weight else None,
    )
    return grads, PeakBackward(_inputs(features, weight), indices, grad_out, *grads)


_forward = Operator(
    "peak_scores(Tensor features, Tensor weight, str backend) -> (Tensor, Tensor)",
    check=_check,
    plan=_plan,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    "peak_scores_backward(Tensor features, Tensor weight, Tensor indices, Tensor grad_out, "
    "bool with_features, bool with_weight, str backend) -> (Tensor, Tensor)",
    check=_check_backward,
    plan=_plan_backward,
)
