"""``mlic-fast similar``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.options import (
    AsJson,
    BatchSize,
    EngineName,
    FeatureCache,
    Half,
    LabelReader,
    RunFolder,
    Split,
)

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet


def similar(
    folder: RunFolder,
    image: Annotated[Path, Argument(help="The picture to find others like.")],
    data: Annotated[Path, Argument(help="A label file, a data set or a folder of images.")],
    split: Split = None,
    top_k: Annotated[int, Option(min=1, help="How many images to list.")] = 5,
    as_json: AsJson = False,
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
    from mlic_fast.inference.checking import on_readable
    from mlic_fast.inference.pictures import open_picture

    run = open_run(folder, half=half, engine=engine)
    query = open_picture(image, run.preprocessing)
    run.check_takes_images()
    collection = _collection(data, split, read)

    def search(readable: "LabelSet") -> list[dict[str, Any]]:
        others = {row: path for row, path in enumerate(readable.paths) if not _is_same(path, image)}
        if not others:
            raise ValueError(f"{data} holds no other image that can be read")
        rows, paths = list(others), list(others.values())
        nearest = similar_images(
            run,
            query,
            paths,
            top_k=top_k,
            batch_size=batch_size,
            feature_cache=feature_cache,
            track=console.track,
        )
        return [
            {"image": paths[at], "similarity": similarity, "labels": _labels(readable, rows[at])}
            for at, similarity in nearest
        ]

    found = on_readable(search, collection, skip=True, **console.PROGRESS)
    if as_json:
        console.print_json(found)
        return
    columns = ["similarity", "image", "labels"][: 3 if collection.names else 2]
    for row in found:
        row["labels"] = ", ".join(row["labels"] or ["(none)"])
    console.table(columns, ([row[key] for key in columns] for row in found))


def _collection(data: Path, split: str | None, read: LabelReader) -> "LabelSet":
    """The images to search. Labels are only shown, so a folder needs none."""
    from mlic_fast.data import find_images
    from mlic_fast.data.labelset import unlabelled

    try:
        labelled = read(data, split=split)
    except ValueError as error:
        if split is not None or not data.is_dir():
            raise
        console.note(f"Searching every image in the folder. No labels are shown ({error}).")
        return unlabelled(find_images(data, note=console.note))
    console.note(*labelled.notes)
    return labelled


def _is_same(path: Path, other: Path) -> bool:
    """A picture inside a Parquet file is known only by its path."""
    on_disk = path.is_file() and other.is_file()
    return path.samefile(other) if on_disk else path.resolve() == other.resolve()


def _labels(data: "LabelSet", row: int) -> list[str] | None:
    present = (data.rows([row])[0] == 1).nonzero().flatten().tolist()
    return [data.names[label] for label in present] if data.names else None
