"""What the commands that score a run on labelled images share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.label_options import LabelReader

if TYPE_CHECKING:
    from mlic_fast.analysis import HeldOut
    from mlic_fast.data import LabelSet
    from mlic_fast.inference import Run

T = TypeVar("T")

OptionalData = Annotated[
    Path | None,
    Argument(help="Labelled images, even those it trained on. By default, its validation set."),
]
Split = Annotated[str | None, Option(help="The split of DATA to use.")]
Folds = Annotated[int, Option(min=2, help="The parts into which training images are cut.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the result, and leave the run as it is.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def on_labelled(
    job: Callable[["LabelSet"], T],
    run: "Run",
    read: Callable[..., "LabelSet"],
    *,
    on_features: bool = False,
    skip_broken: bool,
) -> T:
    """Do ``job`` on what ``read`` gives, over the run's labels and without broken images."""
    from mlic_fast.inference.checking import on_readable

    if not on_features:
        run.check_takes_images()
    labelled = read(locate=not on_features).aligned(run.labels)
    console.note(*labelled.notes)
    if on_features:
        return job(labelled)
    return on_readable(job, labelled, skip=skip_broken, track=console.track, note=console.note)


def scores_of(
    run: "Run",
    read: LabelReader,
    data: Path | None,
    split: str | None,
    *,
    skip_broken: bool,
    **options: Any,
) -> "HeldOut":
    from mlic_fast.analysis import held_out_scores

    def job(labelled: "LabelSet | None") -> "HeldOut":
        return held_out_scores(run, labelled, track=console.track, note=console.note, **options)

    if data is None:
        if split is not None:
            raise ValueError("--split needs DATA")
        return job(None)
    return on_labelled(
        job,
        run,
        lambda locate: read(data, split=split, locate=locate),
        on_features=options["features"] is not None,
        skip_broken=skip_broken,
    )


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
    console.note(f"Saved {run.folder}. Export it again for a deployed model to follow.")
