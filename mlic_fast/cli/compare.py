"""``mlic-fast compare``."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console, method_tables
from mlic_fast.cli.labelled import Judging
from mlic_fast.cli.options import (
    AsJson,
    BatchSize,
    EngineName,
    FeatureCache,
    Threshold,
)

_RUN_COLUMNS = ("run", "model", "thresholds", *method_tables.FIGURES)
_ITEMS = {"accuracy": "image", "AP": "label"}


def compare(
    folders: Annotated[list[Path], Argument(metavar="RUN", help="Two or more run folders.")],
    data: Annotated[Path, Option(help="Labelled images that none of the runs trained on.")],
    threshold: Threshold = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print the methods' table as CSV.")] = False,
    as_latex: Annotated[bool, Option("--latex", help="Print it as LaTeX, in percent.")] = False,
    batch_size: BatchSize = 32,
    feature_cache: FeatureCache = None,
    features: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE.npy",
            help="Features in place of images: one file for all the runs, or one for each in turn.",
        ),
    ] = None,
    engine: EngineName = "auto",
    *,
    source: Judging,
) -> None:
    """Give each method's mean and deviation over its seeds, and test whether methods differ."""
    if len(folders) < 2:
        raise ValueError("compare needs at least two runs; evaluate scores one")
    if as_json + as_csv + as_latex > 1:
        raise ValueError("give only one of --json, --csv and --latex")
    from mlic_fast.analysis.comparison import compare_runs, for_each_run
    from mlic_fast.cli.opening import open_run

    runs = [open_run(folder, engine=engine, on_features=bool(features)) for folder in folders]
    for run in () if features else runs:
        run.check_takes_images()
    files = for_each_run(runs, features) if features else None
    job = partial(
        compare_runs,
        runs,
        threshold=threshold,
        batch_size=batch_size,
        feature_cache=feature_cache,
        features=files,
        track=console.track,
    )
    labelled = source.read(data, runs[0], files[0] if files else None)
    result = source.do_unseen(job, labelled, *runs, features=files or ())
    console.note(*result["notes"])
    if len({row["thresholds"] for row in result["runs"]}) > 1:
        console.note("Only some runs have tuned thresholds; --threshold 0.5 treats all alike.")
    if as_json:
        console.print_json(result)
    elif as_csv or as_latex:
        written = method_tables.as_csv if as_csv else method_tables.as_latex
        console.result(written(result["methods"]))
    else:
        _print_tables(result)


def _print_tables(result: Mapping[str, Any]) -> None:
    from mlic_fast.data.names import counted

    rows = [{**row, "thresholds": str(row["thresholds"])} for row in result["runs"]]
    console.table(
        _RUN_COLUMNS,
        ([row[key] for key in _RUN_COLUMNS] for row in rows),
        title=f"{counted(result['images'], 'image')}, {counted(result['labels'], 'label')}",
    )
    if len(result["methods"]) < len(rows):
        console.result()
        header, *lines = method_tables.as_cells(result["methods"])
        console.table(header, lines, title="Mean ± standard deviation over each method's seeds")
    several = len(result["tests"]) > len(_ITEMS)
    for measure, item in _ITEMS.items():
        tests = [test for test in result["tests"] if test["measure"] == measure]
        console.result()
        console.table(
            ["first", "second", "difference", "95% interval", "p (Holm)" if several else "p", ""],
            map(_test_row, tests),
            title=f"Paired t-test on {measure}, over {counted(tests[0]['pairs'], item)}",
        )


def _test_row(test: Mapping[str, Any]) -> list[str | None]:
    p, (low, high) = test["p_holm"], test["interval"]
    verdict = f"{'first' if test['difference'] > 0 else 'second'} is better"
    return [
        test["first"],
        test["second"],
        None if math.isnan(test["difference"]) else f"{test['difference']:+.4f}",
        None if math.isnan(low) else f"{low:+.4f} to {high:+.4f}",
        None if math.isnan(p) else "<0.0001" if p < 1e-4 else f"{p:.4f}",
        test["note"] or (verdict if p < 0.05 else "not significant"),
    ]
