"""``mlic-fast suggest``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.options import AsJson, EngineName, FeatureCache, RunFolder


def suggest(
    folder: RunFolder,
    images: Annotated[list[Path], Argument(help="Unlabelled image files, or folders of them.")],
    top_k: Annotated[int, Option(metavar="N", min=1, help="How many to choose.")] = 100,
    as_json: AsJson = False,
    feature_cache: FeatureCache = None,
    engine: EngineName = "auto",
) -> None:
    """List the images that are most useful to label next, best first."""
    from mlic_fast import analysis
    from mlic_fast.cli.opening import open_run

    chosen = analysis.suggest(
        open_run(folder, engine=engine),
        images,
        top_k=top_k,
        feature_cache=feature_cache,
        on_error=lambda error: console.note(f"Left out {error}"),
        track=console.track,
        note=console.note,
    )
    if as_json:
        console.print_json({"images": chosen})
    else:
        console.result("\n".join(map(console.literal, chosen)))
