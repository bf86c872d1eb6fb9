"""The folder in which converted backbones wait for the next command."""

import contextlib
import hashlib
import os
from importlib.metadata import version
from pathlib import Path

import torch

from mlic_fast import __version__
from mlic_fast._progress import Note
from mlic_fast.inference.engines.converted import Converted

_MOST_BYTES = 2 << 30


def cache_folder() -> Path:
    if chosen := os.environ.get("MLIC_FAST_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mlic_fast")  # noqa: PTH111


def cached(source: str, size: int) -> Converted | None:
    """The graph of the backbone whose `source_digest` this is. A damaged one is deleted."""
    path = _path(source, size)
    try:
        converted = Converted.read(path)
    except ValueError:
        converted = None
    facts = None if converted is None else converted.facts
    with contextlib.suppress(OSError):  # the folder may be read-only
        if facts is None or (facts.source, facts.size, facts.int8) != (source, size, None):
            converted = None
            path.unlink()
        else:
            os.utime(path)
    return converted


def keep(converted: Converted, note: Note) -> None:
    """Store a graph, and delete those that were used longest ago once the folder is full."""
    path = _path(converted.facts.source, converted.facts.size)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        converted.write(path, durable=False)
    except OSError as error:
        note(
            f"The converted backbone cannot be kept in {path.parent} ({error.strerror}), so it "
            "will be converted again next time. MLIC_FAST_CACHE names another folder."
        )
        return
    with contextlib.suppress(OSError):  # another process may be tidying too
        others = {file: file.stat() for file in path.parent.glob("*.graph") if file != path}
        total = len(converted.graph)
        for file in sorted(others, key=lambda file: -others[file].st_mtime):
            total += others[file].st_size
            if total > _MOST_BYTES:
                file.unlink()


def _path(source: str, size: int) -> Path:
    """A graph from other weights or other libraries has another name, so none is ever stale."""
    libraries = __version__, str(torch.__version__), version("timm")
    name = hashlib.sha256(repr((source, size, libraries)).encode()).hexdigest()[:32]
    return cache_folder() / "backbones" / f"{name}.graph"
