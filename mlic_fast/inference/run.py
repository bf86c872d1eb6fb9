"""A trained run, opened for prediction."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast import metrics
from mlic_fast._progress import Track, untracked
from mlic_fast.data import Preprocessing
from mlic_fast.inference.batching import OnError, Rows, collect
from mlic_fast.inference.decisions import Probabilities, wanted_labels
from mlic_fast.inference.engines.choice import choose_extractor
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.familiar import Familiar, Verdict, judged
from mlic_fast.inference.features import Features, FeatureSource, open_features
from mlic_fast.inference.grouping import known_by_numbers
from mlic_fast.inference.hardware import device_of
from mlic_fast.inference.pictures import Picture, Pictures, list_pictures, open_picture
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.inference.score_cache import cached_scores
from mlic_fast.inference.scoring import (
    check_fit,
    feature_logits,
    image_logits,
    joined,
    over_features,
    sightings_function,
)
from mlic_fast.inference.store import Store
from mlic_fast.metrics.calibration import Calibration, calibrated
from mlic_fast.metrics.decisions import Cuts, as_cuts, as_thresholds, decider, rare_bonus
from mlic_fast.metrics.matrices import whole
from mlic_fast.models import Model
from mlic_fast.runs import folder as files
from mlic_fast.runs import training_images
from mlic_fast.runs.evaluation import Evaluation, read_evaluation, with_calibration


class Sighting(NamedTuple):
    """A label's probability, and the place that spoke most for it.

    ``x`` and ``y`` run from 0 at the picture's top left corner to 1 at its bottom right.
    """

    probability: float
    x: float
    y: float


class Tags(dict[str, Any]):
    """One image's labels, as a dict from each name to its probability or its `Sighting`.

    Attributes:
        unfamiliar: What ``Run.unfamiliar`` says of the image.
        blank: Whether it is also a blank frame, and so has no labels.
    """

    def __init__(self, unfamiliar: bool, blank: bool) -> None:
        self.unfamiliar, self.blank = unfamiliar, blank

    def as_json(self, where: bool = False) -> dict[str, Any]:
        """The keys that ``predict --json`` and ``serve`` give. ``where`` needs sightings."""
        numbers = {k: [round(n, 6) for n in (v if where else [v])] for k, v in self.items()}
        row: dict[str, Any] = {"labels": {name: each[0] for name, each in numbers.items()}}
        row |= {"where": {name: each[1:] for name, each in numbers.items()}} if where else {}
        return row | {"unfamiliar": self.unfamiliar}


@dataclass(eq=False)
class Run:
    """What ``load`` returns. Its methods take one image or several, or ``features``.

    An image is a path, a file's bytes, a Pillow image, an array [H, W, 3] or a tensor [3, H, W],
    in uint8 or in floats from 0 to 1. A folder stands for the images in it. ``features`` is a
    ``.npy`` file, an array or a tensor with a row for each image.

    Attributes:
        folder: Where the run is.
        engine: Runs the backbone.
        preprocessing: How an image becomes the model's input.
        thresholds: [C] probabilities, above which a label is predicted. You may change them.
        thresholds_tuned: Whether they were set from held-out scores; if not, none was.
        recipe: The settings that training used. ``Recipe(**run.recipe)`` can train again.
        summary: How training went.
        feature_shape: That of one image's features, if the run has no backbone.
        autocast: The 16-bit type in which images are scored, or None for float32.
        label_counts: [C], each label's number of training images, or None if they are not recorded.
        calibration: What ``train`` or ``calibrate`` stored. Every logit, probability and threshold
            here has passed through it, and the outputs of ``model`` itself have not.
        threshold_goals: For each label that ``thresholds`` has set, the goal and its confidence,
            or the ``threshold`` that was given by hand.
        rare_weight: Where labels compete for the ``top_k`` places, each logit is lowered by this
            times the log of its label's count. You may change it.
    """

    folder: Path
    engine: Engine
    preprocessing: Preprocessing
    thresholds: Tensor
    thresholds_tuned: bool
    recipe: dict[str, Any]
    summary: dict[str, Any]
    feature_shape: tuple[int, ...] | None = None
    autocast: torch.dtype | None = None
    label_counts: Tensor | None = None
    calibration: Calibration | None = None
    threshold_goals: dict[str, dict[str, float]] = field(default_factory=dict)
    _cuts: Tensor | None = None
    rare_weight: float = 0.0
    _familiar: Familiar | None = None

    def __repr__(self) -> str:
        name = self.engine.config["name"]
        return f"Run({str(self.folder)!r}, model={name!r}, labels={len(self.labels)})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads its own evaluation, which may be far larger than the rest once made."""
        return {name: value for name, value in vars(self).items() if name != "evaluation"}

    @property
    def model(self) -> Model:
        """The kept checkpoint, in eval mode. Predictions follow any change that you make to it."""
        return self.engine.lend()

    @model.setter
    def model(self, model: Model) -> None:
        self.engine = Engine.of(model)

    @property
    def labels(self) -> list[str]:
        return self.engine.outline().labels

    @property
    def cuts(self) -> Tensor:
        """[C] float64: the ``thresholds`` as logits, without rounding. Decisions go by these."""
        given = as_cuts(self.thresholds, len(self.labels))
        if self._cuts is None or self._cuts.shape != given.shape:
            return given
        return self._cuts.where(as_thresholds(given) == as_thresholds(self._cuts), given)

    @property
    def is_untrained(self) -> bool:
        """Whether it was made from its labels' names alone."""
        return not self.summary["train_images"]

    @property
    def by_name(self) -> list[str]:
        """The labels whose scores come from their names, and were never measured on an image."""
        named, fit = set(self.summary.get("by_name", ())), self.calibration
        moved = [False] * len(self.labels) if fit is None else fit.shift.ne(0).tolist()
        return [n for n, m in zip(self.labels, moved, strict=True) if n in named and not m]

    @property
    def device(self) -> torch.device:
        return device_of(self.engine.outline())

    @property
    def uses_int8(self) -> bool:
        """Whether images go through the int8 backbone that the run's folder holds."""
        return self.engine.has_int8 and not self.engine.set_aside and self.autocast is None

    @property
    def uses_fused(self) -> bool:
        """Whether images go through the fused transformer, which computes in int8 on a CPU."""
        return self.engine.fused is not None and not self.engine.set_aside and self.autocast is None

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
        return stored and with_calibration(stored, self.calibration)

    def trained_on(
        self, paths: Sequence[Path] = (), *, features: FeatureSource | None = None
    ) -> int | None:
        """How many of these image files, or else of these rows of ``features``, it trained on.

        That is None if the run does not record it.
        """
        seen = self._trained_mask(paths, features)
        return None if seen is None else int(seen.sum())

    def _trained_mask(self, paths: Sequence[Path], features: FeatureSource | None) -> Any:
        if features is None:
            return training_images.among(self.folder, list(map(Path, paths)))
        return known_by_numbers([open_features(features)]).among(self.folder, [])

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
        own = self._own_logits(images, features, batch_size, feature_cache, track, processes)
        return whole(calibrated(own, self.calibration))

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
            opened = self.open_features(features, images, feature_cache)
            return feature_logits(self.engine.model(), opened, batch_size)
        extractor, listed = self._pictures(images, batch_size, feature_cache, track)
        if not listed:
            return torch.empty(0, len(self.labels))
        return image_logits(extractor, listed, len(self.labels), processes)

    def probabilities(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        batch_size: int = 32,
    ) -> Tensor:
        """[N, C] float32, on the CPU, in the order of ``labels``.

        Those above ``thresholds`` are the labels that ``predict`` gives.
        """
        sigmoid = Probabilities(self.cuts)
        logits = self.logits(images, features=features, batch_size=batch_size)
        return whole(
            metrics.LazyMatrix((len(logits), logits.shape[1]), lambda r: sigmoid(logits[r]))
        )

    def embed(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        batch_size: int = 32,
        track: Track = untracked,
    ) -> Tensor:
        """[N, D]: a vector for each image, to search for similar ones."""
        if features is not None:
            opened, model = self.open_features(features, images), self.engine.model()
            embed = model.head.embed if model.in_features is None else model.embed
            return joined(over_features(model.head, embed, opened, batch_size))
        extractor, listed = self._pictures(images, batch_size, None, track)
        given = listed or [torch.zeros(3, 1, 1)]  # with no images, a blank one tells the width
        batches = extractor.outputs(extractor.head.embed, given, range(len(given)))
        return collect(batches, len(given))[: len(listed)]

    def unfamiliar(self, images: Pictures, *, batch_size: int = 32) -> Tensor:
        """[N] bool: which images are unlike those that it trained on.

        A run with no record of its training pictures knows only blank frames.
        """
        extractor, listed = self._pictures(images, batch_size, None, untracked)
        batches = self._scores(extractor, listed, range(len(listed)), None)
        marks = [bool(mark) for _, rows in batches for mark in rows[:, -1].tolist()]
        return torch.tensor(marks, dtype=torch.bool)

    def predict(
        self,
        images: Pictures | None = None,
        *,
        features: FeatureSource | None = None,
        threshold: metrics.Threshold | EllipsisType = ...,
        top_k: int | None = None,
        batch_size: int = 32,
        where: bool = False,
        only: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
    ) -> list[dict[str, Any]]:
        """Each image's labels with their probabilities, most probable first.

        A label must be above ``threshold`` (a probability, [C] of them, or None for no limit)
        and among the ``top_k``. With neither given, the run's own thresholds apply. With ``where``,
        a `Sighting` takes the place of each probability. ``only`` and ``exclude`` name the labels
        that take part, or that do not. A blank frame gets no labels.
        """
        stream = self.stream(
            images,
            features=features,
            threshold=threshold,
            top_k=top_k,
            batch_size=batch_size,
            where=where,
            only=only,
            exclude=exclude,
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
        only: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        marked: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """``predict`` as (image, labels) pairs, each as soon as its batch is done.

        For ``features``, the row's number takes the place of the image. With ``on_error``, an
        image that cannot be read, or a row that is not finite, is reported to it and passed over.
        ``processes`` share the images, and each gets all the pairs and all the errors, in the
        order of the input. With a ``feature_cache``, a file that it knows is not scored again.
        With ``marked``, each dict is a `Tags`, which also says whether the image is unfamiliar.
        """
        keys: Sequence[Any]
        faults: deque[ValueError] = deque()
        with processes.together():
            rule = self.decision_rule(threshold, top_k)
            wanted = wanted_labels(self.labels, only, exclude)
            report = None if on_error is None else faults.append
            if where and (features is not None or feature_cache is not None):
                raise ValueError(
                    "where a label was seen can be said of images, not of features: "
                    "--where goes with neither --features nor a feature cache"
                )
            if features is None:
                extractor, keys = self._pictures(images, batch_size, feature_cache, track)
                share = processes.share(len(keys))
                batches = self._scores(extractor, keys, share, report, where=where)
            else:
                opened = self.open_features(features, images, feature_cache)
                keys, share = range(len(opened)), processes.share(len(opened))
                head = self.engine.model().head.fold()
                scored = over_features(head, head, opened, batch_size, share, report)
                batches = ((rows, F.pad(logits, (0, 1))) for rows, logits in scored)
        processes.check_same("number of images", len(keys))
        decided = self._outcomes(batches, share, faults, rule, wanted)
        outcomes = processes.in_order(decided, batch_size)
        for key, outcome in zip(keys, outcomes, strict=True):
            if not isinstance(outcome, ValueError):
                yield key, outcome if marked else dict(outcome)
            elif on_error is not None:
                on_error(outcome)

    def decision_rule(
        self, threshold: metrics.Threshold | EllipsisType = ..., top_k: int | None = None
    ) -> dict[str, Any]:
        """The checked keywords for ``metrics.evaluate`` that decide as ``predict`` does."""
        if isinstance(threshold, EllipsisType):
            threshold = Cuts(self.cuts) if top_k is None else None
        decider(len(self.labels), threshold, top_k)
        bonus = rare_bonus(self.rare_weight, self.label_counts) if top_k else None
        return {"threshold": threshold, "top_k": top_k} | (
            {} if bonus is None else {"bonus": bonus}
        )

    def extractor(
        self,
        count: int,
        batch_size: int = 32,
        feature_cache: str | os.PathLike[str] | None = None,
        track: Track = untracked,
    ) -> Extractor:
        """The way through the backbone for ``count`` images."""
        self.check_takes_images()
        if feature_cache is not None and not (model := self.engine.outline()).can_freeze:
            raise ValueError(f"{model.name} has no backbone, and so no features to cache")
        return choose_extractor(
            self.engine,
            self.preprocessing,
            count,
            self.autocast,
            batch_size=batch_size,
            half_maps=self.recipe["half_maps"],
            cache=None if feature_cache is None else Store(Path(feature_cache)),
            track=track,
        )

    def open_features(
        self, source: FeatureSource, images: Pictures | None = None, cache: object = None
    ) -> Features:
        """Features that the head can take. They go with neither ``images`` nor a ``cache``."""
        if images is not None:
            raise ValueError("give either images or features")
        if cache is not None:
            raise ValueError("give either features or a feature cache")
        features, trained = open_features(source), self.feature_shape
        if trained is not None and len(features.row_shape) != len(trained):
            raise ValueError(
                f"{features.name} has rows of shape {list(features.row_shape)}, and "
                f"{self.folder} was trained on rows of {list(trained)}"
            )
        check_fit(self.engine.model(), features)
        return features

    def check_takes_images(self) -> None:
        if self.feature_shape is not None:
            raise ValueError(
                f"{self.folder} was trained on precomputed features, and has no backbone for "
                "images: give features= (--features, for evaluate, predict and compare)"
            )

    def _own_pictures(self, count: int) -> list[Path]:
        """Some that the stored scores name, as far as they can still be read."""
        paths: Sequence[Path] = []
        found: list[Path] = []
        with suppress(ValueError):  # a run works without those scores
            paths = self.evaluation.paths if self.evaluation is not None else []
        for path in paths[: 8 * count]:
            with suppress(ValueError):
                if len(found) < count:
                    open_picture(path, self.preprocessing)
                    found.append(path)
        return found

    def _pictures(self, images: Pictures | None, *job: Any) -> tuple[Extractor, list[Picture]]:
        self.check_takes_images()
        listed = list_pictures(images)
        return self.extractor(len(listed), *job), listed

    def _scores(
        self,
        extractor: Extractor,
        images: Sequence[Picture],
        share: Sequence[int],
        on_error: OnError,
        *,
        where: bool = False,
        store: Store | None = None,
    ) -> Iterator[Rows]:
        """The model's own logits, as `judged` gives them. A ``store`` keeps them for next time."""
        job = self._familiar, images, share, on_error
        if store := extractor.cache or store:
            return cached_scores(store, self.engine.config, extractor, *job)
        function = sightings_function(extractor) if where else extractor.head.fold()
        return judged(extractor, function, *job)

    def _outcomes(
        self,
        batches: Iterator[Rows],
        share: range,
        faults: deque[ValueError],
        rule: dict[str, Any],
        wanted: Tensor,
    ) -> Iterator[Tags | ValueError]:
        """For each index of ``share``, its labels, or the fault that kept it out of its batch."""
        expected, sigmoid, labels = iter(share), Probabilities(self.cuts), self.labels
        for indices, scores in batches:
            outputs, verdicts = scores[:, :-1].unflatten(1, (len(labels), -1)), scores[:, -1:]
            logits, allowed = outputs[..., 0], wanted & (verdicts != Verdict.BLANK)
            logits = logits if self.calibration is None else self.calibration(logits)
            competing = logits.where(wanted, torch.finfo(logits.dtype).min)
            places = (metrics.decide(competing, **rule, probabilities=False) & allowed).nonzero().T
            rows, columns = places[:, logits[*places].argsort(descending=True, stable=True)]
            values: list[Any] = sigmoid(logits[rows, columns], columns).tolist()
            if outputs.shape[2] > 1:
                values = list(map(Sighting, values, *outputs[rows, columns, 1:].T.tolist()))
            found = [Tags(bool(each), each == Verdict.BLANK) for (each,) in verdicts.tolist()]
            for row, column, value in zip(rows.tolist(), columns.tolist(), values, strict=True):
                found[row][labels[column]] = value
            for index, own in zip(indices, found, strict=True):
                while next(expected) != index:
                    yield faults.popleft()
                yield own
        yield from faults
