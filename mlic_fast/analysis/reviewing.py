"""A person's pass over a run's guesses: the scores, the next screen, the answers and undoing."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from mlic_fast._fingerprint import fingerprint, named
from mlic_fast._labels import UNKNOWN
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.analysis.auditing import audited_scores
from mlic_fast.analysis.held_out import Scorer, is_incomplete
from mlic_fast.analysis.ordering import SCREEN, lowest, new_pictures
from mlic_fast.analysis.suspects import surest_disagreements
from mlic_fast.data.tags.answers import Answer, Answers
from mlic_fast.inference import Run
from mlic_fast.inference.batching import Rows
from mlic_fast.inference.familiar import Verdict
from mlic_fast.inference.score_cache import score_key
from mlic_fast.inference.store import Store
from mlic_fast.metrics.calibration import calibrated
from mlic_fast.metrics.matrices import whole
from mlic_fast.runs import training_images

T = TypeVar("T")

_AT_ONCE, _MOST_SUSPECTS = 2048, 10_000
_NEVER = -30.0  # the logit of a blank frame, which predict gives no tag
_ENOUGH, _PATIENCE = 500, 0.5  # pictures and seconds, after which no screen waits for the rest


class _Stopped(Exception):
    pass


class Screen(NamedTuple):
    label: int
    rows: list[int]


class Review:
    """`score` runs once, in a thread of its own or before the rest, which any thread may call.

    Attributes:
        logits: [C, N] for the pictures that were given, and NaN until one is scored.
        doubted: [C, N] bool, the given labels that `audit` would list.
        scored: How many pictures have been scored, or found unreadable.
        seen: How many of the labelled ones the run trained on.
        failure: Why scoring ended early, if it did.
    """

    def __init__(
        self,
        run: Run,
        answers: Answers,
        cache: Path | None,
        note: Note = unnoted,
        track: Track = untracked,
    ) -> None:
        run.check_takes_images()
        self.run, self.answers = run, answers
        self._cache, self._note, self._track = cache, note, track
        self._store = Store(answers.file.with_name(f".{answers.file.name}.scores"))
        shape, self.cuts = (len(run.labels), answers.given), run.cuts.numpy()
        self.logits, self.doubted = np.full(shape, np.nan, np.float32), np.zeros(shape, bool)
        self.scored, self.seen, self.failure = 0, 0, ""
        self.is_scoring, self.is_stopped = True, False
        self._lots = np.random.default_rng(0).random(answers.given)
        self._undoing: list[tuple[Screen, list[Answer]]] = []
        self._lock, self._ready = threading.RLock(), threading.Event()

    @property
    def can_undo(self) -> bool:
        return bool(self._undoing)

    @property
    def open_doubts(self) -> int:
        """How many of the doubted labels have had no answer."""
        return int(self._doubts_left.sum())

    def score(self) -> None:
        try:
            started = time.monotonic()
            for rows, logits in self._until_stopped(self._scores()):
                self.logits[:, rows] = logits.numpy().T
                self.scored += len(rows)
                if self.scored >= _ENOUGH and time.monotonic() - started > _PATIENCE:
                    self._ready.set()
            self._find_suspects()
        except _Stopped:
            return
        except Exception as error:  # the page goes on with the pictures that it has
            self.failure = f"Scoring has stopped: {error}"
            self._note(self.failure)
        finally:
            self.is_scoring = False
            self._ready.set()
        with self._lock:
            self.answers.lines  # noqa: B018 (the first save would wait for them)

    def screen(self, label: int | None = None) -> Screen:
        """Its doubted labels, then pictures with no label, then those it agrees with least.

        It is empty while too few pictures have been scored.
        """
        if not self._ready.wait(4 * _PATIENCE):
            return Screen(label or 0, [])
        with self._lock:
            label = self._next_label() if label is None else label
            margins, targets = self.logits[label] - self.cuts[label], self._targets[:, label]
            waiting = ~np.isnan(margins) & ~self._reviewed[:, label]
            agreement = np.where(targets == 1, margins, -margins)
            doubted, new = self.doubted[label], targets == UNKNOWN
            rows: list[int] = []
            for kind in (doubted, new, ~doubted & ~new):
                own, room = np.flatnonzero(waiting & kind), SCREEN - len(rows)
                if kind is new:
                    found = new_pictures(margins[own], self._lots[own], room)
                    found = found[np.argsort(-margins[own][found], kind="stable")]
                else:
                    found = lowest(agreement[own], room)
                rows += own[found].tolist()
            return Screen(label, rows)

    def answered(self, label: int | None, start: int) -> Screen:
        """Some of the pictures that have had an answer, by default for the most answered label."""
        with self._lock:
            label = int(np.count_nonzero(self._reviewed, 0).argmax()) if label is None else label
            own = np.flatnonzero(self._reviewed[:, label] & ~np.isnan(self.logits[label]))
            return Screen(
                label, own[lowest(-self.logits[label, own], start + SCREEN)[start:]].tolist()
            )

    def save(self, screen: Screen, answers: Sequence[Answer]) -> None:
        with self._lock:
            self._undoing.append((screen, self.answers.save(answers)))

    def undo(self) -> Screen:
        """Take back the last save, and give the screen on which it was made."""
        with self._lock:
            if not self._undoing:
                raise ValueError("there is nothing to undo")
            self.answers.save(self._undoing[-1][1])
            return self._undoing.pop()[0]

    @property
    def _targets(self) -> np.ndarray:
        return self.answers.targets[: self.answers.given, : len(self.logits)]

    @property
    def _reviewed(self) -> np.ndarray:
        return self.answers.reviewed[: self.answers.given, : len(self.logits)]

    @property
    def _doubts_left(self) -> np.ndarray:
        """[C]: each label's doubts that have had no answer."""
        labels, rows = self.doubted.nonzero()
        return np.bincount(labels[~self._reviewed[rows, labels]], minlength=len(self.doubted))

    def _next_label(self) -> int:
        """That with the most doubts left. After those, the least answered, and then the rarest."""
        answered = np.count_nonzero(self._reviewed, 0)
        scored, doubts = ~np.isnan(self.logits[0]), self._doubts_left
        new = np.count_nonzero((self._targets == UNKNOWN) & ~self._reviewed & scored[:, None], 0)
        is_done = np.count_nonzero(self._reviewed[scored], 0) == scored.sum()
        positives = np.count_nonzero(self._targets == 1, 0)
        guessed = np.count_nonzero(self.logits > self.cuts[:, None], 1)
        keys = guessed, guessed == 0, positives, answered // SCREEN, new == 0, -doubts, is_done
        return int(np.lexsort(keys)[0])

    def _scores(self) -> Iterator[Rows]:
        """In a random order, so that an early screen draws on all the folders."""
        run, paths, trained = self.run, self.answers.paths, list[int]()
        extractor = run.extractor(self.answers.given, feature_cache=self._cache)
        known, order = self._targets != UNKNOWN, self._lots.argsort()
        is_labelled, is_unchecked = known.any(1), (known & ~self._reviewed).any(1)
        for rows in np.split(order, range(_AT_ONCE, len(order), _AT_ONCE)):
            own = rows[is_labelled[rows]]
            seen = training_images.among(run.folder, [Path(paths[row]) for row in own])
            own = own[:0] if seen is None else own[seen]
            self.seen += len(own)
            trained += (own := own[is_unchecked[own]]).tolist()
            others = rows[~np.isin(rows, own)].tolist()
            for done, scores in run._scores(
                extractor, paths, others, self._unread, store=self._store
            ):
                logits = whole(calibrated(scores[:, :-1], run.calibration))
                yield done, logits.masked_fill(scores[:, -1:] == Verdict.BLANK, _NEVER)
        if trained:
            if self.scored and not run.summary.get("folds"):  # that takes as long as training did
                self._ready.set()
            yield sorted(trained), self._held_out(sorted(trained))

    def _held_out(self, rows: list[int]) -> torch.Tensor:
        """A model agrees with the labels that it learned, even with the wrong ones."""
        run, data = self.run, self.answers.labelled(np.array(rows), len(self.run.labels))
        model = fingerprint(named(run.engine.outline().head.state_dict()), run.cuts)
        # A picture inside a Parquet file has no times of its own, and goes by its path.
        keys = [score_key(model, path) or f"{model} {path!a}" for path in data.paths.written]
        if len(kept := self._store.get(keys)) == len(keys):
            content = bytearray().join(kept[key] for key in keys)
            return torch.frombuffer(content, dtype=torch.float32).view(len(rows), -1)

        def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
            return self._until_stopped(self._track(items, description, total))

        scorer = Scorer.of(run, data, None, self._cache, track)
        try:
            logits = whole(audited_scores(scorer, np.ones(len(data), bool), 4, self._note).logits)
        except ValueError:  # they are too few for folds
            logits = run.logits(data.paths, feature_cache=self._cache)
        self._store.put(
            dict(zip(keys, map(bytes, logits.float().contiguous().numpy()), strict=True))
        )
        return logits

    def _until_stopped(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self.is_stopped:
                raise _Stopped
            yield item

    def _unread(self, error: ValueError) -> None:
        self.scored += 1
        self._note(f"Left out {error}")

    def _find_suspects(self) -> None:
        with self._lock:
            rows = np.flatnonzero(~np.isnan(self.logits[0]) & (self._targets != UNKNOWN).any(1))
            logits, targets = torch.tensor(self.logits.T[rows]), torch.tensor(self._targets[rows])
        if (targets == 0).any() and (targets == 1).any():
            fits = not is_incomplete(self.run)
            for row, label, *_ in surest_disagreements(
                logits, targets, _MOST_SUSPECTS, calibrate=fits
            ):
                self.doubted[label, rows[row]] = True
