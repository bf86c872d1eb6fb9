"""Changing the description of a finished run, as ``thresholds`` and ``calibrate`` do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlic_fast._files import staged
from mlic_fast._json import to_json
from mlic_fast.runs import folder as files


def amendable(folder: Path) -> dict[str, Any]:
    """The description as it is stored, unless training would write over a change to it."""
    description = files.stored_description(folder)
    if not description["summary"]["finished"]:
        raise ValueError(f"{folder} has not finished training; train --resume finishes it")
    return description


@contextmanager
def amended(folder: Path) -> Iterator[dict[str, Any]]:
    """Gives the description, and saves it at one stroke if the block succeeds."""
    yield (description := amendable(folder))
    write_json(folder / files.DESCRIPTION, description)


def write_json(path: Path, content: Any) -> None:
    try:
        with staged(path.parent) as staging:
            (staging / path.name).write_bytes(f"{to_json(content, indent=2)}\n".encode())
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
