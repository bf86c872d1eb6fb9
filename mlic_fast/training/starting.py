"""Where a head starts from: the data's statistics, a closed form, or an earlier run."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mlic_fast._progress import Note
from mlic_fast.inference.hardware import device_of, send
from mlic_fast.models import Head, Summary
from mlic_fast.models._growing import carry_over
from mlic_fast.models._summary import as_tokens, log_odds
from mlic_fast.models._wrappers import Anchored
from mlic_fast.models.backbones import evaluating
from mlic_fast.models.neighbours import Neighbours
from mlic_fast.training.batches import Batches, FeatureBatches
from mlic_fast.training.closed_form import bias_shifts, ridge_classifiers
from mlic_fast.training.graph_trial import best_factor
from mlic_fast.training.phases import Phase
from mlic_fast.training.sampling import Draw
from mlic_fast.training.trust import freedom, trust_in

# A summary is taken from this many images, or fewer once it has seen this many numbers.
_MOST_IMAGES, _ENOUGH_NUMBERS = 4096, 2**25
_BATCH = 32
_BIAS_IMAGES = 512  # are scored to set the biases of a start in closed form


@torch.no_grad()
def initialise(phase: Phase, batches: Batches, note: Note) -> None:
    """Suit an untrained head to its training set. Only a frozen phase has features to look at."""
    head, recipe, data = phase.model.head, phase.recipe, batches.data
    if recipe.closed_form:
        head.start_biases(log_odds(data.counts, len(data) - data.unknown_counts))
    if recipe.freeze_backbone:
        order = np.random.default_rng(0).permutation(len(data))[:_MOST_IMAGES].tolist()
        head.start_from(summary := _summary(head, batches, order))
        if recipe.closed_form:
            _solve(head, batches, summary, order[:_BIAS_IMAGES], note)
    if phase.earlier is not None:  # last, so that the start above counts for new labels alone
        carry_over(phase.earlier.head, head)
    if recipe.use_names and recipe.freeze_backbone and isinstance(head, Anchored):
        _weigh_names(head, batches, order)


def _weigh_names(head: Anchored, batches: Batches, rows: list[int]) -> None:
    """For the labels that learn, scale what the names gave, and how far learning may move it."""
    folded, learns = head.fold(), head.anchor_learns > 0
    with evaluating(folded):
        logits = torch.cat([folded(x).cpu() for _, x in _features(head, batches, rows, _BATCH)])
    factors, shifts = (part.to(learns.device) for part in trust_in(logits, batches.data.rows(rows)))
    (weight, bias), factors = folded.matrix(), factors.where(learns, 1)
    assert bias is not None
    weight *= factors[:, None]
    bias.mul_(factors).add_(shifts.where(learns, 0))
    data = batches.data  # where most cells are unknown, the known ones are seldom a fair sample
    examples = data.counts * (1 - data.unknown_counts / len(data))
    head.anchor_learns *= freedom(factors, examples.to(factors))
    head.anchor_at(folded)


def _summary(head: Head, batches: Batches, rows: list[int]) -> Summary:
    data, parts, numbers = batches.data, [], 0
    for _, features in _features(head, batches, rows, _BATCH):
        parts.append(head.summarized(features))
        numbers += parts[-1].numel()
        if numbers >= _ENOUGH_NUMBERS:
            break
    return Summary.of(parts, data.counts, len(data) - data.unknown_counts)


def _solve(head: Head, batches: Batches, summary: Summary, sample: list[int], note: Note) -> None:
    """Start at the ridge regression, with biases that predict each label as often as it occurs."""
    data, device = batches.data, device_of(head)
    centre, wanted = summary.mean.to(device), summary.log_odds.to(device)

    def means(wanted_rows: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        size = 8 * _BATCH if summary.pooled and isinstance(batches, FeatureBatches) else _BATCH
        for rows, features in _features(head, batches, wanted_rows, size):
            pooled = as_tokens(head.summarized(features)).mean(1, dtype=torch.float32)
            yield (pooled - centre) / summary.spread, data.rows(rows)

    if type(head).start_classifiers is not Head.start_classifiers and not summary.alike:
        mixing = next((part for part in head.modules() if isinstance(part, Neighbours)), None)
        if mixing is not None and (factor := best_factor(data, means, mixing.link)) < 1:
            mixing.loosen(factor)
            note(
                "The label graph did better with weaker edges on held-out training images, so "
                f"their weights are multiplied by {factor:g}."
            )
        classifiers = ridge_classifiers(means(range(len(data))), len(data.names))
        head.start_classifiers(classifiers.div_(summary.spread))
    head.start_biases(wanted, pooled=summary.pooled)
    folded = head.fold()
    with evaluating(folded):
        logits = torch.cat([folded(x) for _, x in _features(head, batches, sample, _BATCH)])
    head.start_biases(wanted + bias_shifts(logits, wanted), pooled=summary.pooled)


def _features(
    head: Head, batches: Batches, rows: Sequence[int], size: int
) -> Iterator[tuple[list[int], Tensor]]:
    """These rows, ``size`` at a time, each time with their features on the head's device."""
    device = device_of(head)
    finish = batches.finisher(device)
    for start in range(0, len(rows), size):
        own = list(rows[start : start + size])
        yield own, finish(*(send(part, device) for part in batches.inputs(Draw(own, own, 1.0))))
