"""ML-Decoder: a few fixed queries attend to the image, and each scores a group of labels.

Ridnik and others' classification head.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast.models._summary import Standardizer, Summary, as_tokens
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import Dropout, Flag, Head, Model, Size, Spec
from mlic_fast.models.registry import register


class SharedQueryAttention(nn.Module):
    """Multi-head attention whose queries are the same for every image.

    The keys have no bias, as the softmax would cancel it.
    """

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(dim, dim, bias=False)
        self.value = nn.Linear(dim, dim)
        self.output = nn.Linear(dim, dim)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Queries [K, dim] and tokens [B, P, dim] to [B, K, dim]."""
        (count, dim), patches = queries.shape, tokens.shape[1]
        query = self._split(self.query(queries))
        # Each order's multiplications for one image, divided by dim.
        direct = count * (2 * self.heads * patches + dim)
        projected = 2 * patches * (dim + count)
        attend = self._attend_directly if direct < projected else self._attend_projected
        return self.output(attend(query, tokens).flatten(2))

    def _attend_projected(self, query: Tensor, tokens: Tensor) -> Tensor:
        """The usual order, from queries [heads, K, F] to [B, K, heads, F]."""
        return F.scaled_dot_product_attention(
            query.expand(tokens.shape[0], -1, -1, -1),
            self._split(self.key(tokens)),
            self._split(self.value(tokens)),
            dropout_p=self.dropout.p if self.training else 0.0,
        ).transpose(1, 2)

    def _attend_directly(self, query: Tensor, tokens: Tensor) -> Tensor:
        """The same without a key or a value for any token.

        The keys' matrix goes into the queries, and the values' is applied to the weighted sums.
        """
        heads, count, width = query.shape
        probes = (query * width**-0.5) @ self.key.weight.unflatten(0, (heads, width))
        shares = self.dropout(F.linear(tokens, probes.flatten(0, 1)).mT.softmax(2))
        sums = (shares @ tokens).unflatten(1, (heads, count))  # [B, heads, K, dim]
        values = torch.einsum("bhkd,hfd->bkhf", sums, self.value.weight.unflatten(0, (heads, -1)))
        totals = shares.sum(2).unflatten(1, (heads, count))  # not 1 after dropout
        return values + totals.mT[..., None] * self.value.bias.unflatten(0, (heads, -1))

    def _split(self, x: Tensor) -> Tensor:
        """[..., N, dim] to [..., heads, N, F]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)


class DecoderHead(Head):
    form = "ml_decoder"

    queries: Tensor

    def __init__(
        self,
        labels: int,
        channels: int,
        dim: int,
        queries: int,
        heads: int,
        feed_forward: int,
        dropout: float,
        standardize: bool,
    ) -> None:
        super().__init__()
        self.standardizer = Standardizer(channels) if standardize else None
        self.group = math.ceil(labels / min(labels, queries))
        count = math.ceil(labels / self.group)  # any further query would have no label
        self.register_buffer("queries", torch.randn(count, dim))
        self.projection = nn.Linear(channels, dim)
        self.dropout = nn.Dropout(dropout)
        self.query_norm = nn.LayerNorm(dim)
        self.attention = SharedQueryAttention(dim, heads, dropout)
        self.attention_norm = nn.LayerNorm(dim)
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, feed_forward),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(feed_forward, dim),
        )
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.weight = nn.Parameter(torch.empty(labels, dim).uniform_(-(dim**-0.5), dim**-0.5))
        self.bias = nn.Parameter(torch.zeros(labels))

    def forward(self, features: Tensor) -> Tensor:
        x = self.query_norm(self.queries + self.dropout(self.queries))
        x = self.attention_norm(x + self.dropout(self.attention(x, self._tokens(features))))
        x = self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))
        labels, count = self.weight.shape[0], self.queries.shape[0]
        groups = F.pad(self.weight, (0, 0, 0, count * self.group - labels))
        logits = torch.einsum("bkd,kgd->bkg", x, groups.unflatten(0, (count, self.group)))
        return logits.flatten(1)[:, :labels] + self.bias

    def classifiers(self) -> Tensor:
        return self.weight

    def start_from(self, summary: Summary) -> None:
        self.start_biases(summary.log_odds)
        if self.standardizer is not None:
            self.standardizer.fit(summary)

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        self.bias.copy_(values)

    def _tokens(self, features: Tensor) -> Tensor:
        tokens = as_tokens(features)
        if self.standardizer is not None:
            tokens = self.standardizer(tokens)
        return self.projection(tokens).relu()


@register
class MLDecoder(Model):
    """Its cost hardly grows with the labels. It gives the logits of timm's layer of this name.

    Args:
        dim, feed_forward: The widths of the queries and of the feed-forward layer.
        queries: The most queries. There are never more than labels.
        heads, dropout: Those of the attention.
        standardize: As in ``linear``. This is ours.
    """

    name = "ml_decoder"
    default_backbone = "tresnet_l"

    def __init__(
        self,
        spec: Spec,
        *,
        dim: Size = 768,
        queries: Size = 100,
        heads: Size = 8,
        feed_forward: Size = 2048,
        dropout: Dropout = 0.1,
        standardize: Flag = False,
    ) -> None:
        super().__init__(spec)
        if dim % heads:
            raise ValueError(f"dim must be a multiple of heads ({heads}), got {dim}")
        self.backbone, (channels,) = create_backbone(spec.backbone, spec.pretrained, spatial=True)
        self.head = DecoderHead(
            len(spec.labels), channels, dim, queries, heads, feed_forward, dropout, standardize
        )
