"""``mlic-fast thresholds``."""

from typing import Annotated, Any

from typer import Exit, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Folding, after_a_change
from mlic_fast.cli.options import AsJson, DryRun, OptionalData, RunFolder


def thresholds(
    folder: RunFolder,
    data: OptionalData = None,
    recall: Annotated[
        float | None, Option(metavar="R", help="Find at least this share of a label's images.")
    ] = None,
    precision: Annotated[
        float | None, Option(metavar="P", help="Be right in at least this share of predictions.")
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
    """Store thresholds that keep a recall or a precision on new images."""
    from mlic_fast.analysis import decisions
    from mlic_fast.data.names import counted
    from mlic_fast.runs.folder import amendable

    run = source.open(folder, data)
    if reset:
        if data or dry_run or as_json or (recall, precision) != (None, None):
            raise ValueError("--reset goes with nothing but --label")
        changed = decisions.reset_thresholds(run, labels or None)
        console.result(f"Reset the thresholds of {counted(len(changed), 'label')}.")
        after_a_change(run)
        return
    measure, _ = decisions.checked_goal(recall, precision, confidence)
    decisions.label_indices(run, labels or None)  # all is refused before any image is read
    if not dry_run:
        amendable(folder)
    result = decisions.set_thresholds(
        run,
        source.scores(run, data),
        recall=recall,
        precision=precision,
        labels=labels or None,
        confidence=confidence,
        store=not dry_run,
    )
    done = {name: row for name, row in result["labels"].items() if row["set"]}
    if as_json:
        console.print_json(result)
    elif done:
        keys = "positives", "threshold", "recall", "precision", "recall_before", "precision_before"
        console.table(
            ["label", *(key.replace("_", " ") for key in keys)],
            ([name, *(row[key] for key in keys)] for name, row in done.items()),
            title=f"For a {measure} of {result[measure]:g}, with a confidence of {confidence:g}",
        )
    console.note(result["basis"], *_shortfalls(result, measure, has_data=data is not None))
    if not done:
        console.error("no threshold could be set, so the run is as it was")
        raise Exit(2)
    if not dry_run:
        after_a_change(run)


def _shortfalls(result: dict[str, Any], measure: str, *, has_data: bool) -> list[str]:
    from mlic_fast.data.names import listing

    left = {name: row["positives"] for name, row in result["labels"].items() if not row["set"]}
    needed, notes = result["positives_needed"], []
    if few := [f"{name} ({count})" for name, count in left.items() if count < needed]:
        more = "" if has_data else " Give the training set as DATA, and its images count too."
        notes.append(
            f"That promise needs {needed:,} images with the label. These have fewer, and keep "
            f"their thresholds: {listing(few, 20)}.{more}"
        )
    if weak := [name for name, count in left.items() if count >= needed]:
        notes.append(
            f"No threshold shows that {measure} for {listing(weak, 20)}; they keep theirs."
        )
    return notes
