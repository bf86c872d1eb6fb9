"""What computes in place of a run's backbone on a CPU: the fused transformer, or an int8 graph."""

from pathlib import Path

import numpy as np

from mlic_fast.data.images import UnreadableImage
from mlic_fast.inference.engines import fused
from mlic_fast.inference.engines.choice import engine_named, extracts_on_cpu
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.inference.engines.fused import Fused
from mlic_fast.inference.loading import read_run
from mlic_fast.inference.quantizing import faithful_int8
from mlic_fast.models import Model
from mlic_fast.nn.fused_vit import ALWAYS_WIDE
from mlic_fast.runs import folder as files
from mlic_fast.training.job import Job
from mlic_fast.training.plan import Plan

StandIn = Fused | Converted | None


def first_stand_in(plan: Plan, folder: Path, job: Job, *, resumed: bool) -> StandIn:
    """For the backbone as the run begins, if the run extracts features with it."""
    if plan.recipe.int8:
        return job.processes.on_main(lambda: _int8(plan, folder, job))
    if plan.recipe.freeze_backbone or (plan.recipe.head_first and not resumed):
        return fused_backbone(plan, job)
    return None


def fused_backbone(plan: Plan, job: Job) -> Fused | None:
    """The backbone as it now is, checked on some training pictures, if the run can have it so."""
    model, earlier = plan.model, plan.own.earlier
    is_wanted = plan.recipe.fused and engine_named("auto") in ("auto", "fused")
    if not is_wanted or plan.own.model is not None or plan.features or fused.refusal(model):
        return None
    if earlier and earlier.folder and plan.recipe.freeze_backbone and "fused" not in plan.choices:
        record = earlier.fused_record()  # its labels keep their scores only behind the same engine
        return Fused(record, fused.weights_of(model)) if record else None
    paths = plan.splitter.given.train.paths
    rows = np.random.default_rng(0).permutation(len(paths))[: fused.CHECKED_PICTURES]

    def check() -> Fused | None:
        try:
            found = Fused.checked(model, plan.preprocessing, [paths[row] for row in rows])
        except UnreadableImage:
            raise
        except ValueError as error:
            job.remark(f"This run stays in float32, as {error}.")
            return None
        if more := len(found.record["wide"]) - len(ALWAYS_WIDE):
            job.remark(f"To stay close to float32, {more} more layers take 12 bits in place of 8.")
        return found

    return job.processes.on_main(check)


def engine_of(plan: Plan, model: Model, job: Job, stand_in: StandIn) -> Engine:
    named, on_cpu = engine_named("auto"), extracts_on_cpu()
    name = named if plan.recipe.onnx and on_cpu else "torch"
    engine = Engine.of(model, name, given_code=plan.own.model is not None, note=job.note)
    if isinstance(stand_in, Converted):
        engine.converted = stand_in
    elif stand_in and on_cpu and fused.runs_under(named):
        engine.fused = stand_in
    return engine


def _int8(plan: Plan, folder: Path, job: Job) -> Converted:
    """That which the head has learned behind, or else a new one."""
    engine, earlier = engine_of(plan, plan.model, job, None), plan.own.earlier
    others = [earlier.run.folder] if earlier and earlier.run.recipe["int8"] else []
    for run in [folder, *others]:
        stored = read_run(run, "auto", job.note).int8 if (run / files.INT8).exists() else None
        if stored is not None and stored.facts.source == engine.key:
            return stored
    if not fused.refusal(plan.model):
        job.note("Without --int8, this backbone would run in int8 too, and faster.")
    return faithful_int8(engine, plan.preprocessing, plan.splits.train.paths, job.track)
