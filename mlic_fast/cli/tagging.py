"""What ``predict`` does with its labels besides printing them: sidecars and a table."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlic_fast.cli import console

if TYPE_CHECKING:
    from mlic_fast.data.tags.sidecars import Change, Sidecars
    from mlic_fast.inference import Tags

Predictions = Iterable[tuple[Any, "Tags"]]
"""Images with their labels, each of which has a probability or a ``Sighting``."""

_SECONDS_BETWEEN_NOTES = 30


def with_progress(predictions: Predictions, total: int) -> Predictions:
    """Notes in place of a bar, for a log or for a terminal that the rows fill."""
    last = time.monotonic()
    for done, prediction in enumerate(predictions, 1):
        yield prediction
        if time.monotonic() - last > _SECONDS_BETWEEN_NOTES:
            console.note(f"Labelled {done:,} of {total:,} images.")
            last = time.monotonic()


class Unfamiliar:
    """Keeps the marked pictures for a closing note, as sidecars and CSV have no place for it."""

    def __init__(self) -> None:
        self._images: list[str] = []
        self._blank = 0

    def among(self, predictions: Predictions) -> Predictions:
        for image, labels in predictions:
            self._images += [str(image)] * labels.unfamiliar
            self._blank += labels.blank
            yield image, labels

    def note(self) -> None:
        from mlic_fast.data.names import counted, listing

        if images := self._images:
            fate = f" {counted(self._blank, 'blank frame')} got no tags." if self._blank else ""
            console.note(
                f"Found {counted(len(images), 'unfamiliar picture')}: {listing(images)}.{fate}"
            )


def written(
    predictions: Predictions,
    sidecars: "Sidecars | None",
    table: Path | None,
    *,
    dry_run: bool,
    say: Callable[[str], None],
    fail: Callable[[str], None],
) -> Predictions:
    """Passes each prediction on once it is written, and ends with a summary."""
    from mlic_fast.data.names import counted
    from mlic_fast.data.tags.table import table_writer

    actions, rows, add = Counter[str](), 0, None
    with ExitStack() as stack:
        if table is not None and not dry_run:
            add = stack.enter_context(table_writer(table, note=console.note))
        for image, labels in predictions:
            for change in sidecars.write(image, labels) if sidecars else ():
                actions[change.action] += 1
                if change.action == "failed":
                    fail(f"{change.file} is left as it was: {change.reason}")
                elif dry_run and change.action in ("created", "updated"):
                    say(console.literal(_described(change)))
            try:
                if add is not None:
                    add(image, labels)
                rows += 1
            except ValueError as error:
                fail(str(error))
            yield image, labels
    if sidecars:
        counts = ", ".join(f"{count:,} {action}" for action, count in sorted(actions.items()))
        say(f"Sidecars{' would be' * dry_run}: {counts or 'none'}.")
        if actions["kept"]:
            console.note("Those that existed are kept; --existing merge adds the new tags to them.")
    if table is not None:
        say(f"{'Would write' if dry_run else 'Wrote'} {counted(rows, 'image')} to {table}.")


def _described(change: "Change") -> str:
    tags = [*(f"+{tag}" for tag in change.added), *(f"-{tag}" for tag in change.removed)]
    verb = "create" if change.action == "created" else "update"
    return f"Would {verb} {change.file}: {', '.join(tags) or '(no tags)'}"
