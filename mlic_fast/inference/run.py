"""A trained run, opened for prediction."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from mlic_fast import metrics
from mlic_fast._checks import check_count
from mlic_fast._progress import Track, untracked
from mlic_fast.data import Preprocessing
from mlic_fast.inference.batching import ImageBatcher, Rows
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.inference.extraction import extract_features
from mlic_fast.inference.features import Features, FeatureSource, open_features
from mlic_fast.inference.hardware import device_of
from mlic_fast.inference.pictures import Picture, Pictures, list_pictures
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.inference.score_cache import cached_logits
from mlic_fast.inference.scoring import (
    check_fit,
    lazy_feature_logits,
    lazy_image_logits,
    logits_function,
    over_features,
    sightings_function,
)
from mlic_fast.metrics.calibration import Calibration, calibrated
from mlic_fast.metrics.matrices import whole
from mlic_fast.models import Model
from mlic_fast.runs import folder as files
from mlic_fast.runs import training_images
from mlic_fast.runs.evaluation import Evaluation, lazy_evaluation, matrices_of, read_evaluation


class Sighting(NamedTuple):
    """A label's probability, and the place that spoke most for it.

    ``x`` and ``y`` run from 0 at the picture's top left corner to 1 at its bottom right.
    """

    probability: float
    x: float
    y: float


@dataclass(eq=False)
class Run:
    """What ``load`` returns. Its methods take one image or several, or ``features``.

    An image is a path, a file's bytes, a Pillow image, an array [H, W, 3] or a tensor [3, H, W],
    in uint8 or in floats from 0 to 1. A folder stands for the images in it. ``features`` is a
    ``.npy`` file, an array or a tensor with a row for each image.

    Attributes:
        folder: Where the run is.
        model: The kept checkpoint, in eval mode.
        preprocessing: How an image becomes the model's input.
        thresholds: [C] probabilities, above which a label is predicted.
        thresholds_tuned: Whether they were set from held-out scores; if not, none was.
        recipe: The settings that training used. ``Recipe(**run.recipe)`` can train again.
        summary: How training went.
        feature_shape: That of one image's features, if the run has no backbone.
        autocast: The 16-bit type in which images are scored, or None for float32.
        label_counts: [C], each label's number of training images, or None if the run is of
            format 1, which does not record them.
        engine: Runs the backbone. Without one, ``model`` itself does.
        calibration: What ``calibrate`` stored. Every logit, probability and threshold here has
            passed through it, and the outputs of ``model`` itself have not.
        threshold_goals: For each label that ``thresholds`` has set, the goal and its confidence.
    """

    folder: Path
    model: Model
    preprocessing: Preprocessing
    thresholds: Tensor
    thresholds_tuned: bool
    recipe: dict[str, Any]
    summary: dict[str, Any]
    feature_shape: tuple[int, ...] | None = None
    autocast: torch.dtype | None = None
    label_counts: Tensor | None = None
    engine: Engine | None = None
    calibration: Calibration | None = None
    threshold_goals: dict[str, dict[str, float]] = field(default_factory=dict)

    if not TYPE_CHECKING:  # a type checker would take this to allow any attribute

        def __getattr__(self, name: str) -> Any:
            """``load`` leaves ``model`` with the engine, which builds it when it is wanted."""
            if name != "model" or self.engine is None:
                raise AttributeError(f"'Run' object has no attribute {name!r}")
            self.model = self.engine.model()
            return self.model

    def __repr__(self) -> str:
        name = self._outline.name
        return f"Run({str(self.folder)!r}, model={name!r}, labels={len(self.labels)})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads its own evaluation, which may be far larger than the rest once made."""
        return {name: value for name, value in vars(self).items() if name != "evaluation"}

    @property
    def labels(self) -> list[str]:
        return self._outline.labels

    @property
    def device(self) -> torch.device:
        return device_of(self._outline)

    @property
    def uses_int8(self) -> bool:
        """Whether images go through the int8 backbone that the run's folder holds."""
        if self.engine is None or self.engine.set_aside or self.autocast is not None:
            return False
        return self.engine.converted is not None and self.engine.converted.facts.int8 is not None

    @property
    def _outline(self) -> Model:
        return self.model if self.engine is None or "model" in vars(self) else self.engine.outline()

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """One record per epoch."""
        return files.read_history(self.folder)

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """The scores that training stored, unless their files were deleted."""

        def rescore(inputs: Any) -> Tensor:
            images, features = (inputs, None) if isinstance(inputs, list) else (None, inputs)
            return whole(self._own_logits(images, features))

        stored = read_evaluation(self.folder, len(self.labels), rescore)
        if stored is None or self.calibration is None:
            return stored
        logits, targets = matrices_of(stored)
        logits = calibrated(logits, self.calibration)
        return lazy_evaluation(logits, targets, stored.paths, stored.held_out)

    def trained_on(self, paths: Sequence[Path]) -> int | None:
        """How many of these image files it trained on, or None if the run does not record that."""
        seen = training_images.among(self.folder, list(map(Path, paths)))
        return None if seen is None else int(seen.sum())

    def logits(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        batch_size: int = 32,
        feature_cache: str | os.PathLike[str] | None = None,
        track: Track = untracked,
        processes: Processes = ALONE,
    ) -> Tensor:
        """[N, C] float32, on the CPU.

        ``feature_cache`` is a folder for the backbone's outputs. ``processes`` share the images,
        and each gets all the logits.
        """
        if features is None and feature_cache is None and (listed := list_pictures(images)):
            batcher = self.batcher(batch_size, track, count=len(listed))
            logits = batcher.outputs(logits_function(batcher.model), listed, processes)
            return whole(calibrated(logits, self.calibration))
        lazy = self.lazy_logits(
            images,
            features=features,
            batch_size=batch_size,
            feature_cache=feature_cache,
            track=track,
            processes=processes,
        )
        return whole(lazy)

    def lazy_logits(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        batch_size: int = 32,
        feature_cache: str | os.PathLike[str] | None = None,
        track: Track = untracked,
        processes: Processes = ALONE,
    ) -> Tensor | metrics.LazyMatrix:
        """``logits`` for the metrics, in bounded memory: many come as a ``LazyMatrix``."""
        own = self._own_logits(images, features, batch_size, feature_cache, track, processes)
        return calibrated(own, self.calibration)

    def _own_logits(
        self,
        images: Pictures | None,
        features: FeatureSource | None,
        batch_size: int = 32,
        feature_cache: str | os.PathLike[str] | None = None,
        track: Track = untracked,
        processes: Processes = ALONE,
    ) -> Tensor | metrics.LazyMatrix:
        if features is not None:
            if feature_cache is not None:
                raise ValueError("give either features or a feature cache")
            return lazy_feature_logits(self.model, self._opened(images, features), batch_size)
        batcher, listed = self._batcher_for(images, batch_size, track)
        if not listed:
            return torch.empty(0, len(self.labels))
        if feature_cache is None:
            return lazy_image_logits(batcher, listed, processes)
        half_maps = self.recipe.get("half_maps", False)
        extracted = extract_features(batcher, listed, feature_cache, processes, half_maps=half_maps)
        return lazy_feature_logits(batcher.model, extracted, batch_size)

    def probabilities(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        batch_size: int = 32,
    ) -> Tensor:
        """[N, C] float32, on the CPU, in the order of ``labels``."""
        return self.logits(images, features=features, batch_size=batch_size).sigmoid()

    def embed(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        batch_size: int = 32,
        track: Track = untracked,
    ) -> Tensor:
        """[N, D]: a vector for each image, to search for similar ones."""
        if features is None:
            batcher, listed = self._batcher_for(images, batch_size, track)
            blank = [torch.zeros(3, 1, 1)]  # with no images, it tells the width
            return batcher.outputs(batcher.model.embed, listed or blank)[: len(listed)]
        opened, head = self._opened(images, features), self.model.head
        embed = head.embed if self.model.in_features is None else self.model.embed
        return torch.cat([rows for _, rows in over_features(head, embed, opened, batch_size)])

    def predict(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        threshold: metrics.Threshold | EllipsisType = ...,
        top_k: int | None = None,
        batch_size: int = 32,
        where: bool = False,
    ) -> list[dict[str, Any]]:
        """Each image's labels with their probabilities, most probable first.

        A label must be above ``threshold`` (a probability, [C] of them, or None for no limit)
        and among the ``top_k``. With neither given, the run's own thresholds apply. With ``where``,
        a `Sighting` takes the place of each probability.
        """
        stream = self.stream(
            images,
            features=features,
            threshold=threshold,
            top_k=top_k,
            batch_size=batch_size,
            where=where,
        )
        return [labels for _, labels in stream]

    def stream(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        threshold: metrics.Threshold | EllipsisType = ...,
        top_k: int | None = None,
        batch_size: int = 32,
        on_error: Callable[[ValueError], object] | None = None,
        track: Track = untracked,
        processes: Processes = ALONE,
        where: bool = False,
        feature_cache: str | os.PathLike[str] | None = None,
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        """``predict`` as (image, labels) pairs, each as soon as its batch is done.

        For ``features``, the row's number takes the place of the image. With ``on_error``, an
        image that cannot be read, or a row that is not finite, is reported to it and passed over.
        ``processes`` share the images, and each gets all the pairs and all the errors, in the
        order of the input. With a ``feature_cache``, a file that it knows is not scored again.
        """
        keys: Sequence[Any]
        faults: deque[ValueError] = deque()
        with processes.together():
            rule = self.decision_rule(threshold, top_k)
            check_count("batch_size", batch_size, 1)
            report = None if on_error is None else faults.append
            if feature_cache is not None:
                if where or features is not None:
                    raise ValueError("a feature cache goes with images, and not with --where")
                batcher, keys = self._batcher_for(images, batch_size, track)
                share, half_maps = processes.share(len(keys)), self.recipe.get("half_maps", False)
                batches = cached_logits(
                    batcher, keys, share, Path(feature_cache), half_maps=half_maps, on_error=report
                )
            elif features is None:
                batcher, keys = self._batcher_for(images, batch_size, track)
                score = sightings_function(batcher) if where else logits_function(batcher.model)
                share = processes.share(len(keys))
                batches = batcher.batches(score, keys, share, on_error=report)
            elif where:
                raise ValueError("where a label was seen can be said of images, not of features")
            else:
                opened = self._opened(images, features)
                keys, share = range(len(opened)), processes.share(len(opened))
                batches = self._feature_batches(opened, share, batch_size, report)
        processes.check_same("number of images", len(keys))
        outcomes = processes.in_order(self._outcomes(batches, share, faults, rule), batch_size)
        for key, outcome in zip(keys, outcomes, strict=True):
            if not isinstance(outcome, ValueError):
                yield key, outcome
            elif on_error is not None:
                on_error(outcome)

    def decision_rule(
        self, threshold: metrics.Threshold | EllipsisType = ..., top_k: int | None = None
    ) -> dict[str, Any]:
        """The checked keywords for ``metrics.evaluate`` that decide as ``predict`` does."""
        if isinstance(threshold, EllipsisType):
            threshold = self.thresholds if top_k is None else None
        metrics.decide(torch.zeros(1, len(self.labels)), threshold=threshold, top_k=top_k)
        return {"threshold": threshold, "top_k": top_k}

    def batcher(
        self, batch_size: int = 32, track: Track = untracked, *, count: int = 0
    ) -> ImageBatcher:
        """The way through the backbone for ``count`` images. Use it with its own ``model``."""
        self.check_takes_images()
        steps = self.preprocessing
        if self.engine is None or self.autocast is not None:
            return ImageBatcher(self.model, steps, batch_size, self.autocast, track)
        return self.engine.batcher(vars(self).get("model"), steps, batch_size, track, count)

    def check_takes_images(self) -> None:
        if self.feature_shape is not None:
            raise ValueError(
                f"{self.folder} was trained on precomputed features, and has no backbone for "
                "images: give features= (--features, for evaluate and predict)"
            )

    def _batcher_for(
        self, images: Pictures | None, batch_size: int, track: Track
    ) -> tuple[ImageBatcher, list[Picture]]:
        self.check_takes_images()
        listed = list_pictures(images)
        return self.batcher(batch_size, track, count=len(listed)), listed

    def _feature_batches(
        self,
        features: Features,
        share: range,
        size: int,
        on_error: Callable[[ValueError], object] | None,
    ) -> Iterator[Rows]:
        head = self.model.head.fold()
        for start in range(0, len(share), size):
            indices = list(share[start : start + size])
            if on_error is not None:
                indices = features.usable(indices, on_error)
            if indices:
                ((_, logits),) = over_features(head, head, features[indices], size)
                yield indices, logits

    def _outcomes(
        self, batches: Iterator[Rows], share: range, faults: deque[ValueError], rule: dict[str, Any]
    ) -> Iterator[dict[str, Any] | ValueError]:
        """For each index of ``share``, its labels, or the fault that kept it out of its batch."""
        expected = iter(share)
        for indices, outputs in batches:
            logits = outputs if outputs.ndim == 2 else outputs[..., 0]
            logits = logits if self.calibration is None else self.calibration(logits)
            decisions = metrics.decide(logits, **rule)
            for index, output, row, decided in zip(
                indices, outputs, logits, decisions, strict=True
            ):
                while next(expected) != index:
                    yield faults.popleft()
                chosen = decided.nonzero()[:, 0]
                order = chosen[row[chosen].argsort(descending=True, stable=True)]
                names = [self.labels[label] for label in order.tolist()]
                values = row[order].sigmoid().tolist()
                if outputs.ndim == 3:
                    values = list(map(Sighting, values, *output[order, 1:].T.tolist()))
                yield dict(zip(names, values, strict=True))
        yield from faults

    def _opened(self, images: Pictures | None, source: FeatureSource) -> Features:
        if images is not None:
            raise ValueError("give either images or features")
        features, trained = open_features(source), self.feature_shape
        if trained is not None and len(features.row_shape) != len(trained):
            raise ValueError(
                f"{features.name} has rows of shape {list(features.row_shape)}, and "
                f"{self.folder} was trained on rows of {list(trained)}"
            )
        check_fit(self.model, features)
        return features
