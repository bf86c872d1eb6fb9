"""Sharing out a graph's rows, and putting the long ones back together.

An *item* is a piece of a long row (``Csr.segments``) or a whole short row; pieces come first, so
the longest work starts first. A *lane* is one head of one item. A program takes LANES lanes of one
sample and one chunk of FEATURES features, and walks their edges EDGES at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlic_fast import graph
from mlic_fast.graph import Csr
from mlic_fast.kernels.contracts import Aggregate, Attention
from mlic_fast.kernels.triton.launch import Kernel, cdiv, is_aligned, kernel
from mlic_fast.kernels.triton.primitives import (
    divide_span,
    exp,
    flatten,
    narrow,
    peel,
    present,
    widen,
)

SEGMENT = tl.constexpr(graph.SEGMENT)
LANES = tl.constexpr(8)
EDGES = tl.constexpr(16)
PIECES = tl.constexpr(8)  # of a long row, which a merge reads at a time
MERGE_FEATURES = tl.constexpr(32)
_MAX_NODE_SIZE = 2**28  # heads · features is an int32 stride, and so is heads · 4


def chunk_of(call: Attention | Aggregate, *gathered: Tensor) -> int:
    """Features to a tile. Without 16-byte loads each value needs an address, so half as many."""
    if call.heads * call.features > _MAX_NODE_SIZE:
        raise ValueError(f"the triton back end takes at most {_MAX_NODE_SIZE} values per node")
    return 64 if is_aligned(call.features) and all(map(is_aligned, gathered)) else 32


def count_programs(call: Attention | Aggregate, items: int, chunks: int) -> int:
    """The grid that ``claim`` takes apart."""
    return call.batch * cdiv(items * call.heads, LANES.value) * chunks


@triton.jit
def claim(items: tl.tensor, heads: tl.tensor, chunks: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's sample and chunk, and each lane's item (maybe past the last) and head."""
    block, chunk = peel(tl.program_id(0), chunks)
    sample, block = peel(block, tl.cdiv(items * heads, LANES))
    item, head = divide_span(block * LANES, heads, LANES)
    return sample, chunk.to(tl.int32), item, head


@triton.jit
def strided(first: tl.tensor, step: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """``first + step * stride`` for int32 factors: one widening multiply, which cannot overflow."""
    return first + step.to(tl.int64) * stride.to(tl.int64)


@triton.jit
def load_run(array: tl.tensor, first: tl.tensor, step: tl.tensor, live: tl.tensor) -> tl.tensor:
    """[EDGES, LANES] from ``Csr.index`` or ``Csr.edge``.

    Hiding that they are contiguous gives them the layout of the gathers that they feed, which saves
    a trip through shared memory for each.
    """
    return tl.load(tl.max_contiguous(array + (first + step), (1, 1)), live, 0)


@triton.jit
def gather(
    array: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
) -> tl.tensor:
    """[steps, LANES, FEATURES] in float32: rows ``first + step * stride`` of ``array``, or 0."""
    # Loaded as a matrix, because releases of Triton spread threads over three axes differently.
    flat_first = flatten(tl.broadcast_to(first[None, :], live.shape))[:, None]
    flat_step = flatten(tl.where(live, step, -1))[:, None]
    place = strided(array + flat_first * features + feature, flat_step, stride * features)
    rows = widen(tl.load(place, (flat_step >= 0) & (feature < features), 0))
    return tl.reshape(rows, (live.shape[0], live.shape[1], feature.shape[0]))


@triton.jit
def locate(
    item: tl.tensor, ptr: tl.tensor, segments: tl.tensor, pieces: tl.tensor, nodes: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Each item's row, first position and length, and whether it is a piece or a whole row."""
    is_piece = item < pieces
    exists = item < pieces + nodes
    node = tl.where(is_piece, tl.load(segments + 2 * item, is_piece, 0), item - pieces)
    start = tl.load(ptr + node, exists, 0)
    end = tl.load(ptr + node + 1, exists, 0)
    first = tl.where(is_piece, tl.load(segments + 2 * item + 1, is_piece, 0), start)
    is_whole = exists & (end - start <= SEGMENT)
    length = tl.where(is_piece | is_whole, tl.minimum(end - first, SEGMENT), 0).to(tl.int32)
    return node, first, length, is_piece, is_whole


@triton.jit
def raise_peak(peak: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, ...]:
    """A step of the online softmax: the new peak, what old sums decay by, and the new terms."""
    raised = tl.maximum(peak, tl.max(score, 0))
    shift = tl.where(raised == float("-inf"), 0.0, raised)
    return raised, exp(peak - shift), exp(score - shift[None, :])


@triton.jit
def store_softmax(
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    per_head: tl.tensor,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    at: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
    done: tl.tensor,
    first_chunk: tl.tensor,
) -> None:
    """Normalise the lanes that are ``done``, into ``per_head`` if present and else ``out``."""
    inverse = tl.where(total == 0, 0.0, 1 / total)
    tl.store(peak + at, tl.where(top == float("-inf"), 0.0, top), done & first_chunk)
    tl.store(inverse_sum + at, inverse, done & first_chunk)
    cell = at[:, None] * features + feature
    wanted = done[:, None] & (feature < features)
    if present(per_head):
        tl.store(per_head + cell, sums * inverse[:, None], wanted)
    else:
        tl.store(out + cell, narrow(sums * inverse[:, None], out), wanted)


@triton.jit
def _long_row(
    item: tl.tensor, ptr: tl.tensor, segments: tl.tensor, pieces: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each piece's row, and that row's number of pieces if this is its first, else 0."""
    exists = item < pieces
    node = tl.load(segments + 2 * item, exists, 0)
    start = tl.load(ptr + node)
    leads = tl.load(segments + 2 * item + 1, exists, -1) == start
    count = (tl.load(ptr + node + 1) - start + (SEGMENT - 1)) // SEGMENT
    return node, tl.where(leads, count, 0).to(tl.int32)


@kernel()
def _merge_softmax(
    piece_sums: tl.tensor,
    piece_peak: tl.tensor,
    piece_total: tl.tensor,
    out: tl.tensor,
    per_head: tl.tensor,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    ptr: tl.tensor,
    segments: tl.tensor,
    pieces: tl.int64,
    nodes: tl.int64,
    heads: tl.int32,
    features: tl.int32,
) -> None:
    sample, chunk, item, head = claim(pieces, heads, tl.cdiv(features, MERGE_FEATURES))
    node, count = _long_row(item, ptr, segments, pieces)
    feature = chunk * MERGE_FEATURES + tl.arange(0, MERGE_FEATURES)
    leader = (sample * pieces + item) * heads + head
    top = tl.full((LANES,), float("-inf"), tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    sums = tl.zeros((LANES, MERGE_FEATURES), tl.float32)
    for done in range(0, tl.max(count), PIECES):
        step = done + tl.arange(0, PIECES)[:, None]
        live = step < count
        piece = strided(leader, step, heads)
        top, decay, term = raise_peak(top, tl.load(piece_peak + piece, live, float("-inf")))
        total = total * decay + tl.sum(term * tl.load(piece_total + piece, live, 0.0), 0)
        part = gather(piece_sums, leader, step, heads, live, feature, features)
        sums = sums * decay[:, None] + tl.sum(term[:, :, None] * part, 0)
    at = (sample * nodes + node) * heads + head
    store_softmax(
        sums, top, total, out, per_head, peak, inverse_sum,
        at, feature, features, count > 0, chunk == 0,
    )  # fmt: skip


@kernel()
def _merge_sums(
    piece_vectors: tl.tensor,
    piece_scalars: tl.tensor,
    vectors: tl.tensor,
    scalars: tl.tensor,
    ptr: tl.tensor,
    segments: tl.tensor,
    pieces: tl.int64,
    nodes: tl.int64,
    heads: tl.int32,
    features: tl.int32,
) -> None:
    sample, chunk, item, head = claim(pieces, heads, tl.cdiv(features, MERGE_FEATURES))
    node, count = _long_row(item, ptr, segments, pieces)
    feature = chunk * MERGE_FEATURES + tl.arange(0, MERGE_FEATURES)
    leader = (sample * pieces + item) * heads + head
    scalar = tl.zeros((LANES,), tl.float32)
    vector = tl.zeros((LANES, MERGE_FEATURES), tl.float32)
    for done in range(0, tl.max(count), PIECES):
        step = done + tl.arange(0, PIECES)[:, None]
        live = step < count
        piece = strided(leader, step, heads)
        scalar += tl.sum(tl.load(piece_scalars + piece, live & present(scalars), 0.0), 0)
        part = gather(piece_vectors, leader, step, heads, live, feature, features)
        vector += tl.sum(part, 0)
    at = (sample * nodes + node) * heads + head
    tl.store(scalars + at, scalar, (count > 0) & (chunk == 0) & present(scalars))
    wanted = (count > 0)[:, None] & (feature < features)
    tl.store(vectors + at[:, None] * features + feature, narrow(vector, vectors), wanted)


def merge_softmax(call: Attention, partial: tuple[Tensor, ...], whole: tuple[Tensor, ...]) -> None:
    """Finish the long rows of the forward pass from their pieces' sums, peaks and totals."""
    _merge(_merge_softmax, call, call.rows, partial, whole)


def merge_sums(
    call: Attention | Aggregate, csr: Csr, partial: tuple[Tensor, ...], whole: tuple[Tensor, ...]
) -> None:
    """Add up each long row's pieces of a vector per head, and of a scalar if there is one."""
    _merge(_merge_sums, call, csr, partial, whole)


def _merge(
    merger: Kernel,
    call: Attention | Aggregate,
    csr: Csr,
    partial: tuple[Tensor, ...],
    whole: tuple[Tensor, ...],
) -> None:
    pieces, features = csr.segments.shape[0], partial[0].shape[-1]
    if pieces:
        merger.launch(
            count_programs(call, pieces, cdiv(features, MERGE_FEATURES.value)),
            *(*partial, *whole, csr.ptr, csr.segments, pieces, call.nodes, call.heads, features),
        )
