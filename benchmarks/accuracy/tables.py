"""The tables of docs/accuracy.md, from results.jsonl."""

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.accuracy.plan import TABLES, Variant
from benchmarks.publish import ROOT, fill, table

RESULTS = Path(__file__).with_name("results.jsonl")
PAGE = ROOT / "docs/accuracy.md"
METRICS = ("mAP", "CF1", "OF1")
PUBLISHED = {
    "linear": "93.0, at 448 px",
    "ml_gcn": "94.0, at 448 px",
    "ml_m_gat": "94.0, at 224 px",
    "dfa": "94.6, at 576 px",
}


def read_results() -> list[dict[str, Any]]:
    lines = RESULTS.read_text("utf-8").splitlines() if RESULTS.exists() else []
    return [json.loads(line) for line in lines]


def percent(values: list[float]) -> str:
    if not values:
        return "not run"
    spread = f" ± {100 * statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.2f}{spread}"


def row(variant: Variant, metrics: tuple[str, ...], results: list[dict[str, Any]]) -> list[str]:
    runs = [run for run in results if run["run"] == variant.name]
    scores = [percent([run[key] for run in runs]) for key in metrics]
    return [f"`{variant.name}`", str(len(runs)), *scores]


def blocks() -> dict[str, str]:
    results, tables = read_results(), {}
    for name, variants in TABLES.items():
        metrics = (*METRICS, "F1@5") if name == "sk_fusion" else METRICS
        header, rows = (
            ["Run", "Seeds", *metrics],
            [row(variant, metrics, results) for variant in variants],
        )
        if name == "models":
            header.append("Published mAP")
            for cells, variant in zip(rows, variants, strict=True):
                cells.append(PUBLISHED.get(variant.model, "none on VOC"))
        tables[name] = table(header, rows)
    return tables


def publish() -> None:
    PAGE.write_text(fill(PAGE.read_text("utf-8"), blocks()), "utf-8")
