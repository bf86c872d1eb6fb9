"""The asymmetric loss and its gradient in one pass over the logits."""

import torch
import triton
import triton.language as tl

from mlic_fast import _labels
from mlic_fast.kernels.contracts import Loss, Rescale
from mlic_fast.kernels.triton.launch import cdiv, kernel, or_null, scratch
from mlic_fast.kernels.triton.primitives import divide_span, exp, narrow, present, widen

UNKNOWN = tl.constexpr(_labels.UNKNOWN)
TILE = tl.constexpr(1024)
POWER_BITS = tl.constexpr(3)  # whole gammas below 2³ are multiplied out

_ALONE = 4  # tiles that one program sums sooner than a second launch could start
_MAX_SUMS = 8192  # programs: several waves on an H100, and few enough for one to add up
_TINY = torch.finfo(torch.float32).tiny


@triton.jit
def _side_cost(
    z: tl.tensor, gamma: tl.tensor, clip: tl.tensor, whole: tl.tensor, detach_focus: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """-q^gamma · log(1 - q) with q = max(sigmoid(z) - clip, 0), and its derivative in z.

    This is a negative's cost; a positive's is the same at -z with no clip. Each lane has its own
    gamma and clip, so both kinds share one exponential and one logarithm.
    """
    e = exp(-tl.abs(z))
    smaller = e / (1 + e)
    p = tl.where(z < 0, smaller, 1 - smaller)
    rest = tl.where(z < 0, 1 - smaller, smaller)
    clipped = clip > 0
    easy = p <= clip
    q = tl.where(easy, 0.0, p - clip)

    # log(1 + t). The second term puts back what rounding the sum lost, which is all of a small t.
    t = tl.where(clipped, -q, e)
    far = t < -0.5
    u = tl.where(far, rest + clip, 1 + t)
    inverse = 1 / u
    log_u = tl.log(u) + tl.where(far, 0.0, (t - (u - 1)) * inverse)

    cost = tl.where(clipped, -log_u, tl.maximum(z, 0.0) + log_u)
    q_slope = tl.where(easy, 0.0, p * rest)
    safe_q = tl.where(easy, 1.0, q)
    cost_slope = tl.where(clipped, q_slope * inverse, p)
    log_q_slope = tl.where(clipped, q_slope / safe_q, rest)

    if whole != 0:
        bits = gamma.to(tl.int32)
        focus = tl.where((bits & 1) != 0, q, 1.0)
        for bit in tl.static_range(1, POWER_BITS):
            q *= q
            focus = tl.where((bits & (1 << bit)) != 0, focus * q, focus)
    else:
        log_q = tl.where(clipped, tl.log(safe_q), tl.minimum(z, 0.0) - log_u)
        focus = tl.where(gamma == 0, 1.0, exp(gamma * log_q))

    # At an infinite logit the cost is infinite and its factor is 0: the limit is 0.
    frozen = (log_q_slope == 0) | (detach_focus != 0)
    through_focus = tl.where(frozen, 0.0, gamma * focus * (log_q_slope * cost))
    return focus * cost, focus * cost_slope + through_focus


@triton.jit
def _store_total(
    loss: tl.tensor,
    known: tl.tensor,
    total: tl.tensor,
    pending: tl.tensor,
    scale: tl.tensor,
    mean: tl.tensor,
) -> None:
    divisor = tl.where(mean != 0, tl.maximum(known, 1.0), 1.0)
    tl.store(total, (loss * scale / divisor).to(tl.float32))
    tl.store(pending, (1 / divisor).to(tl.float32))


@kernel(vectors=("logits", "targets", "upstream_each", "elements", "grad", "size"))
def _loss(
    logits: tl.tensor,
    targets: tl.tensor,
    weight: tl.tensor,
    upstream_all: tl.tensor,
    upstream_each: tl.tensor,
    elements: tl.tensor,
    grad: tl.tensor,
    size: tl.int64,
    labels: tl.int64,
    tiles_each: tl.int64,
    gamma_pos: tl.float32,
    gamma_neg: tl.float32,
    clip: tl.float32,
    whole: tl.int32,
    detach_focus: tl.int32,
    sums: tl.tensor,
    total: tl.tensor,
    pending: tl.tensor,
    scale: tl.float32,
    mean: tl.int32,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    factor = scale * tl.load(upstream_all, present(upstream_all), 1.0)
    loss_sum = tl.zeros((TILE,), tl.float32)
    known_sum = tl.zeros((TILE,), tl.int32)
    for tile in range(tiles_each):
        first = (program * tiles_each + tile) * TILE
        at = first + tl.arange(0, TILE)
        inside = at < size
        x = widen(tl.load(logits + at, inside, 0))
        y = widen(tl.load(targets + at, inside, 0))
        known = inside & (y != UNKNOWN)
        soft = (y > 0) & (y < 1)
        loss = tl.where(known & ~((y >= 0) & (y <= 1)), float("nan"), 0.0)
        slope = loss

        # A hard target has one term. Only a tile with a soft one goes round again, for the other.
        positive = y > 0
        share = tl.where(known, tl.where(positive, y, 1.0), 0.0)
        for _ in range(1 + tl.max(soft.to(tl.int32))):
            cost, cost_slope = _side_cost(
                tl.where(positive, -x, x),
                tl.where(positive, gamma_pos, gamma_neg),
                tl.where(positive, 0.0, clip),
                whole,
                detach_focus,
            )
            loss += tl.where(share == 0, 0.0, share * cost)
            slope += tl.where(share == 0, 0.0, tl.where(positive, -share, share) * cost_slope)
            positive = tl.zeros((TILE,), tl.int1)
            share = tl.where(soft, 1 - y, 0.0)

        if present(weight):
            label_weight = tl.load(weight + divide_span(first, labels, TILE)[1])
            loss *= label_weight
            slope *= label_weight
        if present(upstream_each):
            slope *= tl.load(upstream_each + at, inside, 0.0)
        if present(grad):
            tl.store(grad + at, narrow(tl.where(known, slope * factor, 0.0), grad), inside)
        tl.store(elements + at, loss, inside & present(elements))
        loss_sum += loss
        known_sum += known.to(tl.int32)

    if present(total):
        loss_total = tl.sum(loss_sum).to(tl.float64)
        known_total = tl.sum(known_sum).to(tl.float64)
        if present(sums):
            tl.store(sums + 2 * program, loss_total)
            tl.store(sums + 2 * program + 1, known_total)
        else:
            _store_total(loss_total, known_total, total, pending, scale, mean)


@kernel(warps=8)
def _add_sums(
    sums: tl.tensor,
    total: tl.tensor,
    pending: tl.tensor,
    scale: tl.float32,
    mean: tl.int32,
    count: tl.int32,
) -> None:
    loss = tl.zeros((2 * TILE,), tl.float64)
    known = tl.zeros((2 * TILE,), tl.float64)
    for first in range(0, count, 2 * TILE):
        at = first + tl.arange(0, 2 * TILE)
        loss += tl.load(sums + 2 * at, at < count, 0.0)
        known += tl.load(sums + 2 * at + 1, at < count, 0.0)
    _store_total(tl.sum(loss), tl.sum(known), total, pending, scale, mean)


@kernel(vectors=("grad", "size"))
def _rescale(
    grad: tl.tensor, upstream: tl.tensor, pending: tl.tensor, size: tl.int64, tiles_each: tl.int64
) -> None:
    factor = tl.load(upstream) * tl.load(pending)
    if factor != 1:
        for tile in range(tiles_each):
            at = (tl.program_id(0) * tiles_each + tile) * TILE + tl.arange(0, TILE)
            scaled = widen(tl.load(grad + at, at < size, 0)) * factor
            tl.store(grad + at, narrow(scaled, grad), at < size)


def _share_out(size: int) -> tuple[int, int]:
    """Programs, and tiles for each. They depend on the size alone, and so does the sum's order."""
    tiles = cdiv(size, TILE.value)
    each = tiles if tiles <= _ALONE else cdiv(tiles, _MAX_SUMS)
    return cdiv(tiles, each), each


def loss(call: Loss) -> None:
    size = call.rows * call.labels
    programs, tiles_each = _share_out(size)
    two_steps = call.total is not None and programs > 1
    sums = scratch(call.logits, programs, 2, dtype=torch.float64) if two_steps else None
    gammas = (call.gamma_pos, call.gamma_neg)
    whole = all(gamma % 1 == 0 and gamma < 2**POWER_BITS.value for gamma in gammas)
    totals = (or_null(sums, torch.float64), or_null(call.total), or_null(call.pending))
    _loss.launch(
        programs,
        call.logits,
        call.targets.view(torch.uint8) if call.targets.dtype == torch.bool else call.targets,
        or_null(call.weight),
        or_null(None if call.upstream_step else call.upstream),
        or_null(call.upstream if call.upstream_step else None),
        or_null(call.elements),
        or_null(call.grad, call.logits.dtype),
        *(size, call.labels, tiles_each, *gammas),
        max(call.clip, _TINY) if call.clip else 0.0,  # its inverse must be finite
        *(int(whole), int(call.detach_focus), *totals, call.scale, int(call.mean)),
    )
    if two_steps:
        _add_sums.launch(1, *totals, call.scale, int(call.mean), programs)


def rescale(call: Rescale) -> None:
    programs, tiles_each = _share_out(call.size)
    _rescale.launch(programs, call.grad, call.upstream, call.pending, call.size, tiles_each)


LAUNCHERS = {Loss: loss, Rescale: rescale}
