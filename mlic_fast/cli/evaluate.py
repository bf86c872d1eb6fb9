"""``mlic-fast evaluate``."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Judging
from mlic_fast.cli.options import (
    AsJson,
    BatchSize,
    EngineName,
    FeatureCache,
    FeatureFile,
    Half,
    RunFolder,
    Threshold,
    TopK,
)

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet

_SCORES = ("mAP", "CP", "CR", "CF1", "OP", "OR", "OF1", "accuracy", "N+")
_RANKING = ("P@1", "P@3", "P@5", "nDCG@5", "mAP_frequent", "mAP_middling", "mAP_rare")


def evaluate(
    folder: RunFolder,
    data: Annotated[Path, Argument(help="A label file or a data set's folder.")],
    threshold: Threshold = None,
    top_k: TopK = None,
    per_label: Annotated[bool, Option("--per-label", help="Also score each label.")] = False,
    as_json: AsJson = False,
    batch_size: BatchSize = 32,
    feature_cache: FeatureCache = None,
    features: FeatureFile = None,
    half: Half = False,
    engine: EngineName = "auto",
    *,
    source: Judging,
) -> None:
    """Score a run on labelled images."""
    from mlic_fast.analysis.thresholds import PER_LABEL, figures_at, overlap_warnings
    from mlic_fast.cli.opening import joined, open_run
    from mlic_fast.data.names import counted, listing
    from mlic_fast.inference.features import open_features

    processes = joined()
    run = open_run(
        folder, half=half, engine=engine, on_features=features is not None, processes=processes
    )
    with processes.together():
        run.decision_rule(threshold, top_k)  # refused before any image is read
        labelled = source.read(data, run, features).aligned(run.labels)
        rows = None if features is None else open_features(features).of(labelled)

    def scored(given: "LabelSet") -> Any:
        mask = processes.on_main(lambda: run._trained_mask(given.paths, rows))
        kept = source.unseen(given, mask)
        own = rows.take((~mask).nonzero()[0]) if rows is not None and kept is not given else rows
        seen = None if mask is None else int(mask.sum())
        unknown = ["Features name no files, so any overlap with the training images is unknown."]
        blind = rows is not None and run.feature_shape is None and seen is None
        console.note(*(unknown if blind else overlap_warnings(run, seen if kept is given else 0)))
        logits = run.lazy_logits(
            kept.paths if rows is None else None,
            features=own,
            batch_size=batch_size,
            feature_cache=feature_cache,
            track=console.track,
            processes=processes,
        )
        return kept, seen, seen == len(given), logits

    labelled, seen, is_fit, logits = source.do(scored, labelled, features, processes=processes)
    scores = figures_at(
        run, logits, labelled.lazy_targets, threshold=threshold, top_k=top_k, per_label=per_label
    )
    scores["trained_on"] = seen

    if as_json:
        console.print_json(scores)
        return
    if per_label:
        figures = scores["per_label"].items()
        headers = ["label", *(key.replace("_", " ") for key in PER_LABEL)]
        console.table(headers, ([name, *row.values()] for name, row in figures))
        console.result()
    rule = _rule_text(scores["thresholds"], top_k)
    noun = "training image" if is_fit else "image"
    print_scores(scores, f"{counted(len(labelled), noun)}, {rule}")
    console.result(
        "C is a mean over the labels, and O counts every tag alike. P is precision, R recall."
    )
    guesses = ", ".join(f"{key} {console.cell(value)}" for key, value in scores["guessing"].items())
    console.result(f"\nGuessing without the images would score {guesses}.")
    for kind in ("positives", "negatives"):
        if unscored := scores[f"labels_without_{kind}"]:
            console.result(f"Left out of the means, having no {kind}: {listing(unscored)}.")
    if not per_label:
        console.note("--per-label gives each label's figures.")


def print_scores(scores: Mapping[str, Any], title: str) -> None:
    """The figures of ``metrics.evaluate`` as two tables of one row."""
    from mlic_fast.analysis.thresholds import ANNOTATION_NAMES

    names = ANNOTATION_NAMES if "P" in scores else {}
    headers = [names.get(key, key) for key in _SCORES]
    console.table(headers, [[scores[key] for key in _SCORES]], title=title)
    if ranking := {key.replace("_", " "): scores[key] for key in _RANKING if _has(scores, key)}:
        console.result()
        console.table(list(ranking), [list(ranking.values())])


def _has(scores: Mapping[str, Any], key: str) -> bool:
    return scores.get(key) is not None and not math.isnan(scores[key])


def _rule_text(thresholds: str | float | None, top_k: int | None) -> str:
    if thresholds == "tuned":
        return "at the run's own thresholds"
    if top_k is None:
        return f"at threshold {thresholds}"
    return f"top {top_k} labels of each" + ("" if thresholds is None else f" above {thresholds}")
