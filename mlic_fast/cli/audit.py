"""``mlic-fast audit``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console, labelled
from mlic_fast.cli.label_options import LabelReader, with_label_options
from mlic_fast.cli.run_options import EngineName, FeatureCache, FeatureFile, RunFolder, SkipBroken

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet

_PRINTED = 20


@with_label_options
def audit(
    folder: RunFolder,
    data: Annotated[Path, Argument(help="The labels to check, usually those it trained on.")],
    top_k: Annotated[int, Option(min=1, help="The most suspects to list.")] = 200,
    table: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="The table to correct (default RUN/audit.csv)."),
    ] = None,
    similarity: Annotated[
        float, Option(min=0.5, max=1, help="The cosine from which images are near-duplicates.")
    ] = 0.95,
    report: Annotated[bool, Option(help="Show the pictures in the run's report.html.")] = True,
    dry_run: labelled.DryRun = False,
    as_json: labelled.AsJson = False,
    split: labelled.Split = None,
    folds: labelled.Folds = 4,
    features: FeatureFile = None,
    feature_cache: FeatureCache = None,
    skip_broken: SkipBroken = False,
    engine: EngineName = "auto",
    *,
    read: LabelReader,
) -> None:
    """List the labels that are most likely wrong or missing, and troublesome near-duplicates."""
    from mlic_fast import analysis
    from mlic_fast.cli.opening import open_run
    from mlic_fast.data.tags.table import checked_table
    from mlic_fast.runs.audits import write_audit
    from mlic_fast.runs.folder import AUDIT_TABLE

    run = open_run(folder, engine=engine, on_features=features is not None)
    table, whole = checked_table(table or folder / AUDIT_TABLE), []

    def read_whole(locate: bool) -> "LabelSet":
        whole.append(read(data, split=split, locate=locate))
        return whole[0]

    def job(kept: "LabelSet") -> dict[str, Any]:
        return analysis.audit(
            run,
            kept,
            top_k=top_k,
            folds=folds,
            similarity=similarity,
            features=features,
            feature_cache=feature_cache,
            track=console.track,
            note=console.note,
        )

    found = labelled.on_labelled(
        job, run, read_whole, on_features=features is not None, skip_broken=skip_broken
    )
    console.note(found["basis"])
    if as_json:
        console.print_json(found)
    else:
        _print(found)
    if dry_run:
        return
    # The table keeps the images and the labels that the audit had to leave out.
    analysis.write_audit_table(table, whole[0], found, note=console.note)
    console.note(f"Correct {table}, whose column 'to check' says where, and train on it.")
    write_audit(folder, found)
    if report and (page := labelled.renew_report(run)):
        console.note(f"The pictures are in {page}.")


def _print(found: dict[str, Any]) -> None:
    from mlic_fast.data.names import counted
    from mlic_fast.runs.audits import fault_of

    suspects, pairs = found["suspects"], found["duplicates"]
    console.result(f"{counted(len(suspects), 'suspect label')}, the worst first.", style="bold")
    if suspects:
        console.table(
            ["label", "may be", "probability", "image"],
            (
                [s["label"], "wrong" if s["given"] else "missing", s["probability"], s["image"]]
                for s in suspects[:_PRINTED]
            ),
        )
    count = counted(found["duplicates_found"], "pair")
    console.result(f"\n{count} of near-duplicates that disagree or cross the split.", style="bold")
    if pairs:
        console.table(
            ["similarity", "image", "other", "fault"],
            ([p["similarity"], *p["images"], fault_of(p)] for p in pairs[:_PRINTED]),
        )
    if max(len(suspects), len(pairs)) > _PRINTED:
        console.result(f"\nThese are the first {_PRINTED}; the table and --json have the rest.")
