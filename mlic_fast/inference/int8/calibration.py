"""What values the tensors of a graph take on the user's images, and the bytes that suit them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.inference.engines.converted import INPUT, open_session
from mlic_fast.inference.int8.layers import Layer, Layout
from mlic_fast.inference.int8.rounding import rounded

_PLACES = 256  # of each image's, at most, from which a layer's moments are taken
_BLOCK = 576  # the most weights of a row that make up for one another's rounding
_FLOOR = 0.1  # of the mean channel's reach: one that was quiet so far may be louder on new images
_WINDOW = ("dilations", [1, 1]), ("pads", [0, 0]), ("strides", [1, 1])
_BIAS_LIMIT = 2**30


@dataclass(frozen=True)
class Coding:
    """A byte b in channel c stands for (b - zero) × step × profile[c]."""

    step: float
    zero: int
    profile: np.ndarray


@dataclass(frozen=True)
class Weights:
    """A layer's rows [O, K] as int8, for an input divided by its profile, and each row's step."""

    whole: np.ndarray
    steps: np.ndarray


class Calibration:
    """Runs the float32 graph on ``images``, each [1, 3, S, S].

    Attributes:
        codings: For the input of every layer, and every tensor that may pass on as bytes.
        weights: For every layer.
    """

    def __init__(self, layout: Layout, images: Iterable[np.ndarray]) -> None:
        layers = list(layout.layers.values())
        convolutions = [layer for layer in layers if layer.is_convolution]
        carriers = layout.carriers(convolutions)
        maps = {layout.result(node) for node in (*(c.node for c in convolutions), *carriers)}
        maps |= {layer.input for layer in convolutions}
        names = sorted(maps | {layer.input for layer in layers})
        session = open_session(layout.with_outputs(names), torch.get_num_threads())
        lows: dict[str, Tensor] = {}
        highs: dict[str, Tensor] = {}
        moments: dict[str, Tensor] = {}
        random = torch.Generator().manual_seed(0)
        for image in images:
            found = map(torch.from_numpy, session.run(None, {INPUT: image}))
            values = dict(zip(names, found, strict=True))
            for name, x in values.items():
                x = x.transpose(0, 1).flatten(1).T if name in maps else x.flatten(0, -2)
                low, high = x.amin(0), x.amax(0)
                lows[name] = torch.minimum(low, lows.get(name, torch.zeros(())))
                highs[name] = torch.maximum(high, highs.get(name, torch.zeros(())))
            for layer in layers:
                x = _blocks(layer, values[layer.input], random)
                if layer.name in moments:
                    moments[layer.name].baddbmm_(x, x.mT)
                else:
                    moments[layer.name] = x @ x.mT
        if not all((highs[name] - lows[name]).isfinite().all() for name in names):
            raise ValueError("the backbone gives NaN or infinity on these images")

        # The terms of a sum and the sum itself must have the same profile.
        groups = {name: {name} for name in names}
        for node in carriers:
            joined = set().union(*(groups[name] for name in (*node.input, layout.result(node))))
            groups.update(dict.fromkeys(joined, joined))
        reaches = {name: torch.maximum(-lows[name], highs[name]) for name in names}
        self.codings = {
            name: _coding(lows[name], highs[name], [reaches[other] for other in groups[name]])
            for name in names
        }
        self.weights = {
            layer.name: _weights(layout, layer, self.codings[layer.input], moments.pop(layer.name))
            for layer in layers
        }


def _blocks(layer: Layer, x: Tensor, random: torch.Generator) -> Tensor:
    """What the layer's rows are multiplied with at some places, as [blocks, width, places]."""
    if layer.is_convolution:
        spread, pads, strides = (layer.setting(*s) for s in _WINDOW)
        x = F.unfold(x, layer.weight_shape[2:], spread, pads[:2], strides)[0]
    else:
        x = x.flatten(0, -2).T
    if x.shape[1] > _PLACES:
        x = x[:, torch.randperm(x.shape[1], generator=random)[:_PLACES]]
    row = len(x) // layer.groups
    width = next(size for size in range(min(row, _BLOCK), 0, -1) if row % size == 0)
    return x.unflatten(0, (-1, width))


def _coding(low: Tensor, high: Tensor, reaches: list[Tensor]) -> Coding:
    """The channels of a tensor differ widely in size, and one step would suit few of them.

    A profile that evened them out in full would leave the next layer's weights as uneven instead.
    The square root shares the loss between the two. The range is not clipped: in ResNet-50, the
    rare large values matter more than a finer step.
    """
    reach = torch.stack(reaches).amax(0).clamp(min=1e-12)
    profile = (reach.clamp(min=_FLOOR * reach.mean()) / reach.max()).sqrt()
    least, most = float((low / profile).min()), float((high / profile).max())
    step = max((most - least) / 255, 1e-12)
    return Coding(step, round(-least / step), profile.numpy())


def _weights(layout: Layout, layer: Layer, given: Coding, moments: Tensor) -> Weights:
    weight = torch.tensor(layout.constant(layer.node.input[1]))
    rows = weight.flatten(1) if layer.is_convolution else weight.T
    profile = torch.from_numpy(given.profile)
    profile = profile.repeat_interleave(rows.shape[1] * layer.groups // len(profile))
    rows = rows.unflatten(0, (layer.groups, -1)) * profile.view(layer.groups, 1, -1)
    by_block = profile.view(len(moments), -1)
    # A convolution's bias is a whole number of steps, which must fit in 32 bits.
    least = torch.tensor(layout.bias(layer)).abs() / given.step / _BIAS_LIMIT
    whole, steps = rounded(rows, moments / by_block[:, None] / by_block[:, :, None], least)
    return Weights(whole.numpy(), steps.numpy())
