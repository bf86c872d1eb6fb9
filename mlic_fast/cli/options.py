"""Arguments and flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet

RunFolder = Annotated[
    Path, Argument(metavar="RUN", help="A folder that train or from-names wrote.")
]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")]
BatchSize = Annotated[int, Option(min=1, help="Images per batch, at most.")]
Threshold = Annotated[
    float | None, Option(help="One probability for all labels, in place of the run's thresholds.")
]
TopK = Annotated[
    int | None,
    Option(min=1, help="Each image's K best labels; with --threshold, those above it."),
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
        help="What runs the backbone: auto (the fastest), torch or onnx (float32), int8 or fused.",
    ),
]
Device = Annotated[
    str | None,
    Option(metavar="D", help="What computes: auto (a GPU if one works), cpu, cuda or mps."),
]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Leave out missing and broken images.")]
Split = Annotated[str | None, Option(help="The split of DATA to use; several as train,val.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the result, and leave the run as it is.")]
OptionalData = Annotated[
    Path | None,
    Argument(help="Labelled images, even those it trained on. By default, its held-out ones."),
]


@dataclass(frozen=True)
class LabelReader:
    """``read_labels``, with the flags that say how to read a label file."""

    images: Annotated[
        str | None, Option(help="The images' folder, if it is not near the label file.")
    ] = None
    image_column: Annotated[str | None, Option(help="The header of a table's image names.")] = None
    label_column: Annotated[
        str | None, Option(help="The header of its labels; several as a,b or first..last.")
    ] = None
    group_column: Annotated[
        str | None,
        Option(help="The header of each image's group, such as its patient; or none."),
    ] = None
    delimiter: Annotated[
        str | None, Option(help="What separates the labels within a cell; also space or none.")
    ] = None
    encoding: Annotated[str | None, Option(help="The encoding of text files (default UTF-8).")] = (
        None
    )
    blank: Annotated[
        str | None, Option(help="An empty cell of a 0/1 column: negative, positive or unknown.")
    ] = None
    minus_one: Annotated[
        str | None, Option(help="A cell of -1: negative, positive or unknown.")
    ] = None
    names: Annotated[
        str | None,
        Option(help="A file with the name of each label, for labels that are ids or numbers."),
    ] = None
    predicted: Annotated[
        bool, Option("--predicted", help="Also read the tags that predict wrote into the folder.")
    ] = False

    def __call__(self, path: Path, *, split: str | None = None, locate: bool = True) -> "LabelSet":
        from mlic_fast.data import read_labels

        flags = {name: value for name, value in vars(self).items() if value is not None}
        return read_labels(path, split=split, locate=locate, **flags)
