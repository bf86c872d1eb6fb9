"""What we add to the papers' heads. Each addition holds what it adds to as ``wrapped``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._autocast import without_autocast
from mlic_fast._checks import check_choice
from mlic_fast.models._pooling import PEAK_SHARE, merge_regions, peak_logits, peak_places, pool
from mlic_fast.models._readout import Affine, Classifier, Reading, Readout
from mlic_fast.models._summary import Standardizer, Summary
from mlic_fast.models.backbones import evaluating
from mlic_fast.models.base import Features, Flag, Head, OptionGroup, Share

_SHORTCUT_GAIN = 10.0  # a linear classifier wants ten times the learning rate of a deep head


class Residual(Classifier):
    """Gives each label of a GCN a bias and, with ``own``, a classifier to which the GCN's adds."""

    form = "residual"
    # The graph's layers learn far faster than one matrix. These gains let the paper's form and the
    # residual one train at the same rate. Stored runs depend on them.
    gain, graph_gain = 30.0, 0.3

    def __init__(self, gcn: Any, labels: int, width: int, own: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(labels, width)) if own else None
        self.bias = nn.Parameter(torch.zeros(labels))
        self.wrapped = gcn

    def forward(self, x: Tensor) -> Tensor:
        if not self.wrapped.images_first(x.shape[0]):
            return F.linear(x, *self.matrix())
        scores = self.wrapped(x)
        if self.weight is not None:
            scores = self.gain * F.linear(x, self.weight) + self.graph_gain * scores
        return scores + self.gain * self.bias

    def matrix(self) -> Affine:
        weight, _ = self.wrapped.matrix()
        if self.weight is not None:
            weight = self.gain * self.weight + self.graph_gain * weight
        return weight, self.gain * self.bias


def _passed_on(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.wrapped, name)(*args, **kwargs)


class Wrapper(Head):
    """A head around another, which it leaves everything to that it does not define."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.wrapped: Any = head
        self._input_widths, head._input_widths = head._input_widths, None  # it is checked once

    @property
    def signature(self) -> str:
        return self.wrapped.signature

    adapt = _passed_on("adapt")
    classifiers = _passed_on("classifiers")
    compact = _passed_on("compact")
    embed = _passed_on("embed")
    locate = _passed_on("locate")
    start_biases = _passed_on("start_biases")
    start_classifiers = _passed_on("start_classifiers")
    start_from = _passed_on("start_from")
    summarized = _passed_on("summarized")
    widened = _passed_on("widened")


@dataclass(frozen=True)
class ShortcutOptions(OptionGroup):
    """The options that say whether a deep head gets a `Shortcut`, and what that reads."""

    shortcut: Flag = False
    pooling: str = "regions"
    peak_share: Share = PEAK_SHARE

    def __post_init__(self) -> None:
        check_choice("pooling", self.pooling, ("regions", "peaks"))

    def around(self, head: Head, labels: int, channels: int) -> Head:
        return Shortcut(head, labels, channels, self) if self.shortcut else head


NO_SHORTCUT = ShortcutOptions()


class Shortcut(Wrapper):
    """Adds a linear classifier to a deep head, over regions or over standardised patches.

    It reads the map that `summarized` gives.
    """

    form = "shortcut"

    def __init__(self, head: Head, labels: int, channels: int, options: ShortcutOptions) -> None:
        super().__init__(head)
        self.peak_share = options.peak_share
        self.shortcut = nn.Parameter(torch.zeros(labels, channels))
        self.standardizer = Standardizer(channels) if options.pooling == "peaks" else None

    def forward(self, features: Features) -> Tensor:
        logits, last = self.wrapped(features), self.summarized(features)
        if self.standardizer is None:
            added = merge_regions(F.linear(pool(last, "regions"), self.shortcut))
        else:
            weight, bias = self.standardizer.absorbed(self.shortcut, None)
            added = peak_logits(last, weight, bias, self.peak_share)
        return logits + _SHORTCUT_GAIN * added

    def start_from(self, summary: Summary) -> None:
        if self.standardizer is not None:
            self.standardizer.fit(summary)
            self.start_biases(summary.log_odds)

    def start_classifiers(self, weights: Tensor) -> None:
        if self.standardizer is not None:
            self.shortcut.copy_(weights / (_SHORTCUT_GAIN * self.standardizer.gain))

    def locate(self, features: Features) -> Tensor:
        if self.standardizer is None:
            return self.wrapped.locate(features)
        return peak_places(self.summarized(features), self.shortcut, None)


class Packed(Wrapper):
    """Lets a head that reads several maps, of these ``channels``, be cached as one tensor."""

    form = "packed"

    def __init__(self, head: Head, channels: Sequence[int]) -> None:
        super().__init__(head)
        self.channels = list(channels)
        self._sides: dict[tuple[int, ...], list[int]] = {}

    @property
    def signature(self) -> str:
        return "taps in rows"

    def forward(self, features: Features) -> Tensor:
        return self.wrapped(self._maps(features))

    def embed(self, features: Features) -> Tensor:
        return self.wrapped.embed(self._maps(features))

    def locate(self, features: Features) -> Tensor:
        return self.wrapped.locate(self._maps(features))

    def summarized(self, cached: Features) -> Tensor:
        return self.wrapped.summarized(self._maps(cached))

    def compact(self, features: Features) -> Tensor:
        """The height and width of each tap, then their values, folded into [B, rows, n].

        There are as many rows as the first tap has, so that this shape differs for each set of
        sides. `_maps` can then look the sides up, as reading them would wait for a GPU.
        """
        first = features[0]
        sides = [side for tap in features for side in tap.shape[2:]]
        parts = [first.new_full((len(first), 1), side, dtype=torch.float32) for side in sides]
        parts += [tap.permute(0, 2, 3, 1).flatten(1) for tap in features]
        padding = first.new_zeros(len(first), -sum(part.shape[1] for part in parts) % sides[0])
        packed = torch.cat([*parts, padding], dim=1).unflatten(1, (sides[0], -1))
        self._sides[tuple(packed.shape[1:])] = sides
        return packed

    def _maps(self, packed: Features) -> list[Tensor]:
        """Undo `compact`, if it was applied."""
        if not isinstance(packed, Tensor):
            return packed
        key, values, taps = tuple(packed.shape[1:]), packed.flatten(1), len(self.channels)
        if key not in self._sides:
            if len(key) != 2 or values[0, 0] != key[0]:
                raise ValueError(f"features must be a list of {taps} maps, or what compact gave")
            self._sides[key] = values[0, : 2 * taps].int().tolist()
        sides = self._sides[key]
        shapes = list(zip(sides[::2], sides[1::2], self.channels, strict=True))
        sizes = [math.prod(shape) for shape in shapes]
        rows = values.narrow(1, 2 * taps, sum(sizes)).split(sizes, dim=1)
        return [
            row.unflatten(1, shape).permute(0, 3, 1, 2)
            for row, shape in zip(rows, shapes, strict=True)
        ]


class Anchored(Readout):
    """Makes a readout's classifiers ``learns`` · its own + an offset, to carry an earlier model on.

    A graph head cannot be given classifiers, as its layers make them. The offset closes the gap to
    the earlier ones, whatever the new graph is. A label that does not learn keeps them exactly.
    """

    anchor_weight: Tensor
    anchor_bias: Tensor
    anchor_learns: Tensor

    def __init__(self, readout: Readout, learns: Tensor) -> None:
        with evaluating(readout):
            labels, width = readout.classifiers().shape
        reading = Reading(readout.pooling, grid=readout.grid, peak_share=readout.peak_share)
        super().__init__(readout.wrapped, width, reading)
        self.standardizer, self._input_widths = readout.standardizer, readout._input_widths
        self._carried = {"anchored": True}
        self.register_buffer("anchor_weight", torch.zeros(labels, width))
        self.register_buffer("anchor_bias", torch.zeros(labels))
        self.register_buffer("anchor_learns", learns.to(self.anchor_bias, copy=True))

    def score(self, x: Tensor) -> Tensor:
        weight, bias = self.matrix()
        with without_autocast(weight):  # the bias cancels most of each score, as in `peak_logits`
            return F.linear(x.to(weight.dtype), weight, bias)

    def matrix(self) -> tuple[Tensor, Tensor]:
        weight, bias = super().matrix()
        bias = self.anchor_bias if bias is None else self.anchor_bias + self.anchor_learns * bias
        return self.anchor_weight + self.anchor_learns[:, None] * weight, bias

    def anchor_at(self, old: Readout) -> None:
        """Let the first labels score as those of ``old`` do."""
        with evaluating(self), evaluating(old):
            offsets, wanted = (self.anchor_weight.zero_(), self.anchor_bias.zero_()), old.matrix()
            count = len(wanted[0])
            for offset, now, target in zip(offsets, self.matrix(), wanted, strict=True):
                offset[:count] = (0 if target is None else target.to(offset)) - now[:count]


class Kept(Wrapper):
    """Lets an ``earlier`` head, frozen, answer for those of the first labels that do not learn.

    In a deep head all labels share layers, so none could otherwise stay as it was. ``config`` says
    how the earlier head is rebuilt.
    """

    kept_learns: Tensor

    def __init__(self, head: Head, earlier: Head, learns: Tensor, config: dict[str, Any]) -> None:
        super().__init__(head)
        self._carried, earlier._input_widths = {"kept": config}, None
        self.kept_head = earlier.eval().requires_grad_(False)
        self.register_buffer("kept_learns", learns.to("cpu", torch.float32, copy=True))

    def forward(self, features: Features) -> Tensor:
        logits, old = self.wrapped(features), self.kept_head(features)
        old = F.pad(old, (0, len(self.kept_learns) - old.shape[1]))
        return torch.where(self.kept_learns > 0, logits, old)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.kept_head.eval()
        return self

    def __getattr__(self, name: str) -> Any:
        """A model of the user's may read its own head's attributes."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("wrapped"), name)
