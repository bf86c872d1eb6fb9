"""What the commands that score a run on labelled images share."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from mlic_fast.cli import console
from mlic_fast.cli.options import (
    EngineName,
    FeatureCache,
    FeatureFile,
    LabelReader,
    SkipBroken,
    Split,
)

if TYPE_CHECKING:
    from mlic_fast.analysis import HeldOut
    from mlic_fast.data import LabelSet
    from mlic_fast.inference import Run

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Labelled:
    """The flags that say which labelled images DATA stands for."""

    split: Split = None
    skip_broken: SkipBroken = False
    reader: LabelReader

    def read(self, data: Path, run: "Run", features: Path | None = None) -> "LabelSet":
        """With ``features`` in their place, the images are not looked for."""
        if features is None:
            run.check_takes_images()
        return self.reader(data, split=self.split, locate=features is None)

    def do(
        self,
        job: Callable[["LabelSet"], T],
        data: "LabelSet",
        features: Path | None = None,
        **more: Any,
    ) -> T:
        """Show how ``data`` was read, and do ``job`` on it, without broken images."""
        from mlic_fast.inference.checking import on_readable

        console.note(*data.notes)
        if features is not None:
            return job(data)
        return on_readable(job, data, skip=self.skip_broken, **console.PROGRESS, **more)


@dataclass(frozen=True, kw_only=True)
class Judging(Labelled):
    """Those of the commands that say how good a run is."""

    trained_too: Annotated[
        bool, Option("--trained-too", help="Also score the images that the run trained on.")
    ] = False

    def unseen(self, data: "LabelSet", *masks: Any) -> "LabelSet":
        """``data`` without the images under any run's mask of those that it trained on.

        If there are no others, it is the fit to the training images that was asked for.
        """
        known = [mask for mask in masks if mask is not None]
        if self.trained_too or not known:
            return data
        if (seen := reduce(operator.or_, known)).all() or not seen.any():
            return data
        console.note(
            f"{'A run' if masks[1:] else 'The run'} trained on {seen.sum():,} of these images. "
            "They would flatter its scores, so they are left out; --trained-too scores them."
        )
        return data.subset(~seen)

    def do_unseen(
        self,
        job: Callable[["LabelSet"], T],
        data: "LabelSet",
        *runs: "Run",
        features: Sequence[Path] = (),
    ) -> T:
        """`do`, on the images that are `unseen` by these runs. Each may have its ``features``."""
        from mlic_fast.inference.features import open_features

        def on_unseen(kept: "LabelSet") -> T:
            rows = (open_features(file).of(kept) for file in features)
            masks = (run._trained_mask(kept.paths, own) for run, own in zip_longest(runs, rows))
            return job(self.unseen(kept, *masks))

        return self.do(on_unseen, data, features[0] if features else None)


@dataclass(frozen=True, kw_only=True)
class Folding(Labelled):
    """Those of the commands that can score the training images too, by cross-validation."""

    folds: Annotated[int, Option(min=2, help="The parts into which training images are cut.")] = 4
    features: FeatureFile = None
    feature_cache: FeatureCache = None
    engine: EngineName = "auto"

    def open(self, folder: Path) -> "Run":
        from mlic_fast.cli.opening import open_run

        return open_run(folder, engine=self.engine, on_features=self.features is not None)

    @property
    def arguments(self) -> dict[str, Any]:
        own = {"folds": self.folds, "features": self.features, "feature_cache": self.feature_cache}
        return own | console.PROGRESS

    def scores(self, run: "Run", data: Path | None) -> "HeldOut":
        from mlic_fast.analysis import held_out_scores

        def job(labelled: "LabelSet | None") -> "HeldOut":
            return held_out_scores(run, labelled, **self.arguments)

        if data is not None:
            labelled = self.read(data, run, self.features).aligned(run.labels)
            return self.do(job, labelled, self.features)
        if self.split is not None:
            raise ValueError("--split needs DATA")
        return job(None)


def renew_report(run: "Run") -> Path | None:
    """Write the run's page again. A failure is only noted, as the command's work is saved."""
    try:
        from mlic_fast.report import write_report

        return write_report(run, track=console.track)
    except Exception as error:
        console.note(f"The run is saved, but its report could not be written: {error}")
        return None


def after_a_change(run: "Run") -> None:
    if (run.folder / "report.html").exists():
        renew_report(run)
    console.note(f"Saved {run.folder}. If you have exported it, export it again.")
