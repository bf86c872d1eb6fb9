"""What ``train`` prints when it ends."""

import re
import textwrap

import numpy as np

from mlic_fast.analysis import verdicts
from mlic_fast.cli import console
from mlic_fast.data.names import counted
from mlic_fast.inference import Evaluation, Run
from mlic_fast.metrics.tallying import Tally
from mlic_fast.runs.evaluation import tally_of
from mlic_fast.training.resolving import FEW_IMAGES

_ROWS, _WIDTH, _LONGEST_NAME = 30, 80, 40
_HEADERS = ("label", "examples", "AP", "threshold", "precision", "recall", "remark")
_NAME = re.compile(r"(?<= )'[^']*'( \(\+)?")  # in a list, with its number of examples


def print_closing(run: Run) -> None:
    """Where the run is, how each label does at the thresholds that ship, and what would help."""
    console.result(f"Saved {run.folder}: {_kept(run)}.")
    scored, advice = run.evaluation, []
    if scored is not None and scored.held_out:
        advice = _print_held_out(run, scored)
    elif scored is None and (figures := run.summary["metrics"]):  # a process without the folder
        interval = verdicts.stored_interval(run, "intervals")
        _say(f"On held-out images: {verdicts.headline(figures, interval)}.")
    elif not run.summary["test_metrics"]:
        features = " --features FILE.npy" * (run.feature_shape is not None)
        _say("No image was held out, so there is no score. To get one on other images, run:")
        console.result(f"mlic-fast evaluate {run.folder} DATA{features}")
        return
    if test := verdicts.on_the_test_set(run):
        _say(test)
    if run.recipe["loss"] == "missing_labels":
        advice.insert(0, verdicts.MISSING_LABELS)
    if run.summary.get("mostly_unknown"):
        advice.insert(0, verdicts.MOSTLY_UNKNOWN)
    if _could_use_names(run):
        advice.append(
            "If the labels are ordinary words, try --use-names. It starts from what they mean, "
            "which helps most with few images."
        )
    if advice:
        console.result()
        _say(*advice)


def _could_use_names(run: Run) -> bool:
    """Whether it is a plain run on a small set of pictures."""
    summary, recipe = run.summary, run.recipe
    is_plain = recipe["name"] == "default" and recipe["model"] in ("linear", "neighbours")
    is_fresh = not (recipe.get("use_names") or summary.get("init") or run.feature_shape)
    return is_plain and is_fresh and recipe["pretrained"] and summary["train_images"] < FEW_IMAGES


def _kept(run: Run) -> str:
    summary = run.summary
    if summary.get("folds"):
        return f"the model learned from all {counted(summary['train_images'], 'image')}"
    if summary["epoch"] == 0:
        return "the head alone, as tuning the backbone scored no better"
    averaged = ", averaged weights" if summary["weights"] == "ema" else ""
    return f"epoch {summary['epoch']} of {len(run.history)}{averaged}"


def _print_held_out(run: Run, scored: Evaluation) -> list[str]:
    """The table and the figures. Returns the verdicts, which come last."""
    tally, source = (
        tally_of(scored, run.cuts, run.rare_weight, run.label_counts),
        verdicts.source_of(run, scored),
    )
    found = verdicts.judge(run, tally, source)
    console.result()
    _print_table(run, tally, source, verdicts.by_label(found))
    console.result()
    precisions = tally.per_label()["AP"][(tally.ranking.positives >= verdicts.ENOUGH).tolist()]
    has_rare = any(verdict.remark == "too rare" for verdict in found) and len(precisions)
    _say(
        f"{verdicts.headline(tally.figures(), verdicts.stored_interval(run, 'intervals'))}.",
        *[f"Without the labels that are too rare, mAP is {precisions.nanmean():.3f}."]
        * bool(has_rare),
        "mAP and CF1 are means over the labels, and OF1 counts every tag alike.",
        f"Guessing would score {verdicts.headline(tally.guessing())}.",
        verdicts.basis(run, len(scored.paths), source),
    )
    advice = [verdict.sentence(run.labels) for verdict in found]
    if advice and source == "validation" and run.recipe["folds"]:
        advice.append("Or train on the validation images too (--split train,val): folds score all.")
    return advice


def _print_table(
    run: Run, tally: Tally, source: verdicts.Source, remarks: dict[int, tuple[str, int]]
) -> None:
    columns, rows = tally.per_label(), []
    examples = verdicts.examples(run, tally, source)
    for label in np.argsort(-examples, kind="stable")[:_ROWS].tolist():
        name, threshold = run.labels[label], float(run.thresholds[label])
        figures = {key: column[label].item() for key, column in columns.items()}
        rows.append(
            [
                name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…",
                int(examples[label]),
                figures["AP"],
                f"{threshold:.0e}" if 0 < threshold < 0.001 else threshold,
                figures["precision"] if figures["predicted"] else None,
                figures["recall"],
                remarks[label][0] if label in remarks else "",
            ]
        )
    console.table(_HEADERS, rows)
    if (count := len(run.labels)) > _ROWS:
        _say(f"These are the {_ROWS} most frequent of {count:,} labels. The report has them all.")


def _say(*paragraphs: str) -> None:
    for text in paragraphs:
        joined = _NAME.sub(lambda name: name[0].replace(" ", "\0"), text)  # no line ends in one
        lines = textwrap.fill(joined, _WIDTH, break_long_words=False, break_on_hyphens=False)
        console.result(lines.replace("\0", " "))
