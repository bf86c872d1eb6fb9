"""``mlic-fast export``."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from mlic_fast.cli import console
from mlic_fast.cli.options import RunFolder


def export(
    folder: RunFolder,
    file: Annotated[
        Path, typer.Argument(help="A name that ends in .onnx, or in .pt2 for torch.export.")
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
    int8: Annotated[
        bool | None,
        typer.Option(
            "--int8/--no-int8",
            help="Write the int8 backbone that quantize stored; an .onnx file does by default.",
        ),
    ] = None,
) -> None:
    """Write a model that runs without this package, with its labels and thresholds beside it."""
    from mlic_fast.data.names import counted
    from mlic_fast.inference import export as write
    from mlic_fast.inference.loading import read_run, restore_run

    run = restore_run(read_run(folder, note=console.note), "cpu", note=console.note)
    written = write(run, file, overwrite=overwrite, int8=int8)
    for path in written.files:
        console.result(f"{console.literal(path)} ({decimal(path.stat().st_size)})")
    size = run.preprocessing.size
    kind = "features" if run.feature_shape else "images"
    shape = ", ".join(map(str, run.feature_shape or (3, size, size)))
    precision = "with its backbone in int8" if written.int8 else "in float32"
    tried = "generated inputs"
    if written.own_pictures:
        tried += f" and {counted(written.own_pictures, 'picture')} of the run"
    within = f"they are within {written.difference:.2g} of those that predict gives on a CPU"
    gap = f"On {tried}, {within}."
    # Generated inputs show no label, so their probabilities are near 0 and hardly feel rounding.
    if (run.uses_fused or run.uses_int8 != written.int8) and not written.own_pictures:
        gap = "Their gap to predict's was not measured, as no picture of the run can be read."
    console.note(
        f"It maps {kind} [batch, {shape}] to probabilities [batch, {len(run.labels)}], "
        f"{precision}. {gap}"
    )
    if run.uses_fused and not written.int8:
        console.note(
            "The gap comes from the fused engine, with which predict computes in int8. "
            "It can change a tag that is near its threshold, and hardly changes mAP."
        )
    if run.uses_int8 and not written.int8:
        console.note("predict uses int8, and this file does not. An .onnx file can hold int8.")
