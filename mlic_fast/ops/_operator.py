"""One description of a kernel call, which serves ``torch.library`` and a direct eager path.

A trip through the dispatcher and a Python autograd kernel costs more than the whole loss at 80
labels. So plain tensors in eager mode go straight to the kernel, and everything that needs to see
an op (the compiler, dispatch modes, tensor subclasses) gets the registered one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlic_fast._checks import check_choice, check_tensor
from mlic_fast.kernels import BACKENDS

Outputs = tuple[Tensor, ...]
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("mlic_fast", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)


class Operator:
    """``mlic_fast::<schema>``, whose tensors come first and whose last argument is the back end.

    Args:
        check: refuses bad arguments. The public functions make their own checks, so this guards
            only calls through ``torch.ops``.
        allocate: returns the outputs, uninitialised; one that is not wanted is empty. It is also
            the fake kernel.
        fill: takes the outputs and then the arguments, and launches the kernel.
        save, backward: as ``setup_context`` and ``backward`` of an autograd function. Only the
            first output is differentiable. Without them, this is a backward op.
    """

    def __init__(
        self,
        schema: str,
        *,
        check: Callable[..., None],
        allocate: Callable[..., Outputs],
        fill: Callable[..., None],
        save: Callable[[Any, tuple[Any, ...], Outputs], None] | None = None,
        backward: Callable[[Any, Tensor], tuple[Tensor | None, ...]] | None = None,
    ) -> None:
        name = schema.partition("(")[0]
        self.single = not schema.endswith(")")

        def run(*arguments: Any) -> Outputs:
            outputs = allocate(*arguments)
            fill(outputs, *arguments)
            return outputs

        def checked(*arguments: Any) -> Outputs | Tensor:
            check(*arguments)
            check_call(arguments[0], arguments[-1])
            check_tensor("the first argument", arguments[0], KERNEL_DTYPES)
            return self._as_in_schema(run(*_packed(arguments)))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if save is not None:
                outputs = (output,) if self.single else output
                ctx.mark_non_differentiable(*outputs[1:])
                ctx.set_materialize_grads(False)
                save(ctx, inputs, outputs)

        def differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
            if backward is None:
                raise RuntimeError(
                    f"the kernels of {name.removesuffix('_backward')} have no second derivative: "
                    "run the forward pass under mlic_fast.use_backend('reference')"
                )
            grads = () if grad is None else backward(ctx, grad)
            return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            outputs = run(*arguments)
            if save is not None:
                save(ctx, arguments, outputs)
            return outputs[0]

        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, checked, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.mlic_fast, name).default
        torch.library.register_fake(
            self.op, lambda *arguments: self._as_in_schema(allocate(*arguments)), lib=_library
        )
        torch.library.register_autograd(
            self.op, differentiate, setup_context=setup_context, lib=_library
        )
        self.run = run
        self.tensors = schema.partition("->")[0].count("Tensor")
        self.function: Any = type(
            name.title().replace("_", ""),
            (torch.autograd.Function,),
            {"forward": staticmethod(forward), "backward": staticmethod(differentiate)},
        )

    def _as_in_schema(self, outputs: Outputs) -> Outputs | Tensor:
        return outputs[0] if self.single else outputs

    def _direct(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The arguments for the eager path, or None if the call needs the dispatcher."""
        tensors = arguments[: self.tensors]
        if is_direct(*tensors):
            return arguments
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return None
        arguments = _packed(arguments)
        return arguments if is_direct(*arguments[: self.tensors]) else None

    def forward(self, *arguments: Any) -> Tensor:
        """The first output, with autograd attached."""
        direct = self._direct(arguments)
        if direct is None:
            return self.op(*arguments) if self.single else self.op(*arguments)[0]
        return self.function.apply(*direct) if torch.is_grad_enabled() else self.run(*direct)[0]

    def backward(self, *arguments: Any) -> Outputs:
        """All outputs. Under ``create_graph`` they raise when they are differentiated in turn."""
        direct = None if torch.is_grad_enabled() else self._direct(arguments)
        if direct is None:
            return (self.op(*arguments),) if self.single else self.op(*arguments)
        return self.run(*direct)


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether nothing watches the dispatcher, and each tensor's memory is its plain values."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    try:
        for x in tensors:
            if x is not None and not (
                type(x) in _PLAIN
                and x.is_contiguous()
                and not x.is_neg()
                and (x.data_ptr() or not x.numel())  # autograd's lazy zeros have no address
            ):
                return False
    except RuntimeError:  # a batched gradient has no storage
        return False
    return True


def _packed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([a.contiguous() if isinstance(a, Tensor) else a for a in arguments])


def check_call(first: Tensor, backend: str) -> None:
    """Refuse a call through ``torch.ops`` that ``kernels.choose`` would not have made."""
    check_choice("backend", backend, BACKENDS)
    reason = BACKENDS[backend].refusal(first.device)
    if reason is not None:
        raise ValueError(f"the {backend} back end cannot run: {reason}")
    if first.numel() == 0:
        raise ValueError("empty tensors run only on the reference back end")


def if_wanted(output: Tensor) -> Tensor | None:
    """None for the empty tensor that stands for an unwanted output in a schema."""
    return output if output.numel() else None


def empty_like(tensor: Tensor, wanted: bool = True) -> Tensor:
    if not wanted:
        return tensor.new_empty(0)
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
