"""From labelled images and a recipe to a run folder."""

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from mlic_fast._checks import check_number
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.data import LabelSet
from mlic_fast.data.images import StrPath
from mlic_fast.data.names import counted
from mlic_fast.inference import hardware
from mlic_fast.inference.checking import naming_every_fault, readable
from mlic_fast.inference.features import FeatureSource
from mlic_fast.inference.loading import read_int8, read_run, restore_run
from mlic_fast.inference.processes import join
from mlic_fast.inference.run import Run
from mlic_fast.runs.writer import RunWriter
from mlic_fast.training import resume as resuming
from mlic_fast.training.batch_size import card_memory, with_grown_batch
from mlic_fast.training.extractor import extractor
from mlic_fast.training.feeding import workers_that_fit
from mlic_fast.training.fit import Fit
from mlic_fast.training.inputs import Inputs
from mlic_fast.training.loop import Trainer
from mlic_fast.training.losses import Loss
from mlic_fast.training.own import Own
from mlic_fast.training.plan import Plan, make_plan
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.stages import trainable_again
from mlic_fast.training.starting import fit_head, start_biases, start_head
from mlic_fast.training.stopping import StopSignals
from mlic_fast.training.warm_start import WarmStart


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
        validation: Chooses the checkpoint and the thresholds. Without it, the recipe's
            ``val_fraction`` of ``data`` is held out.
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
        note: Receives what the user should know, and a line per epoch.
    """
    started, folder, processes = time.monotonic(), Path(out), join()
    earlier = None if init is None else WarmStart.of(init, processes)
    own = Own(model, loss, transform, features, validation_features, embeddings, earlier)
    recipe = own.default_recipe() if recipe is None else recipe
    _check_arguments(data, validation, folder, recipe, own, feature_cache, checkpoint_every)
    if not processes.is_main:
        track, note = untracked, unnoted
    notes = list(data.notes)

    def remark(text: str) -> None:
        notes.append(text)
        note(text)

    writer = RunWriter(folder, resume=resume, tensorboard=tensorboard)
    given = [data] if validation is None else [data, validation]
    # Extraction soon decodes every image, which completes a quick check. Images that are to be
    # skipped must be known before the sets are split, so they need the full one.
    quick = recipe.freeze_backbone and transform is None and not skip_broken
    faults = naming_every_fault(*given if quick else (), track=track, processes=processes)
    with StopSignals(track) as signals, writer, trainable_again(model), faults:
        processes.on_main(writer.open)
        if features is None:
            data, *others = readable(
                *given,
                skip=skip_broken,
                quick=quick,
                track=signals.track,
                note=remark,
                processes=processes,
            )
            validation = others[0] if others else None
        begun = processes.on_main(lambda: resuming.stored_settings(folder) if resume else None)
        with processes.together():
            recipe = resuming.under_its_defaults(own.suited(recipe, data), begun)
            plan = make_plan(data, validation, recipe, own, remark)
        if quick and features is None and plan.splits.test is not None:  # it is decoded last of all
            readable(plan.splits.test, track=signals.track, processes=processes)
        sized = processes.on_main(lambda: _with_batch_size(plan, processes.count, begun, remark))
        plan = dataclasses.replace(plan, recipe=sized)
        with processes.together():
            identity = plan.identity()
        processes.check_same("data", identity["digests"])

        if resume and processes.on_main(lambda: resuming.is_finished(folder, identity)):
            note(f"{folder} has already finished.")
            processes.on_main(writer.drop_checkpoints)
        else:
            checkpoint = processes.on_main(lambda: resuming.last_checkpoint(folder, identity, note))
            plan = plan if checkpoint is None else plan.resuming(checkpoint)
            note(plan.announcement(processes.count))
            inputs = plan.inputs(feature_cache, signals.track, processes)
            if checkpoint is not None and not checkpoint.get("augments_on_device"):
                inputs = dataclasses.replace(inputs, augments_on_device=False)
            head_first = checkpoint is None and plan.recipe.head_first
            if head_first or plan.recipe.freeze_backbone:
                converted = processes.on_main(lambda: extractor(plan, folder, signals.track, note))
                inputs = dataclasses.replace(inputs, converted=converted)
            if checkpoint is None and plan.recipe.closed_form and model is None:
                start_biases(plan.model.head, plan.splits.train)
            if head_first:
                fit_head(inputs, plan.splits, plan.loss, remark, start=model is None)
            batches = inputs.batches(plan.splits.train)
            if checkpoint is None and plan.recipe.freeze_backbone and model is None:
                start_head(
                    plan.model.head, batches, closed_form=plan.recipe.closed_form, note=remark
                )
            if checkpoint is None and earlier is not None and not head_first:
                earlier.carry_into(plan.model.head)
            trainer = Trainer(
                plan.model,
                batches,
                plan.recipe,
                _default_workers(inputs, note) if workers is None else workers,
                processes,
                loss=plan.loss,
                compile=compile,
                cuda_graphs=cuda_graphs and model is None,
            )
            facts = own.facts() | {"notes": notes}
            fit = Fit(
                trainer, inputs, plan.splits, writer, identity, facts, checkpoint_every, started
            )
            if checkpoint is not None:
                fit.restore(checkpoint)
                note(f"Resuming epoch {trainer.epoch} after {counted(trainer.step, 'step')}.")
            del checkpoint
            if head_first:
                fit.enter_start(note)
            signals.deferred = True
            fit.run(note)
    # The main process reads the folder for all, since other machines may not see it.
    stored, int8 = processes.on_main(lambda: (read_run(folder), read_int8(folder, note=note)))
    return restore_run(folder, *stored, model=model, int8=int8)


def _with_batch_size(
    plan: Plan, processes: int, begun: dict[str, Any] | None, note: Note
) -> Recipe:
    recipe, memory = plan.recipe, card_memory(hardware.default_device())
    begun = begun if recipe.max_batch_size else None
    grown = with_grown_batch(recipe, len(plan.splits.train), memory, processes, begun)
    if grown.batch_size != recipe.batch_size:
        note(f"This run takes batches of {grown.batch_size} images, at a rate of {grown.lr:.3g}.")
    return grown


def _default_workers(inputs: Inputs, note: Note) -> int:
    recipe, as_bytes = inputs.recipe, inputs.transform is None and inputs.augments_on_device
    numbers = recipe.batch_size * recipe.accumulate * 3 * inputs.preprocessing.size**2
    workers = hardware.default_workers(hardware.default_device())
    fitting = workers_that_fit(workers, numbers if as_bytes else 4 * numbers)
    if fitting < workers and not recipe.freeze_backbone:
        note(
            f"/dev/shm has room for {fitting} of the {workers} processes that could load images. "
            "In Docker, --shm-size gives it more."
        )
    return fitting


def _check_arguments(
    data: LabelSet,
    validation: LabelSet | None,
    folder: Path,
    recipe: Recipe,
    own: Own,
    cache: StrPath | None,
    checkpoint_every: float,
) -> None:
    for name, value in {
        "data": data,
        "validation": data if validation is None else validation,
    }.items():
        if not isinstance(value, LabelSet):
            raise TypeError(f"{name} must come from read_labels, not be a {type(value).__name__}")
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must come from load_recipe, not be a {type(recipe).__name__}")
    check_number("checkpoint_every", checkpoint_every, 0, math.inf, high_included=True)
    if own.validation_features is not None and (validation is None or own.features is None):
        raise ValueError("validation features need a validation set, and features to train on")
    if own.earlier is not None and folder.resolve().is_relative_to(
        own.earlier.run.folder.resolve()
    ):
        raise ValueError(
            f"--init leaves {own.earlier.run.folder} as it is: name a new folder outside it"
        )
    if cache is not None and own.features is not None:
        raise ValueError("give either features or a feature cache")
    if cache is not None and not (recipe.freeze_backbone or recipe.head_first):
        raise ValueError("a feature cache needs a frozen backbone (--freeze-backbone)")
    if cache is not None and Path(cache).resolve().is_relative_to(folder.resolve()):
        raise ValueError("the feature cache is shared between runs: put it outside the run folder")
