"""Adding up partial results in a fixed order, where atomics would give other bits on each run."""

import triton.language as tl
from torch import Tensor

from mlic_fast.kernels.triton.launch import cdiv, kernel
from mlic_fast.kernels.triton.primitives import divide_span, narrow


@kernel()
def _add_parts(
    parts: tl.tensor,
    out: tl.tensor,
    size: tl.int64,
    count: tl.int64,
    width: tl.int64,
    scale: tl.float32,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * SPAN
    position = first + tl.arange(0, SPAN)
    group, column = divide_span(first, width, SPAN)
    parts += group * count * width + column
    total = tl.zeros((PARTS, SPAN), tl.float32)
    for start in range(0, count, PARTS):
        part = start + tl.arange(0, PARTS).to(tl.int64)[:, None]
        total += tl.load(parts[None, :] + part * width, (part < count) & (position < size), 0.0)
    tl.store(out + position, narrow(tl.sum(total, 0) * scale, out), position < size)


def add_parts(parts: Tensor, out: Tensor, scale: float = 1.0) -> None:
    """``out = parts.sum(-2) * scale``, from float32 to the dtype of ``out``."""
    count, width = parts.shape[-2:]
    deep, span = (64, 32) if count > 32 else (8, 256)
    size = out.numel()
    _add_parts.launch(
        cdiv(size, span), parts, out, size, count, width, scale, PARTS=deep, SPAN=span
    )
