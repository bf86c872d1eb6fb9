"""Our model for thousands of labels: each label's classifier borrows from its nearest others'."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._sparse import checked_csr, to_csr
from mlic_fast.graph import Graph
from mlic_fast.models._label_inputs import GraphModel, given_vectors, pair_counts
from mlic_fast.models._readout import AVERAGED, Affine, Classifier, Reading, Readout
from mlic_fast.models.base import Count, Share, Size, Spec
from mlic_fast.models.registry import register
from mlic_fast.nn import GraphBuffer
from mlic_fast.reference.reweight_adjacency import BAD_COUNT, NO_DIAGONAL

# Chosen on Flickr8k, on images that were held out of its training set.
_FEW = 3.0  # is added to a label's images, so that one with none keeps some of its weight
_HALF_TRUSTED = 10.0  # a neighbour with this many images counts half
_PLENTY = 750.0  # a label with about this many images gives its neighbours the share p
_SHARPNESS = 4  # the power of the cosine between two labels' vectors

_AT_ONCE = 1 << 21  # pairs of labels

Edges = tuple[Tensor, Tensor, Tensor]
"""Each edge's label, its neighbour and its weight."""
Link = Callable[[Tensor], Graph]


class Neighbours(Classifier):
    """logits = x·Wᵀ + b, where W = A·V for the graph A and a classifier V[c] of each label.

    ``link`` makes such a graph of any pair counts, and A is that of ``counts``.

    Only stored runs have ``heads``, as those gain nothing. Attention then takes the place of A,
    with the graph's weights as its prior, over the classifiers cut into a slice for each head.
    """

    form = "neighbours"
    gain = 10.0  # lets this model train at the rate of the papers'; stored runs depend on it

    def __init__(self, link: Link, counts: Tensor, width: int, heads: int) -> None:
        super().__init__()
        self.link, graph = link, link(counts)
        self.weight = nn.Parameter(torch.zeros(graph.num_nodes, width))
        self.bias = nn.Parameter(torch.zeros(graph.num_nodes))
        self.adjacency = GraphBuffer(graph)
        count = math.gcd(heads, width)
        # The source's and the target's vector of each head. At zero, attention gives A itself.
        self.attention = nn.Parameter(torch.zeros(2, count, width // count)) if heads else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.gain * x, self._mixed(), self.gain * self.bias)

    def _mixed(self) -> Tensor:
        graph = self.adjacency.graph
        if self.attention is None:
            return graph @ self.weight
        values = self.weight.unflatten(1, self.attention.shape[1:])
        scores = self.gain**2 * torch.einsum("chf,shf->sch", values, self.attention)
        source, target = scores.to(values)
        prior = graph.weight.log()
        return ops.graph_attention(values, source, target, graph, edge_bias=prior, concat=True)

    def matrix(self) -> Affine:
        return self.gain * self._mixed(), self.gain * self.bias

    def loosen(self, factor: float) -> None:
        """Multiply the weights of the edges between labels, and let each row add up to 1 again."""
        (source, target), weight = self.adjacency.graph.edge_index, self.adjacency.weight
        weight *= torch.where(source == target, 1.0, factor)
        weight /= torch.bincount(target, weight)[target]


@register
class NeighboursModel(GraphModel):
    """A label's graph row holds itself and its nearest others, and adds up to 1. With n images for
    a label or a pair, j's weight for i is (n[i, j] / √(n[i]·n[j]) · n[j] / (n[j] + 10))², so a
    neighbour with few images counts less. Label vectors add as many neighbours again, weighted by
    the fourth power of their centred cosine.

    Args:
        neighbours: The most neighbours that a label gets from the pair counts.
        p: The odds of the neighbours' share are p / (1 − p) · √(750 / (n[i] + 3)). At 0.2 that is
            74% for a label with 3 images, and 18% for one with 1,000. 0 gives no edges.
    """

    name = "neighbours"

    def __init__(
        self,
        spec: Spec,
        *,
        neighbours: Size = 32,
        p: Share = 0.2,
        _heads: Count = 0,
        reading: Reading = AVERAGED,
    ) -> None:
        super().__init__(spec)
        link = partial(neighbour_graph, vectors=given_vectors(spec), neighbours=neighbours, p=p)
        counts = pair_counts(spec)
        self.backbone, (width,) = reading.backbone(spec)
        self.head = Readout(Neighbours(link, counts, width, _heads), width, reading)


def neighbour_graph(counts: Tensor, vectors: Tensor | None, neighbours: int, p: float) -> Graph:
    """Row i holds label i and its nearest labels, with weights that add up to 1.

    Labels are near if they share many of their images. With ``vectors`` [C, E], as many more are
    chosen by those, and the two kinds count alike. The fewer images a label has, the more of its
    weight goes to its neighbours. No dense matrix [C, C] is formed.

    Args:
        counts: Pair counts [C, C], dense or sparse.
    """
    csr = to_csr(counts) if counts.layout == torch.strided else checked_csr("cooccurrence", counts)
    size, own = len(counts), _own_counts(csr)
    parts = list(_by_images(csr, own, neighbours))
    if vectors is not None:
        parts += _by_vectors(vectors, neighbours)
    label, neighbour, weight = map(torch.cat, zip(*parts, strict=True))

    total = torch.bincount(label, weight, size)
    odds = p * (_PLENTY / (own + _FEW)).sqrt()
    share = torch.where(total > 0, odds / (odds + 1 - p), 0)
    selves = torch.arange(size)
    places = torch.cat([label * size + neighbour, selves * size + selves])
    places, merged = places.unique(return_inverse=True)
    weights = torch.bincount(merged, torch.cat([weight * (share / total)[label], 1 - share]))
    places, weights = places[weights.float() > 0], weights[weights.float() > 0]
    return Graph.from_edges(torch.stack([places % size, places // size]), size, weights)


def _entries(csr: Tensor) -> Iterator[Edges]:
    """The row, the column and the value of each entry, for a few whole rows at a time."""
    ptr, first = csr.crow_indices().long(), 0
    while first < len(csr):
        last = max(int(torch.searchsorted(ptr, ptr[first] + _AT_ONCE, right=True)) - 1, first + 1)
        own = slice(ptr[first], ptr[last])
        rows = first + torch.repeat_interleave(ptr[first : last + 1].diff())
        yield rows, csr.col_indices()[own].long(), csr.values()[own].double()
        first = last


def _own_counts(csr: Tensor) -> Tensor:
    own = torch.zeros(len(csr), dtype=torch.float64)
    for row, column, together in _entries(csr):
        if not (together.isfinite() & (together >= 0)).all():
            raise ValueError(BAD_COUNT)
        own[row[row == column]] = together[row == column]
    return own


def _by_images(csr: Tensor, own: Tensor, neighbours: int) -> Iterator[Edges]:
    """By the cosine between two labels' sets of images, less for a neighbour that has few."""
    for entries in _entries(csr):
        between = (entries[0] != entries[1]) & (entries[2] > 0)
        row, column, together = (part[between] for part in entries)
        if (own[row] * own[column] == 0).any():
            raise ValueError(NO_DIAGONAL)
        near = (
            together / (own[row] * own[column]).sqrt() * own[column] / (own[column] + _HALF_TRUSTED)
        )
        order = (row + 1 / (2 + near)).argsort(stable=True)  # by row, and the nearest first
        order = order[torch.arange(len(row)) - torch.searchsorted(row, row) < neighbours]
        yield _normalized(row[order], column[order], near[order].square())


def _by_vectors(vectors: Tensor, neighbours: int) -> Iterator[Edges]:
    """By the cosine between two labels' vectors, once their mean is taken off."""
    unit, size = F.normalize(vectors - vectors.mean(0)), len(vectors)
    for rows in torch.arange(size).split(max(4 * _AT_ONCE // size, 1)):
        cosines = unit[rows] @ unit.T
        cosines[torch.arange(len(rows)), rows] = 0
        near, column = cosines.topk(min(neighbours, size))
        row, alike = rows[:, None].expand_as(column), near > 1e-4
        yield _normalized(row[alike], column[alike], near[alike].double() ** _SHARPNESS)


def _normalized(row: Tensor, column: Tensor, weight: Tensor) -> Edges:
    return row, column, weight / torch.bincount(row, weight)[row]
