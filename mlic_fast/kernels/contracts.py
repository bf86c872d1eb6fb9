"""What each kernel is given. ``csrc/common/arguments.h`` holds the same structs in C++.

The ops check and allocate, so a kernel may rely on this: every tensor is contiguous, of the stated
size and on one device, and no size is 0. An address is aligned to one element and no more. Outputs
arrive uninitialised and must be written in full; an output of ``None`` is not wanted. "Real" is
float32, bfloat16 or float16, the same for all such tensors of a call.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlic_fast.graph import Csr

TARGET_DTYPES = (torch.float32, torch.int64, torch.int8, torch.uint8, torch.bool)
"""What the loss reads without a copy, besides the logits' own dtype."""

COUNT_DTYPES = (torch.int64, torch.int32, torch.float32, torch.float64)
"""What reweighting reads without a copy."""


class Loss(NamedTuple):
    """The asymmetric loss, its gradient, or both in one pass.

    A target outside [0, 1] that is not UNKNOWN raises ``BAD_TARGET`` from the ``cpu`` back end. The
    others make that element's loss and gradient NaN.
    """

    logits: Tensor  # [rows, labels] real
    targets: Tensor  # [rows, labels], see TARGET_DTYPES
    weight: Tensor | None  # [labels] float32
    pos_weight: Tensor | None  # [labels] float32, on the positive's term alone
    rows: int
    labels: int
    gamma_pos: float
    gamma_neg: float
    clip: float
    detach_focus: bool
    scale: float  # multiplies `total` and `grad`
    mean: bool = False  # whether `total` is also divided by max(known elements, 1)
    upstream: Tensor | None = None  # float32; multiplies `grad` of the known elements
    upstream_step: int = 0  # 0: one value for all. 1: [rows, labels]
    elements: Tensor | None = None  # out: [rows, labels] float32. Never with `total` or `grad`
    total: Tensor | None = None  # out: [] float32, the sum · scale
    mean_factor: Tensor | None = None  # out, with `mean`: [] float32, the factor that `grad` lacks
    grad: Tensor | None = None  # out: like `logits`. Never with both `total` and `upstream`


class Rescale(NamedTuple):
    """``grad *= upstream * mean_factor`` in place. A factor of 1 touches no memory."""

    grad: Tensor  # [size] real
    upstream: Tensor  # [] float32
    mean_factor: Tensor | None  # [] float32; None is 1
    size: int


class Attention(NamedTuple):
    """What both passes of graph attention read."""

    values: Tensor  # [batch, nodes, heads, features] real
    source_score: Tensor  # [batch, nodes, heads] float32
    target_score: Tensor  # [batch, nodes, heads] float32
    edge_bias: Tensor | None  # [edges] float32, indexed by `Csr.edge`
    seed: Tensor | None  # [] int64; None without dropout. `reference.keep_mask` defines the mask
    rows: Csr
    columns: Csr
    batch: int
    nodes: int
    heads: int
    features: int
    edges: int
    negative_slope: float
    drop_threshold: int
    keep_scale: float  # 1 / (1 - dropout)
    concat: bool


class AttentionForward(NamedTuple):
    """An edge's share is ``exp(score - peak) * inverse_sum``. Both are 0 in a row with no edge."""

    inputs: Attention
    out: Tensor  # out: [batch, nodes, heads if concat else 1, features] real
    peak: Tensor  # out: [batch, nodes, heads] float32
    inverse_sum: Tensor  # out: [batch, nodes, heads] float32


class AttentionBackward(NamedTuple):
    inputs: Attention
    peak: Tensor
    inverse_sum: Tensor
    grad_out: Tensor  # like `out`
    grad_values: Tensor  # out: like `values`
    grad_source: Tensor  # out: like `source_score`
    grad_target: Tensor  # out: like `target_score`
    grad_bias: Tensor | None  # out: like `edge_bias`


class Aggregate(NamedTuple):
    """``out[b, i] = Σ weight[b, edge] · x[b, index]`` over row i of ``csr``: both passes of the op.

    Backward walks the columns, with the gradient as ``x`` and the op's input as ``own``.
    """

    x: Tensor  # [batch, nodes, features] real
    weight: Tensor  # [batch or 1, edges] float32, indexed by `Csr.edge`
    own: Tensor | None  # like `x`; only with `dots`
    csr: Csr
    batch: int
    nodes: int
    features: int
    edges: int
    weight_step: int  # from one sample's weights to the next: `edges`, or 0 if they are shared
    out: Tensor  # out: like `x`
    dots: Tensor | None  # out: [batch, edges] float32, own[b, i] · x[b, index] at `Csr.edge`

    @property
    def heads(self) -> int:
        """It walks its rows as attention with one head does."""
        return 1


class Reweight(NamedTuple):
    """The whole of ``reweight_adjacency``, for ``Backend.reweight``.

    Sparse indices arrive unchecked: to check them on the way costs far less than torch's check.
    """

    counts: Tensor  # [labels, labels], or the values of a CSR matrix; see COUNT_DTYPES
    ptr: Tensor | None  # [labels + 1] int64 when sparse
    # When sparse: the columns, [stored] int64.
    index: Tensor | None  # type: ignore[assignment]  # hides tuple.index
    labels: int
    stored: int  # elements of `counts`: the one size that may be 0
    tau: float
    p: float
    scheme: int  # its place in `reference.reweight_adjacency.SCHEMES`


class NotCanonical(ValueError):
    """The pointers of sparse counts are wrong, or a row's columns are out of range or of order."""


class CountEdges(NamedTuple):
    """The first GPU step of reweighting: how many entries B has in each row and column."""

    inputs: Reweight
    row_degree: Tensor  # [labels] int64 zeros, to set
    column_degree: Tensor  # [labels] int64 zeros, to add to
    faults: Tensor  # [3] int64 zeros, to set for BAD_COUNT, NO_DIAGONAL and NotCanonical


class WeighEdges(NamedTuple):
    """The second: the entries of D^-½ A D^-½, by row and then by column."""

    inputs: Reweight
    row_degree: Tensor
    column_degree: Tensor
    start: Tensor  # [labels] int64: where each row's `row_degree + 1` entries begin
    edges: int
    row: Tensor  # out: [edges] int64
    column: Tensor  # out: [edges] int64
    weight: Tensor  # out: [edges] float32, computed in float64


class ExpandForward(NamedTuple):
    """``interaction_features``. Its width is ``features + features * (features + 1) / 2``."""

    x: Tensor  # [rows, features] real
    rows: int
    features: int
    out: Tensor  # out: [rows, width] real


class ExpandBackward(NamedTuple):
    x: Tensor
    rows: int
    features: int
    grad_out: Tensor  # [rows, width] real
    grad_x: Tensor  # out: like `x`


class Linear(NamedTuple):
    """What both passes of ``interaction_linear`` read."""

    x: Tensor  # [rows, features] real
    weight: Tensor  # [outputs, width] real
    rows: int
    features: int
    outputs: int


class LinearForward(NamedTuple):
    inputs: Linear
    bias: Tensor | None  # [outputs] real
    out: Tensor  # out: [rows, outputs] real


class LinearBackward(NamedTuple):
    inputs: Linear
    grad_out: Tensor  # [rows, outputs] real
    grad_x: Tensor | None  # out: like `x`
    grad_weight: Tensor | None  # out: like `weight`
    grad_bias: Tensor | None  # out: [outputs] real


class Peak(NamedTuple):
    """What both passes of ``peak_scores`` read."""

    features: Tensor  # [batch, patches, depth]: like `weight`, or half precision beside float32
    weight: Tensor  # [labels, depth] real
    batch: int
    patches: int
    depth: int
    labels: int


class PeakForward(NamedTuple):
    """Scores are compared in float32. The first NaN wins, or else the first of the highest.

    Equal patches must get equal bits wherever they are in a tile, or their tie would be lost.
    """

    inputs: Peak
    out: Tensor  # out: [batch, labels] real
    indices: Tensor  # out: [batch, labels] int64, each in [0, patches)


class PeakBackward(NamedTuple):
    """``indices`` arrive unchecked: one outside [0, patches) adds to neither gradient."""

    inputs: Peak
    indices: Tensor
    grad_out: Tensor  # like `out`
    grad_features: Tensor | None  # out: like `features`, with zeros at a patch that won nothing
    grad_weight: Tensor | None  # out: like `weight`


class Transformer(NamedTuple):
    """The CPU alone has this kernel. ``kernels/transformer.py`` describes its first fields."""

    words: Tensor
    constants: Tensor
    wide: Tensor
    blocks: int
    width: int
    heads: int
    hidden: int
    channels: int
    patch: int
    epsilon: float
    ends_in_norm: bool
    images: Tensor  # [batch, channels, image_height, image_width] float32
    start: Tensor  # [width, tokens] float32
    batch: int
    image_height: int
    image_width: int
    down: int  # patches
    across: int
    tokens: int  # the last down × across have the patches
    out: Tensor  # out: [batch, tokens, width] float32
    seconds: Tensor | None  # [steps] float64, to which the time of each is added


Call = (
    Loss
    | Rescale
    | AttentionForward
    | AttentionBackward
    | Aggregate
    | CountEdges
    | WeighEdges
    | ExpandForward
    | ExpandBackward
    | LinearForward
    | LinearBackward
    | PeakForward
    | PeakBackward
)
