"""From labelled images and a recipe to a run folder."""

import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from mlic_fast._checks import check_number
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.data import LabelSet
from mlic_fast.data.images import StrPath
from mlic_fast.inference.devices import check_compiling, follow_quota
from mlic_fast.inference.features import Extracted, FeatureSource
from mlic_fast.inference.grouping import groups_of
from mlic_fast.inference.loading import read_run, restore_run
from mlic_fast.inference.processes import join
from mlic_fast.inference.run import Run
from mlic_fast.inference.store import Store
from mlic_fast.runs.writer import RunWriter
from mlic_fast.training.choices import choices_of
from mlic_fast.training.fit import Fit
from mlic_fast.training.forecast import Forecast
from mlic_fast.training.job import Job
from mlic_fast.training.keeping import FIRST_STAGE, Keeper
from mlic_fast.training.losses import Loss
from mlic_fast.training.named_start import NamedStart
from mlic_fast.training.own import Own
from mlic_fast.training.phases import backbone_phase, fixed_features, phases_of
from mlic_fast.training.plan import UNGROUPED, Plan, make_plan
from mlic_fast.training.publishing import Publisher
from mlic_fast.training.recipe import Choices, Recipe
from mlic_fast.training.resume import Begun
from mlic_fast.training.stages import trainable_again
from mlic_fast.training.stand_ins import first_stand_in
from mlic_fast.training.stopping import StopSignals
from mlic_fast.training.warm_start import WarmStart
from mlic_fast.training.workload import stages_of


def train(
    data: LabelSet,
    out: StrPath,
    recipe: Recipe | None = None,
    *,
    validation: LabelSet | None = None,
    model: nn.Module | None = None,
    loss: Loss | None = None,
    transform: Callable[[Image.Image], Any] | None = None,
    features: FeatureSource | None = None,
    validation_features: FeatureSource | None = None,
    embeddings: StrPath | Tensor | np.ndarray | None = None,
    resume: bool = False,
    checkpoint_every: float = 120.0,
    tensorboard: bool = False,
    feature_cache: StrPath | None = None,
    skip_broken: bool = False,
    workers: int | None = None,
    compile: bool = False,
    cuda_graphs: bool = True,
    init: StrPath | Run | None = None,
    track: Track = untracked,
    note: Note = unnoted,
) -> Run:
    """Train a model into the folder ``out``, and return the run.

    Under ``torchrun``, every process calls this, and the first one writes. Ctrl-C and SIGTERM save
    a checkpoint and raise ``KeyboardInterrupt``.

    Args:
        data: A ``LabelSet``, such as ``read_labels`` returns.
        out: A folder that is absent or empty.
        recipe: From ``load_recipe``.
        validation: Chooses the checkpoint and the thresholds. Without it, the split ``val`` of
            ``data`` does, or else the recipe's ``folds`` or its ``val_fraction``.
        model: Is trained, in place, instead of the recipe's. It comes from ``create_model``, or
            is any module that maps images [B, 3, S, S] to logits [B, C].
        loss: Replaces the recipe's. It maps float32 logits and targets, both [B, C], to their
            mean loss. A target is 0, 1 or ``UNKNOWN``.
        transform: Replaces the recipe's augmentation. It maps a training image to another
            Pillow image, or to the network's input as a float tensor [3, S, S].
        features: Replace the images and the backbone: [N, D] or [N, P, D]. Row i of a ``.npy``
            file belongs to row i of the whole label file. An array or a tensor may instead have
            a row for each image of ``data``.
        validation_features: The same for a ``validation`` set from another label file.
        embeddings: Label vectors [C, E], or a source that ``data.label_vectors`` reads.
        resume: Go on with the run in ``out``, if there is one.
        checkpoint_every: The most seconds of training between two checkpoints.
        tensorboard: Also log each epoch for TensorBoard.
        feature_cache: A folder that keeps a frozen backbone's features between runs.
        skip_broken: Leave out images that cannot be read, rather than raise.
        workers: Processes that load training images.
        compile: Train through ``torch.compile``, which pays off in long runs.
        cuda_graphs: On a GPU, replay each step's kernels from a graph. This is never done with a
            model or a loss of your own.
        init: A run to start from, or its folder. It gives the model, the backbone and the
            preprocessing, its labels keep their classifiers, and it is left as it was.
        track: Draws progress bars.
        note: Receives what the user should know, and how a long run is getting on.
    """
    follow_quota()
    started, folder, processes = time.monotonic(), Path(out), join()
    earlier = None if init is None else WarmStart.of(init, processes)
    if earlier and earlier.run.is_untrained:
        earlier = NamedStart(earlier.run, processes)
    own = Own(model, loss, transform, features, validation_features, embeddings, earlier)
    sets, choices = [data] if validation is None else [data, validation], choices_of(recipe)
    _check_arguments(sets, folder, own, feature_cache, checkpoint_every)
    if compile:
        check_compiling()
    if not processes.is_main:
        track, note = untracked, unnoted
    notes, forecast = list(data.notes), Forecast(track, note)
    signals = StopSignals(forecast.track if processes.is_main else track)

    def remark(text: str) -> None:
        notes.append(text)
        note(text)

    cache = None if feature_cache is None else Store(Path(feature_cache))
    graphs = cuda_graphs and model is None
    job = Job(processes, signals.track, note, remark, cache, skip_broken, workers, compile, graphs)
    writer = RunWriter(folder, resume=resume, tensorboard=tensorboard)
    with signals, writer, trainable_again(model):
        processes.on_main(writer.open)
        begun = processes.on_main(lambda: Begun.find(folder) if resume else None)
        own = _with_names(own, data, choices, folder, job, begun)
        plan = make_plan(data, validation, choices, own, job, begun)
        identity = _agreed_identity(plan, job, begun)
        if begun is not None and begun.is_finished:
            note(f"{folder} has already finished.")
            processes.on_main(writer.drop_checkpoints)
        else:
            note(plan.announcement(processes.count))
            checkpoint = begun.record if begun and "trainer" in begun.record else None
            resumed = checkpoint is not None and not checkpoint.get(FIRST_STAGE)
            stand_in = first_stand_in(plan, folder, job, resumed=resumed)
            forecast.expect(stages_of(plan, job, stand_in, checkpoint))
            plan.known()  # a broken image is found before the long work
            fixed = fixed_features(plan, job, stand_in, resumed=resumed)
            plan = plan.kept_apart(_groups(plan, fixed, job, checkpoint), job.remark)
            *first, last = phases_of(plan, fixed, job, stand_in, resumed=resumed)
            del fixed  # each phase holds what it needs
            # Compiling and graphs pay only in the last phase, which is the long one.
            best, brief = None, dataclasses.replace(job, compile=False, cuda_graphs=False)
            while first:
                best = Fit(first.pop(0), brief, best).run(job.track)
            facts = own.summary() | {"notes": notes}
            stand_in = stand_in if plan.recipe.freeze_backbone else None
            publisher = Publisher(plan, writer, processes, identity, facts, stand_in, started)
            keep = partial(Keeper, publisher=publisher, job=job, checkpoint_every=checkpoint_every)
            if plan.recipe.backbone_first and not resumed:
                note("Training the backbone first, under a linear classifier.")
                keeper = keep(Fit(backbone_phase(plan, job), job), first_stage=True)
                keeper.begin(checkpoint)
                signals.deferred, checkpoint = True, None
                keeper.run()
                note(f"Training {plan.recipe.model} on that backbone.")
            keeper = keep(Fit(last, job, best))
            keeper.begin(checkpoint)
            del begun, checkpoint, best  # each holds a copy of the weights
            signals.deferred = True
            keeper.run()
    # The main process reads the folder for all, since other machines may not see it.
    return restore_run(processes.on_main(lambda: read_run(folder, note=note)), model=model)


def _with_names(
    own: Own, data: LabelSet, choices: Choices, folder: Path, job: Job, begun: Begun | None
) -> Own:
    """``own`` with the labels' names to start from, if the recipe asks for that."""
    if begun is not None and (then := begun.record["choices"]).get("use_names"):
        values = {key: value for key, value in then.items() if key != "base"}
        choices = dataclasses.replace(choices, values=values)
    if not choices.values.get("use_names") or isinstance(own.earlier, NamedStart):
        return own
    if own.earlier or own.model is not None or own.features is not None:
        raise ValueError(
            "--use-names builds its own model, so it goes with no features, no model of yours and "
            "no --init from a trained run"
        )
    return dataclasses.replace(own, earlier=NamedStart.of_labels(data, choices, folder, job))


def _groups(
    plan: Plan, fixed: Extracted | None, job: Job, checkpoint: dict[str, Any] | None
) -> np.ndarray:
    """A number for each image that was given. A resumed run keeps those that it began with."""
    if UNGROUPED in plan.habits:
        return plan.splitter.groups
    if checkpoint is not None:
        return checkpoint["groups"].numpy()
    given, known = plan.splitter.given, plan.known()
    features = [*plan.features.of(given).values()] if plan.features else [fixed] if fixed else []
    sets = list(given.named().values())
    return job.processes.on_main(lambda: groups_of(sets, known, features, plan.model.head))


def _agreed_identity(plan: Plan, job: Job, begun: Begun | None) -> dict[str, Any]:
    """The plan's identity, which must be that of every process, and of a run that is resumed."""
    with job.processes.together():
        identity = plan.identity()
    job.processes.check_same("data", identity["digests"])
    if begun is not None:
        begun.check_same(identity)
        job.processes.on_main(lambda: begun.drop_damaged(job.note))
    return identity


def _check_arguments(
    sets: list[LabelSet], folder: Path, own: Own, cache: StrPath | None, checkpoint_every: float
) -> None:
    for name, value in zip(("data", "validation"), sets, strict=False):
        if not isinstance(value, LabelSet):
            raise TypeError(f"{name} must come from read_labels, not be a {type(value).__name__}")
    check_number("checkpoint_every", checkpoint_every, 0, math.inf, high_included=True)
    if own.validation_features is not None and (len(sets) < 2 or own.features is None):
        raise ValueError("validation features need a validation set, and features to train on")
    earlier = own.earlier.run.folder if own.earlier else None
    if earlier is not None and folder.resolve().is_relative_to(earlier.resolve()):
        raise ValueError(f"--init leaves {earlier} as it is: name a new folder outside it")
    if cache is not None and own.features is not None:
        raise ValueError("give either features or a feature cache")
    if cache is not None and Path(cache).resolve().is_relative_to(folder.resolve()):
        raise ValueError("the feature cache is shared between runs: put it outside the run folder")
