"""Choosing an int8 backbone: by its accuracy for a run, or by its features before training."""

import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlic_fast import metrics
from mlic_fast._checks import check_amount, check_count
from mlic_fast._files import staged
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.data import LabelSet, Preprocessing
from mlic_fast.data.names import counted
from mlic_fast.inference import hardware
from mlic_fast.inference.engines.choice import float_graph
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import convert
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.inference.engines.in_onnx import OnnxExtractor
from mlic_fast.inference.loading import read_unchanged
from mlic_fast.inference.run import Run
from mlic_fast.inference.scoring import image_logits
from mlic_fast.runs import folder as files

_ROUGH_BELOW = 500  # images

_TRIAL_IMAGES = 16
# Until a head is trained there is no mAP to judge by. With this error in its features, ResNet-50
# loses less than half a point on VOC 2007.
_MOST_ERROR = 0.25


@dataclass(frozen=True)
class Quantization:
    """What ``quantize`` measured. Scores are in points of mAP, from 0 to 100.

    Attributes:
        int8_share: Of the multiply-adds of the layers that have weights.
        speed_up: From files to logits, against float32 on ONNX Runtime.
    """

    file: Path
    calibration_images: int
    scored_images: int
    int8_layers: int
    float_layers: int
    int8_share: float
    float_mAP: float
    int8_mAP: float
    drop: float
    speed_up: float


def quantize(
    run: Run,
    data: LabelSet,
    *,
    max_drop: float = 0.5,
    sample: int = 1000,
    track: Track = untracked,
    note: Note = unnoted,
) -> Quantization:
    """Store an int8 backbone in the run's folder, which ``load`` then prefers on a CPU.

    It is calibrated on some images of ``data``, and scored on up to ``sample`` others. The most
    sensitive layers stay in float32 until it loses at most ``max_drop`` points of mAP. If no
    version does, this raises ValueError and changes nothing. The float weights always stay.
    """
    from mlic_fast.inference.int8.candidates import CALIBRATION_IMAGES, candidates, graph_inputs

    if not isinstance(data, LabelSet):
        raise TypeError(f"data must come from read_labels, not be a {type(data).__name__}")
    check_amount("max_drop", max_drop)
    check_count("sample", sample, 2)
    run.check_takes_images()
    if hardware.device_of(model := run.engine.model()).type != "cpu":
        raise ValueError('int8 runs on the CPU: load the run with device="cpu"')
    order = np.random.default_rng(0).permutation(len(data))
    seen, unseen = np.split(order, [min(CALIBRATION_IMAGES, len(data) // 2)])
    scored, steps = data.subset(np.sort(unseen[:sample])).aligned(run.labels), run.preprocessing
    if not ((scored.counts > 0) & (scored.counts + scored.unknown_counts < len(scored))).any():
        raise ValueError(
            f"{counted(len(data), 'image')} cannot show what int8 costs: half of them or "
            f"{CALIBRATION_IMAGES} calibrate it, and a label must be on some of the rest, not all"
        )
    with staged(run.folder):  # a folder that cannot be written to is found before the work
        # A head that was trained behind an int8 backbone suits that one, so it is only measured.
        stored = read_unchanged(run, "auto" if run.recipe["int8"] else "torch", note)
    exact = convert(model, steps, run.engine.key)

    def measured(converted: Converted) -> tuple[float, float]:
        """The mAP in points, and the seconds that the images took."""
        converted.session(1)
        started = time.perf_counter()
        extractor = OnnxExtractor(
            head=model.head, preprocessing=steps, converted=converted, track=track
        )
        logits = image_logits(extractor, scored.paths, len(run.labels))
        seconds = time.perf_counter() - started
        figures = metrics.evaluate(logits, scored.lazy_targets, probabilities=False)
        return 100 * figures["mAP"], seconds

    inputs, least = graph_inputs([data.paths[row] for row in seen], steps), math.inf
    float_score, float_seconds = measured(exact)
    if len(scored) < _ROUGH_BELOW:
        note(f"Only {counted(len(scored), 'image')} are scored, so the drop is a rough figure.")
    for candidate in [stored.int8] if stored.int8 else candidates(exact, inputs, track):
        score, seconds = measured(candidate)
        drop, report = float_score - score, dict(candidate.facts.int8 or {})
        least = min(least, drop)
        if drop <= max_drop:
            report |= {"scored_images": len(scored), "float_mAP": float_score, "int8_mAP": score}
            report |= {"drop": drop, "speed_up": float_seconds / seconds}
            facts = dataclasses.replace(candidate.facts, int8=report)
            Converted(candidate.graph, facts).write(run.folder / files.INT8)
            return Quantization(run.folder / files.INT8, **report)
        kept = counted(report["float_layers"], "layer")
        note(f"With {kept} in float32, mAP drops by {drop:.2f} points.")
    raise ValueError(
        f"no int8 version is within {max_drop:g} points of mAP {float_score:.2f}: the best loses "
        f"{least:.2f}. Nothing was changed; --max-drop allows more"
    )


def faithful_int8(
    engine: Engine, steps: Preprocessing, paths: Sequence[Path], track: Track
) -> Converted:
    """The fastest int8 backbone whose features on some of these images stay near float32's."""
    from mlic_fast.inference.int8 import candidates as int8

    exact, seen = float_graph(engine, steps), int8.CALIBRATION_IMAGES
    rows = np.random.default_rng(0).permutation(len(paths))[: seen + _TRIAL_IMAGES]
    inputs = int8.graph_inputs([paths[row] for row in rows], steps)
    trial, least = inputs[-_TRIAL_IMAGES:], 1.0
    expected = int8.features(exact.graph, trial)
    for candidate in int8.candidates(exact, inputs[:seen], track):
        error = int8.relative_error(int8.features(candidate.graph, trial), expected)
        if error <= _MOST_ERROR:
            layers = counted((candidate.facts.int8 or {})["int8_layers"], "layer")
            engine.note(
                f"Extracting with {layers} in int8, which moves the features by {error:.0%}."
            )
            return candidate
        least = min(least, error)
    raise ValueError(
        f"this backbone does not bear int8, which moves its features by {least:.0%} or more: "
        "train without --int8"
    )
