"""What the ops over a graph's rows and columns share."""

import torch
from torch import Tensor, distributed

from mlic_fast._checks import check_tensor
from mlic_fast.graph import Csr


def check_csr(csr: Csr, nodes: int, edges: int, device: torch.device) -> None:
    shapes = ((nodes + 1,), (edges,), (edges,), (csr.segments.numel() // 2, 2))
    for name, part, shape in zip(Csr._fields, csr, shapes, strict=True):
        check_tensor(f"the graph's {name}", part, (torch.int64,), shape, device)


def for_backward(*parts: Tensor) -> tuple[Tensor, ...]:
    """A graph's tensors as autograd can save them.

    It notices an edit to what it saves. DDP rewrites buffers before every forward pass, and a
    tensor of inference mode cannot be saved, so there the backward pass gets a copy.
    """
    if parts[0].is_inference() or (distributed.is_available() and distributed.is_initialized()):
        return tuple(part.clone() for part in parts)
    return parts
