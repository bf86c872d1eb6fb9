"""All that the package does differently on Linux, macOS and Windows."""

import io
import multiprocessing
import os
import re
import shlex
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from multiprocessing.context import BaseContext, SpawnContext
from pathlib import Path

import torch

from mlic_fast._fingerprint import fingerprint

BROKEN_PIPE = 141
"""The exit status that a POSIX shell gives a program whose reader has gone."""

_WINDOWS = sys.platform == "win32"

MAY_MAP = not _WINDOWS
"""Whether a file that will be saved again may stay mapped. Windows could not replace it."""


def make_staging(folder: Path) -> None:
    """Make a folder for files that will move out of it, and that nobody else may read till then.

    On Windows they would stay private after the move, so there it has its parent's rights.
    """
    folder.mkdir(0o777 if _WINDOWS else 0o700)


def shell_words(*words: str | Path) -> str:
    """As a user must type them. Windows' ``cmd`` knows only double quotes."""
    if not _WINDOWS:
        return shlex.join(map(str, words))
    return " ".join(w if re.fullmatch(r"[\w:./\\-]+", w) else f'"{w}"' for w in map(str, words))


def slashed(path: str | Path) -> str:
    """With ``/`` between its parts, which every system takes, so that it can be cut as text."""
    return str(path).replace(os.sep, "/")


def can_copy_ahead(device: torch.device) -> bool:
    """Whether the host may go on before its copy arrives. mps may read a source that is freed."""
    return device.type != "mps"


@cache
def cores() -> int:
    """How many this process may use, within its affinity and its container's quota."""
    import joblib

    return joblib.cpu_count()


def worker_context() -> BaseContext:
    """How to start the processes that load images.

    Where they are not forked, Python's own way would run the user's script again in each. joblib's
    does not, so a script needs no ``__main__`` guard, and its transform may be a lambda.
    """
    usual = "fork" if sys.platform == "linux" else "spawn"
    if (multiprocessing.get_start_method(allow_none=True) or usual) == "fork":
        return multiprocessing.get_context("fork")
    from joblib.externals.loky.backend.process import LokyProcess

    context = SpawnContext()  # whose queues, unlike loky's, pass tensors through shared memory
    context.Process = LokyProcess  # type: ignore[misc]
    return context


def shield_worker() -> None:
    """Make a loader's process last until the run is saved, and end only at its parent's word.

    Ctrl-C goes to the whole process group. Slurm and systemd send SIGTERM to every process.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):  # only Linux has it
        return

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_parent, daemon=True).start()


def file_version(name: str) -> str:
    """A text that changes when the file does, even if a program keeps its size and its mtime.

    The ctime does that, but on Windows it is the time of creation, so the file is read.
    """
    if _WINDOWS:
        return fingerprint(Path(name))
    facts = os.stat(name)  # noqa: PTH116
    return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"


def print_in_utf8() -> None:
    """Windows writes to a pipe or a file in a code page, which lacks most of the world's names."""
    for stream in (sys.stdout, sys.stderr) if _WINDOWS else ():
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def remove_lock(file: Path) -> None:
    """Delete a lock file that is still held. Windows refuses, and filelock then does it later."""
    with suppress(PermissionError):
        file.unlink(missing_ok=True)
