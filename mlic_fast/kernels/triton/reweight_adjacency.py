"""Reweighting: count the links, list them, weigh them. The arithmetic is in float64.

A dense matrix is walked as a sparse one whose rows are full, so one set of kernels serves both.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from mlic_fast.kernels.contracts import CountEdges, Reweight, WeighEdges
from mlic_fast.kernels.triton.launch import cdiv, kernel, or_null, scratch
from mlic_fast.kernels.triton.primitives import flatten, present
from mlic_fast.reference.reweight_adjacency import SCHEMES

PAPER = tl.constexpr(SCHEMES.index("paper"))
BINARY = tl.constexpr(SCHEMES.index("binary"))
ROWS = tl.constexpr(4)
SPAN = tl.constexpr(256)


@triton.jit
def _own_labels() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _are_canonical(
    ptr: tl.tensor, index: tl.tensor, labels: tl.tensor, stored: tl.tensor
) -> tl.tensor:
    """Whether this program's rows lie inside the arrays, with columns in range and ascending."""
    label = _own_labels()
    wanted = (label < labels) & present(ptr)
    first, end = tl.load(ptr + label, wanted, 0), tl.load(ptr + label + 1, wanted, 0)
    outside = (first < 0) | (end < first) | (end > stored) | ((label == 0) & (first != 0))
    outside |= wanted & (label == labels - 1) & (end != stored)
    length = tl.where(outside, 0, end) - tl.where(outside, 0, first)
    faulty = tl.broadcast_to(outside, (ROWS, SPAN))
    for done in range(0, tl.max(length), SPAN):
        step = done + tl.arange(0, SPAN)[None, :]
        live = step < length
        place = index + tl.where(outside, 0, first) + step
        column = tl.load(place, live, 0)
        faulty |= (column <= tl.load(place - 1, live & (step > 0), -1)) | (column >= labels)
    return tl.max(faulty.to(tl.int32)) == 0


@triton.jit
def _rows(
    counts: tl.tensor, ptr: tl.tensor, index: tl.tensor, labels: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This program's labels, and the first position, length and own count of each: [ROWS, 1]."""
    label = _own_labels()
    exists = label < labels
    if present(ptr):
        first = tl.load(ptr + label, exists, 0)
        length = tl.load(ptr + label + 1, exists, 0) - first
        # Bisect for the last column that is not past the diagonal.
        low = first
        left = length
        while tl.max(left) > 1:
            half = left // 2
            low += tl.where(tl.load(index + low + half, half > 0, 0) <= label, half, 0)
            left -= half
        own = tl.load(counts + low, tl.load(index + low, length > 0, -1) == label, 0)
    else:
        first = label * labels
        length = tl.where(exists, labels, 0)
        own = tl.load(counts + first + label, exists, 0)
    return label, first, length.to(tl.int32), own.to(tl.float64)


@triton.jit
def _entries(
    counts: tl.tensor, index: tl.tensor, first: tl.tensor, length: tl.tensor, done: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The columns and counts of each row's next SPAN entries. Counts are 0 past its end."""
    step = done + tl.arange(0, SPAN)[None, :]
    live = step < length
    sparse = present(index)
    other = tl.where(sparse, tl.load(index + first + step, live & sparse, 0).to(tl.int32), step)
    return other, tl.load(counts + first + step, live, 0).to(tl.float64)


@triton.jit
def _is_linked(count: tl.tensor, own: tl.tensor, tau: tl.tensor) -> tl.tensor:
    # A zero would take the slow path of the division, and most counts are zero.
    return (count > 0) & (tl.where(count > 0, count, 1.0) / own >= tau)


@triton.jit
def _self_weight(p: tl.tensor, scheme: tl.tensor) -> tl.tensor:
    return tl.where(scheme == BINARY, 1.0, 1 - p)


@triton.jit
def _link_weight(
    p: tl.tensor, scheme: tl.tensor, in_row: tl.tensor, in_column: tl.tensor
) -> tl.tensor:
    neighbours = tl.where(scheme == PAPER, in_row.to(tl.int32), in_column.to(tl.int32))
    return tl.where(scheme == BINARY, 1.0, p / neighbours.to(tl.float64))


@kernel(warps=(8,))
def _count_links(
    row_degree: tl.tensor,
    column_degree: tl.tensor,
    counts: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    labels: tl.int64,
    tau: tl.float64,
    stored: tl.int64,
    faults: tl.tensor,
) -> None:
    if not _are_canonical(ptr, index, labels, stored):
        tl.atomic_or(faults + 2, 1, sem="relaxed")
        return
    label, first, length, own = _rows(counts, ptr, index, labels)
    links = tl.zeros((ROWS, SPAN), tl.int32)
    bad = tl.zeros((ROWS, SPAN), tl.int1)
    paired = tl.zeros((ROWS, SPAN), tl.int1)
    for done in range(0, tl.max(length), SPAN):
        other, count = _entries(counts, index, first, length, done)
        bad |= ~((count >= 0) & (count < float("inf")))
        paired |= count > 0
        linked = _is_linked(count, own, tau) & (other != label.to(tl.int32))
        links += linked.to(tl.int32)
        # Integers add up the same in any order.
        tl.atomic_add(column_degree + flatten(other), 1, flatten(linked), sem="relaxed")
    tl.store(row_degree + label, tl.sum(links, 1, keep_dims=True), label < labels)
    tl.atomic_or(faults, 1, tl.max(bad.to(tl.int32)) > 0, sem="relaxed")
    tl.atomic_or(faults + 1, 1, tl.max((paired & (own == 0)).to(tl.int32)) > 0, sem="relaxed")


@kernel(warps=(8,))
def _list_links(
    row_degree: tl.tensor,
    column_degree: tl.tensor,
    counts: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    labels: tl.int64,
    tau: tl.float64,
    p: tl.float64,
    scheme: tl.int32,
    start: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    scale: tl.tensor,
) -> None:
    """Also writes each label's D^-½, to ``scale``. Rows are read only to their last link."""
    label, first, length, own = _rows(counts, ptr, index, labels)
    exists = label < labels
    in_row = tl.load(row_degree + label, exists, 0).to(tl.int32)
    begin = tl.load(start + label, exists, 0)

    found = tl.zeros((ROWS, 1), tl.int32)
    before_diagonal = found
    degree = tl.zeros((ROWS, 1), tl.float64) + _self_weight(p, scheme)
    length = tl.where(in_row > 0, length, 0)
    longest = tl.max(length)
    done = tl.zeros_like(longest)
    while done < longest:
        other, count = _entries(counts, index, first, length, done)
        linked = _is_linked(count, own, tau) & (other != label.to(tl.int32))
        if tl.max(linked.to(tl.int32)) > 0:
            before = (linked & (other < label.to(tl.int32))).to(tl.int32)
            place = begin + (found + tl.cumsum(linked.to(tl.int32), 1) - before)
            tl.store(row + place, label, linked)
            tl.store(column + place, other, linked)
            found += tl.sum(linked.to(tl.int32), 1, keep_dims=True)
            before_diagonal += tl.sum(before, 1, keep_dims=True)
            link = _link_weight(p, scheme, in_row, tl.load(column_degree + other, linked, 1))
            degree += tl.sum(tl.where(linked, link, 0.0), 1, keep_dims=True)
            length = tl.where(found < in_row, length, 0)
            longest = tl.max(length)
        done += SPAN
    tl.store(row + begin + before_diagonal, label, exists)
    tl.store(column + begin + before_diagonal, label, exists)
    tl.store(scale + label, tl.where(degree > 0, 1 / tl.sqrt(degree), 0.0), exists)


@kernel(warps=(8,))
def _weigh_links(
    row_degree: tl.tensor,
    column_degree: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    edges: tl.int64,
    p: tl.float64,
    scheme: tl.int32,
) -> None:
    edge = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    i = tl.load(row + edge, edge < edges, 0)
    j = tl.load(column + edge, edge < edges, 0)
    link = _link_weight(p, scheme, tl.load(row_degree + i), tl.load(column_degree + j))
    entry = tl.where(i == j, _self_weight(p, scheme), link)
    scaled = tl.load(scale + i) * entry * tl.load(scale + j)
    tl.store(weight + edge, scaled.to(tl.float32), edge < edges)


def _matrix(call: Reweight) -> tuple[Any, ...]:
    sparse = (or_null(call.ptr, torch.int64), or_null(call.index, torch.int64))
    return (call.counts, *sparse, call.labels, call.tau)


def count_edges(call: CountEdges) -> None:
    _count_links.launch(
        cdiv(call.inputs.labels, ROWS.value),
        *(call.row_degree, call.column_degree, *_matrix(call.inputs)),
        *(call.inputs.stored, call.faults),
    )


def weigh_edges(call: WeighEdges) -> None:
    inputs, degrees = call.inputs, (call.row_degree, call.column_degree)
    listed = (call.row, call.column, scratch(call.row, inputs.labels, dtype=torch.float64))
    _list_links.launch(
        cdiv(inputs.labels, ROWS.value),
        *(*degrees, *_matrix(inputs), inputs.p, inputs.scheme, call.start, *listed),
    )
    _weigh_links.launch(
        cdiv(call.edges, SPAN.value),
        *(*degrees, *listed, call.weight, call.edges, inputs.p, inputs.scheme),
    )


LAUNCHERS = {CountEdges: count_edges, WeighEdges: weigh_edges}
