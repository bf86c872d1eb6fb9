"""All that is settled, and checked, before the first step of training."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from mlic_fast._embedded import file_size
from mlic_fast._fingerprint import fingerprint, named
from mlic_fast._json import plain
from mlic_fast._progress import Note, unnoted
from mlic_fast.data import LabelSet, Preprocessing, load_image
from mlic_fast.data.images import fitting_levels
from mlic_fast.data.names import counted, listing
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.checking import labels_digest
from mlic_fast.inference.features import Features
from mlic_fast.inference.grouping import Known
from mlic_fast.inference.scoring import check_fit, preprocessing_for
from mlic_fast.models import Model
from mlic_fast.training import own_transform
from mlic_fast.training.cache_budget import blank_features, fit_to_budget
from mlic_fast.training.given import by_name, check_learnable, known_by, readable_sets
from mlic_fast.training.job import Job
from mlic_fast.training.network import recipe_model
from mlic_fast.training.objective import check_loss, make_loss
from mlic_fast.training.own import Own
from mlic_fast.training.precomputed import Precomputed, with_features
from mlic_fast.training.recipe import Choices, Recipe
from mlic_fast.training.resolving import Facts, for_card, resolve, with_folds
from mlic_fast.training.resume import Begun
from mlic_fast.training.sampling import epoch_rows
from mlic_fast.training.splits import Splits, Splitter
from mlic_fast.training.stages import early_layers

UNGROUPED = "ignores groups and named splits"
"""The habit of a run that began before these were respected."""


@dataclass(frozen=True)
class Plan:
    """``recipe`` is the one that is used, with what it left to the model filled in.

    Attributes:
        choices: The base and the values that the user chose when the run began.
        splitter: Has made the ``splits``. It knows no groups until `kept_apart`.
        known: Gives what the splitter's images are known by. It decodes them when first called.
        features: Those that take the place of the images, if any.
        vectors: The labels' own, [C, E].
        habits: The ways of an earlier release that a run which began under it keeps.
    """

    recipe: Recipe
    choices: dict[str, Any]
    splitter: Splitter
    splits: Splits
    known: Callable[[], Known]
    features: Precomputed | None
    vectors: Tensor | None
    model: Model
    preprocessing: Preprocessing
    loss: nn.Module
    own: Own
    habits: list[str]

    @cached_property
    def precomputed(self) -> dict[LabelSet, Features]:
        """The features of each set, if they take the place of its images."""
        return {} if self.features is None else self.features.of(self.splits)

    def groups(self, data: LabelSet) -> np.ndarray:
        """The group numbers [N] of one of the sets."""
        return self.splitter.groups[self.splits.rows[data]]

    def kept_apart(self, groups: np.ndarray, note: Note) -> "Plan":
        """The same run with no group on two sides. ``groups`` numbers the splitter's images."""
        sizes = np.bincount(groups)
        if shared := int((sizes[groups] > 1).sum()):
            paths = [path for data in self.splitter.given.named().values() for path in data.paths]
            largest = [paths[row].name for row in np.flatnonzero(groups == sizes.argmax())]
            count = counted(int((sizes > 1).sum()), "group")
            note(
                f"{shared:,} images form {count} of copies or of one subject, such as "
                f"{listing(largest, 3)}. No group is split."
            )
        splitter = dataclasses.replace(self.splitter, groups=groups)
        plan = dataclasses.replace(self, splitter=splitter, splits=(splits := splitter(note)))
        if _sizes(splits) != _sizes(self.splits):
            note(f"That leaves {_sizes(splits)}.")
        if np.array_equal(splits.rows[splits.train], self.splits.rows[self.splits.train]):
            return plan
        _check_patience(self.recipe, splits)
        model, train, own = self.model, splits.train, self.own
        if own.model is None and (model.uses_graph or own.earlier):  # it is built from the labels
            model = _model(
                train, self.recipe, self.vectors, own, unnoted, plan.precomputed.get(train)
            )
            model.backbone = self.model.backbone
        loss = make_loss(self.recipe, train.counts, own.loss).to(devices.default_device())
        return dataclasses.replace(plan, model=model, loss=loss)

    @property
    def feature_shape(self) -> tuple[int, ...] | None:
        """That of one image's features, if the model has no backbone."""
        has_backbone = self.model.in_features is None
        return None if has_backbone else self.precomputed[self.splits.train].row_shape

    def identity(self) -> dict[str, Any]:
        """All that decides the run's weights, as JSON values. Where the files lie is no part."""
        digests = {}
        for name, data in self.splits.named().items():
            paths = () if self.precomputed else data.paths
            files = (ascii((path.name, file_size(path))) for path in paths)
            digests[f"{name} set"] = labels_digest(data, files)
            if self.precomputed:
                digests[f"{name} features"] = self.precomputed[data].digest()
        if self.vectors is not None:
            digests["label vectors"] = fingerprint(self.vectors)
        if self.own.model is not None and self.recipe.freeze_backbone:  # no checkpoint holds it
            digests["frozen backbone"] = fingerprint(named(self.model.backbone.state_dict()))
        if self.own.earlier is not None:
            digests["run to start from"] = self.own.earlier.digest()
        identity = {"recipe": self.recipe.as_dict(), "choices": self.choices, "digests": digests}
        others = {"own": self.own.described(), "habits": self.habits}
        return plain(identity | {key: value for key, value in others.items() if value})

    def inputs_digest(self) -> str:
        """Of the images and labels before a seed splits them, and of the model's shapes."""
        labels = (
            part
            for data in self.splitter.given.named().values()
            for part in (
                data.positives.crow_indices(),
                data.positives.col_indices(),
                data.unknown_counts,
            )
        )
        shapes = [tuple(weight.shape) for weight in self.model.parameters()]
        return fingerprint(self.known().marks.tobytes(), labels, repr(shapes))

    def announcement(self, processes: int) -> str:
        recipe, train, device = self.recipe, self.splits.train, devices.default_device().type
        network = recipe.model
        if self.precomputed:
            network += f" on features of shape {list(self.precomputed[train].row_shape)}"
        else:
            if recipe.backbone:
                network += f" on {'a frozen ' if recipe.freeze_backbone else ''}{recipe.backbone}"
            network += f" at {recipe.image_size} px"
        if processes > 1:
            device += f", {processes} processes"
        scaling, levels = "", self.preprocessing.levels
        if isinstance(levels, tuple):
            scaling = " In images of over 8 bits, {:g} is black and {:g} is white.".format(*levels)
        labels = counted(len(train.names), "label")
        return f"Training {network} ({device}): {labels}, {_sizes(self.splits)}.{scaling}"


def make_plan(
    data: LabelSet,
    validation: LabelSet | None,
    choices: Choices,
    own: Own,
    job: Job,
    begun: Begun | None,
) -> Plan:
    """Check and split the images, resolve the recipe, and build the model and its loss."""
    processes, note, device = job.processes, job.remark, devices.default_device()
    record: Any = begun.record if begun else {"choices": {"base": choices.base, **choices.values}}
    choices, habits = begun.new_choices(choices) if begun else choices, record.get("habits", [])
    with processes.together():
        facts = own.facts(choices, record.get("recipe"))
        asked = resolve(choices, facts)  # the data can change none of what is read from this one
        if job.feature_cache is not None and not (asked.freeze_backbone or asked.head_first):
            raise ValueError("a feature cache needs a frozen backbone (--freeze-backbone)")
        data, validation, features = with_features(data, validation, own)
        given = Splits(data, validation)
        if UNGROUPED not in habits:
            given = by_name(given, record["choices"], images=features is None, note=note)
    if features is None:
        given = readable_sets(given, job)
    known = cache(partial(known_by, given, features, job))
    past = own.earlier.past(given, known()) if own.earlier and own.earlier_folder else None

    with processes.together():
        data, vectors, built = own.labelled(given.train, asked.min_count, note)
        check_learnable(data, own, note, strictly=begun is None)
        given = dataclasses.replace(given, train=data)
        facts = _with_sets(facts, choices, given, record["choices"], note)
        alone = np.arange(sum(map(len, given.named().values())))
        splitter = Splitter(resolve(choices, facts), given, alone, past, "splits by rows" in habits)
        train = (splits := splitter()).train
        rows = None if features is None else features.of(splits)[train]
        facts = _with_data(facts, asked, own, train, rows)
        recipe = resolve(choices, facts)

    with processes.together():
        model = built or _model(train, recipe, vectors, own, note, rows)
        if rows is not None:
            check_fit(model, rows)
        steps = _preprocessing(model, recipe, own, train, record.get("levels"), note)
        recipe = _as_used(recipe, model, steps.size, splits, own, note)
        loss = make_loss(recipe, train.counts, own.loss).to(device)
        unknowns = any(part.unknown_counts.any() for part in splits.named().values())
        check_loss(loss, len(train.names), device, unknowns=unknowns)
    # The main process's card decides for all, and a resumed run keeps its batch on any card.
    memory = 0 if begun or features is not None else hardware.card_memory(device)
    grown = processes.on_main(lambda: for_card(recipe, facts.images, memory, processes.count))
    if grown.batch_size != recipe.batch_size:
        note(f"This run takes batches of {grown.batch_size} images, at a rate of {grown.lr:.3g}.")
    parts = splitter, splits, known, features, vectors, model, steps, loss, own
    return Plan(grown, dict(record["choices"]), *parts, habits)


def _model(
    data: LabelSet,
    recipe: Recipe,
    vectors: Tensor | None,
    own: Own,
    note: Note,
    features: Features | None,
) -> Model:
    if own.earlier is not None:
        own.earlier.announce(data, recipe, note, vectors=vectors is not None)
        return own.earlier.model_for(data, recipe, vectors)
    return recipe_model(data, recipe, vectors, note, features)


def _with_sets(
    facts: Facts, choices: Choices, given: Splits, chosen: Mapping[str, Any], note: Note
) -> Facts:
    """Sets that are given take the place of the recipe's shares, and so may folds."""
    fixed = dict(facts.fixed) | ({} if given.validation is None else {"val_fraction": 0.0})
    fixed |= {} if given.test is None else {"test_fraction": 0.0}
    recipe = resolve(choices, facts := dataclasses.replace(facts, fixed=fixed))
    shape, validation = (len(given.train), len(given.train.names)), len(given.validation or ())
    folded = with_folds(recipe, choices, facts, shape, validation)
    if chosen.get("folds") and chosen["base"] and not folded.folds:
        note("This run has no folds: they need a frozen backbone, and no validation share.")
    fixed |= {"val_fraction": folded.val_fraction, "folds": folded.folds}
    scored = bool(validation or folded.val_fraction or folded.folds)
    return dataclasses.replace(facts, fixed=fixed, scored=scored)


def _with_data(
    facts: Facts, asked: Recipe, own: Own, train: LabelSet, features: Features | None
) -> Facts:
    inherited = dict(facts.inherited)
    if own.transform is not None:
        size = own_transform.output_size(own.transform, load_image(train.paths[0]))
        inherited |= {} if size is None else {"image_size": size}
    return dataclasses.replace(
        facts,
        inherited=inherited,
        images=len(epoch_rows(train, asked)),
        labels=len(train.names),
        known=1 - train.unknown_counts.double().mean().item() / len(train),
        vectors=features is not None and len(features.row_shape) == 1,
    )


def _preprocessing(
    model: Model, recipe: Recipe, own: Own, data: LabelSet, levels: Any, note: Note
) -> Preprocessing:
    """``levels`` are those that a resumed run began with."""
    if own.earlier and own.earlier_folder:  # its classifiers need its own inputs
        return own.earlier.run.preprocessing
    if model.in_features is not None:
        return Preprocessing()  # every run stores one, though this run never sees an image
    steps = preprocessing_for(model, recipe.image_size)
    if own.transform is not None:
        steps = own_transform.matching(steps, own.transform, load_image(data.paths[0]), note)
    elif recipe.reduced_decoding:
        steps = steps.reduced()
    if own.features is not None:
        return steps
    return dataclasses.replace(steps, levels=levels or fitting_levels(data.paths))


def _as_used(
    recipe: Recipe, model: Model, size: int, splits: Splits, own: Own, note: Note
) -> Recipe:
    """Refuse what this model cannot do, and write down what the recipe left to it."""
    frozen, on_cpu = recipe.freeze_backbone, devices.default_device().type == "cpu"
    extracts_once = frozen and own.features is None and own.transform is None
    if frozen and not model.can_freeze:
        raise ValueError(f"{model.name} is its own network, and has no backbone to freeze")
    if recipe.tune_stages and (frozen or not model.can_freeze):
        raise ValueError("tune_stages needs a backbone that is tuned, and this run has none")
    early_layers(model.backbone, recipe.tune_stages)  # refuses more stages than there are
    _check_patience(recipe, splits)
    if frozen and recipe.augment != "none" and own.transform is None:
        note(
            f"Frozen features are computed once, so augment={recipe.augment} is not used; "
            "--no-freeze-backbone would use it."
        )
    if recipe.int8 and not extracts_once:
        raise ValueError(
            "int8 extracts the features of images once, so it needs --freeze-backbone, and "
            "neither precomputed features nor a transform"
        )
    if recipe.int8 and not on_cpu:
        note("int8 is for a CPU, so this GPU extracts the features without it.")
    if recipe.balance:
        images = len(epoch_rows(splits.train, recipe))
        note(f"Balancing makes each epoch {counted(images, 'image')}.")
    if extracts_once and own.earlier is None:
        fit_to_budget(model, size, splits, recipe, note)
    tunes_afresh = model.can_freeze and not frozen and own.earlier is None
    backbone_first = recipe.backbone_first and tunes_afresh
    head_first = recipe.head_first and not (frozen or backbone_first)
    return dataclasses.replace(
        recipe,
        backbone=model.config["backbone"] or "",
        options=model.config["options"],
        head_first=head_first and _head_fits_alone(model, size),
        backbone_first=backbone_first,
        image_size=size if model.in_features is None else None,
        augment="none" if frozen or own.transform is not None else recipe.augment,
        int8=recipe.int8 and on_cpu,
    )


def _check_patience(recipe: Recipe, splits: Splits) -> None:
    if recipe.patience and splits.validation is None:
        raise ValueError("early stopping (patience) needs a validation set")


def _sizes(splits: Splits) -> str:
    held = [f"{len(part):,} for {name}" for name, part in splits.named().items()][1:]
    return ", ".join([counted(len(splits.train), "image"), *held])


def _head_fits_alone(model: Model, size: int) -> bool:
    """A user's head may have nothing to learn, or read several maps that it does not compact."""
    learns = any(parameter.requires_grad for parameter in model.head.parameters())
    return model.can_freeze and learns and isinstance(blank_features(model, size), Tensor)
