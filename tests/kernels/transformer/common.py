"""Small random networks, in the form that both the kernel and its reference take."""

from typing import NamedTuple

import torch

from mlic_fast.kernels import transformer as kernel
from mlic_fast.reference import transformer as reference
from mlic_fast.reference.transformer import Norm, rounded


class Case(NamedTuple):
    images: torch.Tensor
    start: torch.Tensor
    layers: list
    sizes: kernel.Sizes

    def fused(self, threads=1, images=None):
        images = self.images if images is None else images
        layers = kernel.packed(self.layers)
        return kernel.transformer(images, self.start.T, layers, self.sizes, threads)

    def expected(self):
        sizes = self.sizes
        return reference.transformer(*self[:3], sizes.heads, sizes.patch, sizes.epsilon)


def case(
    width=32,
    heads=2,
    hidden=48,
    blocks=1,
    sides=(20, 28),
    patch=4,
    prefix=1,
    batch=2,
    wide=False,
    silent=(),
    sharpness=1.0,
    ends_in_norm=True,
    seed=0,
):
    """The ``silent`` products of each block have no weights. Numbers 1 and 3 end a branch."""
    random = torch.Generator().manual_seed(seed)
    sizes = kernel.Sizes(blocks, width, heads, hidden, 3, patch, 1e-6, ends_in_norm)

    def noise(*shape):
        return torch.randn(shape, generator=random)

    def norm():
        return Norm(1 + 0.3 * noise(width), 0.3 * noise(width))

    embedding, *rest = sizes.products()
    layers = [rounded(noise(*embedding) / embedding[1] ** 0.5, noise(width), wide=True)]
    for at, (rows, inputs) in enumerate(rest):
        weight = noise(rows, inputs) / inputs**0.5 * (at % 4 not in silent)
        weight[: width * (at % 4 == 0)] *= sharpness / (width / heads) ** 0.5
        layers += [norm()] * (at % 2 == 0) + [rounded(weight, 0.2 * noise(rows), wide=wide)]
    tokens = prefix + -(-sides[0] // patch) * -(-sides[1] // patch)
    layers += [norm()] * ends_in_norm
    return Case(noise(batch, 3, *sides), noise(tokens, width), layers, sizes)


def errors(found, expected):
    """Each token's, as a share of its length."""
    return (found - expected).norm(dim=2) / expected.norm(dim=2)
