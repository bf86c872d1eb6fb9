"""Graph attention: one gather forward, and one each by rows and by columns backward.

``pieces`` explains items and lanes. Tiles are [EDGES, LANES] and [EDGES, LANES, FEATURES], so the
sum over edges stays inside a thread.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from mlic_fast.graph import Csr
from mlic_fast.kernels.contracts import Attention, AttentionBackward, AttentionForward
from mlic_fast.kernels.triton.launch import cdiv, kernel, or_null, scratch
from mlic_fast.kernels.triton.pieces import (
    EDGES,
    LANES,
    chunk_of,
    claim,
    count_programs,
    gather,
    load_run,
    locate,
    merge_softmax,
    merge_sums,
    raise_peak,
    store_softmax,
    strided,
)
from mlic_fast.kernels.triton.primitives import exp, narrow, present, widen
from mlic_fast.kernels.triton.reduction import add_parts


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ (x >> 16), 0x21F0AAAD, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 15), 0x735A2D97, sanitize_overflow=False)
    return x ^ (x >> 15)


@triton.jit
def _dropout_key(seed: tl.tensor, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    key = tl.zeros(head.shape, tl.uint32)
    if present(seed):
        sample_key = _mix((_mix(tl.load(seed).to(tl.uint32)) + sample).to(tl.uint32))
        key = _mix((sample_key + head).to(tl.uint32))
    return key


@triton.jit
def _drop(
    x: tl.tensor, key: tl.tensor, edge: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor
) -> tl.tensor:
    """``x`` times the mask of ``reference.keep_mask``, scaled."""
    draw = (_mix(key ^ _mix(edge.to(tl.uint32))) >> 8).to(tl.int32)
    return x * tl.where(draw >= threshold, keep_scale, 0.0)


@triton.jit
def _score(
    joint: tl.tensor, slope: tl.tensor, edge_bias: tl.tensor, edge: tl.tensor, live: tl.tensor
) -> tl.tensor:
    bias = tl.load(edge_bias + edge, live & present(edge_bias), 0.0)
    # Fused by hand: left to the compiler, two kernels might round a score differently, and at a
    # large score that would put a share above its saved peak.
    return tl.where(live, tl.fma(joint, tl.where(joint > 0, 1.0, slope), bias), float("-inf"))


@kernel(vectors=("values", "features", "out", "per_head", "piece_sums"))
def _attend(
    values: tl.tensor,
    source_score: tl.tensor,
    target_score: tl.tensor,
    edge_bias: tl.tensor,
    seed: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    edge_ids: tl.tensor,
    segments: tl.tensor,
    pieces: tl.int64,
    nodes: tl.int64,
    heads: tl.int32,
    features: tl.int32,
    slope: tl.float32,
    threshold: tl.int32,
    keep_scale: tl.float32,
    out: tl.tensor,
    per_head: tl.tensor,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    piece_sums: tl.tensor,
    piece_peak: tl.tensor,
    piece_total: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    sample, chunk, item, head = claim(pieces + nodes, heads, tl.cdiv(features, FEATURES))
    node, first, length, is_piece, is_whole = locate(item, ptr, segments, pieces, nodes)
    feature = chunk * FEATURES + tl.arange(0, FEATURES)
    base = sample * nodes * heads + head
    at = base + node * heads
    own = tl.load(target_score + at, length > 0, 0.0)
    key = _dropout_key(seed, sample, head)
    dropping = present(seed)
    by_edge = dropping | present(edge_bias)

    top = tl.full((LANES,), float("-inf"), tl.float32)
    total = tl.zeros((EDGES, LANES), tl.float32)
    sums = tl.zeros((LANES, FEATURES), tl.float32)
    for done in range(0, tl.max(length), EDGES):
        step = done + tl.arange(0, EDGES)[:, None]
        live = step < length
        other = load_run(index, first, step, live).to(tl.int32)
        edge = load_run(edge_ids, first, step, live & by_edge)
        value = gather(values, base, other, heads, live, feature, features)
        joint = own + tl.load(strided(source_score + base, other, heads), live, 0.0)
        top, decay, term = raise_peak(top, _score(joint, slope, edge_bias, edge, live))
        total = total * decay + term
        if dropping:
            term = _drop(term, key, edge, threshold, keep_scale)
        sums = sums * decay[:, None] + tl.sum(term[:, :, None] * value, 0)

    row_total = tl.sum(total, 0)
    store_softmax(
        sums, top, row_total, out, per_head, peak, inverse_sum,
        at, feature, features, is_whole, chunk == 0,
    )  # fmt: skip
    piece = (sample * pieces + item) * heads + head
    tl.store(piece_peak + piece, top, is_piece & (chunk == 0))
    tl.store(piece_total + piece, row_total, is_piece & (chunk == 0))
    wanted = is_piece[:, None] & (feature < features)
    tl.store(piece_sums + piece[:, None] * features + feature, sums, wanted)


@kernel(vectors=("values", "features", "grad_out"), warps=(8, 4))  # at 4, sm_80 spills
def _backward_rows(
    values: tl.tensor,
    source_score: tl.tensor,
    target_score: tl.tensor,
    edge_bias: tl.tensor,
    seed: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    edge_ids: tl.tensor,
    segments: tl.tensor,
    pieces: tl.int64,
    nodes: tl.int64,
    heads: tl.int32,
    features: tl.int32,
    slope: tl.float32,
    threshold: tl.int32,
    keep_scale: tl.float32,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    grad_out: tl.tensor,
    concat: tl.int32,
    head_scale: tl.float32,
    edges: tl.int64,
    grad_shares: tl.tensor,
    sides: tl.tensor,
    expected: tl.tensor,
    piece_sides: tl.tensor,
    piece_expected: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """The gradient d of each edge's share a, and each row's sums of a·d and of a.

    ``expected`` is Σ a·d. ``sides`` holds both sums over the edges above the kink of the leaky
    ReLU, then both over the others.
    """
    sample, _, item, head = claim(pieces + nodes, heads, 1)
    node, first, length, is_piece, is_whole = locate(item, ptr, segments, pieces, nodes)
    base = sample * nodes * heads + head
    at = base + node * heads
    own = tl.load(target_score + at, length > 0, 0.0)
    top = tl.load(peak + at, length > 0, 0.0)
    inverse = tl.load(inverse_sum + at, length > 0, 0.0)
    grad_row = tl.where(concat != 0, at, sample * nodes + node)
    key = _dropout_key(seed, sample, head)
    dropping = present(seed)

    flow_above = tl.zeros((LANES,), tl.float32)
    share_above = flow_above
    flow_below = flow_above
    share_below = flow_above
    for done in range(0, tl.max(length), EDGES):
        step = done + tl.arange(0, EDGES)[:, None]
        live = step < length
        other = load_run(index, first, step, live).to(tl.int32)
        edge = load_run(edge_ids, first, step, live)
        joint = own + tl.load(strided(source_score + base, other, heads), live, 0.0)
        share = exp(_score(joint, slope, edge_bias, edge, live) - top) * inverse

        products = tl.zeros((EDGES, LANES, FEATURES), tl.float32)
        for chunk in range(tl.cdiv(features, FEATURES)):
            feature = chunk * FEATURES + tl.arange(0, FEATURES)
            wanted = (length > 0)[:, None] & (feature < features)
            grad = widen(tl.load(grad_out + grad_row[:, None] * features + feature, wanted, 0))
            value = gather(values, base, other, heads, live, feature, features)
            products += value * grad
        grad_share = tl.sum(products, 2) * head_scale
        if dropping:
            grad_share = _drop(grad_share, key, edge, threshold, keep_scale)
        tl.store(grad_shares + (sample * edges + edge) * heads + head, grad_share, live)

        above = live & (joint > 0)
        below = live & ~above
        flow_above += tl.sum(tl.where(above, share * grad_share, 0.0), 0)
        share_above += tl.sum(tl.where(above, share, 0.0), 0)
        flow_below += tl.sum(tl.where(below, share * grad_share, 0.0), 0)
        share_below += tl.sum(tl.where(below, share, 0.0), 0)

    piece = (sample * pieces + item) * heads + head
    kept = is_piece | is_whole
    place = tl.where(is_piece, piece_sides + 4 * piece, sides + 4 * at)
    tl.store(place, flow_above, kept)
    tl.store(place + 1, share_above, kept)
    tl.store(place + 2, flow_below, kept)
    tl.store(place + 3, share_below, kept)
    place = tl.where(is_piece, piece_expected + piece, expected + at)
    tl.store(place, flow_above + flow_below, kept)


@kernel(vectors=("features", "grad_out", "grad_values", "piece_values"))
def _backward_columns(
    grad_values: tl.tensor,
    source_score: tl.tensor,
    target_score: tl.tensor,
    edge_bias: tl.tensor,
    seed: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    edge_ids: tl.tensor,
    segments: tl.tensor,
    pieces: tl.int64,
    nodes: tl.int64,
    heads: tl.int32,
    features: tl.int32,
    slope: tl.float32,
    threshold: tl.int32,
    keep_scale: tl.float32,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    grad_out: tl.tensor,
    concat: tl.int32,
    head_scale: tl.float32,
    edges: tl.int64,
    grad_shares: tl.tensor,
    sides: tl.tensor,
    expected: tl.tensor,
    grad_source: tl.tensor,
    grad_target: tl.tensor,
    grad_scores: tl.tensor,
    piece_values: tl.tensor,
    piece_source: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """Every gradient that belongs to a node. A score's gradient is a·(d - Σ a·d)."""
    sample, chunk, item, head = claim(pieces + nodes, heads, tl.cdiv(features, FEATURES))
    node, first, length, is_piece, is_whole = locate(item, ptr, segments, pieces, nodes)
    feature = chunk * FEATURES + tl.arange(0, FEATURES)
    leads = chunk == 0  # the first chunk also does the work that has no features
    base = sample * nodes * heads + head
    at = base + node * heads
    own = tl.load(source_score + at, length > 0, 0.0)
    key = _dropout_key(seed, sample, head)
    dropping = present(seed)
    grad_rows = tl.where(concat != 0, base, sample * nodes)
    grad_stride = tl.where(concat != 0, heads, 1)
    with_bias = leads & present(grad_scores)

    grad_joint = tl.zeros((EDGES, LANES), tl.float32)
    sums = tl.zeros((LANES, FEATURES), tl.float32)
    for done in range(0, tl.max(length), EDGES):
        step = done + tl.arange(0, EDGES)[:, None]
        live = step < length
        row = load_run(index, first, step, live).to(tl.int32)
        edge = load_run(edge_ids, first, step, live)
        other = strided(base, row, heads)
        grad = gather(grad_out, grad_rows, row, grad_stride, live, feature, features)
        joint = tl.load(target_score + other, live, 0.0) + own
        score = _score(joint, slope, edge_bias, edge, live)
        share = exp(score - tl.load(peak + other, live, 0.0))
        share *= tl.load(inverse_sum + other, live, 0.0)

        grad_share = tl.load(grad_shares + (sample * edges + edge) * heads + head, live & leads, 0)
        grad_score = share * (grad_share - tl.load(expected + other, live & leads, 0.0))
        grad_joint += grad_score * tl.where(joint > 0, 1.0, slope)
        tl.store(grad_scores + (sample * heads + head) * edges + edge, grad_score, live & with_bias)

        if dropping:
            share = _drop(share, key, edge, threshold, keep_scale)
        sums += tl.sum(share[:, :, None] * grad, 0)

    sums *= head_scale
    piece = (sample * pieces + item) * heads + head
    place = tl.where(is_piece, piece_source + piece, grad_source + at)
    tl.store(place, tl.sum(grad_joint, 0), (is_piece | is_whole) & leads)
    wanted = is_whole[:, None] & (feature < features)
    tl.store(grad_values + at[:, None] * features + feature, narrow(sums, grad_values), wanted)
    wanted = is_piece[:, None] & (feature < features)
    tl.store(piece_values + piece[:, None] * features + feature, sums, wanted)

    # A row's score gradients sum to 0, so the target's depends only on how the kink parts them.
    # In this form it is exactly 0 when all edges are on one side.
    is_node = (item >= pieces) & (item < pieces + nodes) & leads
    side = sides + 4 * at
    cross = tl.load(side, is_node, 0.0) * tl.load(side + 3, is_node, 0.0)
    cross -= tl.load(side + 2, is_node, 0.0) * tl.load(side + 1, is_node, 0.0)
    tl.store(grad_target + at, (1 - slope) * cross, is_node)


def _walk(call: Attention, csr: Csr) -> tuple[Any, ...]:
    """The arguments that all three kernels take after their first."""
    return (
        *(call.source_score, call.target_score),
        *(or_null(call.edge_bias), or_null(call.seed, torch.int64)),
        *(*csr, csr.segments.shape[0], call.nodes, call.heads, call.features),
        *(call.negative_slope, call.drop_threshold, call.keep_scale),
    )


def _per_piece(call: Attention, csr: Csr, *width: int) -> torch.Tensor:
    return scratch(call.values, call.batch, csr.segments.shape[0], call.heads, *width)


def forward(call: AttentionForward) -> None:
    inputs, rows = call.inputs, call.inputs.rows
    chunk = chunk_of(inputs, inputs.values)
    averaged = not inputs.concat and inputs.heads > 1
    per_head = scratch(inputs.values, *inputs.values.shape) if averaged else None
    whole = (call.out, or_null(per_head), call.peak, call.inverse_sum)
    partial = tuple([_per_piece(inputs, rows, *width) for width in ((inputs.features,), (), ())])
    programs = count_programs(
        inputs, rows.segments.shape[0] + inputs.nodes, cdiv(inputs.features, chunk)
    )
    _attend.launch(programs, inputs.values, *_walk(inputs, rows), *whole, *partial, FEATURES=chunk)
    merge_softmax(inputs, partial, whole)
    if per_head is not None:
        add_parts(per_head, call.out, 1 / inputs.heads)


def backward(call: AttentionBackward) -> None:
    inputs = call.inputs
    values, rows, columns = inputs.values, inputs.rows, inputs.columns
    batch, nodes, heads, edges = inputs.batch, inputs.nodes, inputs.heads, inputs.edges
    head_scale = 1.0 if inputs.concat else 1 / heads
    saved = (call.peak, call.inverse_sum, call.grad_out, int(inputs.concat), head_scale, edges)
    grad_shares = scratch(values, batch, edges, heads)
    row_sums = (scratch(values, batch, nodes, heads, 4), scratch(values, batch, nodes, heads))

    partial = (_per_piece(inputs, rows, 4), _per_piece(inputs, rows))
    _backward_rows.launch(
        count_programs(inputs, rows.segments.shape[0] + nodes, 1),
        *(values, *_walk(inputs, rows), *saved, grad_shares, *row_sums, *partial),
        FEATURES=chunk_of(inputs, values, call.grad_out) // 2,  # it sums a whole tile of products
    )
    merge_sums(inputs, rows, partial, row_sums)

    grad_scores = None if call.grad_bias is None else scratch(values, batch * heads, edges)
    partial = (_per_piece(inputs, columns, inputs.features), _per_piece(inputs, columns))
    chunk = chunk_of(inputs, call.grad_out)
    _backward_columns.launch(
        count_programs(inputs, columns.segments.shape[0] + nodes, cdiv(inputs.features, chunk)),
        *(call.grad_values, *_walk(inputs, columns), *saved, grad_shares, *row_sums),
        *(call.grad_source, call.grad_target, or_null(grad_scores), *partial),
        FEATURES=chunk,
    )
    merge_sums(inputs, columns, partial, (call.grad_values, call.grad_source))
    if grad_scores is not None and call.grad_bias is not None:
        add_parts(grad_scores, call.grad_bias)


LAUNCHERS = {AttentionForward: forward, AttentionBackward: backward}
