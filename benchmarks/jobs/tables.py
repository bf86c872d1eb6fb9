"""The tables of the README and the manual that come from benchmarks/jobs/results.jsonl."""

import json
from pathlib import Path
from typing import Any

from benchmarks.publish import ROOT, fill, table

RESULTS = Path(__file__).with_name("results.jsonl")
PAGES = [ROOT / "README.md"]
PAGES += [ROOT / f"docs/{name}.md" for name in ("engines", "formats", "tagging", "training")]
TARGETS = {
    "`predict`, ResNet-50, int8": 2.5,
    "`predict`, DINOv2-S, int8": 1.4,
    "`predict`, ResNet-50, float32": 1.2,
    "`predict`, ResNet-50, int8, 12-megapixel JPEGs": 3,
    "`train --freeze-backbone`, DINOv2-S, int8": 1.3,
}
MOST_LOST = 0.5


def all_rows() -> list[dict[str, Any]]:
    lines = RESULTS.read_text("utf-8").splitlines() if RESULTS.exists() else []
    return list(map(json.loads, lines))


def rows_with(key: str, latest: bool = True) -> list[dict[str, Any]]:
    """Those of the processor that was measured last, or else those of the others."""
    rows = all_rows()
    return [
        row
        for row in rows
        if key in row and (row["machine"]["device"] == rows[-1]["machine"]["device"]) == latest
    ]


def _job(row: dict[str, Any]) -> list[str]:
    speed_up, lost = row["peer_seconds"] / row["seconds"], round(row["float_mAP"] - row["mAP"], 2)
    verdict = ""
    if target := TARGETS.get(row["job"]):
        verdict = f"{target:g}×" + ", **missed**" * (speed_up < target or lost > MOST_LOST)
    seconds = (f"{row[key]:.1f}" for key in ("seconds", "peer_seconds"))
    return [row["job"], f"{row['images']:,}", *seconds, f"{speed_up:.2f}×", f"{lost:.2f}", verdict]


def _quantize(row: dict[str, Any]) -> list[str]:
    kept = f"{row['float_layers']} of {row['float_layers'] + row['int8_layers']}"
    scores = f"{row['float_mAP']:.2f}", f"{row['drop']:.2f}", f"{row['speed_up']:.2f}×"
    return [row["quantize"], kept, *scores, f"{row['seconds']:.0f}"]


def _ways() -> list[list[str]]:
    words = {"frozen": "`train --freeze-backbone`", "peer": "Fine-tuning with timm"}
    whole = [row for row in rows_with("job") if row["job"].startswith("`train")]
    rows = [row | {"way": words[row["way"]]} for row in rows_with("way")]
    rows[-1:-1] = [row | {"way": row["job"].replace(", DINOv2-S", "")} for row in whole]
    return [
        [r["way"], f"{r['images']:,}", f"{r['seconds'] / 60:.1f}", f"{r['mAP']:.1f}"] for r in rows
    ]


def _processors(latest: bool) -> str:
    def described(facts: dict[str, Any]) -> str:
        has = (f"{'' if facts[key] else 'no '}{key}" for key in ("VNNI", "bfloat16"))
        return (
            f"{facts['device']}, {facts['threads']} threads, {', '.join(has)}, "
            f"torch {facts['torch']}, ONNX Runtime {facts['onnxruntime']}, {facts['date']}."
        )

    return "\n".join(dict.fromkeys(described(row["machine"]) for row in rows_with("job", latest)))


def _profile(latest: bool) -> str:
    parts, rows = ("decoding", "products", "other"), rows_with("profile", latest)
    return table(
        ["Engine", "Decoding", "Convolutions and matrix products", "Other layers"],
        [[row["profile"], *(str(row[key]) for key in parts)] for row in rows],
    )


def blocks() -> dict[str, str]:
    header = ["Job", "Images", "Seconds", "The script's", "Speed-up", "mAP lost", "Target"]
    jobs = sorted(rows_with("job"), key=lambda row: row["job"].startswith("`train"))
    sides = ("peer", "torch", "onnx", "int8")
    others = table(header, list(map(_job, rows_with("job", latest=False))))
    return {
        "processors": _processors(latest=True),
        "other_processors": "\n\n".join([_processors(False), others, _profile(False)]),
        "jobs": table(header, list(map(_job, jobs))),
        "job_headlines": table(header[:-1], [_job(r)[:-1] for r in jobs if r["job"] in TARGETS]),
        "quantize": table(
            ["Backbone", "Layers in float32", "mAP on val", "Drop", "Speed-up", "Seconds"],
            list(map(_quantize, rows_with("quantize"))),
        ),
        "profile": _profile(latest=True),
        "one_image": table(
            ["Backbone", "The script", "`torch`", "`onnx`", "`int8`"],
            [[r["one_image"], *(f"{r[key]:.1f}" for key in sides)] for r in rows_with("one_image")],
        ),
        "to_accuracy": table(["Way", "Images", "Minutes", "mAP"], _ways()),
        **_upkeep(),
    }


def _upkeep() -> dict[str, str]:
    def library(row: dict[str, Any]) -> list[str]:
        counts = (f"{row[key]:,}" for key in ("library", "new"))
        return [*counts, f"{row['first']:.0f}", f"{row['second']:.1f}", f"{row['peak_mb']:,}"]

    def form(row: dict[str, Any]) -> list[str]:
        return [row["form"].replace("_", " "), *(f"{took:.1f}" for took in row["seconds"].values())]

    def more(row: dict[str, Any]) -> list[str]:
        return [
            row["trained_on"],
            *(f"{row[key]:.2f}" if row[key] else "" for key in ("old", "added")),
        ]

    header = ["Pictures", "New to the cache", "First run, s", "Second run, s", "Peak MB"]
    return {
        "library": table(header, list(map(library, rows_with("library")))),
        "forms": table(["Form", "50,000 images", "500,000"], list(map(form, rows_with("form")))),
        "more_labels": table(
            ["Trained on", "mAP of the 15", "Of the 5"], list(map(more, rows_with("trained_on")))
        ),
    }


def publish() -> None:
    for page in PAGES:
        page.write_text(fill(page.read_text("utf-8"), blocks()), "utf-8")
