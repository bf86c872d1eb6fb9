"""``mlic-fast review``."""

import os
import sys
import threading
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.options import EngineName, FeatureCache, LabelReader, Port, RunFolder, Split

if TYPE_CHECKING:
    from mlic_fast.analysis.reviewing import Review
    from mlic_fast.data import LabelSet


def review(
    folder: RunFolder,
    sources: Annotated[
        list[Path],
        Argument(
            metavar="IMAGES...", help="Pictures, folders of them, and label files to correct."
        ),
    ],
    table: Annotated[
        Path, Option(metavar="FILE.csv", help="Takes the answers. Give it again to go on.")
    ],
    port: Port = 0,
    labelled: Annotated[
        bool, Option("--labelled", help="Read the folders as data sets, with their labels.")
    ] = False,
    split: Split = None,
    feature_cache: FeatureCache = None,
    engine: EngineName = "auto",
    *,
    read: LabelReader,
) -> None:
    """Accept or flip a run's tags in a browser, into a table that train reads."""
    from mlic_fast.analysis.reviewing import Review
    from mlic_fast.cli.opening import open_run
    from mlic_fast.data.tags.answers import Answers
    from mlic_fast.data.tags.table import checked_table
    from mlic_fast.web.review import page_of
    from mlic_fast.web.server import address_of, listening, server_of

    with listening("127.0.0.1", port) as listener:
        table, run = checked_table(table), open_run(folder, engine=engine)
        sets, images = _given(sources, read, split, labelled)
        is_given = table.exists() and any(map(table.samefile, sources))
        answers = Answers(
            table, run.labels, sets, images, console.note, read if is_given else LabelReader()
        )
        work = Review(run, answers, feature_cache, **console.PROGRESS)
        (scoring := threading.Thread(target=work.score, daemon=True)).start()
        console.result(f"Open {address_of(listener)} in a browser. Ctrl-C ends the review.")
        if sys.stdout.isatty() and _has_windows():
            threading.Thread(target=webbrowser.open, args=[address_of(listener)]).start()
        try:
            server_of(page_of(work)).run([listener])
        finally:
            work.is_stopped = True
            _close(work, feature_cache)
            scoring.join()


def _given(
    sources: list[Path], read: LabelReader, split: str | None, labelled: bool
) -> tuple[list["LabelSet"], list[str]]:
    """A ``split`` that no label file is there for also makes the folders ``labelled``."""
    from mlic_fast.data.images import image_names, is_image_name
    from mlic_fast.data.tags.answers import holds_answers
    from mlic_fast.data.tags.journal import Journal

    labelled |= split is not None and all(source.is_dir() for source in sources)
    sets, images = [], []
    for source in sources:
        if not source.exists():
            raise ValueError(f"{source}: no such file or folder")
        if is_image_name(source.name) or (source.is_dir() and not labelled):
            images += image_names(source, console.note)
            continue
        data = (LabelReader() if holds_answers(source) else read)(source, split=split)
        console.note(*data.notes)
        if not read.predicted and Journal().is_uncorrected(source):
            console.note(f"{source} holds what predict wrote, so its tags count as unknown.")
            images += map(str, data.paths)
        else:
            sets.append(data)
    return sets, images


def _has_windows() -> bool:
    """Without any, Python would start a text browser in this terminal."""
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())


def _close(work: "Review", cache: Path | None) -> None:
    """A run that began from names does so again, if the table has all that it learned from."""
    from mlic_fast._system import shell_words
    from mlic_fast.data.names import counted

    run, table = work.run, shell_words(work.answers.file)
    start = f"--init {shell_words(run.folder)}"
    if (
        run.recipe["use_names"]
        and not run.is_untrained
        and work.seen >= run.summary["train_images"]
    ):
        names = run.summary.get("names_from")
        start = f"--init {shell_words(names)}" if names and Path(names).is_dir() else "--use-names"
    if cache is not None:
        start += f" --feature-cache {shell_words(cache)}"
    if doubts := work.open_doubts:
        console.note(f"{counted(doubts, 'doubted label')} had no answer. The same command goes on.")
    if count := int(work.answers.reviewed.sum()):
        console.result(f"{table} has {counted(count, 'answer')}. To learn from them, run:")
        console.result(f"mlic-fast train {table} {start} --out NEW_RUN")
    else:
        console.note("No answer was given.")
