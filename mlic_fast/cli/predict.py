"""``mlic-fast predict``."""

import csv
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from mlic_fast._json import to_json
from mlic_fast.cli import console
from mlic_fast.cli.options import (
    AsJson,
    BatchSize,
    EngineName,
    FeatureCache,
    Half,
    RunFolder,
    Threshold,
    TopK,
)
from mlic_fast.cli.tagging import Predictions, Unfamiliar, with_progress, written

_WIDEST_PATH = 60  # one long path should not push every row's labels off the screen
_MOST_LABELS = 20  # on a line of the table, unless --top-k asks for more


def predict(
    folder: RunFolder,
    images: Annotated[
        list[Path] | None, typer.Argument(help="Image files, and folders of them.")
    ] = None,
    threshold: Threshold = None,
    top_k: TopK = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row per image and label.")] = False,
    batch_size: BatchSize = 32,
    features: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npy", help="Label the rows of this array in place of images."),
    ] = None,
    half: Half = False,
    where: Annotated[
        bool, typer.Option("--where", help="Also give the x and y, from 0 to 1, of each label.")
    ] = False,
    engine: EngineName = "auto",
    write: Annotated[
        str | None, typer.Option(metavar="xmp|txt", help="Put each image's tags in a sidecar.")
    ] = None,
    existing: Annotated[
        str | None,
        typer.Option(
            help="For a sidecar that is there: keep (txt's default), merge (xmp's) or replace."
        ),
    ] = None,
    adobe: Annotated[
        bool, typer.Option("--adobe", help="Name a sidecar photo.xmp, and not photo.jpg.xmp.")
    ] = False,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write a table to correct and train on.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what --write and --table would change.")
    ] = False,
    feature_cache: FeatureCache = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL", help="Give only this label. It can be repeated."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL", help="Never give this label. It can be repeated."),
    ] = None,
) -> None:
    """Label images. One that cannot be read is named, and the command goes on and exits 2."""
    if as_json and as_csv:
        raise ValueError("give either --json or --csv")
    if bool(images) == (features is not None):
        raise ValueError("give either images or --features")
    writes = write is not None or table is not None
    if (write is None and (existing or adobe)) or (dry_run and not writes):
        raise ValueError("--existing and --adobe go with --write, and --dry-run also with --table")
    if writes and features is not None:
        raise ValueError("--write and --table need images, and not --features")
    from mlic_fast._progress import untracked
    from mlic_fast.cli.opening import joined, note_names, open_run
    from mlic_fast.data import find_images
    from mlic_fast.data.tags.sidecars import Sidecars
    from mlic_fast.data.tags.table import checked_table
    from mlic_fast.inference.checking import check_same_images

    sidecars = None if write is None else Sidecars(write, existing, adobe, dry_run, not only)
    table = None if table is None else checked_table(table)
    processes = joined()
    run = open_run(
        folder, half=half, engine=engine, on_features=features is not None, processes=processes
    )
    with processes.together():
        rule = run.decision_rule(... if threshold is None else threshold, top_k)
        paths = find_images(images or [], note=console.note)
    check_same_images(paths, processes)
    note_names(run)
    failures = unwritten = 0

    def on_error(error: ValueError) -> None:
        nonlocal failures
        failures += 1
        console.error(str(error))

    def on_fault(text: str) -> None:
        nonlocal unwritten
        unwritten += 1
        console.error(text)

    prints_rows = as_json or as_csv or dry_run or not writes
    has_bar = console.err.is_terminal and not (prints_rows and sys.stdout.isatty())
    track = console.track if has_bar else untracked  # a bar would run into the rows
    stream = run.stream(
        paths or None,
        features=features,
        batch_size=batch_size,
        on_error=on_error,
        track=track,
        processes=processes,
        where=where,
        feature_cache=feature_cache,
        only=only or None,
        exclude=exclude or (),
        threshold=rule["threshold"],
        top_k=top_k,
        marked=True,
    )
    # A stream checks its arguments when it starts, which must be before a header is printed.
    predictions: Predictions = itertools.chain(list(itertools.islice(stream, 1)), stream)
    predictions = (unfamiliar := Unfamiliar()).among(predictions)
    if paths and not has_bar:
        predictions = with_progress(predictions, len(paths))
    if writes and processes.is_main:
        say = console.note if as_json or as_csv else console.result
        predictions = written(predictions, sidecars, table, dry_run=dry_run, say=say, fail=on_fault)
    if not processes.is_main or (writes and not (as_json or as_csv)):
        for _ in predictions:  # this does the work
            pass
    elif as_json:
        _print_json(predictions, where)
    elif as_csv:
        _print_csv(predictions, where, "score" if run.by_name == run.labels else "probability")
    else:
        widths = (cell_len(console.literal(path)) for path in paths)
        width = min(max(widths, default=len("image")), _WIDEST_PATH)
        _print_table(predictions, width, top_k or _MOST_LABELS)
    unfamiliar.note()
    if failures:
        among = f"of {len(paths):,} images" if paths else "of the rows"
        console.note(f"{failures:,} {among} could not be read.")
    # torchrun ends every process when one exits 2, so none may do that before all is written.
    processes.on_main(sys.stdout.flush)
    if failures or unwritten:
        raise typer.Exit(2)


def labels_text(labels: Mapping[str, Any], most: int | None = None) -> str:
    """One image's prediction, for people, with at ``most`` this many labels by name."""

    def text(name: str, probability: float, *place: float) -> str:
        return f"{name} {probability:.2f}" + (
            " at ({:.2f}, {:.2f})".format(*place) if place else ""
        )

    shown = [text(name, *_numbers(v)) for name, v in itertools.islice(labels.items(), most)]
    more = f" and {len(labels) - len(shown):,} more" if len(shown) < len(labels) else ""
    return ", ".join(shown) + more or "(none)"


def _numbers(value: Any) -> list[float]:
    """The probability, and then any x and y."""
    return list(value) if isinstance(value, tuple) else [value]


def _print_table(predictions: Predictions, width: int, most: int) -> None:
    def line(image: object, labels: str) -> str:
        name = console.literal(image)
        return f"{name}{' ' * (width - cell_len(name))}  {console.literal(labels)}"

    console.result(line("image", "labels"), style="bold")
    for image, labels in predictions:
        mark = "(unfamiliar) " * labels.unfamiliar
        text = "(unfamiliar: a blank frame)" if labels.blank else mark + labels_text(labels, most)
        console.result(line(image, text))


def _print_json(predictions: Predictions, where: bool) -> None:
    """One array, with an image on each line."""
    print("[", end="")
    for index, (image, labels) in enumerate(predictions):
        row = {"image": image} | labels.as_json(where)
        print("," if index else "", to_json(row), sep="\n", end="", flush=True)
    print("\n]")


def _print_csv(predictions: Predictions, where: bool, measure: str) -> None:
    columns = ["label", measure, *("xy" if where else "")]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["image", *columns])
    for image, labels in predictions:
        rows = [
            [console.csv_cell(name), *(f"{number:.6f}" for number in _numbers(value))]
            for name, value in labels.items()
        ]
        writer.writerows([console.csv_cell(image), *row] for row in rows or [[""] * len(columns)])
        sys.stdout.flush()
