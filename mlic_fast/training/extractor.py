"""What computes a run's frozen features on a CPU: torch, or a converted backbone."""

from pathlib import Path

import numpy as np

from mlic_fast._progress import Note, Track
from mlic_fast.data.names import counted
from mlic_fast.inference import hardware
from mlic_fast.inference.engines import choice
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import source_digest
from mlic_fast.inference.loading import read_int8
from mlic_fast.training.plan import Plan

_TRIAL_IMAGES = 16
# Until a head is trained there is no mAP to judge by. With this error in its features, ResNet-50
# loses less than half a point on VOC 2007.
_MOST_ERROR = 0.25


def extractor(plan: Plan, folder: Path, track: Track, note: Note) -> Converted | None:
    """The graph that stands in for the backbone, or None for torch.

    The choice does not depend on which graphs are cached, so the same command gives the same bits.
    """
    recipe, model = plan.recipe, plan.model
    if not (recipe.int8 or _converts(plan)):
        return None
    source = source_digest(model.config, model.state_dict())
    begun = read_int8(folder, "auto", note) if recipe.int8 else None
    if recipe.int8 and begun is None and plan.own.earlier is not None:
        begun = plan.own.earlier.int8(note)
    if begun is not None and begun.facts.source == source:
        return begun
    use_cache = plan.own.model is None and model.is_built_in
    try:
        exact = choice.converted_backbone(
            model, plan.preprocessing, source, note, use_cache=use_cache
        )
    except ValueError as error:
        if recipe.int8:
            raise
        note(choice.stays_on_torch(error))
        return None
    return _quantized(exact, plan, track, note) if recipe.int8 else exact


def _converts(plan: Plan) -> bool:
    recipe, device, engine = plan.recipe, hardware.default_device(), choice.engine_named("auto")
    once = recipe.head_first or (recipe.freeze_backbone and plan.own.transform is None)
    if not (recipe.onnx and once and device.type == "cpu") or plan.precomputed:
        return False
    if engine != "auto":
        return engine == "onnx"
    in_half = recipe.mixed_precision and hardware.half_precision(device)
    images = sum(map(len, plan.splits.named().values()))
    as_built = plan.own.model is None and plan.model.is_built_in
    return as_built and not in_half and choice.is_worth_converting(images)


def _quantized(exact: Converted, plan: Plan, track: Track, note: Note) -> Converted:
    from mlic_fast.inference.int8 import candidates as int8

    data, seen = plan.splits.train, int8.CALIBRATION_IMAGES
    rows = np.random.default_rng(0).permutation(len(data))[: seen + _TRIAL_IMAGES]
    inputs = int8.graph_inputs([data.paths[row] for row in rows], plan.preprocessing)
    trial, least = inputs[-_TRIAL_IMAGES:], 1.0
    expected = int8.features(exact.graph, trial)
    for candidate in int8.candidates(exact, inputs[:seen], track):
        error = int8.relative_error(int8.features(candidate.graph, trial), expected)
        if error <= _MOST_ERROR:
            layers = counted((candidate.facts.int8 or {})["int8_layers"], "layer")
            note(f"Extracting with {layers} in int8, which moves the features by {error:.0%}.")
            return candidate
        least = min(least, error)
    raise ValueError(
        f"this backbone does not bear int8, which moves its features by {least:.0%} or more: "
        "train without --int8"
    )
