"""Where training starts from: a head that suits the data, or one that is fitted already."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mlic_fast._progress import Note, unnoted
from mlic_fast.data import LabelSet
from mlic_fast.inference.hardware import device_of, send
from mlic_fast.models import Head, Summary, list_models
from mlic_fast.models._neighbours import ConvolvedHead
from mlic_fast.models._summary import as_tokens, log_odds
from mlic_fast.models.backbones import copied, evaluating
from mlic_fast.training.batches import Batches, FeatureBatches
from mlic_fast.training.cache_budget import fit_to_budget, sample_in_budget
from mlic_fast.training.closed_form import bias_shifts, ridge_classifiers
from mlic_fast.training.data_defaults import for_data
from mlic_fast.training.graph_trial import best_factor
from mlic_fast.training.inputs import Inputs
from mlic_fast.training.loop import Trainer
from mlic_fast.training.recipe import Recipe, load_recipe
from mlic_fast.training.sampling import Draw, Steps
from mlic_fast.training.selection import Judge
from mlic_fast.training.splits import Splits

# A summary is taken from this many images, or fewer once it has seen this many numbers.
_MOST_IMAGES, _ENOUGH_NUMBERS = 4096, 2**25
_BATCH = 32
_BIAS_IMAGES = 512  # are scored to set the biases of a start in closed form


def start_head(
    head: Head, batches: Batches, *, closed_form: bool = False, note: Note = unnoted
) -> None:
    """Tell an untrained head about its training set. ``batches`` hold frozen features."""
    data, parts, numbers = batches.data, [], 0
    order = np.random.default_rng(0).permutation(len(data))[:_MOST_IMAGES].tolist()
    for _, features in _features(head, batches, order, _BATCH):
        parts.append(head.summarized(features))
        numbers += parts[-1].numel()
        if numbers >= _ENOUGH_NUMBERS:
            break
    with torch.no_grad():
        summary = Summary.of(parts, data.counts, len(data) - data.unknown_counts)
        head.start_from(summary)
    del parts
    if closed_form:
        _solve(head, batches, summary, order[:_BIAS_IMAGES], note)


def start_biases(head: Head, data: LabelSet) -> None:
    """All of a start in closed form that needs no features."""
    with torch.no_grad():
        head.start_biases(log_odds(data.counts, len(data) - data.unknown_counts))


@torch.no_grad()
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
        if isinstance(head, ConvolvedHead) and (factor := best_factor(data, means, head.link)) < 1:
            head.loosen(factor)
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


def fit_head(inputs: Inputs, splits: Splits, loss: nn.Module, note: Note, *, start: bool) -> None:
    """Give the model the head that a run with a frozen backbone would keep.

    The gradients of an untrained head would otherwise undo the backbone's pretraining.
    """
    note("Fitting the head first, on frozen features.")
    model, recipe = inputs.model, frozen_recipe(inputs.recipe, splits.train)
    # A copy of the head is trained, as several processes leave hooks on what they train.
    frozen = copied(model, model.backbone)
    fit_to_budget(frozen, inputs.preprocessing.size, splits, recipe, note)
    splits = sample_in_budget(frozen, inputs.preprocessing.size, splits, recipe, note)
    recipe = dataclasses.replace(recipe, epochs=Steps(splits.train, recipe).epochs)
    inputs = dataclasses.replace(inputs, model=frozen, recipe=recipe, transform=None)
    batches = inputs.batches(splits.train)
    if start:
        start_head(frozen.head, batches, closed_form=recipe.closed_form, note=note)
    if inputs.earlier is not None:
        inputs.earlier.carry_into(frozen.head)
    trainer = Trainer(frozen, batches, recipe, 0, inputs.processes, loss=loss, cuda_graphs=False)
    judge, best = Judge(trainer, inputs, splits.validation), None
    for _ in inputs.track(range(recipe.epochs), "Fitting the head", recipe.epochs):
        for _ in trainer.remaining_steps():
            pass
        latest = judge.best_of_epoch()
        best = latest if best is None or latest.merit > best.merit else best
        trainer.end_epoch()
    assert best is not None  # a recipe has at least one epoch
    model.load_state_dict(best.state, strict=False)


def frozen_recipe(recipe: Recipe, data: LabelSet) -> Recipe:
    kept = ("seed", "balance", "mixed_precision", "half_scoring", "half_maps", "cache_gb")
    model = recipe.model if recipe.model in list_models() else "linear"
    settings = {key: getattr(recipe, key) for key in (*kept, "closed_form")}
    frozen = load_recipe(model=model, freeze_backbone=True, **settings)
    return for_data(frozen, len(data), len(data.names)) if recipe.closed_form else frozen
