"""A run as a list of phases. Frozen training is one, and fine-tuning adds another after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from mlic_fast._progress import Note, unnoted
from mlic_fast.data import LabelSet, train_transform
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.engines.choice import choose_extractor, extracts_on_cpu
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.engines.in_torch import TorchExtractor
from mlic_fast.inference.features import Extracted, Features
from mlic_fast.inference.scoring import feature_logits, image_logits
from mlic_fast.metrics.matrices import Rows
from mlic_fast.models import Model, create_model
from mlic_fast.models.backbones import copied
from mlic_fast.training.batches import Batches, FeatureBatches, ImageBatches, PixelBatches, placed
from mlic_fast.training.cache_budget import fit_to_budget, sample_in_budget
from mlic_fast.training.job import Job
from mlic_fast.training.own_transform import OwnTransform
from mlic_fast.training.plan import Plan
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.resolving import head_recipe
from mlic_fast.training.sampling import epoch_rows
from mlic_fast.training.splits import Splits
from mlic_fast.training.stand_ins import StandIn, engine_of

Source = Callable[[LabelSet], Features]


@dataclass(frozen=True)
class Phase:
    """One optimisation of ``model``. Its ``recipe`` says which part learns, and the schedule.

    Attributes:
        source: Gives a set's features, for a head that learns alone. Otherwise it is the
            extractor that scores images through the whole network.
        images: What is trained on, if that is not features which stay the same in every epoch.
        loss: By default, the recipe's.
        untrained: Whether the head has yet to be suited to the data.
        earlier: The model of the run that this one starts from.
    """

    model: Model
    recipe: Recipe
    splits: Splits
    source: Source | TorchExtractor
    images: Batches | None = None
    loss: nn.Module | None = None
    untrained: bool = True
    earlier: Model | None = None

    def batches(self) -> Batches:
        data, head = self.splits.train, self.model.head
        return self.images or FeatureBatches(data, self._features(data), head.widened)

    def scorer(self, data: LabelSet, job: Job) -> Callable[[], Rows]:
        """A function that gives the logits [N, C] of the model as it then is.

        They are computed as a loaded run's are, so that it repeats the logged score.
        With ``half_maps`` the features are then rounded, which moves a logit by about 0.001.
        """
        if isinstance(self.source, TorchExtractor):
            return partial(image_logits, self.source, data.paths, len(data.names), job.processes)
        return partial(feature_logits, self.model, self._features(data), self.recipe.batch_size)

    def _features(self, data: LabelSet) -> Tensor | Features:
        assert callable(self.source)
        return placed(self.source(data), hardware.device_of(self.model))


def fixed_features(plan: Plan, job: Job, stand_in: StandIn, *, resumed: bool) -> Extracted | None:
    """Those of all the images that were given, if a phase trains on them and they have room."""
    if plan.features is not None:
        return None
    model, sets = plan.model, plan.splitter.given.named().values()
    if not plan.recipe.freeze_backbone:
        if resumed or not plan.recipe.head_first:
            return None
        job.remark("Fitting the head first, on frozen features.")
        model, splits = _for_the_head(plan, job.remark)
        if splits is not plan.splits:
            return None
    return _extracted(plan, model, [path for data in sets for path in data.paths], job, stand_in)


def phases_of(
    plan: Plan, features: Extracted | None, job: Job, stand_in: StandIn, *, resumed: bool
) -> list[Phase]:
    """A run that is ``resumed`` in the last of these phases has only that one."""
    model, recipe, splits, own = plan.model, plan.recipe, plan.splits, plan.own

    def fixed(data: LabelSet) -> Features:
        if features is not None:
            return features.take(plan.splits.rows[data])
        return plan.precomputed.get(data) or _extracted(plan, model, data.paths, job, stand_in)

    source: Source | TorchExtractor = fixed if recipe.freeze_backbone else in_torch(plan, job, None)
    last = Phase(
        model,
        recipe,
        splits,
        source,
        image_batches(plan, job),
        loss=plan.loss,
        untrained=own.model is None and not resumed,
        earlier=own.earlier.model if own.earlier else None,
    )
    if resumed or not recipe.head_first:
        return [last]

    # The gradients of an untrained head would undo the backbone's pretraining, so it is fitted
    # first.
    model, sample = _for_the_head(plan, unnoted)
    splits = splits if features else sample
    recipe = head_recipe(recipe.as_dict(), len(epoch_rows(splits.train, recipe)), len(model.labels))
    first = replace(last, model=model, recipe=recipe, splits=splits, source=fixed, images=None)
    return [first, last]


def backbone_phase(plan: Plan, job: Job) -> Phase:
    """Trains the model's backbone, in place, under a linear classifier that is then dropped.

    It keeps its last epoch, so that the validation set chooses only once.
    """
    torch.manual_seed(plan.recipe.seed)
    model = create_model("linear", plan.model.labels, backbone=plan.model.backbone)
    hardware.place(model, devices.default_device())
    scorer = in_torch(replace(plan, model=model), job, None)
    recipe, splits = replace(plan.recipe, patience=0), Splits(plan.splits.train)
    return Phase(model, recipe, splits, scorer, image_batches(plan, job), plan.loss)


def _for_the_head(plan: Plan, note: Note) -> tuple[Model, Splits]:
    """A copy of the model and some of the images, as coarse and as few as their features need."""
    model, size = copied(plan.model, plan.model.backbone), plan.preprocessing.size
    fit_to_budget(model, size, plan.splits, plan.recipe, note)
    return model, sample_in_budget(model, size, plan.splits, plan.recipe, note)


def image_batches(plan: Plan, job: Job) -> Batches | None:
    """A transform of the user's gets each image at its full size, anew in every epoch."""
    data, recipe, steps = plan.splits.train, plan.recipe, plan.preprocessing
    if plan.own.transform is not None:
        transform = OwnTransform(plan.own.transform, steps)
        if not recipe.freeze_backbone:
            return ImageBatches(data, transform, None, steps.levels)
        extract = partial(in_torch(plan, job, _half_type(recipe)).apply, plan.model.head.compact)
        return ImageBatches(data, transform, None, steps.levels, then=extract)
    if recipe.freeze_backbone:
        return None
    if "augments on the host" in plan.habits:  # a seed gives other pictures there
        return ImageBatches(data, train_transform(steps, recipe.augment), steps.size, steps.levels)
    return PixelBatches(data, steps, recipe.augment)


def in_torch(plan: Plan, job: Job, autocast: torch.dtype | None) -> TorchExtractor:
    return TorchExtractor(
        model=plan.model,
        head=plan.model.head,
        preprocessing=plan.preprocessing,
        batch_size=plan.recipe.batch_size,
        autocast=autocast,
        track=job.track,
    )


def extractor_of(plan: Plan, model: Model, count: int, job: Job, stand_in: StandIn) -> Extractor:
    """For a frozen backbone. No cached graph is at hand, so none can change the result."""
    recipe = plan.recipe
    return choose_extractor(
        engine_of(plan, model, job, stand_in),
        plan.preprocessing,
        count,
        _half_type(recipe),
        batch_size=min(recipe.batch_size, 32) if recipe.closed_form else recipe.batch_size,
        half_maps=recipe.half_maps,
        cache=job.feature_cache,
        track=job.track,
    )


def _extracted(
    plan: Plan, model: Model, paths: Sequence[Path], job: Job, stand_in: StandIn
) -> Extracted:
    extractor = extractor_of(plan, model, len(paths), job, stand_in)
    return Extracted(extractor.features(paths, job.processes))


def _half_type(recipe: Recipe) -> torch.dtype | None:
    """That in which a GPU extracts features. A CPU gains nothing over ONNX Runtime."""
    wanted = recipe.mixed_precision and not extracts_on_cpu()
    return hardware.half_precision(devices.default_device()) if wanted else None
