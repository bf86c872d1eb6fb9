"""Taking a run's last phase to its end, and saving at the right moments on the way."""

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

NOTE_EVERY = 60.0
"""The fewest seconds between two lines about an epoch."""

_SAVING_SHARE = 0.05  # an epoch's end is saved unless that takes more than this part of the time


@dataclass
class Keeper:
    """Every process runs one, and the main one writes.

    Attributes:
        checkpoint_every: The most seconds between two checkpoints.
    """

    fit: Fit
    publisher: Publisher
    job: Job
    checkpoint_every: float

    def __post_init__(self) -> None:
        self._writer, self._on_main = self.publisher.writer, self.job.processes.on_main
        self._saved_at, self._saving_took = time.monotonic(), 0.0
        self._noted_at = self._saved_at

    def begin(self, checkpoint: Mapping[str, Any] | None) -> None:
        """Go back to the checkpoint, or else save what an earlier phase has learned."""
        fit, note = self.fit, self.job.note
        if checkpoint is not None:
            fit.load_state_dict(checkpoint)
            self.publisher.started -= checkpoint["seconds"]
            self.publisher.facts["notes"] = checkpoint["notes"] or self.publisher.facts["notes"]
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
        self._on_main(lambda: self._writer.restart_history(fit.history))
        try:
            while not fit.is_over:
                self._epoch()
            if len(fit.history) < fit.phase.recipe.epochs:
                note(f"Stopping early: no gain for {fit.phase.recipe.patience} epochs.")
            self.publisher.finish(fit, self.job)
            self._on_main(self._writer.drop_checkpoints)
        except Diverged:
            self.publisher.publish(fit)
            if fit.best is not None:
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
            is_first = self.publisher.published is None or len(fit.history) == 1
            self._save_after(0 if is_first else wait)
        self._on_main(lambda: self._writer.log(fit.history[-1]))
        if time.monotonic() - self._noted_at >= NOTE_EVERY:
            self._noted_at = time.monotonic()
            self.job.note(_epoch_line(fit.history[-1], fit.phase.recipe.epochs))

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
        }
        self._on_main(lambda: self._writer.save_checkpoint(checkpoint))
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
