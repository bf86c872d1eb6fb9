"""Its tables in docs/results.md, from the recorded trials."""

from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.publish import table, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")


def rows_with(key: str) -> list[dict[str, Any]]:
    return [row for row in read_rows(RESULTS) if key in row]


def _over_seeds(marker: str, columns: dict[str, str], form: str) -> str:
    """One row: the number of seeds, and each column's mean and standard deviation."""
    rows = rows_with(marker)

    def cell(key: str) -> str:
        values = [row[key] for row in rows]
        return f"{mean(values):{form}}" + (f" ± {stdev(values):{form}}" if len(rows) > 1 else "")

    lines = [[str(len(rows)), *map(cell, columns)]] if rows else []
    return table(["Seeds", *columns.values()], lines)


def _won_back() -> str:
    if not (rows := rows_with("single")):
        return ""
    keys = "complete", "complete with", "single", "single with"
    complete, flagged, single, helped = (mean(row[key] for row in rows) for key in keys)
    share, cost = (helped - single) / (complete - single), complete - flagged
    return (
        f"\n\nThe flag wins back {share:.0%} of the loss. "
        f"With all labels it costs {cost:.2f} points."
    )


def _groups(key: str) -> dict[str, list[dict[str, Any]]]:
    rows = rows_with(key)
    return {row[key]: [other for other in rows if other[key] == row[key]] for row in rows}


def _goal(measure: str, rows: list[dict[str, Any]]) -> list[str]:
    labels, done, met = (sum(row[key] for row in rows) for key in ("labels", "set", "met"))
    means = (f"{mean(row[key] for row in rows):.3f}" for key in ("recall", "precision"))
    return [f"`--{measure} 0.95`", f"{done} of {labels}", f"{met} ({met / done:.0%})", *means]


def _calibration(loss: str, rows: list[dict[str, Any]]) -> list[str]:
    def both(name: str, form: str) -> str:
        means = (mean(row[f"{name} {stage}"] for row in rows) for stage in ("before", "after"))
        return " → ".join(format(value, form) for value in means)

    return [loss, str(len(rows)), both("error", ".4f"), both("expected", ".2f")]


def blocks() -> dict[str, str]:
    audit = {"audit": "`audit`", "cleanlab": "cleanlab", "own_scores": "The run's own scores"}
    missing = {"complete": "All labels", "complete with": "With the flag"}
    missing |= {"single": "One label an image", "single with": "With the flag"}
    return {
        "audit": _over_seeds("audit", audit, ".0f"),
        "missing": _over_seeds("single", missing, ".2f") + _won_back(),
        "goals": table(
            ["Goal", "Thresholds set", "Met on unseen images", "Mean recall", "Mean precision"],
            [_goal(*group) for group in _groups("goal").items()],
        ),
        "calibration": table(
            ["Loss", "Splits", "Calibration error", "Expected over true positives"],
            [_calibration(*group) for group in _groups("loss").items()],
        ),
    }


def publish() -> None:
    write(blocks())
