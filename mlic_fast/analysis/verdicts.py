"""What a run's scores allow one to say, in the words that ``train`` and the report share."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import bdtrc

from mlic_fast.analysis.thresholds import training_counts
from mlic_fast.data.names import counted, listing
from mlic_fast.inference import Evaluation, Run
from mlic_fast.metrics.tallying import Tally

ENOUGH = 10
"""With fewer positives than this, or fewer negatives, a label's figures are mostly luck."""

MOSTLY_UNKNOWN = (
    "Most targets are unknown, and the figures speak only of the others. If those were picked by "
    "their scores, as in a review, evaluate on fully labelled pictures to know how good it is."
)
MISSING_LABELS = (
    "Precision reads too low, and so do AP and F1: this run takes some true labels to be "
    "untagged, and those count as false alarms. Its probabilities are not calibrated."
)

Source = Literal["folds", "validation", "training", "given"]
"""The scored images. They are ``given`` if they are not the run's own."""

_FEWEST_ALARMS, _TIMES_AS_OFTEN, _FLUKES = 3, 2, 0.05  # what a confusion must show


class Verdict(NamedTuple):
    """One thing that holds for some ``labels``, and how many ``more`` examples would help each."""

    remark: str
    text: str
    labels: list[int]
    more: list[int]

    def sentence(self, names: Sequence[str], limit: int = 8) -> str:
        shown = ", ".join(
            listing([names[label]]) + (f" (+{more:,})" if more else "")
            for label, more in zip(self.labels[:limit], self.more, strict=False)
        )
        rest = len(self.labels) - limit
        return f"{self.text}: {shown}{f' and {rest:,} more' if rest > 0 else ''}."


class Confusion(NamedTuple):
    """Of the ``images`` with ``label`` and without ``given``, so many ``times`` one got the latter.

    Chance would give the ``expected`` number. In ``missed`` of them, ``label`` was not predicted.
    """

    label: int
    given: int
    times: int
    images: int
    expected: float
    missed: int


def source_of(run: Run, stored: Evaluation) -> Source:
    if not stored.held_out:
        return "training"
    return "folds" if run.summary.get("folds") else "validation"


def examples(run: Run, tally: Tally, source: Source) -> np.ndarray:
    """[C]: the positives among the scored images, with any that no fold's head could judge."""
    positives = tally.ranking.positives
    if source != "folds" or len(tally.mistaken) < run.summary["train_images"]:
        return positives
    is_unjudged = (positives == 0) & (tally.ranking.known > 0)
    # Those count as unknown here. The training counts may also include an earlier run's.
    unknown = len(tally.mistaken) - tally.ranking.known
    hidden = np.minimum(training_counts(run, tally).astype(np.int64), unknown)
    return np.where(is_unjudged, hidden, positives)


def judge(run: Run, tally: Tally, source: Source) -> list[Verdict]:
    """The verdicts that hold for any label, the gravest first. Each lists frequent labels first."""
    positives, known = examples(run, tally, source), tally.ranking.known
    counts, share = (
        training_counts(run, tally).astype(np.int64),
        _held_out_share(run, tally, source),
    )
    unlearned = (counts == 0) & (known > 0) & (run.label_counts is not None)
    judged = (known > 0) & ~unlearned & (source != "training")
    named = np.isin(run.labels, run.summary.get("by_name", []))
    rare = judged & (positives < ENOUGH)
    negatives = known - tally.ranking.positives
    common = judged & ~rare & (negatives < ENOUGH)
    silent = judged & (tally.predicted == 0) & (tally.ranking.positives > 0)
    lacking, lacking_negatives = (
        np.ceil(((ENOUGH - held) / (share or 1)).round(6)).astype(np.int64)
        for held in (positives, negatives)
    )
    images = "scored images" if source == "given" else "held-out images"
    where = "" if share else " among those" if source == "given" else " in the validation set"
    kinds = [
        (
            "by name",
            "No training image has these labels, so they go by their names. Add examples",
            unlearned & named,
            np.full_like(counts, ENOUGH),
        ),
        (
            "unlearned",
            "No training image has these labels, so they cannot be learned. Add examples",
            unlearned & ~named,
            lacking.clip(min=ENOUGH) if share else np.full_like(counts, ENOUGH),
        ),
        (
            "all missed",
            f"Never predicted on the {images}. More training examples would help",
            silent,
            np.where(rare & bool(share), lacking, counts.clip(min=1)),
        ),
        (
            "too rare",
            f"Too rare to judge, as under {ENOUGH} {images} have them. Add examples{where}",
            rare,
            lacking,
        ),
        (
            "too common",
            f"Too common to judge, as under {ENOUGH} {images} lack them. "
            f"Add images without them{where}",
            common,
            lacking_negatives,
        ),
        (
            "not scored",
            "Not scored here, as these images say nothing of them",
            (known == 0) & (source != "training"),
            np.zeros_like(counts),
        ),
    ]
    order = np.lexsort((-counts, -positives))
    return [
        Verdict(remark, text, labels.tolist(), more[labels].tolist())
        for remark, text, holds, more in kinds
        if len(labels := order[holds[order]])
    ]


def by_label(verdicts: Sequence[Verdict]) -> dict[int, tuple[str, int]]:
    """The remark of each label's gravest verdict, and the examples that it asks for."""
    return {
        label: (verdict.remark, more)
        for verdict in reversed(verdicts)
        for label, more in zip(verdict.labels, verdict.more, strict=True)
    }


def _held_out_share(run: Run, tally: Tally, source: Source) -> float | None:
    """The share of new examples that would be scored, or None if the user chose the scored ones."""
    summary, scored = run.summary, len(tally.mistaken)
    if source == "folds":
        return min(scored / summary["train_images"], 1)
    if source != "validation" or summary.get("validation_given", not run.recipe["val_fraction"]):
        return None
    return scored / (scored + summary["train_images"] + summary.get("test_images", 0))


def confusions(tally: Tally) -> list[Confusion]:
    """The pairs where one label's images draw another's false alarms, the most frequent first.

    Each image's surest false alarm is counted. A pair must draw them twice as often as the other
    images do, and more often than chance would give for any of all the pairs.
    """
    ranking, surest = tally.ranking, tally.mistaken[:, 0]
    count, alarmed = len(ranking.known), surest[ranking.images] >= 0
    pairs = (ranking.labels * count + surest[ranking.images])[alarmed]
    pairs, pair_of, times = np.unique(pairs, return_inverse=True, return_counts=True)
    # A label's positives stand in order, so those that were found come first.
    is_missed = np.arange(len(alarmed)) >= (ranking.ptr[:-1] + tally.hits)[ranking.labels]
    missed = np.bincount(pair_of[is_missed[alarmed]], minlength=len(pairs))
    pairs, times, missed = (each[times >= _FEWEST_ALARMS] for each in (pairs, times, missed))
    if not len(pairs):
        return []

    labels, given = np.divmod(pairs, count)
    ones = np.ones(len(alarmed), np.int32)
    present = sparse.csr_array((ones, ranking.images, ranking.ptr), (count, len(surest)))
    rows, row_of = np.unique(labels, return_inverse=True)
    images = ranking.positives[labels] - (present[rows] @ present.T)[row_of, given]
    all_alarms = np.bincount(surest[surest >= 0], minlength=count)
    alarms, negatives = all_alarms[given], (ranking.known - ranking.positives)[given]
    share = (images / negatives).clip(max=1)
    tried = np.count_nonzero(ranking.positives) * np.count_nonzero(all_alarms)
    clear = bdtrc(times - 1, alarms, share) * tried < _FLUKES
    clear &= times * (1 - share) >= _TIMES_AS_OFTEN * (alarms - times) * share
    order = np.lexsort((-missed, -times))
    columns = labels, given, times, images, alarms * share, missed
    return list(map(Confusion, *(column[order[clear[order]]].tolist() for column in columns)))


def basis(run: Run, images: int, source: Source) -> str:
    """Which images were scored, and at which thresholds."""
    text = f"Scored on {counted(images, f'{source} image')}"
    if source == "folds":
        total = run.summary["train_images"]
        part = f"{images:,} of the {total:,} images" if images < total else counted(images, "image")
        text = f"Scored on {part}, each by a head that did not see it"
    if goals := run.threshold_goals.values():
        kept = sum("recall" in goal or "precision" in goal for goal in goals)
        ways = {"keep a recall or a precision": kept, "were set by hand": len(goals) - kept}
        said = " and ".join(f"{way} for {counted(n, 'label')}" for way, n in ways.items() if n)
        return f"{text}, at the run's thresholds, which {said}."
    if not run.thresholds_tuned:
        return f"{text}, at threshold 0.5{' before calibration' * (run.calibration is not None)}."
    if source in ("given", "training"):
        return f"{text}, at the thresholds that were tuned on held-out images."
    others = (run.summary.get("decided_on") or 0) - images
    tuned = f"these and {counted(others, 'other image')}" if others > 0 else "the same images"
    return f"{text}, at thresholds tuned on {tuned}, which flatters F1 a little."


def stored_interval(run: Run, key: str) -> Sequence[float] | None:
    """That of mAP, from the summary's ``intervals`` or ``test_intervals``. Older runs have none."""
    return (run.summary.get(key) or {}).get("mAP")


def headline(figures: Mapping[str, Any], interval: Sequence[float] | None = None) -> str:
    """mAP, CF1 and OF1. A figure with nothing to measure is NaN, or None once it was stored."""
    values = {key: np.float64(figures.get(key)) for key in ("mAP", "CF1", "OF1")}
    texts = [f"{key} {'-' if np.isnan(v) else f'{v:.3f}'}" for key, v in values.items()]
    if interval:
        texts[0] += f" (90% interval {interval[0]:.3f} to {interval[1]:.3f})"
    return ", ".join(texts)


def on_the_test_set(run: Run) -> str | None:
    """The figures that training stored, if it had a test set."""
    if not (figures := run.summary.get("test_metrics")):
        return None
    rule = ", at threshold 0.5"  # as runs that store no intervals were scored
    if run.summary.get("test_intervals"):
        rule = ", at the thresholds that training left" * bool(run.threshold_goals)
    images, interval = run.summary["test_images"], stored_interval(run, "test_intervals")
    return f"Test set ({images:,}){rule}: {headline(figures, interval)}."
