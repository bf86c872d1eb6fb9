"""Its tables in docs/results.md, from the recorded runs."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.accuracy.plan import Variant
from benchmarks.many_labels import top_five
from benchmarks.many_labels.accuracy import FIGURES, TABLES
from benchmarks.publish import figure, processor, table, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")


def rows_with(**values: Any) -> list[dict[str, Any]]:
    return [row for row in read_rows(RESULTS) if values.items() <= row.items()]


def _scores(variant: Variant) -> list[str]:
    runs, cells = rows_with(run=variant.name), []
    for key in FIGURES:
        values = [100 * run[key] for run in runs]
        cells.append(f"{statistics.mean(values):.2f}" if values else "not run")
        if len(values) > 1 and key in FIGURES[:2]:
            cells[-1] += f" ± {statistics.stdev(values):.2f}"
    return [f"`{' '.join(w for w in variant.name.split() if 'backbone=' not in w)}`", *cells]


def _scale(row: dict[str, Any]) -> list[str]:
    costs = (
        f"{figure(c['seconds'])} s, {figure(c['bytes'] / 1e6)} MB" for c in row["commands"].values()
    )
    sizes = (f"{figure(size / 1e6)} MB" for size in row["files"].values())
    return [f"{row['images']:,} × {row['labels']:,}", *costs, *sizes]


def _speed(row: dict[str, Any]) -> list[str]:
    values = row["seconds"], row["epoch_seconds"], 100 * row["mAP"], 100 * row["P@5"]
    return [processor(row["machine"]), *map(figure, values)]


def _top_five(name: str, kind: str) -> list[str]:
    runs, cells = rows_with(table="top_five", of=name, kind=kind), []
    weights = " to ".join(
        dict.fromkeys(f"{f(run['weight'] for run in runs):g}" for f in (min, max))
    )
    for key in top_five.FIGURES:
        values = [run[key] * (1 if key == "N+" else 100) for run in runs]
        cells.append(f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}")
    return [f"`{name}`", weights + ", as chosen" * (kind == "chosen"), *cells]


def blocks() -> dict[str, str]:
    header = ["Run", *(key.replace("mAP_", "mAP, ") for key in FIGURES)]
    return {name: table(header, list(map(_scores, runs))) for name, runs in TABLES.items()} | {
        "top_five": table(
            ["Run", "w", "P", "R", "F1", "N+", "OF1"],
            [
                _top_five(name, kind)
                for name in top_five.RUNS
                for kind in ("none", "chosen", "strong")
            ],
        ),
        "many_speed": table(
            ["Processor", "Seconds", "Of which epochs", "mAP", "P@5"],
            list(map(_speed, rows_with(table="speed"))),
        ),
        "scale": table(
            ["Images × labels", "`train`", "`evaluate`", "`report`", "Stored scores", "Page"],
            list(map(_scale, rows_with(table="scale"))),
        ),
    }


def publish() -> None:
    write(blocks())
