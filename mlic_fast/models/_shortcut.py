"""A linear classifier of the backbone's map, whose logits add to those of a deep head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._checks import check_choice, check_flag, check_number
from mlic_fast.models._pooling import merge_regions, peak_logits, peak_places, pool
from mlic_fast.models._standardizer import Standardizer
from mlic_fast.models._summary import Summary
from mlic_fast.models.base import Features, Head

_GAIN = 10.0  # a linear classifier wants ten times the learning rate of a deep head


def check_shortcut(shortcut: bool, pooling: str, peak_share: float) -> None:
    check_flag("shortcut", shortcut)
    check_choice("pooling", pooling, ("regions", "peaks"))
    check_number("peak_share", peak_share, 0.0, 1.0, high_included=True)


class ShortcutHead(Head):
    """A head that may have a shortcut, over the map's regions or over its standardised patches.

    The shortcut reads the map that `summarized` gives.
    """

    def __init__(
        self, labels: int, channels: int, shortcut: bool, pooling: str, peak_share: float
    ) -> None:
        super().__init__()
        self.peak_share = peak_share
        self.shortcut = nn.Parameter(torch.zeros(labels, channels)) if shortcut else None
        self.standardizer = Standardizer(channels) if shortcut and pooling == "peaks" else None

    def start_from(self, summary: Summary) -> None:
        if self.standardizer is not None:
            self.standardizer.fit(summary)
            self.start_biases(summary.log_odds)

    def start_classifiers(self, weights: Tensor) -> None:
        if self.shortcut is not None and self.standardizer is not None:
            self.shortcut.copy_(weights / (_GAIN * self.standardizer.gain))

    def locate(self, features: Features) -> Tensor:
        if self.shortcut is None or self.standardizer is None:
            return super().locate(features)
        return peak_places(self.summarized(features), self.shortcut, None)

    def _with_shortcut(self, logits: Tensor, features: Features) -> Tensor:
        if self.shortcut is None:
            return logits
        last = self.summarized(features)
        if self.standardizer is None:
            return logits + _GAIN * merge_regions(F.linear(pool(last, "regions"), self.shortcut))
        weight, bias = self.standardizer.absorbed(self.shortcut, None)
        return logits + _GAIN * peak_logits(last, weight, bias, self.peak_share)
