"""Reweighting on a GPU: count the edges, allocate them, then list and weigh them."""

from collections.abc import Callable

import torch

from mlic_fast.graph import Graph
from mlic_fast.kernels.contracts import Call, CountEdges, Reweight, WeighEdges
from mlic_fast.reference.reweight_adjacency import BAD_COUNT, NO_DIAGONAL, SCHEMES


def reweight_in_steps(call: Reweight, launch: Callable[[Call], None]) -> Graph:
    labels = call.labels
    tallies = call.counts.new_zeros(2 * labels + 2, dtype=torch.int64)
    row_degree, column_degree, faults = tallies.split([labels, labels, 2])
    launch(CountEdges(call, row_degree, column_degree, faults))

    size = row_degree + 1
    end = size.cumsum(0)
    bad_count, no_diagonal, edges = torch.cat([faults, end[-1:]]).tolist()
    if bad_count or no_diagonal:
        raise ValueError(BAD_COUNT if bad_count else NO_DIAGONAL)
    row, column = end.new_empty(edges), end.new_empty(edges)
    weight = end.new_empty(edges, dtype=torch.float32)
    launch(WeighEdges(call, row_degree, column_degree, end - size, edges, row, column, weight))

    target, source = (column, row) if SCHEMES[call.scheme] == "reweighted" else (row, column)
    order = torch.argsort(target * labels + source)
    order = order[weight[order] != 0]
    return Graph.from_edges(torch.stack([source[order], target[order]]), labels, weight[order])
