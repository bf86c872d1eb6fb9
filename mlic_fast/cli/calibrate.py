"""``mlic-fast calibrate``."""

from typing import Annotated

from typer import Option

from mlic_fast.cli import console, labelled
from mlic_fast.cli.label_options import LabelReader, with_label_options
from mlic_fast.cli.run_options import EngineName, FeatureCache, FeatureFile, RunFolder, SkipBroken


@with_label_options
def calibrate(
    folder: RunFolder,
    data: labelled.OptionalData = None,
    reset: Annotated[
        bool, Option("--reset", help="Go back to the model's own probabilities.")
    ] = False,
    dry_run: labelled.DryRun = False,
    as_json: labelled.AsJson = False,
    split: labelled.Split = None,
    folds: labelled.Folds = 4,
    features: FeatureFile = None,
    feature_cache: FeatureCache = None,
    skip_broken: SkipBroken = False,
    engine: EngineName = "auto",
    *,
    read: LabelReader,
) -> None:
    """Make a run's probabilities match how often its labels are right. No decision changes."""
    from mlic_fast.analysis import decisions
    from mlic_fast.cli.opening import open_run
    from mlic_fast.runs.amending import amendable

    run = open_run(folder, engine=engine, on_features=features is not None or data is None)
    if reset:
        if data or dry_run or as_json:
            raise ValueError("--reset goes with no other argument")
        decisions.reset_calibration(run)
        console.result("The run gives its model's own probabilities.")
        labelled.after_a_change(run)
        return
    if not dry_run:
        amendable(folder)
    options = {"folds": folds, "features": features, "feature_cache": feature_cache}
    scores = labelled.scores_of(run, read, data, split, skip_broken=skip_broken, **options)
    result = decisions.calibrate(run, scores, store=not dry_run)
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
        labelled.after_a_change(run)
