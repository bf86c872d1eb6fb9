"""The folder in which converted backbones wait for the next command."""

import json
import os
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import platformdirs
import torch

from mlic_fast import __version__
from mlic_fast._fingerprint import fingerprint
from mlic_fast._json import to_json
from mlic_fast._progress import Note
from mlic_fast.inference.engines.converted import Converted, Facts
from mlic_fast.inference.store import Store

_MOST_BYTES = 2 << 30


def cached(source: str, size: int) -> Converted | None:
    """The float32 graph of the backbone whose key is ``source``."""
    graph, facts = keys = _keys(source, size)
    if len(found := _store().get(keys)) < len(keys):
        return None
    return Converted(found[graph], Facts(**json.loads(found[facts])))


def keep(converted: Converted, note: Note) -> None:
    graph, facts = _keys(converted.facts.source, converted.facts.size)
    try:
        _store().put({graph: converted.graph, facts: to_json(asdict(converted.facts)).encode()})
    except OSError as error:
        note(
            f"The converted backbone cannot be kept ({error}), so it will be converted again next "
            "time. MLIC_FAST_CACHE names another folder."
        )


def _store() -> Store:
    folder = os.environ.get("MLIC_FAST_CACHE") or platformdirs.user_cache_dir("mlic_fast", False)
    return Store(Path(folder), _MOST_BYTES)


def _keys(source: str, size: int) -> tuple[str, str]:
    name = fingerprint(repr((source, size, __version__, str(torch.__version__), version("timm"))))
    return f"graph {name}", f"facts {name}"
