"""A run as a list of phases. Frozen training is one, and fine-tuning adds another after it."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from mlic_fast.data import LabelSet
from mlic_fast.inference import hardware
from mlic_fast.inference.checking import naming_every_fault
from mlic_fast.inference.engines.choice import choose_extractor, engine_named
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.inference.engines.in_torch import TorchExtractor
from mlic_fast.inference.loading import read_run
from mlic_fast.inference.quantizing import faithful_int8
from mlic_fast.models import Model
from mlic_fast.models.backbones import copied
from mlic_fast.runs import folder as files
from mlic_fast.training.cache_budget import fit_to_budget, sample_in_budget
from mlic_fast.training.inputs import FeatureInputs, ImageInputs, Inputs, TransformedInputs
from mlic_fast.training.job import Job
from mlic_fast.training.own_transform import OwnTransform
from mlic_fast.training.plan import Plan
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.resolving import head_recipe
from mlic_fast.training.sampling import epoch_rows
from mlic_fast.training.splits import Splits


@dataclass(frozen=True)
class Phase:
    """One optimisation of ``model``. Its ``recipe`` says which part learns, and the schedule.

    Attributes:
        loss: By default, the recipe's.
        untrained: Whether the head has yet to be suited to the data.
        earlier: The model of the run that this one starts from.
    """

    model: Model
    recipe: Recipe
    splits: Splits
    inputs: Inputs
    loss: nn.Module | None = None
    untrained: bool = True
    earlier: Model | None = None


def phases_of(plan: Plan, job: Job, int8: Converted | None, *, resumed: bool) -> list[Phase]:
    """A checkpoint is always of the last phase, so a run that is ``resumed`` has only that."""

    def phase(model: Model, recipe: Recipe, splits: Splits, inputs: Inputs) -> Phase:
        earlier = plan.own.earlier.model if plan.own.earlier else None
        untrained = plan.own.model is None and not resumed
        return Phase(model, recipe, splits, inputs, plan.loss, untrained, earlier)

    last = phase(plan.model, plan.recipe, plan.splits, _inputs(plan, job, int8))
    if resumed or not plan.recipe.head_first:
        return [last]
    # The gradients of an untrained head would undo the backbone's pretraining, so it is fitted
    # first. That is done on a copy, whose grid may have to be coarser for its features to fit.
    job.remark("Fitting the head first, on frozen features.")
    model, size = copied(plan.model, plan.model.backbone), plan.preprocessing.size
    fit_to_budget(model, size, plan.splits, plan.recipe, job.remark)
    splits = sample_in_budget(model, size, plan.splits, plan.recipe, job.remark)
    images = len(epoch_rows(splits.train, plan.recipe))
    recipe = head_recipe(plan.recipe.as_dict(), images, len(model.labels))
    return [phase(model, recipe, splits, _extracted(plan, model, recipe, splits, job)), last]


def int8_backbone(plan: Plan, folder: Path, job: Job) -> Converted | None:
    """If the recipe asks for one: that which the head has learned behind, or else a new one."""
    if not plan.recipe.int8:
        return None
    engine, earlier = _engine(plan, plan.model, job), plan.own.earlier
    others = [earlier.run.folder] if earlier and earlier.run.recipe["int8"] else []
    for run in [folder, *others]:
        stored = read_run(run, "auto", job.note).int8 if (run / files.INT8).exists() else None
        if stored is not None and stored.facts.source == engine.key:
            return stored
    return faithful_int8(engine, plan.preprocessing, plan.splits.train.paths, job.track)


def _inputs(plan: Plan, job: Job, int8: Converted | None) -> Inputs:
    model, recipe, steps = plan.model, plan.recipe, plan.preprocessing
    if plan.precomputed:
        return FeatureInputs(model, plan.precomputed.__getitem__, recipe.batch_size)
    transform = plan.own.transform and OwnTransform(plan.own.transform, steps)
    extractor = TorchExtractor(
        model=model,
        head=model.head,
        preprocessing=steps,
        batch_size=recipe.batch_size,
        autocast=_half_type(recipe) if recipe.freeze_backbone else None,
        track=job.track,
    )
    if not recipe.freeze_backbone:
        on_host = "augments on the host" in plan.habits
        return ImageInputs(extractor, recipe.augment, transform, on_host, job.processes)
    frozen = _extracted(plan, model, recipe, plan.splits, job, int8)
    if transform is None:
        return frozen
    return TransformedInputs(**vars(frozen), transform=transform, extractor=extractor)


def _extracted(
    plan: Plan,
    model: Model,
    recipe: Recipe,
    splits: Splits,
    job: Job,
    int8: Converted | None = None,
) -> FeatureInputs:
    """A frozen backbone's features. No cached graph is at hand, so none can change the result."""
    engine, sets = _engine(plan, model, job, int8), splits.named().values()

    def features(data: LabelSet) -> Tensor:
        extractor = choose_extractor(
            engine,
            plan.preprocessing,
            sum(map(len, sets)),
            _half_type(recipe) if data is splits.train else None,
            batch_size=min(recipe.batch_size, 32) if recipe.closed_form else recipe.batch_size,
            half_maps=recipe.half_maps,
            cache=job.feature_cache,
            track=job.track,
        )
        with naming_every_fault(*sets, track=job.track, processes=job.processes):
            return extractor.features(data.paths, job.processes)

    return FeatureInputs(model, features, recipe.batch_size)


def _engine(plan: Plan, model: Model, job: Job, int8: Converted | None = None) -> Engine:
    converts = plan.recipe.onnx and hardware.default_device().type == "cpu"
    name, given = engine_named("auto") if converts else "torch", plan.own.model is not None
    return Engine.of(model, name, given_code=given, converted=int8, note=job.note)


def _half_type(recipe: Recipe) -> torch.dtype | None:
    """That in which a GPU extracts training features. A CPU gains nothing over ONNX Runtime."""
    device = hardware.default_device()
    return (
        hardware.half_precision(device) if recipe.mixed_precision and device.type != "cpu" else None
    )
