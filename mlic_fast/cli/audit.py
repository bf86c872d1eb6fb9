"""``mlic-fast audit``."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Folding, renew_report
from mlic_fast.cli.options import AsJson, DryRun, RunFolder

_PRINTED = 20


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
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    source: Folding,
) -> None:
    """List the labels that are most likely wrong or missing, and troublesome near-duplicates."""
    from mlic_fast import analysis
    from mlic_fast.data.tags.table import checked_table
    from mlic_fast.runs.audits import write_audit
    from mlic_fast.runs.folder import AUDIT_TABLE

    run = source.open(folder)
    table = checked_table(table or folder / AUDIT_TABLE)
    whole = source.read(data, run, source.features)
    job = partial(analysis.audit, run, top_k=top_k, similarity=similarity, **source.arguments)
    found = source.do(job, whole.aligned(run.labels), source.features)
    console.note(found["basis"])
    if as_json:
        console.print_json(found)
    else:
        _print(found)
    if dry_run:
        return
    # The table keeps the images and the labels that the audit had to leave out.
    analysis.write_audit_table(table, whole, found, note=console.note)
    console.note(
        f"Correct the labels in {table}, and train on it. Its column 'to check' says where."
    )
    write_audit(folder, found)
    if report and (page := renew_report(run)):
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
