"""Device functions that the kernels share. All arithmetic between them is in float32."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from mlic_fast.kernels.triton.launch import INTERPRETED

HAS_LIBDEVICE = tl.constexpr(not INTERPRETED)


@triton.jit
def present(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """What was loaded, as float32. int16 holds the bits of a bfloat16."""
    if stored.dtype == tl.int16:
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def narrow(value: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """float32, rounded to the nearest of what ``pointer`` holds."""
    if pointer.dtype.element_ty == tl.int16:
        stored = (round_bits(value, 16) >> 16).to(tl.int16)
    else:
        stored = value.to(pointer.dtype.element_ty)
    return stored


@triton.jit
def round_bits(value: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """The bits of a float32, rounded to nearest even so that the last ``DROPPED`` are 0."""
    bits = tl.where(value == value, value.to(tl.int32, bitcast=True), 0x7FC00000)
    return (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) & -(1 << DROPPED)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """As a card computes ``tl.exp``, so that the interpreter rounds the argument too."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def quick_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """``a / b`` to 2 ulp for b from 2⁻¹²⁶ to 2¹²⁶, in two instructions where ``/`` takes eight."""
    return libdevice.fast_dividef(a, b) if HAS_LIBDEVICE else a / b


@triton.jit
def flatten(matrix: tl.tensor) -> tl.tensor:
    return tl.reshape(matrix, (matrix.shape[0] * matrix.shape[1],))


@triton.jit
def peel(program: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``divmod`` of a program's number by one side of its grid: in int32, as the grid is."""
    program = program.to(tl.int32)
    count = tl.cast(count, tl.int32)
    return (program // count).to(tl.int64), (program % count).to(tl.int64)


@triton.jit
def count_inside(first: tl.tensor, size: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """How many of SPAN positions from ``first`` are below ``size``, so that masks are int32."""
    return tl.maximum(tl.minimum(size - first, SPAN), 0).to(tl.int32)


@triton.jit
def divide_span(
    first: tl.tensor, divisor: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """``divmod(first + arange(SPAN), divisor)`` in int64, with no 64-bit division per lane."""
    lane = tl.arange(0, SPAN)
    small = tl.minimum(divisor, SPAN).to(tl.int32)
    remainder = first % divisor + lane % small
    wraps = remainder >= divisor
    quotient = first // divisor + lane // small + wraps.to(tl.int64)
    return quotient, tl.where(wraps, remainder - divisor, remainder)
