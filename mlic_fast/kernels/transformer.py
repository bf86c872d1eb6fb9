"""The CPU's kernel for ``reference.transformer``: packing its layers, and calling it."""

import math
import os
from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mlic_fast._checks import check_tensor
from mlic_fast.kernels.choice import BACKENDS
from mlic_fast.kernels.contracts import Transformer
from mlic_fast.kernels.native import CpuBackend
from mlic_fast.reference.transformer import GROUP, Layer, Norm, span_of

WIDEST_HEAD = 128
STEPS = ("embedding", "norms", "qkv", "attention", "projection", "expanding", "contracting")
"""The parts that the kernel can time."""

_CPU = torch.device("cpu")


class Sizes(NamedTuple):
    blocks: int
    width: int
    heads: int
    hidden: int
    channels: int
    patch: int
    epsilon: float
    ends_in_norm: bool

    def products(self) -> list[tuple[int, int]]:
        """The rows and the inputs of each."""
        width, pixels = self.width, GROUP * math.ceil(self.channels * self.patch**2 / GROUP)
        block = [(3 * width, width), (width, width), (self.hidden, width), (width, self.hidden)]
        return [(width, pixels), *block * self.blocks]

    def check(self) -> None:
        counts = self.width, self.heads, self.hidden, self.channels, self.patch
        if min(counts) < 1 or self.blocks < 0 or self.width % (GROUP * self.heads):
            raise ValueError(f"the width of an attention head is not a multiple of {GROUP}")
        if self.hidden % GROUP:
            raise ValueError(f"the width of the MLP is not a multiple of {GROUP}")
        if self.width > WIDEST_HEAD * self.heads:
            raise ValueError(f"an attention head is wider than {WIDEST_HEAD}")


class Packed(NamedTuple):
    """All layers in the order of their use, as ``csrc/cpu/transformer/product.h`` lays them out.

    Attributes:
        wide: For each product, whether its words hold shorts in place of bytes.
    """

    words: Tensor
    constants: Tensor
    wide: Tensor


def packed(layers: Iterable[Layer]) -> Packed:
    words, wide = [], []
    constants: list[Tensor] = []
    for layer in layers:
        if isinstance(layer, Norm):
            constants += layer
            continue
        wide.append(layer.whole[0].dtype == torch.int16)
        for at, (whole, steps) in enumerate(zip(layer.whole, layer.steps, strict=True)):
            words.append(
                whole.contiguous().view(torch.int32).unflatten(0, (-1, GROUP)).mT.flatten()
            )
            sums = whole.sum(1, dtype=torch.int32).float()
            constants.append(torch.stack([steps, sums, layer.bias * (at == 0)], 1).flatten())
    return Packed(torch.cat(words), torch.cat(constants), torch.tensor(wide, device=_CPU))


def variant() -> str:
    """The fastest instruction set here, or that which ``MLIC_FAST_CPU`` names."""
    backend = cast(CpuBackend, BACKENDS["cpu"])
    chosen = os.environ.get("MLIC_FAST_CPU")
    return backend.variant if chosen else backend.module.transformer_variants()[0]


def transformer(
    images: Tensor,
    start: Tensor,
    layers: Packed,
    sizes: Sizes,
    threads: int,
    seconds: Tensor | None = None,
) -> Tensor:
    """As ``reference.transformer``, but for ``start``, which is [D, T].

    Given ``seconds``, one thread does all the work, and adds the time of each of the `STEPS` to it.
    """
    _check(layers, sizes)
    batch, _, height, width = images.shape
    down, across, tokens = -(-height // sizes.patch), -(-width // sizes.patch), start.shape[1]
    check_tensor("images", images, [torch.float32], (batch, sizes.channels, height, width), _CPU)
    check_tensor(
        "start", start, [torch.float32], (sizes.width, max(tokens, down * across, 1)), _CPU
    )
    if seconds is not None:
        check_tensor("seconds", seconds, [torch.float64], (len(STEPS),), _CPU)
    out = torch.empty(batch, tokens, sizes.width, dtype=torch.float32, device=_CPU)
    inputs = (each.detach().contiguous() for each in (*layers, images, start))
    words, constants, wide, images, start = inputs
    shape = batch, height, width, down, across, tokens
    call = Transformer(words, constants, wide, *sizes, images, start, *shape, out, seconds)
    cast(CpuBackend, BACKENDS["cpu"]).run(call, variant(), threads)
    return out


def _check(layers: Packed, sizes: Sizes) -> None:
    """The kernel reads as much as the sizes call for."""
    sizes.check()
    products = sizes.products()
    check_tensor("wide", layers.wide, [torch.bool], (len(products),), _CPU)
    pairs = zip(products, layers.wide.tolist(), strict=True)
    words = sum(rows * inputs // (2 if wide else 4) for (rows, inputs), wide in pairs)
    constants = sum(3 * rows * math.ceil(inputs / span_of(inputs)) for rows, inputs in products)
    constants += 2 * sizes.width * (2 * sizes.blocks + sizes.ends_in_norm)
    check_tensor("words", layers.words, [torch.int32], (words,), _CPU)
    check_tensor("constants", layers.constants, [torch.float32], (constants,), _CPU)
