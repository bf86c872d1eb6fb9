"""Arguments and flags that several commands on runs share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that train wrote.")]
BatchSize = Annotated[int, Option(min=1, help="Images per batch, at most.")]
Threshold = Annotated[
    float | None, Option(help="One probability for all labels, in place of the run's thresholds.")
]
TopK = Annotated[
    int | None,
    Option(min=1, help="Each image's K most probable labels; with --threshold, those above it."),
]
FeatureCache = Annotated[
    Path | None, Option(help="A folder that keeps the backbone's features between commands.")
]
FeatureFile = Annotated[
    Path | None,
    Option(
        metavar="FILE.npy",
        help="Features [N, D] or [N, P, D] in place of images, with a row for each of DATA's.",
    ),
]
Half = Annotated[
    bool, Option("--half", help="Score images in 16 bits, where the hardware has such a type.")
]
EngineName = Annotated[
    str,
    Option(
        "--engine",
        metavar="E",
        help="What runs the backbone: auto (the fastest), torch or onnx (float32), or int8.",
    ),
]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Leave out missing and broken images.")]
