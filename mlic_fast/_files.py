"""Writing files so that a kill or a full disk never leaves half of one."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


@contextmanager
def staged(
    folder: Path, *, durable: bool = True, before_move: Callable[[], object] = lambda: None
) -> Iterator[Path]:
    """Give a hidden folder to write in. If the block succeeds, its files move into ``folder``.

    They move in the order of their names, and each replaces any file of that name at one stroke.
    With ``durable``, all are on the disk before the first moves, so they survive a power cut.
    """
    with tempfile.TemporaryDirectory(PARTIAL, ".", folder) as name:
        yield Path(name)
        files = sorted(Path(name).iterdir())
        for file in files if durable else ():
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        before_move()
        for file in files:
            file.replace(folder / file.name)


def write_file(path: Path, content: bytes) -> None:
    """Write one file at one stroke, and name it if that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path.parent) as staging:
            (staging / path.name).write_bytes(content)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def remove_partial(folder: Path) -> None:
    """Delete what a killed process was writing in ``folder``."""
    for path in folder.glob(f".*{PARTIAL}"):
        shutil.rmtree(path, ignore_errors=True)
