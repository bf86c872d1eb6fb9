"""Every private name of torch that the package uses, each because no public one does the job.

``tests/test_torch_names.py`` checks what each does. Run it under the oldest and the newest torch.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_leaves

__all__ = ["BatchNorm", "GetAttrKey", "register_pytree_node", "tree_leaves"]

_F = TypeVar("_F", bound=Callable[..., object])

dispatch_modes = torch._C._len_torch_dispatch_stack
"""How many dispatch modes are watching this thread."""

in_function_transform = torch._C._are_functorch_transforms_active
"""Whether ``torch.func`` is transforming the caller."""

backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether the backward pass under way was called with ``retain_graph``."""


def in_trace_or_forward_mode() -> bool:
    """Whether ``torch.jit.trace`` or forward-mode differentiation is recording."""
    return torch._C._is_tracing() or forward_ad._current_level >= 0


def raw_stream(device_index: int) -> int:
    """The current stream's handle. Making a ``torch.cuda.Stream`` takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def check_csr(ptr: Tensor, index: Tensor, values: Tensor, shape: tuple[int, ...]) -> None:
    """Raise RuntimeError unless these arrays make a canonical CSR matrix."""
    torch._validate_sparse_csr_tensor_args(ptr, index, values, shape)


def forward_hooks(module: torch.nn.Module) -> list[int]:
    """The handles of the hooks that run around this module's forward pass."""
    return [*module._forward_pre_hooks, *module._forward_hooks]


def constant_when_compiled(function: _F) -> _F:
    """``torch.compiler.assume_constant_result``, without the seconds of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
