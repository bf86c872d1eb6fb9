"""The asymmetric loss and its gradient in one pass over the logits."""

import torch
import triton
import triton.language as tl

from mlic_fast import _labels
from mlic_fast.kernels.contracts import Loss, Rescale
from mlic_fast.kernels.triton.launch import cdiv, kernel, or_null, scratch
from mlic_fast.kernels.triton.primitives import (
    count_inside,
    divide_span,
    exp,
    narrow,
    present,
    quick_divide,
    widen,
)

UNKNOWN = tl.constexpr(_labels.UNKNOWN)
TILE = tl.constexpr(1024)
SATURATED = tl.constexpr(80.0)  # past this logit, -log(1 - p) is the logit itself
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)

_ALONE = 4  # tiles that one program sums sooner than a second launch could start
_MAX_SUMS = 4096  # programs: several waves on an H100, and few enough for one to add up at once


@triton.jit
def _log(u: tl.tensor, excess: tl.tensor) -> tl.tensor:
    """log(u) for a positive normal u, given ``excess`` = u - 1 with the digits that u has lost."""
    bits = tl.abs(u).to(tl.int32, bitcast=True)  # lanes that are masked later may be negative
    exponent = (bits - 0x3F2AAAAB) & -0x800000  # leaves a mantissa in [2/3, 4/3)
    m = tl.where(tl.abs(excess) > 0.33, (bits - exponent).to(tl.float32, bitcast=True) - 1, excess)
    # A minimax fit of (log(1 + m) - m) / m² on [-1/3, 1/3]. The relative error is 3.3e-8.
    series = ((0.14026351 * m - 0.15388541) * m + 0.13995808) * m - 0.16415961
    series = (((series * m + 0.20011169) * m - 0.2500782) * m + 0.33333197) * m - 0.49999937
    return exponent.to(tl.float32) * (0.6931471805599453 / 2**23) + (series * m * m + m)


@triton.jit
def _side_cost(
    z: tl.tensor, gamma: tl.tensor, clip: tl.tensor, attached: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """-q^gamma · log(1 - q) with q = max(sigmoid(z) - clip, 0), and its derivative in z.

    This is a negative's cost; a positive's is the same at -z with no clip. Each lane has its own
    gamma and clip, so one evaluation serves both kinds. Comparisons and selects run at half the
    rate of multiply-adds and would bound the kernel, so there are as few as can be.
    """
    odds = exp(tl.where(z > SATURATED, SATURATED, z))
    rest = quick_divide(1.0, 1 + odds)
    p = odds * rest
    q = p - clip
    others = rest + clip  # 1 - q, with all its digits

    cost = -_log(others, -q)
    focus = exp(gamma * _log(q, -others))
    q_slope = p * rest
    slope = focus * quick_divide(q_slope, others)
    slope += (attached * gamma * focus) * (quick_divide(q_slope, q) * cost)
    cost += tl.where(clip == 0, tl.maximum(z - SATURATED, 0.0), 0.0)
    counts = live & ~(q < TINY)  # true of a NaN
    return tl.where(counts, focus * cost, 0.0), tl.where(counts, slope, 0.0)


@triton.jit
def _store_total(
    loss: tl.tensor,
    known: tl.tensor,
    total: tl.tensor,
    mean_factor: tl.tensor,
    scale: tl.tensor,
    mean: tl.tensor,
) -> None:
    divisor = tl.where(mean != 0, tl.maximum(known, 1.0), 1.0)
    tl.store(total, (loss * scale / divisor).to(tl.float32))
    if mean != 0:
        tl.store(mean_factor, (1 / divisor).to(tl.float32))


@kernel(
    vectors=("logits", "targets", "upstream_each", "elements", "grad", "size", "span"), warps=(4, 8)
)
def _loss(
    logits: tl.tensor,
    targets: tl.tensor,
    weight: tl.tensor,
    pos_weight: tl.tensor,
    upstream_all: tl.tensor,
    upstream_each: tl.tensor,
    elements: tl.tensor,
    grad: tl.tensor,
    size: tl.int64,
    labels: tl.int64,
    span: tl.int64,
    gamma_pos: tl.float32,
    gamma_neg: tl.float32,
    clip: tl.float32,
    attached: tl.float32,
    sums: tl.tensor,
    total: tl.tensor,
    mean_factor: tl.tensor,
    scale: tl.float32,
    mean: tl.int32,
) -> None:
    program = tl.program_id(0)
    start = program * span
    stop = tl.minimum(start + span, size)
    lane = tl.arange(0, TILE)
    factor = scale * tl.load(upstream_all, present(upstream_all), 1.0)

    loss_sum = tl.zeros((TILE,), tl.float32)
    known_sum = tl.zeros((TILE,), tl.int32)
    for first in range(start, stop, TILE):
        inside = lane < count_inside(first, stop, TILE)
        x = widen(tl.load(logits + first + lane, inside, 0))
        y = tl.where(inside, widen(tl.load(targets + first + lane, inside, 0)), UNKNOWN)
        known = y != UNKNOWN
        positive = y > 0
        loss, slope = _side_cost(
            tl.where(positive, -x, x),
            tl.where(positive, gamma_pos, gamma_neg),
            tl.where(positive, 0.0, clip),
            attached,
            known,
        )
        slope = tl.where(positive, -slope, slope)
        if present(pos_weight):
            gain = tl.load(pos_weight + divide_span(first, labels, TILE)[1], positive, 1.0)
            loss = tl.where(gain == 0, 0.0, loss * gain)
            slope = tl.where(gain == 0, 0.0, slope * gain)

        # A hard target has that one term. Only a tile with any other target needs the second.
        mixed = known & (y != 0) & (y != 1)
        if tl.max(mixed.to(tl.int32)) != 0:
            cost, cost_slope = _side_cost(x, gamma_neg, clip, attached, mixed)
            share = tl.where(positive & (y < 1), y, float("nan"))
            loss = tl.where(mixed, share * loss + (1 - share) * cost, loss)
            slope = tl.where(mixed, share * slope + (1 - share) * cost_slope, slope)

        if present(weight):
            label_weight = tl.load(weight + divide_span(first, labels, TILE)[1])
            loss *= label_weight
            slope *= label_weight
        if present(upstream_each):
            slope *= tl.load(upstream_each + first + lane, inside, 0.0)
        if present(grad):
            tl.store(
                grad + first + lane, narrow(tl.where(known, slope * factor, 0.0), grad), inside
            )
        if present(elements):
            tl.store(elements + first + lane, loss, inside)
        loss_sum += loss
        known_sum += known.to(tl.int32)

    if present(total):
        loss_total = tl.sum(loss_sum).to(tl.float64)
        known_total = tl.sum(known_sum).to(tl.float64)
        if present(sums):
            tl.store(sums + 2 * program, loss_total)
            tl.store(sums + 2 * program + 1, known_total)
        else:
            _store_total(loss_total, known_total, total, mean_factor, scale, mean)


@kernel(warps=(8,))
def _add_sums(
    sums: tl.tensor,
    total: tl.tensor,
    mean_factor: tl.tensor,
    scale: tl.float32,
    mean: tl.int32,
    count: tl.int32,
    MAX_COUNT: tl.constexpr,
) -> None:
    at = tl.arange(0, MAX_COUNT)
    loss = tl.sum(tl.load(sums + 2 * at, at < count, 0.0))
    known = tl.sum(tl.load(sums + 2 * at + 1, at < count, 0.0))
    _store_total(loss, known, total, mean_factor, scale, mean)


@kernel(vectors=("grad", "size", "span"))
def _rescale(
    grad: tl.tensor, upstream: tl.tensor, mean_factor: tl.tensor, size: tl.int64, span: tl.int64
) -> None:
    factor = tl.load(upstream) * tl.load(mean_factor, present(mean_factor), 1.0)
    if factor != 1:
        for done in range(0, span, TILE):
            at = tl.program_id(0) * span + done + tl.arange(0, TILE)
            scaled = widen(tl.load(grad + at, at < size, 0)) * factor
            tl.store(grad + at, narrow(scaled, grad), at < size)


def _share_out(size: int) -> tuple[int, int]:
    """Programs, and the span of each. They depend on the size alone, as the sum's order does."""
    tiles = cdiv(size, TILE.value)
    each = tiles if tiles <= _ALONE else cdiv(tiles, _MAX_SUMS)
    return cdiv(tiles, each), each * TILE.value


def loss(call: Loss) -> None:
    size = call.rows * call.labels
    programs, span = _share_out(size)
    two_steps = call.total is not None and programs > 1
    sums = scratch(call.logits, programs, 2, dtype=torch.float64) if two_steps else None
    totals = (or_null(sums, torch.float64), or_null(call.total), or_null(call.mean_factor))
    _loss.launch(
        programs,
        call.logits,
        call.targets.view(torch.uint8) if call.targets.dtype == torch.bool else call.targets,
        or_null(call.weight),
        or_null(call.pos_weight),
        or_null(None if call.upstream_step else call.upstream),
        or_null(call.upstream if call.upstream_step else None),
        or_null(call.elements),
        or_null(call.grad, call.logits.dtype),
        *(size, call.labels, span),
        *(call.gamma_pos, call.gamma_neg, call.clip),
        *(float(not call.detach_focus), *totals, call.scale, int(call.mean)),
    )
    if two_steps:
        _add_sums.launch(1, *totals, call.scale, int(call.mean), programs, MAX_COUNT=_MAX_SUMS)


def rescale(call: Rescale) -> None:
    programs, span = _share_out(call.size)
    _rescale.launch(programs, call.grad, call.upstream, or_null(call.mean_factor), call.size, span)


LAUNCHERS = {Loss: loss, Rescale: rescale}
