"""ML-M-GAT: graph attention over the labels gives a matrix that mixes the label scores."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._checks import check_count, check_flag
from mlic_fast.graph import Graph
from mlic_fast.models._affine import AS_THEY_ARE, AffineHead, Reading
from mlic_fast.models._label_inputs import node_vectors, pair_counts
from mlic_fast.models._neighbours import AttendedHead, checked_link
from mlic_fast.models._pooling import PEAK_SHARE
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import Model, Spec
from mlic_fast.models.registry import model_options, register
from mlic_fast.nn import GraphAttention, GraphBuffer
from mlic_fast.reference.reweight_adjacency import BAD_COUNT, NO_DIAGONAL


def conditional_graph(counts: Tensor) -> Graph:
    """P(j | i) at row i, column j, wherever it is above 0, and 1 on the whole diagonal."""
    pairs = counts.to_dense().double()
    own = pairs.diagonal()[:, None]
    if not (pairs.isfinite() & (pairs >= 0)).all():
        raise ValueError(BAD_COUNT)
    if ((pairs > 0) & (own == 0)).any():
        raise ValueError(NO_DIAGONAL)
    return Graph.from_dense(torch.where(pairs > 0, pairs / own, 0).fill_diagonal_(1))


class GATHead(AffineHead):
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
        *,
        hidden: int,
        label_dim: int,
        heads: int,
        residual: bool,
        edge_prior: bool,
        pooling: str,
        reading: Reading = AS_THEY_ARE,
    ) -> None:
        super().__init__(pooling, channels, reading)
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
        if residual:  # start close to a linear model, and let the graph correct it
            nn.init.eye_(self.classifier.weight)
            nn.init.zeros_(self.classifier.bias)

    def score(self, x: Tensor) -> Tensor:
        scores = self.scores(self.hidden(x))
        return self.classifier(self._mix(scores, self._relations()))

    def _set_biases(self, values: Tensor) -> None:
        self.classifier.bias.copy_(values)

    def _relations(self) -> Tensor:
        """Z, [C, C]."""
        graph = self.adjacency.graph
        edge_bias = graph.weight.log() if self.edge_prior else None
        return F.elu(self.attention(self.projection(self.embeddings), graph, edge_bias))

    def _mix(self, scores: Tensor, relations: Tensor) -> Tensor:
        mixed = F.linear(scores, relations)
        return scores + mixed if self.residual else mixed

    def _affine(self) -> tuple[Tensor, Tensor]:
        """The weight [C, D] and bias [C] of the whole head, which is affine in the image."""
        relations = self._relations()
        columns = self._mix((self.scores.weight @ self.hidden.weight).T, relations)
        bias = self.classifier(self._mix(self.scores(self.hidden.bias), relations))
        return F.linear(self.classifier.weight, columns), bias


@register
class MLMGAT(Model):
    name = "ml_m_gat"
    uses_graph = True
    max_labels = 4096  # the attention values, [C, heads, C], take 512 MiB at this many
    head: GATHead | AttendedHead

    @classmethod
    def label_limit(cls, options: Mapping[str, Any]) -> int | None:
        return None if options.get("neighbours") else cls.max_labels

    def __init__(
        self,
        spec: Spec,
        *,
        residual: bool = True,
        edge_prior: bool = False,
        heads: int = 8,
        hidden: int | None = None,
        label_dim: int = 256,
        pooling: str = "avg",
        one_hot: bool = False,
        standardize: bool = False,
        grid: int | None = None,
        peak_share: float = PEAK_SHARE,
        class_token: float = 0.0,
        neighbours: int = 0,
        p: float = 0.2,
    ) -> None:
        super().__init__(spec)
        check_flag("residual", residual)
        check_flag("edge_prior", edge_prior)
        check_count("heads", heads, 1)
        check_count("label_dim", label_dim, 1)
        reading = Reading(standardize, grid, peak_share).checked(pooling)
        check_count("neighbours", neighbours)
        if neighbours:
            link, counts = (
                checked_link(spec, model_options(self.name), neighbours, p),
                pair_counts(spec),
            )
            self.backbone, (width,) = create_backbone(
                spec.backbone, spec.pretrained, class_token=class_token
            )
            self.head = AttendedHead(link, counts, width, pooling, reading, heads)
            return
        if p != model_options(self.name)["p"]:
            raise ValueError("p is the share of a label's neighbours, and needs neighbours above 0")
        if hidden is not None:
            check_count("hidden", hidden, 1)
        embeddings = node_vectors(spec, one_hot, width=1024, length=6.0)
        graph = conditional_graph(pair_counts(spec))
        self.backbone, (channels,) = create_backbone(
            spec.backbone, spec.pretrained, class_token=class_token
        )
        self.head = GATHead(
            graph,
            embeddings,
            channels,
            hidden=hidden or channels,
            label_dim=label_dim,
            heads=heads,
            residual=residual,
            edge_prior=edge_prior,
            pooling=pooling,
            reading=reading,
        )

    @property
    def label_graph(self) -> Graph | None:
        return self.head.adjacency.graph
