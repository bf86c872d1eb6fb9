"""Noticing that a model does no better than one which never looks at the pictures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from mlic_fast._labels import UNKNOWN
from mlic_fast.inference.hardware import device_of
from mlic_fast.inference.processes import Processes
from mlic_fast.metrics.matrices import held_if_small
from mlic_fast.metrics.tallying import tally
from mlic_fast.models._summary import log_odds
from mlic_fast.models.backbones import evaluating
from mlic_fast.training.fit import Fit
from mlic_fast.training.plan import Plan
from mlic_fast.training.sampling import epoch_rows
from mlic_fast.training.scores import on_training_sample

# As shares of the loss of guessing: how little a stalled loss lies below that, and how little it
# still moves in an epoch.
_NEAR, _STILL = 0.1, 0.02
_EPOCHS = 5  # over up to so many, as the loss of a small set jumps about from one to the next
_LEARNED = 0.25  # the part of the way from chance to a perfect mAP that rules a stall out
_MOST_TARGETS, _MOST_IMAGES = 1 << 21, 4096


@dataclass
class Stall:
    """Every process has one, and calls its methods."""

    plan: Plan
    fit: Fit
    processes: Processes

    def is_suspected(self) -> bool:
        """Whether the training loss has come to rest, and no lower than that of guessing."""
        return len(self.fit.history) > 1 and self.processes.on_main(self._is_at_rest)

    def described(self) -> list[str]:
        """What to say of a suspected stall. A model that ranks well has only the wrong biases."""
        scores = on_training_sample(self.plan, self.fit)
        counted = tally(scores.logits, held_if_small(scores.data.lazy_targets))
        found, chance = counted.figures()["mAP"], counted.guessing()["mAP"]
        text = (
            f"Training has stalled: its loss is {self.fit.history[-1]['loss']:.3g}, and guessing "
            f"each label's base rate without the pictures gives {self._base:.3g}. Try another "
            "learning rate (lr), more epochs or the default recipe, and check that the labels "
            "belong to the pictures."
        )
        return [text] * (found - chance < _LEARNED * (1 - chance))

    def _is_at_rest(self) -> bool:
        return is_at_rest([record["loss"] / self._base for record in self.fit.history])

    @cached_property
    def _base(self) -> float:
        phase = self.fit.phase
        data = phase.splits.train
        rows = np.random.default_rng(0).permutation(epoch_rows(data, phase.recipe))
        targets = data.rows(
            rows[: min(_MOST_IMAGES, _MOST_TARGETS // len(data.names) + 1)].tolist()
        )
        return base_rate_loss(self.fit.trainer.loss, targets.to(device_of(phase.model)))


def is_at_rest(losses: Sequence[float]) -> bool:
    """``losses`` are those of each epoch, as shares of the loss of guessing."""
    now, *earlier = losses[::-1][: _EPOCHS + 1]
    moves = (abs(before - now) / epochs for epochs, before in enumerate(earlier, 1))
    is_leaving = now < min(earlier) - 2 * _STILL
    return now > 1 - _NEAR and not is_leaving and any(move < _STILL for move in moves)


def base_rate_loss(loss: nn.Module, targets: Tensor) -> float:
    """The lowest ``loss`` of logits that are the same for all the images of ``targets`` [N, C].

    Cross-entropy's are the log-odds. Another loss may want those stretched and shifted.
    """
    odds = log_odds((targets == 1).sum(0), (targets != UNKNOWN).sum(0)).float()
    line, seen = torch.tensor([1.0, 0.0], requires_grad=True), [math.inf]
    search = torch.optim.LBFGS([line], max_iter=8, line_search_fn="strong_wolfe")

    def tried() -> Tensor:
        search.zero_grad()
        value = loss((line[0] * odds + line[1]).expand(targets.shape), targets)
        (line.grad,) = torch.autograd.grad(value, line)
        seen.append(value.item())
        return value

    with evaluating(loss):
        search.step(tried)
    return max(min(seen), torch.finfo(torch.float32).tiny)
