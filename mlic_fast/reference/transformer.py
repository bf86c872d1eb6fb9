"""A vision transformer whose products are in integers, in plain PyTorch.

Its layers are a flat list: the patch embedding, six for each block, and perhaps a last norm. A
block has a norm, the product for queries, keys and values, the projection, a norm, and the two
products of the MLP. Attention takes its scores as exponents of two, with no further factor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 8
"""Each side of a product is a multiple of this."""

_LONGEST_SPAN = 512
_LARGEST_WEIGHT = {torch.int8: 127, torch.int16: 2047}
_LARGEST_INPUT = {torch.int8: 255, torch.int16: 2047}
_SMALLEST_STEP = 1e-20


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor


class Product(NamedTuple):
    """A linear layer whose inputs are cut into spans.

    Attributes:
        whole: For each span, the weights [rows, inputs] as int8, or as int16 if it is wide.
        steps: [spans, rows], what 1 stands for in each.
    """

    whole: list[Tensor]
    steps: Tensor
    bias: Tensor


Layer = Norm | Product


def span_of(inputs: int) -> int:
    """The length of each span but the last, which may be shorter."""
    return GROUP * math.ceil(inputs / math.ceil(inputs / _LONGEST_SPAN) / GROUP)


def rounded(weight: Tensor, bias: Tensor, *, wide: bool) -> Product:
    """The layer with these float32 weights, in bytes or, if ``wide``, in 12 bits.

    Without VNNI, a processor adds the products of two neighbouring bytes in 16 bits. So their sum
    must stay in range as they do. That costs under half a bit, where halving both would cost one.
    """
    dtype, whole, steps = torch.int16 if wide else torch.int8, [], []
    for span in weight.split(span_of(weight.shape[1]), 1):
        reach = span.abs().amax(1)
        if not wide:
            reach = reach.maximum((span[:, ::2] + span[:, 1::2]).abs_().amax(1))
        steps.append((reach / _LARGEST_WEIGHT[dtype]).clamp(min=_SMALLEST_STEP))
        whole.append((span / steps[-1][:, None]).round_().to(dtype))
    return Product(whole, torch.stack(steps), bias)


def product(x: Tensor, layer: Product) -> Tensor:
    """Each span of each token is rounded to even steps, between its lowest and highest value."""
    spans, total = x.split([each.shape[1] for each in layer.whole], -1), layer.bias
    for span, whole, steps in zip(spans, layer.whole, layer.steps, strict=True):
        low, high = span.aminmax(dim=-1, keepdim=True)
        reach = high.clamp(min=0) - low.clamp(max=0)
        step = (reach / (_LARGEST_INPUT[whole.dtype] - 1)).clamp(min=_SMALLEST_STEP)
        total = total + F.linear((span / step).round(), whole.to(x.dtype)) * step * steps
    return total


def attention(qkv: Tensor, heads: int) -> Tensor:
    """[B, T, 3 D] to [B, T, D]. The kernel rounds its inputs to 13 bits, and this does not."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, scale=math.log(2)).transpose(1, 2).flatten(2)


def transformer(
    images: Tensor, start: Tensor, layers: Sequence[Layer], heads: int, patch: int, epsilon: float
) -> Tensor:
    """Images [B, C, H, W] to tokens [B, T, D].

    ``start`` [T, D] is what each token holds before its patch is added. The last tokens have the
    patches, row by row, and a patch that passes the edge is filled with zeros.
    """

    def apply(x: Tensor, layer: Layer) -> Tensor:
        if isinstance(layer, Product):
            return product(x, layer)
        return F.layer_norm(x, x.shape[-1:], layer.gain, layer.shift, epsilon)

    height, width = images.shape[2:]
    pixels = F.unfold(
        F.pad(images, (0, -width % patch, 0, -height % patch)), patch, stride=patch
    ).mT
    pixels = F.pad(pixels, (0, -pixels.shape[2] % GROUP, len(start) - pixels.shape[1], 0))
    x, rest = start + apply(pixels, layers[0]), layers[1:]
    while len(rest) > 1:
        first_norm, qkv, projection, second_norm, expanding, contracting, *rest = rest
        x = x + apply(attention(apply(apply(x, first_norm), qkv), heads), projection)
        x = x + apply(F.gelu(apply(apply(x, second_norm), expanding)), contracting)
    return apply(x, rest[0]) if rest else x
