"""``mlic-fast calibrate``."""

from typing import Annotated

from typer import Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Folding, after_a_change
from mlic_fast.cli.options import AsJson, DryRun, OptionalData, RunFolder


def calibrate(
    folder: RunFolder,
    data: OptionalData = None,
    reset: Annotated[
        bool, Option("--reset", help="Go back to the model's own probabilities.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    source: Folding,
) -> None:
    """Make a run's probabilities match how often its labels are right. No decision changes."""
    from mlic_fast.analysis import decisions
    from mlic_fast.runs.folder import amendable

    run = source.open(folder)
    if reset:
        if data or dry_run or as_json:
            raise ValueError("--reset goes with no other argument")
        decisions.reset_calibration(run)
        console.result("The run gives its model's own probabilities.")
        after_a_change(run)
        return
    if not dry_run:
        amendable(folder)
    result = decisions.calibrate(run, source.scores(run, data), store=not dry_run)
    console.note(result["basis"])
    if as_json:
        console.print_json(result)
    else:
        for stage in ("before", "after"):
            own = result[stage]
            console.table(
                ["probability", "were right", "of so many"],
                zip(own["probability"], own["observed"], own["pairs"], strict=True),
                title=f"{stage.capitalize()}: off by {own['error']:.4f} on average",
            )
            console.result()
    if not dry_run:
        after_a_change(run)
