"""The epochs of a run: keeping the best, stopping, and saving at the right moments."""

import dataclasses
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlic_fast._progress import Note, Stopped
from mlic_fast.runs import folder as files
from mlic_fast.runs import training_images
from mlic_fast.runs.writer import RunWriter
from mlic_fast.training.inputs import Inputs
from mlic_fast.training.loop import Diverged, Trainer
from mlic_fast.training.selection import Candidate, Judge, Scored
from mlic_fast.training.splits import Splits

_SAVING_SHARE = 0.05  # an epoch's end is saved unless that takes more than this part of the time


@dataclass
class Fit:
    """Runs ``trainer`` to its end. Every process does; the main one's ``writer`` is open.

    Attributes:
        identity: The settings and data that a resumed run must share with this one.
        facts: These go into the run's summary as they are.
        checkpoint_every: The most seconds between two checkpoints.
        started: ``time.monotonic()`` at the run's start.
    """

    trainer: Trainer
    inputs: Inputs
    splits: Splits
    writer: RunWriter
    identity: Mapping[str, Any]
    facts: Mapping[str, Any]
    checkpoint_every: float
    started: float
    history: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._judge = Judge(self.trainer, self.inputs, self.splits.validation)
        self._on_main = self.inputs.processes.on_main
        self._fixed_files = self._on_main(self._files_that_never_change)
        self._best: Candidate | None = None
        self._published: Candidate | None = None
        self._scored: Scored | None = None  # of the published one, in the main process
        self._saved_at, self._saving_took = time.monotonic(), 0.0
        self._epoch_started = time.monotonic()

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        if checkpoint["best"] is not None:
            self._best = self._judge.restored(checkpoint["best"])
        self.trainer.load_state_dict(checkpoint["trainer"])
        self.history = checkpoint["history"]
        self.started -= checkpoint["seconds"]
        self._epoch_started -= checkpoint["epoch_seconds"]

    def enter_start(self, note: Note) -> None:
        """Let the weights before the first step compete for the best epoch, as epoch 0."""
        self._best = dataclasses.replace(self._judge.best_of_epoch(), epoch=0)
        if self._best.metrics is not None:
            note(f"With the backbone as it was: mAP {self._best.metrics['mAP']:.4f}")
        self._epoch_started = time.monotonic()
        self._save()

    def run(self, note: Note) -> None:
        self._on_main(lambda: self.writer.restart_history(self.history))
        try:
            while not self._is_over():
                note(_epoch_line(self._run_epoch(), self.trainer.recipe.epochs))
            if len(self.history) < self.trainer.recipe.epochs:
                note(f"Stopping early: no gain for {self.trainer.recipe.patience} epochs.")
            self._finish()
        except Diverged:
            self._publish_best()
            if self._best is not None:
                note(f"{self.writer.folder} holds the model of epoch {self._best.epoch}.")
            raise
        except (Stopped, ValueError):  # a signal, or an image that can no longer be read
            if self.trainer.between_steps:
                self._save()
                note(f"Saved {self.writer.folder}. The same command with --resume goes on.")
            raise

    def _is_over(self) -> bool:
        recipe, done = self.trainer.recipe, len(self.history)
        waited = 0 if self._best is None else done - self._best.epoch
        return done >= recipe.epochs or 0 < recipe.patience <= waited

    def _run_epoch(self) -> dict[str, Any]:
        for _ in self.trainer.remaining_steps(self.inputs.track):
            if self.trainer.meeting:
                self._save_after(self.checkpoint_every)
        latest = self._judge.best_of_epoch()
        if self._best is None or latest.merit > self._best.merit:
            self._best = latest
        record = self.trainer.end_epoch() | (latest.metrics or {}) | {"weights": latest.kind}
        record["seconds"] = round(time.monotonic() - self._epoch_started, 3)
        self._epoch_started = time.monotonic()
        self.history.append(record)
        if not self._is_over():
            wait = min(self.checkpoint_every, self._saving_took / _SAVING_SHARE)
            self._save_after(0 if self._published is None or len(self.history) == 1 else wait)
        self._on_main(lambda: self.writer.log(record))
        return record

    def _save_after(self, seconds: float) -> None:
        if self._on_main(lambda: time.monotonic() - self._saved_at >= seconds):
            self._save()

    def _save(self) -> None:
        now = time.monotonic()
        checkpoint = {
            **self.identity,
            "trainer": self.trainer.state_dict(),
            "augments_on_device": self.inputs.augments_on_device,
            "levels": self.inputs.preprocessing.levels,
            "history": self.history,
            "best": None if self._best is None else self._best.saved(),
            "seconds": now - self.started,
            "epoch_seconds": now - self._epoch_started,
        }
        self._on_main(lambda: self.writer.save_checkpoint(checkpoint))
        self._publish_best()
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - now

    def _publish_best(self) -> None:
        best = self._best
        if best is not None and best is not self._published:
            self._on_main(lambda: self._write(best))
            self._published = best

    def _finish(self) -> None:
        best, test = self._best, self.splits.test
        assert best is not None  # a recipe has at least one epoch
        self.inputs.model.load_state_dict(best.state, strict=False)
        sample = self._judge.on_training_sample() if self.splits.validation is None else None
        test_metrics = None if test is None else self._judge.on_test(test)
        self._on_main(lambda: self._write(best, sample, finished=True, test_metrics=test_metrics))
        self._on_main(self.writer.drop_checkpoints)

    def _write(
        self,
        best: Candidate,
        sample: Scored | None = None,
        *,
        finished: bool = False,
        test_metrics: dict[str, float] | None = None,
    ) -> None:
        model, splits, shape = self.inputs.model, self.splits, self.inputs.feature_shape
        if best is not self._published:
            self._scored = self._judge.on_validation(best)
        earlier = self.inputs.earlier
        untuned = None, self._judge.untuned(), None
        evaluation, thresholds, features = sample or self._scored or untuned
        description = {
            "model": model.config,
            "preprocessing": dataclasses.asdict(self.inputs.preprocessing),
            **({} if shape is None else {"feature_shape": shape}),
            "thresholds": thresholds,
            "thresholds_tuned": bool((thresholds != 0.5).any()),
            "label_counts": earlier.label_counts(splits.train) if earlier else splits.train.counts,
            **(earlier.decisions(splits.train, self.inputs.recipe) if earlier else {}),
            **self.identity,
            "summary": {
                "finished": finished,
                "epoch": best.epoch,
                "weights": best.kind,
                "train_images": len(splits.train),
                "validation_images": len(splits.validation or ()),
                "test_images": len(splits.test or ()),
                "metrics": best.metrics,
                "test_metrics": test_metrics,
                "seconds": round(time.monotonic() - self.started, 1),
                **self.facts,
            },
        }
        state = model.state_dict() | best.state
        self.writer.save_model(description, state, evaluation, features, self._fixed_files)
        self._fixed_files = {}

    def _files_that_never_change(self) -> dict[str, bytes]:
        inputs, found = self.inputs, {}
        if inputs.recipe.int8 and inputs.converted is not None:
            found[files.INT8] = inputs.converted.serialised()
        earlier, paths = (
            inputs.earlier.run.folder if inputs.earlier else None,
            self.splits.train.paths,
        )
        if not inputs.precomputed and (record := training_images.record(paths, earlier)):
            found[files.TRAINING_IMAGES] = record
        return found


def _epoch_line(record: Mapping[str, Any], epochs: int) -> str:
    line = f"Epoch {record['epoch']:>{len(str(epochs))}}/{epochs}  loss {record['loss']:.4f}"
    if "mAP" in record:
        line += f"  val loss {record['val_loss']:.4f}"
        line += "" if math.isnan(record["mAP"]) else f"  mAP {record['mAP']:.4f}"
        line += " (EMA)" if record["weights"] == "ema" else ""
    return f"{line}  {record['seconds']:.1f} s"
