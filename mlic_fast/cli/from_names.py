"""``mlic-fast from-names``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlic_fast.cli import console


def from_names(
    out: Annotated[Path, Option(help="The new run folder.")],
    words: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help='The labels, as in: dog cat "red car".'),
    ] = None,
    names: Annotated[
        Path | None,
        Option(metavar="FILE", help="A line for each label: name, or name: description | synonym."),
    ] = None,
    encoding: Annotated[str, Option(help="That file's encoding.")] = "utf-8-sig",
    backbone: Annotated[
        str | None,
        Option(help="Another SigLIP, as hf-hub:NAME or local-dir:FOLDER. Check its thresholds."),
    ] = None,
    image_size: Annotated[int | None, Option(help="Images are squashed to this square.")] = None,
) -> None:
    """Make a run from the names of its labels, with no training."""
    from mlic_fast import training
    from mlic_fast._system import shell_words
    from mlic_fast.data.label_texts import label_texts
    from mlic_fast.data.names import counted, listing

    if bool(words) == (names is not None):
        raise ValueError("give either the labels' names, or --names FILE")
    for word in words or []:
        if "," in word:
            raise ValueError(
                f"{listing([word])} has a comma: put a space between names, and quotes around a "
                "name of several words. A file for --names can hold any name"
            )
        if Path(word).suffix and Path(word).is_file():
            raise ValueError(f"{word} is a file: a file of names follows --names")
    texts = label_texts(names or words or [], encoding)
    run = training.from_names(
        texts, out, backbone=backbone, image_size=image_size, **console.PROGRESS
    )
    console.result(f"Saved {out}, for {counted(len(run.labels), 'label')}: {listing(run.labels)}.")
    console.result("To tag a folder of pictures, run:")
    console.result(f"mlic-fast predict {shell_words(out)} FOLDER")
