"""The HTML report: what goes on the page. ``report.html`` lays it out."""

import math
import os
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from rich.cells import cell_len, set_cell_size

from mlic_fast._files import write_file
from mlic_fast._progress import Track, untracked
from mlic_fast.analysis import verdicts
from mlic_fast.analysis.thresholds import overlap_warnings, training_counts
from mlic_fast.data import LabelSet
from mlic_fast.data.copies import group_numbers, source_names
from mlic_fast.data.names import counted, listing
from mlic_fast.inference import Evaluation, Run
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.metrics.intervals import map_interval
from mlic_fast.metrics.tallying import BANDS, TOP, Tally, band_of
from mlic_fast.report import curves, examples, findings, label_graph, pictures, tsne
from mlic_fast.runs.evaluation import lazy_evaluation, matrices_of, tally_of

FILE_NAME = "report.html"
_PAGE_SIZE = 25
_CARDS = 12  # in each gallery
_NAMED, _CONFUSIONS = 20, 20  # labels in each verdict, and pairs of labels
_CURVES = 3000  # they are most of a large page, so only the most frequent labels have one
_COLOURS = colormaps["viridis"].with_extremes(bad="#b6bcc3")


def write_report(
    run: Run,
    out: str | os.PathLike[str] | None = None,
    *,
    data: LabelSet | None = None,
    batch_size: int = 32,
    feature_cache: str | os.PathLike[str] | None = None,
    track: Track = untracked,
) -> Path:
    """Write one self-contained page about ``run``, and return its path.

    Args:
        run: What ``load`` or ``train`` returned.
        out: An HTML file, which is replaced; by default ``report.html`` in the run folder.
        data: Labelled images to score, in place of those whose scores the run has stored.
        batch_size: For scoring ``data``.
        feature_cache: A folder that keeps the backbone's features of ``data``.
        track: Draws progress bars.
    """
    if not isinstance(run, Run):
        raise TypeError(f"run must be what mlic_fast.load returns, not {type(run).__name__}")
    path = checked_destination(run, out)
    if data is None:
        scored = run.evaluation
    else:
        data = data.aligned(run.labels)
        logits = run.lazy_logits(
            data.paths, batch_size=batch_size, feature_cache=feature_cache, track=track
        )
        scored = lazy_evaluation(logits, data.lazy_targets, list(data.paths), held_out=False)

    page = _template().render(_content(run, scored, data, track))
    # A file name that is not valid text holds surrogates, which UTF-8 cannot encode.
    write_file(path, page.encode("utf-8", "backslashreplace"))
    return path


def checked_destination(run: Run, out: str | os.PathLike[str] | None) -> Path:
    """Only a page is ever replaced, never a label file or a part of the run."""
    path = run.folder / FILE_NAME if out is None else Path(out)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"out must name an .html file, not {path}")
    return path


def _content(
    run: Run, scored: Evaluation | None, data: LabelSet | None, track: Track
) -> dict[str, Any]:
    count, stored = len(run.labels), data is None
    positives, precisions = np.zeros(count, np.int64), np.full(count, np.nan)
    content: dict[str, Any] = {"labels": [], "notices": []}
    if not run.summary["finished"]:
        content["notices"].append("Training has not finished: this is its best checkpoint so far.")
    if scored is None:
        content["notices"].append(f"The run folder holds no scores. {_advice(run, 'For them')}")
    else:
        tally = tally_of(scored, run.cuts, run.rare_weight, run.label_counts)
        positives, precisions = tally.ranking.positives, tally.per_label()["AP"].numpy()
    order = np.argsort(-positives, kind="stable").tolist()
    if scored is not None:
        galleries = _galleries(run, scored, tally, order, track)
        content |= galleries | _scores(run, tally)
        content["labels"] = _rows(tally, run.thresholds, order)
        content |= _judgement(run, scored, tally, data)
        if stored and not scored.held_out:
            content["notices"].append(
                "These scores come from training images, and flatter the model. "
                + _advice(run, "To score it on other images")
            )
        if not stored:
            content["notices"] += overlap_warnings(run, run.trained_on(scored.paths))
        if stored and run.recipe["loss"] == "missing_labels":
            content["notices"].append(verdicts.MISSING_LABELS)
        if always := [run.labels[i] for i in content["scores"]["labels_without_negatives"]]:
            content["notices"].append(f"Not scored, as no image lacks them: {listing(always)}.")
        unread = any(card.picture is None for cards in galleries.values() for card in cards)
        if unread and run.feature_shape is None:
            content["notices"].append(
                f"Some pictures cannot be read. {_advice(run, 'If they have moved')}"
            )

    backbone = run.engine.config["backbone"]
    kept = None if run.summary.get("folds") else run.summary["epoch"]
    frozen = "a frozen " if run.recipe["freeze_backbone"] else ""
    return content | {
        "title": run.folder.resolve().name,
        "model": run.engine.config["name"] + (f" on {frozen}{backbone}" if backbone else ""),
        "names": run.labels,
        "summary": run.summary,
        "kept_epoch": kept,
        "test": verdicts.on_the_test_set(run) if stored else None,
        "order": order,
        "page_size": _PAGE_SIZE,
        "most_curves": _CURVES,
        "charts": curves.charts(run.history, kept, precisions)
        | curves.reliability_chart(findings.reliabilities(run, scored, stored=stored)),
        "audit": findings.audit_section(run, content["notices"]),
        "colours": [to_hex(colour) for colour in _COLOURS(precisions)],
        "key": [to_hex(colour) for colour in _COLOURS(np.linspace(0, 1, 6))],
        "settings": _settings(run),
        **_relations(run, scored, positives, order),
    }


def _advice(run: Run, purpose: str) -> str:
    if run.feature_shape is not None:
        return f"{purpose}, run: mlic-fast evaluate {run.folder} DATA --features FILE.npy"
    return f"{purpose}, run: mlic-fast report {run.folder} DATA"


def _judgement(run: Run, scored: Evaluation, tally: Tally, data: LabelSet | None) -> dict[str, Any]:
    stored = data is None
    interval = verdicts.stored_interval(run, "intervals") if stored else None
    if interval is None and (scored.held_out or not stored):
        keys = [] if data is None else [data.groups, source_names(data.paths)]
        groups = group_numbers(len(scored.paths), keys, [])
        interval = map_interval(tally.ranking, groups)
    source = verdicts.source_of(run, scored) if stored else "given"
    found, confused = verdicts.judge(run, tally, source), verdicts.confusions(tally)
    return {
        "interval": interval,
        "basis": verdicts.basis(run, len(scored.paths), source),
        "verdicts": [verdict.sentence(run.labels, _NAMED) for verdict in found],
        "remarks": verdicts.by_label(found),
        "confusions": confused[:_CONFUSIONS],
        "confusions_found": len(confused),
    }


def _scores(run: Run, tally: Tally) -> dict[str, Any]:
    counts = training_counts(run, tally)
    scores, bands = tally.figures(counts), band_of(counts, len(run.labels))
    sizes = np.bincount(bands[tally.ranking.scored], minlength=len(BANDS)).tolist()
    return {
        "scores": scores,
        "guessing": tally.guessing(),
        "scored": sum(sizes),
        "bands": dict(zip(BANDS, sizes, strict=True)) if np.count_nonzero(sizes) > 1 else {},
        "annotation": tally.annotation() if len(run.labels) > TOP else None,
        "top_k": TOP,
    }


def _rows(tally: Tally, thresholds: torch.Tensor, order: list[int]) -> list[dict[str, Any]]:
    steps, drawn = 100 if len(order) <= 1000 else 25, set(order[:_CURVES])
    columns = tally.per_label() | {"threshold": thresholds}
    values = {key: column.tolist() for key, column in columns.items()}
    values["curve"] = [
        curves.precision_recall_path(*curve, steps) if label in drawn and len(curve[0]) else None
        for label, curve in enumerate(tally.ranking.curves())
    ]
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _galleries(
    run: Run, scored: Evaluation, tally: Tally, order: list[int], track: Track
) -> dict[str, list[pictures.Card]]:
    false_alarms, misses = (
        examples.surest_mistakes(tally, truth=truth, count=_CARDS) for truth in (0, 1)
    )
    best = examples.surest_positives(tally.ranking, order, count=_CARDS)
    has_maps = run.feature_shape is None and not isinstance(run.engine.model(), WholeNetwork)
    chosen = {
        "heat_maps": best + false_alarms[: _CARDS // 2] if has_maps else [],
        "false_alarms": false_alarms,
        "misses": misses,
    }
    jobs = [(name, example) for name, gallery in chosen.items() for example in gallery]
    cards: dict[str, list[pictures.Card]] = {name: [] for name in chosen}
    for name, (example, logit) in track(jobs, "Report", len(jobs)):
        cards[name].append(pictures.card(run, scored, example, logit, heat=name == "heat_maps"))
    return cards


def _relations(
    run: Run, scored: Evaluation | None, positives: np.ndarray, order: list[int]
) -> dict[str, Any]:
    graph, ring = run.engine.model().label_graph, None
    if graph is not None:
        ring = label_graph.of_model(graph, positives)
    elif scored is not None:
        ring = label_graph.of_targets(matrices_of(scored)[1], positives)
    shown = order[: tsne.MAX_LABELS]
    try:
        points = tsne.classifier_tsne(run.engine.model().classifiers()[shown])
        dots = tsne.scatter(points, [_short(run.labels[label]) for label in shown])
    except NotImplementedError:  # a user's head need not have a weight vector for each label
        shown, dots = [], []
    return {
        "has_graph": graph is not None,
        "ring": ring,
        "radius": label_graph.RADIUS,
        "dots": dict(zip(shown, dots, strict=True)),
        "size": (tsne.WIDTH, tsne.HEIGHT),
    }


def _settings(run: Run) -> dict[str, Any]:
    recipe = dict(run.recipe)
    settings = {"recipe": recipe.pop("name"), **recipe.pop("options"), **recipe}
    settings |= settings.pop("loss_options", {}) | run.summary.get("own", {})
    settings["embeddings"] = run.summary.get("embeddings")
    return {name: value for name, value in settings.items() if value not in (None, "")}


def _figure(value: float | int) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "–" if math.isnan(value) else f"{value:.3f}"


def _short(name: str) -> str:
    return name if cell_len(name) <= 16 else set_cell_size(name, 15).rstrip() + "…"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlic_fast.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(figure=_figure, counted=counted, short=_short)
    return environment.get_template("report.html")
