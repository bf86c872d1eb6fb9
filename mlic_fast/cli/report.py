"""``mlic-fast report``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Judging
from mlic_fast.cli.options import BatchSize, EngineName, FeatureCache, RunFolder


def report(
    folder: RunFolder,
    data: Annotated[
        Path | None, Argument(help="Labelled images to score, in place of the run's own.")
    ] = None,
    out: Annotated[Path | None, Option(help="The page (default RUN/report.html).")] = None,
    batch_size: BatchSize = 32,
    feature_cache: FeatureCache = None,
    engine: EngineName = "auto",
    *,
    source: Judging,
) -> None:
    """Write one HTML page with a run's curves, labels, heat maps and mistakes."""
    if data is None and source.split is not None:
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
        labelled = source.read(data, run).aligned(run.labels)
        page = source.do_unseen(lambda kept: write(data=kept), labelled, run)
    console.result(str(page))
