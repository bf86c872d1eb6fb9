"""Its tables in docs/results.md, from the recorded runs."""

from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.publish import described, table, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")

_WAYS = {
    "none": "Nothing",
    "random": "100 pictures at random",
    "suggest": "100 that `suggest` chose",
    "review": "1,000 answers in `review`",
}


def _rows(key: str, **equal: Any) -> list[dict[str, Any]]:
    return [row for row in read_rows(RESULTS) if key in row and row.items() >= equal.items()]


def _cell(rows: list[dict[str, Any]], key: str) -> str:
    values = [row[key] * (1 if key == "positives" else 100) for row in rows]
    return f"{mean(values):.1f} ± {stdev(values):.1f}" if values else ""


def blocks() -> dict[str, str]:
    orders, marks = ("review", "random"), _rows("shares")
    answers = [
        [f"{count:,}"]
        + [
            _cell(_rows("answers", answers=count, order=o), k)
            for k in ("mAP", "CF1")
            for o in orders
        ]
        for count in dict.fromkeys(row["answers"] for row in _rows("answers"))
    ]
    ours, by_lot = (_cell(_rows("rare answers", order=order), "positives") for order in orders)
    more = [
        [text, *(_cell(_rows("more", more=way), key) for key in ("positives", "mAP"))]
        for way, text in _WAYS.items()
    ]
    shares = [
        [kind, *(f"{100 * row['shares'][kind]:.1f}%" for row in marks)]
        for kind in (marks[0]["shares"] if marks else ())
    ]
    screens = (
        f"With {row['library']:,} pictures whose scores are cached, the first screen comes "
        f"{row['first']:.1f} s after the command starts, and all are in after {row['all']:.1f} s. "
        f"Accepting a screen and getting the next with its pictures takes {row['next']:.2f} s. "
        f"That is on {described(row['machine'])}."
        for row in _rows("library")
    )
    serving = [
        f"Under eight clients on the same cores, the default run answers {row['serve']:.0f} "
        f"requests a second, where `run.predict` scores {row['predict']:.0f} of these pictures. "
        f"That is on {described(row['machine'])}."
        for row in _rows("serve")
    ]
    serving += [
        f"A small model's server holds {row['megabytes'][0]} MB after {row['requests'] // 10:,} "
        f"requests, and {row['megabytes'][-1]} MB after {row['requests']:,}."
        for row in _rows("megabytes")
    ]
    return {
        "answers": table(["Answers", "mAP", "At random", "CF1", "At random"], answers),
        "rare": f"200 answers find {ours} positives, against {by_lot} at random.",
        "suggest": table(["Added", "New positives", "mAP"], more),
        "unfamiliar": table(["Pictures", *(f"A run on {r['trained on']}" for r in marks)], shares),
        "screens": " ".join(screens),
        "serving": " ".join(serving),
    }


def publish() -> None:
    write(blocks())
