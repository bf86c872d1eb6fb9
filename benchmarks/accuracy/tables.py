"""Its tables in docs/results.md, from the recorded runs."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.accuracy.plan import SMALL_SETS, TABLES, Variant
from benchmarks.publish import table, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")
METRICS = ("mAP", "CF1", "OF1")
PUBLISHED = {
    "linear": "93.0, at 448 px",
    "ml_gcn": "94.0, at 448 px",
    "ml_m_gat": "94.0, at 224 px",
    "dfa": "94.6, at 576 px",
    "csra": "94.7",
}


def runs_of(variant: Variant) -> list[dict[str, Any]]:
    key = variant.name, list(variant.data)
    return [row for row in read_rows(RESULTS) if (row["run"], row["data"]) == key]


def percent(variant: Variant, metric: str = "mAP") -> str:
    values = [run[metric] for run in runs_of(variant)]
    if not values:
        return "not run"
    spread = f" ± {100 * statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.2f}{spread}"


def scores(variant: Variant) -> list[str]:
    return [f"`{variant.name}`", *(percent(variant, metric) for metric in METRICS)]


def across_sets(variants: list[Variant]) -> list[list[str]]:
    """A row for each run, with its mAP on each set."""
    names = dict.fromkeys(variant.name for variant in variants)
    return [[f"`{name}`", *(percent(v) for v in variants if v.name == name)] for name in names]


def blocks() -> dict[str, str]:
    return {
        "models": table(
            ["Run", *METRICS, "Published mAP"],
            [[*scores(v), PUBLISHED.get(v.model, "")] for v in TABLES["models"]],
        ),
        "options": table(["Run", *METRICS], list(map(scores, TABLES["options"]))),
        "small": table(
            ["Run", *(f"{images:,} images" for images in SMALL_SETS)], across_sets(TABLES["small"])
        ),
        "tuning": table(["Run", "Photographs", "Altered"], across_sets(TABLES["tuning"])),
    }


def publish() -> None:
    write(blocks())
