"""Writing files so that a kill or a full disk never leaves half of one."""

import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlic_fast._system import make_staging

PARTIAL = ".partial"


@contextmanager
def staged(
    folder: Path, *, durable: bool = True, before_move: Callable[[], object] = lambda: None
) -> Iterator[Path]:
    """Give a hidden folder to write in. If the block succeeds, its files move into ``folder``.

    They move in the order of their names, and each replaces any file of that name at one stroke.
    With ``durable``, all are on the disk before the first moves, so they survive a power cut.
    """
    make_staging(staging := folder.absolute() / f".{secrets.token_hex(6)}{PARTIAL}")
    try:
        yield staging
        files = sorted(staging.iterdir())
        for file in files if durable else ():
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        before_move()
        for file in files:
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_file(path: Path, content: bytes) -> None:
    """Write one file at one stroke, and name it if that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path.parent) as staging:
            (staging / path.name).write_bytes(content)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def replace_content(file: Path, content: bytes) -> None:
    """Write a user's file at one stroke. It keeps what Python can copy of its attributes.

    A file of another owner, or with a second name, cannot be replaced so. It is written in place,
    once a copy has shown that the disk has room.
    """
    old = file.stat() if file.exists() else None
    with staged(file.parent, durable=old is not None) as staging:
        (new := staging / file.name).write_bytes(content)
        if old is None:
            return
        owner = old.st_uid, old.st_gid
        if (new.stat().st_uid, new.stat().st_gid) != owner:
            with suppress(OSError):
                os.chown(new, *owner)
        if (new.stat().st_uid, new.stat().st_gid) == owner and old.st_nlink == 1:
            shutil.copystat(file, new)
            new.touch()  # programs notice a change by its time
            return
        new.unlink()
        with file.open("rb+") as opened:
            opened.write(content)
            opened.truncate()


def remove_partial(
    folder: Path, *, before: float = math.inf, holding: tuple[str, ...] = ("",)
) -> None:
    """Delete what a killed process was writing in ``folder``.

    Where others may be writing too, that is only what was last changed ``before`` some time, or is
    ``holding`` only files whose names end so.
    """
    for path in folder.glob(f".*{PARTIAL}"):
        with suppress(OSError):
            names = (file.name.lower() for file in path.iterdir())
            if path.stat().st_mtime < before and all(name.endswith(holding) for name in names):
                shutil.rmtree(path, ignore_errors=True)
