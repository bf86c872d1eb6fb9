"""Taking a long phase of a run to its end, and saving at the right moments on the way."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mlic_fast._progress import Stopped
from mlic_fast.data.names import counted
from mlic_fast.training.fit import Fit
from mlic_fast.training.job import Job
from mlic_fast.training.loop import Diverged
from mlic_fast.training.publishing import Publisher
from mlic_fast.training.stall import Stall

NOTE_EVERY = 60.0
"""The fewest seconds between two lines about an epoch."""

FIRST_STAGE = "first_stage"
"""The key that is true in a checkpoint of a backbone which is trained before its model is."""

_SAVING_SHARE = 0.05  # an epoch's end is saved unless that takes more than this part of the time


@dataclass
class Keeper:
    """Every process runs one, and the main one writes.

    Attributes:
        checkpoint_every: The most seconds between two checkpoints.
        first_stage: Whether another phase follows. This one then leaves only checkpoints.
    """

    fit: Fit
    publisher: Publisher
    job: Job
    checkpoint_every: float
    first_stage: bool = False

    def __post_init__(self) -> None:
        self._writer, self._on_main = self.publisher.writer, self.job.processes.on_main
        self._saved_at, self._saving_took = time.monotonic(), 0.0
        self._noted_at, self._has_looked = self._saved_at, False
        self._stall = Stall(self.publisher.plan, self.fit, self.job.processes)

    def begin(self, checkpoint: Mapping[str, Any] | None) -> None:
        """Go back to the checkpoint, or else save what an earlier phase has learned."""
        fit, note = self.fit, self.job.note
        if checkpoint is not None:
            fit.load_state_dict(checkpoint)
            self.publisher.started -= checkpoint["seconds"]
            notes = self.publisher.facts["notes"]  # the job's remarks go on to this list
            notes[:] = checkpoint["notes"] or notes
            done = f" after {counted(fit.trainer.step, 'step')}" if fit.trainer.step else ""
            note(
                "Resuming after the last epoch."
                if fit.is_over
                else f"Resuming epoch {fit.trainer.epoch}{done}."
            )
        elif fit.best is not None:
            if fit.best.metrics is not None:
                note(f"With the backbone as it was: mAP {fit.best.metrics['mAP']:.4f}")
            self._save()

    def run(self) -> None:
        fit, note, folder = self.fit, self.job.note, self._writer.folder
        self._on_main(lambda: self._writer.restart_history([] if self.first_stage else fit.history))
        try:
            while not fit.is_over:
                self._epoch()
            if len(fit.history) < fit.phase.recipe.epochs:
                note(f"Stopping early: no gain for {fit.phase.recipe.patience} epochs.")
            if self.first_stage:
                fit.keep_best()
                return
            for text in self._stall.described() if self._stall.is_suspected() else []:
                self.job.remark(text)
            self.publisher.finish(fit, self.job)
            self._on_main(self._writer.drop_checkpoints)
        except Diverged:
            if fit.best is not None and not self.first_stage:
                self.publisher.publish(fit)
                note(f"{folder} holds the model of epoch {fit.best.epoch}.")
            raise
        except (Stopped, ValueError):  # a signal, or an image that can no longer be read
            if fit.trainer.between_steps:
                self._save()
                note(f"Saved {folder}. The same command with --resume goes on.")
            raise

    def _epoch(self) -> None:
        fit = self.fit
        fit.epoch(self.job.track, lambda: self._save_after(self.checkpoint_every))
        if not fit.is_over:
            wait = min(self.checkpoint_every, self._saving_took / _SAVING_SHARE)
            unpublished = self.publisher.published is None and not self.first_stage
            self._save_after(0 if unpublished or len(fit.history) == 1 else wait)
        if not self.first_stage:
            self._on_main(lambda: self._writer.log(fit.history[-1]))
        if self._on_main(lambda: time.monotonic() - self._noted_at >= NOTE_EVERY):
            self._noted_at = time.monotonic()
            self.job.note(_epoch_line(fit.history[-1], fit.phase.recipe.epochs))
            if not (fit.is_over or self._has_looked) and self._stall.is_suspected():
                self._has_looked = True
                for text in self._stall.described():
                    self.job.note(text)

    def _save_after(self, seconds: float) -> None:
        if self._on_main(lambda: time.monotonic() - self._saved_at >= seconds):
            self._save()

    def _save(self) -> None:
        now, publisher = time.monotonic(), self.publisher
        checkpoint = {
            **publisher.identity,
            **self.fit.state_dict(),
            "levels": publisher.plan.preprocessing.levels,
            "groups": torch.from_numpy(publisher.plan.splitter.groups),
            "seconds": now - publisher.started,
            "notes": publisher.facts["notes"],
            FIRST_STAGE: self.first_stage,
        }
        self._on_main(lambda: self._writer.save_checkpoint(checkpoint))
        if not self.first_stage:
            publisher.publish(self.fit)
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - now


def _epoch_line(record: Mapping[str, Any], epochs: int) -> str:
    line = f"Epoch {record['epoch']:>{len(str(epochs))}}/{epochs}  loss {record['loss']:.4f}"
    if "mAP" in record:
        line += f"  val loss {record['val_loss']:.4f}"
        line += "" if math.isnan(record["mAP"]) else f"  mAP {record['mAP']:.4f}"
        line += " (EMA)" if record["weights"] == "ema" else ""
    return f"{line}  {record['seconds']:.1f} s"
