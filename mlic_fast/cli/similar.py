"""``mlic-fast similar``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.label_options import LabelReader, with_label_options
from mlic_fast.cli.run_options import BatchSize, EngineName, FeatureCache, Half, RunFolder

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet


@with_label_options
def similar(
    folder: RunFolder,
    image: Annotated[Path, Argument(help="The picture to find others like.")],
    data: Annotated[Path, Argument(help="A label file, a data set or a folder of images.")],
    split: Annotated[str | None, Option(help="The split to search.")] = None,
    top_k: Annotated[int, Option(min=1, help="How many images to list.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    batch_size: BatchSize = 32,
    feature_cache: FeatureCache = None,
    half: Half = False,
    engine: EngineName = "auto",
    *,
    read: LabelReader,
) -> None:
    """List the images whose features are nearest to one image's."""
    from mlic_fast.analysis import similar_images
    from mlic_fast.cli.opening import open_run
    from mlic_fast.data.images import UnreadableImage
    from mlic_fast.inference.pictures import open_picture

    run = open_run(folder, half=half, engine=engine)
    query = open_picture(image, run.preprocessing)
    run.check_takes_images()
    paths, labelled = _collection(data, split, read)

    def search(among: Sequence[int]) -> tuple[list[int], list[tuple[int, float]]]:
        rows = [row for row in among if not paths[row].samefile(image)]
        if not rows:
            raise ValueError(f"{data} holds no other image that can be read")
        return rows, similar_images(
            run,
            query,
            [paths[row] for row in rows],
            top_k=top_k,
            batch_size=batch_size,
            feature_cache=feature_cache,
            track=console.track,
        )

    rows = _readable(paths, range(len(paths)), quick=True)
    try:
        rows, nearest = search(rows)
    except UnreadableImage:  # damage in the middle of a file, which only decoding shows
        rows, nearest = search(_readable(paths, rows, quick=False))

    found: list[dict[str, Any]] = []
    for index, similarity in nearest:
        labels = None
        if labelled is not None:
            present = (labelled.rows([rows[index]])[0] == 1).nonzero().flatten().tolist()
            labels = [labelled.names[label] for label in present]
        found.append({"image": paths[rows[index]], "similarity": similarity, "labels": labels})
    if as_json:
        console.print_json(found)
        return
    columns = ["similarity", "image", "labels"][: 2 if labelled is None else 3]
    for row in found:
        row["labels"] = ", ".join(row["labels"] or ["(none)"])
    console.table(columns, ([row[key] for key in columns] for row in found))


def _collection(
    data: Path, split: str | None, read: LabelReader
) -> "tuple[Sequence[Path], LabelSet | None]":
    """The images to search. Labels are only shown, so a folder needs none."""
    from mlic_fast.data import find_images

    try:
        labelled = read(data, split=split)
    except ValueError as error:
        if split is not None or not data.is_dir():
            raise
        console.note(f"Searching every image in the folder. No labels are shown ({error}).")
        return find_images(data, note=console.note), None
    console.note(*labelled.notes)
    return list(labelled.paths), labelled


def _readable(paths: Sequence[Path], rows: Sequence[int], *, quick: bool) -> list[int]:
    """Those of ``rows`` whose images pass the check. The others are named."""
    from mlic_fast.data import check_images

    faults = check_images([paths[row] for row in rows], track=console.track, quick=quick)
    if len(faults) == len(rows):
        raise ValueError(
            f"no image can be read ({paths[rows[0]]}: {faults[0]}); "
            "if they are elsewhere, name their folder with --images"
        )
    for place, reason in faults.items():
        console.note(f"Left out {console.literal(paths[rows[place]])}: {reason}")
    return [row for place, row in enumerate(rows) if place not in faults]
