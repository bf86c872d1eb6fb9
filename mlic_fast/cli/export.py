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
        bool, typer.Option("--int8", help="Write the int8 backbone that quantize stored.")
    ] = False,
) -> None:
    """Write a model that runs without this package, with its labels and thresholds beside it."""
    from mlic_fast.inference import export as write
    from mlic_fast.inference import load

    run = load(folder, device="cpu", engine="torch")
    written = write(run, file, overwrite=overwrite, int8=int8)
    for path in written.files:
        console.result(f"{console.literal(path)} ({decimal(path.stat().st_size)})")
    size = run.preprocessing.size
    kind = "features" if run.feature_shape else "images"
    shape = ", ".join(map(str, run.feature_shape or (3, size, size)))
    console.note(
        f"It maps {kind} [batch, {shape}] to probabilities [batch, {len(run.labels)}]. "
        f"On trial inputs they are within {written.difference:.1e} of the run's."
    )
