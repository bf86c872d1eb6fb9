"""Random sizes, layouts, values and graphs, all decided by one seed."""

import math
import random

import torch

import mlic_fast as mf
from mlic_fast.graph import SEGMENT

FLOATS = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


class Draw(random.Random):
    """Also seeds torch. Sizes stay low if `small`, for back ends that are not compiled here."""

    def __init__(self, seed, device, small):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device, self.small = device, small

    def chance(self, probability):
        return self.random() < probability

    def size(self, most):
        """From 0 to `most`, often next to a power of two, where a vector or a tile ends."""
        most = min(most, 3 * math.isqrt(most)) if self.small else most
        if self.chance(0.02):
            return 0
        size = round(most ** math.sqrt(self.random()))
        if self.chance(0.4):
            size = 2 ** int(math.log2(size)) + self.randint(-1, 1)
        return max(1, min(size, most))

    def leading(self, rows):
        """Up to three dimensions that hold about `rows` rows at most."""
        count = self.choice([0, 1, 1, 1, 1, 2, 3])
        return [self.size(round(rows ** (1 / count))) for _ in range(count)]

    def sprinkle(self, tensor, values, share):
        picked = torch.tensor(values, dtype=tensor.dtype)[torch.randint(len(values), tensor.shape)]
        return torch.where(torch.rand(tensor.shape) < share, picked, tensor)

    def tensor(self, values, dtype=None):
        """`values` on the device, in a random layout whose gaps hold NaN or a bad integer."""
        values = values.to(self.device, dtype)
        if values.dim() == 0 or self.chance(0.5):
            return values
        if values.numel() and self.chance(0.15):
            return values.narrow(self.randrange(values.dim()), 0, 1).expand(values.shape)
        order = self.sample(range(values.dim()), values.dim())
        steps = [self.choice([1, 1, 2]) for _ in order]
        strides, extent = [0] * len(order), 1
        for dim, step in zip(order, steps, strict=True):
            strides[dim] = extent * step
            extent = strides[dim] * max(values.shape[dim], 1) + self.choice([0, 0, 3])
        offset = self.randrange(4)
        storage = values.new_full((offset + extent,), math.nan if values.is_floating_point() else 7)
        return storage.as_strided(values.shape, strides, offset).copy_(values)

    def graph(self):
        """Sparse, dense, with hubs that are cut into pieces, or with a skewed degree."""
        kind = self.choice(["even", "even", "skewed", "loops", "hubs"])
        nodes = self.size(60)
        if kind == "hubs":
            nodes = self.randint(SEGMENT - 1, SEGMENT + 9 if self.small else 3 * SEGMENT + 2)
        rate = {
            "even": torch.tensor(self.choice([0.05, 0.3, 1.0])),
            "skewed": torch.rand(nodes, 1) ** 3 + torch.rand(nodes) ** 3,
            "loops": torch.eye(nodes),
            "hubs": torch.tensor(self.choice([0.0, 0.005])),
        }[kind]
        present = torch.rand(nodes, nodes) < rate
        for _ in range(self.randint(1, 3) if kind == "hubs" else 0):
            side = self.choice([present, present.T])
            side[self.randrange(nodes)] = torch.rand(nodes) < self.choice([0.7, 1.0])
        edges = present.nonzero().T
        edges = edges[:, torch.randperm(edges.shape[1])]
        return mf.Graph.from_edges(edges, nodes, torch.randn(edges.shape[1])).to(self.device)
