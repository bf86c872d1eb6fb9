"""Reweighting on a GPU: count the edges, allocate them, then list and weigh them.

The host's calls cost more than the kernels, so the graph is put together from what they already
know, with one sort and no second check.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from mlic_fast.graph import Csr, Graph
from mlic_fast.kernels.contracts import Call, CountEdges, NotCanonical, Reweight, WeighEdges
from mlic_fast.reference.reweight_adjacency import BAD_COUNT, NO_DIAGONAL, SCHEMES

# A weight is at least min(p, 1 - p) / labels², so from this share on none is 0 in float32.
_LEAST_SHARE = 2.0**-64


def reweight_in_steps(call: Reweight, launch: Callable[[Call], None]) -> Graph:
    labels = call.labels
    tallies = call.counts.new_zeros(2 * labels + 3, dtype=torch.int64)
    row_degree, column_degree, faults = tallies.split_with_sizes([labels, labels, 3])
    launch(CountEdges(call, row_degree, column_degree, faults))

    sizes = tallies[:-3].view(2, labels) + 1
    row_ptr, column_ptr = (side.cumsum(0) for side in F.pad(sizes, (1, 0)).unbind())
    facts = torch.cat([faults, row_ptr[-1:], sizes.amax(1)]).tolist()
    bad_count, no_diagonal, not_canonical, edges, longest_row, longest_column = facts
    if not_canonical:
        raise NotCanonical
    if bad_count or no_diagonal:
        raise ValueError(BAD_COUNT if bad_count else NO_DIAGONAL)
    row, column = tallies.new_empty(edges), tallies.new_empty(edges)
    weight = tallies.new_empty(edges, dtype=torch.float32)
    launch(WeighEdges(call, row_degree, column_degree, row_ptr[:-1], edges, row, column, weight))

    as_listed, by_column = torch.arange(edges, device=row.device), column.int().argsort(stable=True)
    rows = Csr.build(row_ptr, column, as_listed, longest_row)
    columns = Csr.build(column_ptr, row[by_column], by_column, longest_column)
    if SCHEMES[call.scheme] == "reweighted":  # the transpose, whose edges go in the columns' order
        edge_index, weight = torch.stack([columns.index, column[by_column]]), weight[by_column]
        place = torch.empty_like(by_column).scatter_(0, by_column, as_listed)
        rows, columns = columns._replace(edge=as_listed), rows._replace(edge=place)
    else:
        edge_index = torch.stack([column, row])
    if min(call.p, 1 - call.p) < _LEAST_SHARE:
        return Graph.from_edges(edge_index[:, weight != 0], labels, weight[weight != 0])
    return Graph(edge_index, weight, rows, columns)
