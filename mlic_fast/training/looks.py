"""A summary of what a run's training pictures look like."""

import dataclasses

import numpy as np

from mlic_fast._progress import unnoted
from mlic_fast.inference.batching import collect
from mlic_fast.inference.familiar import Familiar
from mlic_fast.inference.scoring import over_features
from mlic_fast.models.backbones import evaluating
from mlic_fast.training.job import Job
from mlic_fast.training.phases import Phase, extractor_of
from mlic_fast.training.plan import Plan
from mlic_fast.training.stand_ins import StandIn

_SAMPLE, _SAMPLE_TO_EXTRACT = 2000, 500  # pictures


def familiar_pictures(plan: Plan, phase: Phase, job: Job, stand_in: StandIn) -> Familiar | None:
    """None if the run has no vectors of pictures, or goes on from a run without this summary."""
    data, head, kinds = plan.splits.train, plan.model.head, plan.known().emptiness
    folder = plan.own.earlier_folder
    earlier = folder and Familiar.read(folder, unnoted)
    if kinds is None or (folder and not earlier) or not _has_vectors(plan):
        return None
    rows = np.random.default_rng(0).permutation(len(data))
    if callable(phase.source) and phase.images is None:
        rows = rows[:_SAMPLE]
        batches = over_features(head, head.embed, phase.source(data).take(rows), 16)
    else:
        rows, uncached = rows[:_SAMPLE_TO_EXTRACT], dataclasses.replace(job, feature_cache=None)
        extractor = extractor_of(plan, plan.model, 1, uncached, stand_in)
        batches = extractor.outputs(head.embed, data.paths.take(rows), range(len(rows)))
    vectors = collect(batches, len(rows))
    own = Familiar.of(vectors, plan.groups(data)[rows], kinds[plan.splits.rows[data]])
    # Only a frozen backbone's mean patch stays what it was for the earlier pictures.
    is_kept = plan.recipe.freeze_backbone and head.is_matrix
    return earlier.joined(own) if earlier and is_kept else own


def _has_vectors(plan: Plan) -> bool:
    """A network or a head of the user's need not give any."""
    if plan.model.is_built_in:
        return True
    size, like = plan.preprocessing.size, next(plan.model.parameters())
    try:
        with evaluating(plan.model):
            return plan.model.embed(like.new_zeros(1, 3, size, size)).ndim == 2
    except (ValueError, AttributeError, IndexError, RuntimeError):
        return False
