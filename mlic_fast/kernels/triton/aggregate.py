"""A weighted sum over each row's neighbours, with the dot products that backward needs.

``pieces`` explains items and lanes. Here a lane is an item, as there is one head.
"""

import triton.language as tl

from mlic_fast.kernels.contracts import Aggregate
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
    merge_sums,
)
from mlic_fast.kernels.triton.primitives import narrow, present, widen
from mlic_fast.kernels.triton.reduction import add_parts


@kernel(vectors=("x", "own", "features", "out", "piece_sums"), warps=(8,))
def _aggregate(
    x: tl.tensor,
    weight: tl.tensor,
    own: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    edge_ids: tl.tensor,
    segments: tl.tensor,
    pieces: tl.int64,
    nodes: tl.int64,
    features: tl.int32,
    edges: tl.int64,
    weight_step: tl.int64,
    out: tl.tensor,
    piece_sums: tl.tensor,
    dots: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """``dots`` is [batch, chunks, edges]: each chunk of the features gives its own part."""
    one, chunks = tl.full((), 1, tl.int32), tl.cdiv(features, FEATURES)
    sample, chunk, item, head = claim(pieces + nodes, one, chunks)
    node, first, length, is_piece, is_whole = locate(item, ptr, segments, pieces, nodes)
    feature = chunk * FEATURES + tl.arange(0, FEATURES)
    base = sample * nodes + head
    cell = (base + node)[:, None] * features + feature
    wanted = (length > 0)[:, None] & (feature < features) & present(dots)
    mine = widen(tl.load(own + cell, wanted, 0))

    sums = tl.zeros((LANES, FEATURES), tl.float32)
    for done in range(0, tl.max(length), EDGES):
        step = done + tl.arange(0, EDGES)[:, None]
        live = step < length
        other = load_run(index, first, step, live).to(tl.int32)
        edge = load_run(edge_ids, first, step, live)
        value = gather(x, base, other, one, live, feature, features)
        factor = tl.load(weight + sample * weight_step + edge, live, 0.0)
        sums += tl.sum(factor[:, :, None] * value, 0)
        if present(dots):
            tl.store(dots + (sample * chunks + chunk) * edges + edge, tl.sum(value * mine, 2), live)

    tl.store(out + cell, narrow(sums, out), is_whole[:, None] & (feature < features))
    cell = (sample * pieces + item)[:, None] * features + feature
    tl.store(piece_sums + cell, sums, is_piece[:, None] & (feature < features))


def aggregate(call: Aggregate) -> None:
    x, own, pieces = call.x, or_null(call.own, call.x.dtype), call.csr.segments.shape[0]
    chunk = chunk_of(call, x, own)
    chunks = cdiv(call.features, chunk)
    piece_sums, dots = scratch(x, call.batch, pieces, call.features), call.dots
    if dots is not None and chunks > 1:
        dots = scratch(x, call.batch, chunks, call.edges)
    _aggregate.launch(
        count_programs(call, pieces + call.nodes, chunks),
        *(x, call.weight, own, *call.csr, pieces, call.nodes, call.features, call.edges),
        *(call.weight_step, call.out, piece_sums, or_null(dots)),
        FEATURES=chunk,
    )
    merge_sums(call, call.csr, (piece_sums, or_null(None)), (call.out, or_null(None)))
    if call.dots is not None and dots is not None and chunks > 1:
        add_parts(dots, call.dots)


LAUNCHERS = {Aggregate: aggregate}
