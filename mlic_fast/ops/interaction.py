"""Second-order interaction features, and a linear layer that never holds them."""

from typing import Any

from torch import Tensor

from mlic_fast import reference
from mlic_fast._checks import check_tensor
from mlic_fast.kernels import BACKENDS, REFERENCE, choose
from mlic_fast.kernels.contracts import (
    ExpandBackward,
    ExpandForward,
    Linear,
    LinearBackward,
    LinearForward,
)
from mlic_fast.ops._operator import Operator, Outputs, empty_like, if_wanted
from mlic_fast.reference.interaction import autocast, check_input, check_layer, expanded_width


def interaction_features(x: Tensor) -> Tensor:
    """[..., D] to [..., D + D(D+1)/2]: x, then x[i] * x[j] for i <= j, ordered by i and then j."""
    check_input(x)
    backend = choose("interaction_features", x, x.numel())
    if backend == REFERENCE:
        return reference.interaction_features(x)
    return _expand.forward(x, backend)


def interaction_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear(interaction_features(x), weight, bias)``, without ever holding the expansion.

    Args:
        x: [..., D].
        weight: [out_features, D + D(D+1)/2].
        bias: [out_features].
    """
    x, weight, bias = autocast(x, weight, bias)
    check_layer(x, weight, bias)
    rows = x.numel() // max(x.shape[-1], 1)
    backend = choose("interaction_linear", x, rows * weight.numel())
    if backend == REFERENCE:
        return reference.interaction_linear(x, weight, bias)
    return _linear.forward(x, weight, bias, backend)


def _sizes(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def _save(ctx: Any, arguments: tuple[Any, ...], _: Outputs) -> None:
    ctx.save_for_backward(*arguments[:-1][:2])  # x, and the layer's weight
    ctx.backend = arguments[-1]


def _expanded_shape(x: Tensor) -> tuple[int, ...]:
    return (*x.shape[:-1], expanded_width(x.shape[-1]))


def _fill_expand(outputs: Outputs, x: Tensor, backend: str) -> None:
    BACKENDS[backend].launch(ExpandForward(x, *_sizes(x), outputs[0]), x.device)


def _check_expand_backward(x: Tensor, grad_out: Tensor, _: str) -> None:
    check_input(x)
    check_tensor("grad_out", grad_out, (x.dtype,), _expanded_shape(x), x.device)


def _fill_expand_backward(outputs: Outputs, x: Tensor, grad_out: Tensor, backend: str) -> None:
    BACKENDS[backend].launch(ExpandBackward(x, *_sizes(x), grad_out, outputs[0]), x.device)


_expand = Operator(
    "interaction_features(Tensor x, str backend) -> Tensor",
    check=lambda x, _: check_input(x),
    allocate=lambda x, _: (x.new_empty(_expanded_shape(x)),),
    fill=_fill_expand,
    save=_save,
    backward=lambda ctx, grad: _expand_backward.backward(*ctx.saved_tensors, grad, ctx.backend),
)
_expand_backward: Operator = Operator(
    "interaction_features_backward(Tensor x, Tensor grad_out, str backend) -> Tensor",
    check=_check_expand_backward,
    allocate=lambda x, *_: (empty_like(x),),
    fill=_fill_expand_backward,
)


def _layer(x: Tensor, weight: Tensor) -> Linear:
    return Linear(x, weight, *_sizes(x), weight.shape[0])


def _check_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> None:
    check_layer(x, weight, bias)
    if weight.numel() == 0:
        raise ValueError("an empty weight runs only on the reference back end")


def _fill_linear(outputs: Outputs, x: Tensor, weight: Tensor, bias: Any, backend: str) -> None:
    BACKENDS[backend].launch(LinearForward(_layer(x, weight), bias, outputs[0]), x.device)


def _differentiate_linear(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    grads = _linear_backward.backward(*ctx.saved_tensors, grad_out, *wanted, ctx.backend)
    return tuple([grad if want else None for grad, want in zip(grads, wanted, strict=True)])


def _check_linear_backward(x: Tensor, weight: Tensor, grad_out: Tensor, *_: Any) -> None:
    _check_linear(x, weight, None)
    check_tensor("grad_out", grad_out, (x.dtype,), (*x.shape[:-1], weight.shape[0]), x.device)


def _allocate_linear_backward(x: Tensor, weight: Tensor, _: Tensor, *wanted: Any) -> Outputs:
    grad_bias = weight.new_empty(weight.shape[0] if wanted[2] else 0)
    return empty_like(x, wanted[0]), empty_like(weight, wanted[1]), grad_bias


def _fill_linear_backward(
    outputs: Outputs, x: Tensor, weight: Tensor, grad_out: Tensor, *rest: Any
) -> None:
    call = LinearBackward(_layer(x, weight), grad_out, *map(if_wanted, outputs))
    BACKENDS[rest[-1]].launch(call, x.device)


_linear = Operator(
    "interaction_linear(Tensor x, Tensor weight, Tensor? bias, str backend) -> Tensor",
    check=_check_linear,
    allocate=lambda x, weight, *_: (x.new_empty((*x.shape[:-1], weight.shape[0])),),
    fill=_fill_linear,
    save=_save,
    backward=_differentiate_linear,
)
_linear_backward = Operator(
    "interaction_linear_backward(Tensor x, Tensor weight, Tensor grad_out, "
    "bool with_x, bool with_weight, bool with_bias, str backend) -> (Tensor, Tensor, Tensor)",
    check=_check_linear_backward,
    allocate=_allocate_linear_backward,
    fill=_fill_linear_backward,
)
