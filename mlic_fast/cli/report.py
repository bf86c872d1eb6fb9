"""``mlic-fast report``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlic_fast.cli import console, labelled
from mlic_fast.cli.label_options import LabelReader, with_label_options
from mlic_fast.cli.run_options import BatchSize, EngineName, FeatureCache, RunFolder, SkipBroken


@with_label_options
def report(
    folder: RunFolder,
    data: Annotated[
        Path | None, Argument(help="Labelled images to score, in place of the run's own.")
    ] = None,
    split: Annotated[str | None, Option(help="The split of DATA to score.")] = None,
    out: Annotated[Path | None, Option(help="The page (default RUN/report.html).")] = None,
    batch_size: BatchSize = 32,
    feature_cache: FeatureCache = None,
    skip_broken: SkipBroken = False,
    engine: EngineName = "auto",
    *,
    read: LabelReader,
) -> None:
    """Write one HTML page with a run's curves, labels, heat maps and mistakes."""
    if data is None and split is not None:
        raise ValueError("--split needs DATA: mlic-fast report RUN DATA --split S")
    from mlic_fast.cli.opening import open_run
    from mlic_fast.report.page import checked_destination, write_report

    run = open_run(folder, engine=engine)
    out = checked_destination(run, out)
    write = partial(
        write_report,
        run,
        out,
        batch_size=batch_size,
        feature_cache=feature_cache,
        track=console.track,
    )
    if data is None:
        page = write()
    else:
        read_data = partial(read, data, split=split)
        page = labelled.on_labelled(
            lambda kept: write(data=kept), run, read_data, skip_broken=skip_broken
        )
    console.result(str(page))
