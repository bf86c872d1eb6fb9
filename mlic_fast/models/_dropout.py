"""Dropout that is quick on a CPU, where torch's own draws a random double for every element."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._torch import in_function_transform

_LEVELS = 2**16


def dropped(x: Tensor, share: float) -> Tensor:
    """``F.dropout`` in training. On a CPU, each 64-bit draw decides four elements."""
    if not (share and x.is_cpu) or torch.compiler.is_compiling() or in_function_transform():
        return F.dropout(x, share)
    words = x.new_empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    draws, low = words.view(torch.int16)[: x.numel()].view(x.shape), int(share * _LEVELS)
    return x * (draws >= low - _LEVELS // 2).to(x.dtype).mul_(_LEVELS / (_LEVELS - low))


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropped(input, self.p if self.training else 0.0)
