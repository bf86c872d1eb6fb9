"""ML-M-GAT: graph attention over the labels gives a matrix that mixes the label scores.

Shi, Li and Han's multi-label classification by a multi-head graph attention network.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast.graph import Graph
from mlic_fast.models._label_inputs import GraphModel, node_vectors, pair_counts
from mlic_fast.models._readout import AVERAGED, Affine, Classifier, Reading, Readout
from mlic_fast.models.base import Flag, OptionalSize, Size, Spec
from mlic_fast.models.registry import register
from mlic_fast.nn import GraphAttention, GraphBuffer
from mlic_fast.reference.reweight_adjacency import BAD_COUNT, NO_DIAGONAL


def conditional_graph(counts: Tensor) -> Graph:
    """P(j | i) at row i, column j, wherever it is above 0, and 1 on the whole diagonal."""
    pairs = counts.cpu().to_dense().double()
    own = pairs.diagonal()[:, None]
    if not (pairs.isfinite() & (pairs >= 0)).all():
        raise ValueError(BAD_COUNT)
    if ((pairs > 0) & (own == 0)).any():
        raise ValueError(NO_DIAGONAL)
    return Graph.from_dense(torch.where(pairs > 0, pairs / own, 0).fill_diagonal_(1))


class GAT(Classifier):
    """logits = classifier(Z·x), for an image's C scores x and Z = ELU(attention over the labels).

    With ``residual``, I + Z takes the place of Z. With ``edge_prior``, the log of each edge's
    weight is added to its attention score.
    """

    form = "ml_m_gat"
    embeddings: Tensor

    def __init__(
        self,
        graph: Graph,
        embeddings: Tensor,
        channels: int,
        hidden: int,
        label_dim: int,
        heads: int,
        residual: bool,
        edge_prior: bool,
    ) -> None:
        super().__init__()
        labels = len(embeddings)
        self.residual = residual
        self.edge_prior = edge_prior
        self.adjacency = GraphBuffer(graph)
        self.register_buffer("embeddings", embeddings)
        self.hidden = nn.Linear(channels, hidden)
        self.scores = nn.Linear(hidden, labels)  # the paper's 1×1 convolution, on a 1×1 map
        self.projection = nn.Linear(embeddings.shape[1], label_dim)
        self.attention = GraphAttention(label_dim, labels, heads=heads, bias=False)
        self.classifier = nn.Linear(labels, labels)
        # Start close to a linear model. The paper does not say how its layers start.
        nn.init.eye_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)
        if not residual:
            self._start_at_the_shares()

    @torch.no_grad()
    def _start_at_the_shares(self) -> None:
        """Let label j's value be the j-th unit vector in every head, so Z holds the shares α.

        With random values Z is small and nearly singular, and few gradients pass through it.
        """
        nodes = self.projection(self.embeddings)
        values = torch.linalg.pinv(nodes, rtol=1e-2).T
        values /= (values * nodes).sum(1).mean()  # 1, unless the labels outnumber the width
        self.attention.weight.copy_(values.repeat(self.attention.heads, 1))

    def forward(self, x: Tensor) -> Tensor:
        """The logits [B, C] of pooled images [B, D]. The numbers are the paper's equations."""
        graph = self.adjacency.graph
        scores = self.scores(self.hidden(x))  # (1), (2)
        nodes = self.projection(self.embeddings)  # (3)
        prior = graph.weight.log() if self.edge_prior else None
        # Z[i] = ELU(mean over heads of Σⱼ αᵢⱼ·W·nodes[j]), where αᵢ is a softmax over the
        # neighbours j of LeakyReLU(a·[W·nodes[i], W·nodes[j]]).
        z = F.elu(self.attention(nodes, graph, prior))  # (5) to (8)
        mixed = F.linear(scores, z)
        return self.classifier(scores + mixed if self.residual else mixed)  # (10)

    def matrix(self) -> Affine:
        """The same layers, multiplied out: they are affine in the image."""
        graph = self.adjacency.graph
        prior = graph.weight.log() if self.edge_prior else None
        z = F.elu(self.attention(self.projection(self.embeddings), graph, prior))

        def mix(scores: Tensor) -> Tensor:
            return scores + F.linear(scores, z) if self.residual else F.linear(scores, z)

        columns = mix((self.scores.weight @ self.hidden.weight).T)
        bias = self.classifier(mix(self.scores(self.hidden.bias)))
        return F.linear(self.classifier.weight, columns), bias

    def start_biases(self, values: Tensor) -> None:
        self.classifier.bias.copy_(values)


@register
class MLMGAT(GraphModel):
    """A label attends to itself, and to each label that it has been seen with.

    Args:
        residual: Mix by I + Z. ``False`` is the paper's Z, whose rows are nearly equal without the
            edge weights.
        edge_prior: Add log P(j | i) to the attention score, so that an edge's share is in
            proportion to its weight. The paper names these weights, but gives no equation for them.
        heads: The attention heads.
        hidden: The width of the image's first layer. By default it is the backbone's.
        label_dim: The width that the label vectors are projected to.
        one_hot: As in ``ml_gcn``.

    Departures:
        The start: The paper gives none, and a random Z is nearly singular and stalls. Here the last
            layer starts as the identity, and Z as the attention's shares.
        Activation: The paper names none. ELU is that of the first graph attention network.
        Label vectors: Unless given, they are random, 1,024 wide and of length 6, in place of
            word2vec.
        The backbone: The paper first trains it on the data set. The setting ``backbone_first`` does
            that.
    """

    name = "ml_m_gat"

    @classmethod
    def label_limit(cls, options: Mapping[str, Any]) -> int:
        return 4096  # the attention values, [C, heads, C], take 512 MiB at this many

    def __init__(
        self,
        spec: Spec,
        *,
        residual: Flag = True,
        edge_prior: Flag = False,
        heads: Size = 8,
        hidden: OptionalSize = None,
        label_dim: Size = 256,
        one_hot: Flag = False,
        reading: Reading = AVERAGED,
    ) -> None:
        super().__init__(spec)
        embeddings = node_vectors(spec, one_hot, width=1024, length=6.0)
        graph = conditional_graph(pair_counts(spec))
        self.backbone, (width,) = reading.backbone(spec)
        gat = GAT(graph, embeddings, width, hidden or width, label_dim, heads, residual, edge_prior)
        self.head = Readout(gat, width, reading)
