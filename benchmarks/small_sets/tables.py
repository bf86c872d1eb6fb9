"""Its tables in docs/results.md, from the recorded runs."""

from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.publish import table, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")

_FIGURES = {
    "shown mAP": "mAP shown",
    "mAP": "On `test`",
    "shown CF1": "CF1 shown",
    "CF1": "On `test`",
}


def _cell(rows: list[dict[str, Any]], key: str, factor: float = 100, form: str = ".1f") -> str:
    values = [factor * row[key] for row in rows]
    return f"{mean(values):{form}} ± {stdev(values):{form}}"


def blocks() -> dict[str, str]:
    cases: dict[str, list[dict[str, Any]]] = {}
    for row in (rows := read_rows(RESULTS)):
        if "mAP" in row:
            cases.setdefault(f"{row['set']}, {row['images']} images", []).append(row)
    lines = [
        [
            name,
            *(_cell(own, key) for key in _FIGURES),
            _cell(own, "yes CF1").split()[0],
            _cell(own, "expected", 1, ".2f"),
        ]
        for name, own in cases.items()
    ]
    headers = [
        "Training set",
        *_FIGURES.values(),
        "CF1 of always yes",
        "Expected over true positives",
    ]
    audits = [row for row in rows if "doubted" in row]
    return {
        "honest": table(headers, lines),
        "small_audit": table(
            ["Clean images doubted, %", "Of 20 flips, among the first 20 suspects"],
            [[_cell(audits, "doubted"), _cell(audits, "found", 1)]],
        ),
    }


def publish() -> None:
    write(blocks())
