"""Device functions that the kernels share. All arithmetic between them is in float32."""

import triton
import triton.language as tl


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
