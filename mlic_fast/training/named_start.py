"""Training on from a run that knows only its labels' names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mlic_fast._fingerprint import fingerprint
from mlic_fast._json import to_json
from mlic_fast._progress import Note
from mlic_fast.data import LabelSet
from mlic_fast.data.names import listing
from mlic_fast.inference.loading import restore_run
from mlic_fast.training.job import Job
from mlic_fast.training.recipe import Choices, Recipe
from mlic_fast.training.resolving import Facts, resolve
from mlic_fast.training.untrained import untrained_run
from mlic_fast.training.warm_start import WarmStart


@dataclass(frozen=True)
class NamedStart(WarmStart):
    """Such a run has no past to respect, and its folder is never read."""

    @classmethod
    def of_labels(cls, data: LabelSet, choices: Choices, out: Path, job: Job) -> Self:
        """For the labels of ``data``. The run exists only in memory."""
        recipe = resolve(choices, Facts())
        texts = {name: [name] for name in data.without_rare(recipe.min_count).names}
        stored = job.processes.on_main(lambda: untrained_run(out, texts, recipe, job.track))
        return cls(restore_run(stored, engine="torch"), job.processes)

    @property
    def folder(self) -> None:
        return None

    def inherited_settings(self) -> dict[str, Any]:
        return {"use_names": True}

    def digest(self) -> str:
        """The text tower's last bits may differ on the machine that resumes."""
        return fingerprint(to_json(self.run.summary["texts"]))

    def announce(self, train: LabelSet, recipe: Recipe, note: Note, *, vectors: bool) -> None:
        if self.run.threshold_goals:
            note("The thresholds that you set carry over only for a label that has no example.")
        if new := train.names[len(self.run.labels) :]:
            note(
                f"These labels are not among the names, so they start from nothing: {listing(new)}."
            )
