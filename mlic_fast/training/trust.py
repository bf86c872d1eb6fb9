"""How far each label's name is to be believed, by the labelled images, none of which it saw."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._labels import UNKNOWN

_FACTORS = torch.tensor([0.0, 0.25, 0.5, 0.75, 1.0, 1.25], dtype=torch.float64)
_PRIOR = torch.tensor([0.5, 0.1, 0.1, 0.3, 1.0, 0.3], dtype=torch.float64)  # counted as labels
_HALVINGS, _ROUNDS = 24, 20
_WORTH = 20  # a good name counts as so many examples, as chosen on VOC 2007 val


def trust_in(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A factor [C] and a shift [C] that suit the names' ``logits`` to the ``targets``, both [N, C].

    Each factor is a mean over the candidates, weighted by their likelihood and by how often they
    suit the other labels. So a label with one example follows the rest, and a name that says
    nothing gets a factor near 0.
    """
    x, known, truth = logits.double(), (targets != UNKNOWN).double(), (targets == 1).double()
    count, positives = known.sum(0), truth.sum(0)

    def shift_for(scaled: Tensor) -> Tensor:
        """That with which each label is expected as often as it occurs, found by bisection."""
        wanted = (positives + 0.25) / (count + 0.5)
        low, high = wanted.logit() - scaled.amax(0), wanted.logit() - scaled.amin(0)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_high = ((scaled + middle).sigmoid_() * known).sum(0) > wanted * count
            low, high = low.where(is_high, middle), middle.where(is_high, high)
        return (low + high) / 2

    def log_likelihood(factor: Tensor) -> Tensor:
        fitted = factor * x + shift_for(factor * x)
        return ((truth * fitted - F.softplus(fitted)) * known).sum(0)

    fits, shares = torch.stack([log_likelihood(factor) for factor in _FACTORS], 1), _PRIOR
    for _ in range(_ROUNDS):
        weights = (fits + shares.log()).softmax(1)
        shares = _PRIOR + weights.sum(0)
    factors = weights @ _FACTORS
    return factors.float(), shift_for(factors * x).float()


def freedom(factors: Tensor, examples: Tensor) -> Tensor:
    """[C]: the share of its usual steps that each label takes. Few examples harm a good name."""
    return 1 - factors.clamp(max=1) * _WORTH / (_WORTH + examples.clamp(min=1))
