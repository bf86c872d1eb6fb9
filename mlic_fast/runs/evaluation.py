"""A run's held-out scores, stored without a large matrix of images by labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from mlic_fast import _upgrade
from mlic_fast._json import to_json
from mlic_fast.data.targets import SparseTargets
from mlic_fast.metrics.calibration import Calibration, calibrated
from mlic_fast.metrics.decisions import Cuts, as_thresholds, rare_bonus
from mlic_fast.metrics.matrices import LazyMatrix, Rows, checked_pair, row_slices, whole
from mlic_fast.metrics.tallying import Tally, tally
from mlic_fast.runs import folder as files

# The logits themselves are kept while they are this few, for each image or in all.
_NARROW, _SMALL = 512, 1 << 20


class Inputs(Protocol):
    """Features with a row for each image."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> Tensor: ...


Rescore = Callable[[list[Path] | np.ndarray], Tensor]
"""From some image files, or some rows of features, to the run's logits for them."""
Counted = tuple[Tensor, Tally, float]
"""Thresholds, the tally at them, and its rare weight, after the calibration that the run had."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The kept checkpoint's ``logits`` and the ``targets``, both [N, C], for N images.

    If ``held_out``, they are the validation set, or training images that were each scored by the
    head of a fold. Otherwise they are a sample of the training set. Either matrix is made when it
    is first asked for. With many labels, the run's model then scores the images or their stored
    features again.
    """

    logits: Tensor
    targets: Tensor
    paths: list[Path]
    held_out: bool

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if isinstance(value, LazyMatrix):
            value = vars(self)[name] = whole(value)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Evaluation, (self.logits, self.targets, self.paths, self.held_out)

    def __repr__(self) -> str:
        return f"Evaluation(images={len(self.paths)}, held_out={self.held_out})"


def lazy_evaluation(
    logits: Any,
    targets: Any,
    paths: list[Path],
    held_out: bool,
    counted: Counted | None = None,
    marks: np.ndarray | None = None,
) -> Evaluation:
    """From matrices that may be lazy. ``marks`` [N] are what the images are known by."""
    evaluation = Evaluation(logits, targets, paths, held_out)
    vars(evaluation).update(counted=counted, marks=marks)
    return evaluation


def with_calibration(evaluation: Evaluation, calibration: Calibration | None) -> Evaluation:
    changed = lazy_evaluation(None, None, evaluation.paths, evaluation.held_out)
    vars(changed).update(
        vars(evaluation), logits=calibrated(matrices_of(evaluation)[0], calibration)
    )
    return changed


def places_of(evaluation: Evaluation, marks: np.ndarray) -> np.ndarray | None:
    """The row that scored each of these marks, or -1. None if the run did not store its own."""
    if (own := vars(evaluation).get("marks")) is None:
        return None
    order = np.argsort(own, kind="stable")
    places = order[own[order].searchsorted(marks).clip(max=len(own) - 1)]
    return np.where(own[places] == marks, places, -1)


def matrices_of(evaluation: Evaluation) -> tuple[Rows, Rows]:
    """Its logits and targets, without making either whole."""
    return vars(evaluation)["logits"], vars(evaluation)["targets"]


def has_logits_at_hand(evaluation: Evaluation) -> bool:
    """False for a run that stored a tally in their place."""
    return vars(evaluation).get("counted") is None


def tally_of(
    evaluation: Evaluation, cuts: Tensor, rare_weight: float = 0.0, counts: Tensor | None = None
) -> Tally:
    """The last two are the run's."""
    counted = vars(evaluation).get("counted")
    if counted and torch.equal(counted[0], as_thresholds(cuts)) and counted[2] == rare_weight:
        return counted[1]
    bonus = rare_bonus(rare_weight, counts)
    return tally(*checked_pair("logits", *matrices_of(evaluation)), Cuts(cuts), bonus=bonus)


def write_evaluation(folder: Path, evaluation: Evaluation, features: Inputs | None = None) -> None:
    """Logits that are not kept can be computed again, from the images or from their ``features``.

    The tally that the report needs is then stored too, so ``evaluation`` must have one.
    """
    (logits, targets), counted = matrices_of(evaluation), vars(evaluation).get("counted")
    images, labels = logits.shape
    width = _NARROW if features is None else features[:1].numel()
    kept = "nothing" if features is None else "features"
    if counted is None or labels <= max(width, _NARROW) or images * labels <= _SMALL:
        kept = "logits"
    assert isinstance(targets, SparseTargets)  # as a label set gives them
    arrays = {f"targets.{name}": array for name, array in targets.arrays().items()}
    if (marks := vars(evaluation).get("marks")) is not None:
        arrays["marks"] = marks
    if counted and kept != "logits":
        arrays |= counted[1].arrays() | {"thresholds": counted[0].numpy()}
        arrays["rare_weight"] = np.array([counted[2]], np.float64)
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    (folder / files.SCORES).write_bytes(safetensors.numpy.save(contiguous))
    record = {"held_out": evaluation.held_out, "kept": kept, "paths": evaluation.paths}
    (folder / files.SCORED_IMAGES).write_bytes(to_json(record).encode())
    if (rows := logits if kept == "logits" else features) is not None:
        _write_rows(folder / files.SCORED_ROWS, rows)


def read_evaluation(folder: Path, labels: int, rescore: Rescore | None = None) -> Evaluation | None:
    """None if its files were deleted."""
    if not (folder / files.SCORES).is_file() or not (folder / files.SCORED_IMAGES).is_file():
        return None
    tensors, record = files.read_tensors(folder / files.SCORES), folder / files.SCORED_IMAGES
    images = files.parsed(record, record.read_bytes())
    try:
        paths, held_out = [Path(path) for path in images["paths"]], bool(images["held_out"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{record} is damaged: {error!r}") from error
    shape, kept = (len(paths), labels), images.get("kept")
    if kept not in (None, "logits", "features", "nothing"):
        raise ValueError(f"{record} is damaged: it says that {kept!r} is kept")
    try:
        if dense := _upgrade.dense_scores(images, tensors, shape):
            return Evaluation(*dense, paths, held_out)
        targets, counted = _targets_and_tally(tensors, shape, with_tally=kept != "logits")
        marks = tensors["marks"].numpy() if "marks" in tensors else None
        if marks is not None and (marks.shape, marks.dtype) != (shape[:1], np.int64):
            raise ValueError("it has no mark for each image")
    except (ValueError, TypeError) as error:  # numpy lacks some of torch's types
        raise ValueError(f"{folder / files.SCORES} is damaged: {error}") from error

    source: Any = paths
    if kept != "nothing":
        if not (folder / files.SCORED_ROWS).is_file():
            return None
        source = _mapped_rows(folder / files.SCORED_ROWS, shape[: 2 if kept == "logits" else 1])

    def read(rows: slice) -> Tensor:
        if kept == "logits":
            return torch.tensor(source[rows])
        try:
            if rescore is None:
                raise ValueError("that needs its model, so open it with mlic_fast.load")
            return rescore(source[rows])
        except ValueError as error:
            raise ValueError(
                f"with {labels:,} labels, {folder} does not store its logits, and computes them "
                f"again when they are asked for; but {error}"
            ) from error

    return lazy_evaluation(LazyMatrix(shape, read), targets, paths, held_out, counted, marks)


def _targets_and_tally(
    tensors: dict[str, Tensor], shape: tuple[int, int], *, with_tally: bool
) -> tuple[SparseTargets, Counted | None]:
    arrays = {name.removeprefix("targets."): tensor.numpy() for name, tensor in tensors.items()}
    targets = SparseTargets.from_arrays(arrays, shape)
    if not with_tally:
        return targets, None
    if "thresholds" not in tensors or tensors["thresholds"].dtype != torch.float32:
        raise ValueError("it has no thresholds")
    weight = float(np.sum(arrays.get("rare_weight", 0)))
    return targets, (tensors["thresholds"], Tally.from_arrays(arrays, shape), weight)


def _write_rows(path: Path, rows: Inputs) -> None:
    """As ``numpy.save`` would, a block at a time."""
    shape = (len(rows), *rows[:1].shape[1:])
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for part in row_slices((shape[0], math.prod(shape[1:]))):
            file.write(rows[part].to("cpu", torch.float32).contiguous().numpy().data)


def _mapped_rows(path: Path, leading: tuple[int, ...]) -> np.ndarray:
    try:
        rows = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # numpy parses the header as Python, which can raise many types
        raise ValueError(f"{path} is damaged: {error}") from error
    if rows.dtype != np.float32 or rows.shape[: 3 if len(leading) == 2 else 1] != leading:
        raise ValueError(f"{path} is damaged: it holds {rows.dtype} {list(rows.shape)}")
    return rows
