"""``mlic-fast compare``."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Judging
from mlic_fast.cli.options import AsJson, BatchSize, EngineName, FeatureCache, Threshold

_RUN_COLUMNS = ("run", "model", "thresholds", "mAP", "P@5", "CF1", "OF1", "accuracy")
_ITEMS = {"accuracy": "image", "AP": "label"}


def compare(
    folders: Annotated[list[Path], Argument(metavar="RUN", help="Two or more run folders.")],
    data: Annotated[Path, Option(help="Labelled images that none of the runs trained on.")],
    threshold: Threshold = None,
    as_json: AsJson = False,
    batch_size: BatchSize = 32,
    feature_cache: FeatureCache = None,
    engine: EngineName = "auto",
    *,
    source: Judging,
) -> None:
    """Test whether runs differ, by paired t-tests on per-image accuracy and per-label AP."""
    if len(folders) < 2:
        raise ValueError("compare needs at least two runs; evaluate scores one")
    from mlic_fast.analysis import compare_runs
    from mlic_fast.cli.opening import open_run

    runs = [open_run(folder, engine=engine) for folder in folders]
    for run in runs:
        run.check_takes_images()
    job = partial(
        compare_runs,
        runs,
        threshold=threshold,
        batch_size=batch_size,
        feature_cache=feature_cache,
        track=console.track,
    )
    result = source.do_unseen(job, source.read(data, runs[0]), *runs)
    console.note(*result["notes"])
    if len({row["thresholds"] for row in result["runs"]}) > 1:
        console.note("Only some runs have tuned thresholds; --threshold 0.5 treats all alike.")
    if as_json:
        console.print_json(result)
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
    several = len(rows) > 2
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
