"""``mlic-fast thresholds``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Folding, after_a_change
from mlic_fast.cli.options import AsJson, DryRun, RunFolder


def thresholds(
    folder: RunFolder,
    data: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA]",
            help="Labelled images, even those it trained on. By default, its held-out ones.",
        ),
    ] = None,
    recall: Annotated[
        float | None, Option(metavar="R", help="Find at least this share of a label's images.")
    ] = None,
    precision: Annotated[
        float | None, Option(metavar="P", help="Be right in at least this share of predictions.")
    ] = None,
    pairs: Annotated[
        list[str] | None,
        Option("--set", metavar="LABEL=P", help="A threshold, from 0 to 1. More pairs may follow."),
    ] = None,
    labels: Annotated[
        list[str] | None, Option("--label", metavar="NAME", help="Only this label; repeatable.")
    ] = None,
    confidence: Annotated[float, Option(help="How sure each label's promise must be.")] = 0.95,
    reset: Annotated[
        bool, Option("--reset", help="Go back to the thresholds that training left.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    source: Folding,
) -> None:
    """Store thresholds that keep a recall or a precision on new images, or set them by hand."""
    from mlic_fast.analysis import decisions
    from mlic_fast.analysis.held_out import could_add_training_set
    from mlic_fast.data.names import counted
    from mlic_fast.runs.folder import amendable

    path, values = _data_and_values(data or [], pairs or [])
    run = source.open(folder)
    if reset:
        if path or values or dry_run or as_json or (recall, precision) != (None, None):
            raise ValueError("--reset goes with nothing but --label")
        changed = decisions.reset_thresholds(run, labels or None)
        console.result(f"Reset the thresholds of {counted(len(changed), 'label')}.")
        after_a_change(run)
        return
    if values:  # all is refused before any image is read
        decisions.checked_values(run, values, (recall, precision, labels or None))
        measure = None
    else:
        measure, _ = decisions.checked_goal(recall, precision, confidence)
        decisions.label_indices(run, labels or None)
    if not dry_run:
        amendable(folder)
    wants_scores = measure or path or source.split or source.features
    scores = source.scores(run, path) if wants_scores else None
    result = decisions.set_thresholds(
        run,
        scores,
        recall=recall,
        precision=precision,
        values=values or None,
        labels=labels or None,
        confidence=confidence,
        store=not dry_run,
    )
    done = {name: row for name, row in result["labels"].items() if row["set"]}
    if as_json:
        console.print_json(result)
    elif done:
        keys = ["threshold", "threshold_before"]
        title = "Set by hand"
        if measure:
            keys = ["threshold"]
            title = f"For a {measure} of {result[measure]:g}, with a confidence of {confidence:g}"
        if all(row["positives"] is not None for row in done.values()):
            keys = ["positives", *keys, "recall", "precision", "recall_before", "precision_before"]
        console.table(
            ["label", *(key.replace("_", " ") for key in keys)],
            ([name, *(row[key] for key in keys)] for name, row in done.items()),
            title=title,
        )
    console.note(result["basis"])
    if measure:
        unused = path is None and scores is not None and could_add_training_set(run, scores)
        console.note(*_shortfalls(result, measure, unused=unused))
        console.note(*_costs(done))
    if not done:
        console.error("no threshold could be set, so the run is as it was")
        raise Exit(2)
    if not dry_run:
        after_a_change(run)


def _data_and_values(
    arguments: list[str], pairs: list[str]
) -> tuple[Path | None, dict[str, float]]:
    """Beside --set, an argument that holds "=" is one more pair, unless a file has that name."""
    from mlic_fast.data.names import listing

    words, paths, values = list(pairs), list[str](), dict[str, float]()
    for word in arguments:
        is_pair = pairs and "=" in word and not Path(word).exists()
        (words if is_pair else paths).append(word)
    if len(paths) > 1:
        raise ValueError(f"give one DATA, and any LABEL=P after --set; got {listing(paths)}")
    for word in words:
        name, _, number = word.rpartition("=")
        if name in values:
            raise ValueError(f"{listing([name])} is given more than one threshold")
        try:
            values[name] = float(number if name else "")
        except ValueError:
            raise ValueError(
                f"--set takes LABEL=P, as in dog=0.15; got {listing([word])}"
            ) from None
    return Path(paths[0]) if paths else None, values


def _costs(done: dict[str, dict[str, Any]]) -> list[str]:
    """With few examples, a promise of recall must catch the very hardest of them."""
    from mlic_fast.data.names import listing

    dear = [name for name, row in done.items() if row["precision"] < row["precision_before"] / 1.5]
    if not dear:
        return []
    return [
        f"That promise costs {listing(dear, 20)} over a third of the precision, so many more tags "
        "will be wrong. A lower goal or more examples would cost less, and --reset goes back."
    ]


def _shortfalls(result: dict[str, Any], measure: str, *, unused: bool) -> list[str]:
    from mlic_fast.data.names import listing

    left = {name: row["positives"] for name, row in result["labels"].items() if not row["set"]}
    needed, notes = result["positives_needed"], []
    if few := {name: count for name, count in left.items() if count < needed}:
        more = " Give the training set as DATA, and its images count too." if unused else ""
        notes.append(
            f"That promise needs {needed:,} images with the label. These have fewer, and keep "
            f"their thresholds: {listing(few, 20, counts=few)}.{more}"
        )
    if weak := [name for name, count in left.items() if count >= needed]:
        notes.append(
            f"No threshold shows that {measure} for {listing(weak, 20)}; they keep theirs."
        )
    return notes
