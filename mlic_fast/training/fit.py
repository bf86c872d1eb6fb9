"""The one loop over epochs, for any phase."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

from mlic_fast._progress import Track, untracked
from mlic_fast.training.feeding import fitting_workers
from mlic_fast.training.job import Job
from mlic_fast.training.loop import Trainer
from mlic_fast.training.phases import Phase
from mlic_fast.training.selection import Candidate, Judge
from mlic_fast.training.starting import initialise


class Fit:
    """Starts ``phase``, from the weights of the ``previous`` one if it has any.

    Those then compete for the best epoch as epoch 0.

    Attributes:
        best: The best weights so far.
        history: A record of each epoch that is done.
    """

    def __init__(self, phase: Phase, job: Job, previous: Candidate | None = None) -> None:
        self.phase, recipe = phase, phase.recipe
        batches = phase.batches()
        if previous is not None:
            phase.model.load_state_dict(previous.state, strict=False)
        elif phase.untrained:
            initialise(phase, batches, job.remark)
        self.trainer = Trainer(
            phase.model,
            batches,
            recipe,
            fitting_workers(batches, recipe, job),
            job.processes,
            loss=phase.loss,
            compile=job.compile,
            cuda_graphs=job.cuda_graphs,
        )
        self.judge, self.history = Judge(self.trainer, phase, job), list[dict[str, Any]]()
        self.best = previous and dataclasses.replace(self.judge.best_of_epoch(), epoch=0)
        self._epoch_started = time.monotonic()

    @property
    def is_over(self) -> bool:
        recipe, done = self.phase.recipe, len(self.history)
        waited = 0 if self.best is None else done - self.best.epoch
        return done >= recipe.epochs or 0 < recipe.patience <= waited

    def epoch(self, track: Track = untracked, meeting: Callable[[], object] = lambda: None) -> None:
        """Finish the epoch under way. ``meeting`` is called wherever the run could be saved."""
        for _ in self.trainer.remaining_steps(track):
            if self.trainer.meeting:
                meeting()
        latest = self.judge.best_of_epoch()
        # Folds speak for the last epoch, and a validation set beside them is too small to choose.
        if self.best is None or self.phase.recipe.folds or latest.merit > self.best.merit:
            self.best = latest
        record = self.trainer.end_epoch() | (latest.metrics or {}) | {"weights": latest.kind}
        now = time.monotonic()
        self.history.append(record | {"seconds": round(now - self._epoch_started, 3)})
        self._epoch_started = now

    def run(self, track: Track = untracked, epochs: int | None = None) -> Candidate:
        """Train a phase that is not saved, for all its epochs or the first few of them."""
        epochs = epochs or self.phase.recipe.epochs
        for _ in track(range(epochs), "Fitting the head", epochs):
            self.epoch()
        return self.keep_best()

    def keep_best(self) -> Candidate:
        """Put the best weights in the model."""
        assert self.best is not None  # a recipe has at least one epoch
        self.phase.model.load_state_dict(self.best.state, strict=False)
        return self.best

    def state_dict(self) -> dict[str, Any]:
        """All that ``load_state_dict`` needs to go on exactly. Every process must call it."""
        return {
            "trainer": self.trainer.state_dict(),
            "history": self.history,
            "best": None if self.best is None else self.best.saved(),
            "epoch_seconds": time.monotonic() - self._epoch_started,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best = state["best"] and self.judge.restored(state["best"])
        self.trainer.load_state_dict(state["trainer"])
        self.history = state["history"]
        self._epoch_started = time.monotonic() - state["epoch_seconds"]
