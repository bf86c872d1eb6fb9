"""A backbone as an ONNX graph: running it, and keeping it in a file."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from mlic_fast._files import staged
from mlic_fast._fingerprint import fingerprint
from mlic_fast._json import to_json

INPUT = "images"
_FORMAT_VERSION = 2

# ONNX Runtime reports its use to its makers unless this is set when it starts. Labelling images
# must need no network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True)
class Facts:
    """What must be known of a converted backbone without building the original.

    Attributes:
        source: The `backbone_key` of the model that it was made from.
        size: The side of its images.
        widths: The channels of each of its maps.
        covered_share: See ``backbones.covered_share``.
        int8: What quantizing measured, or None for a graph in float32.
    """

    source: str
    size: int
    widths: list[int]
    covered_share: float
    int8: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Converted:
    """``graph`` takes one preprocessed image [1, 3, S, S] to one or more maps [1, h, w, D].

    As it never sees two images at once, no image can change another's features.
    """

    graph: bytes = field(repr=False)
    facts: Facts
    _sessions: dict[tuple[int, int], Any] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Converted, (self.graph, self.facts)

    @cached_property
    def digest(self) -> str:
        return fingerprint(self.graph, to_json(asdict(self.facts)))

    def session(self, threads: int) -> Any:
        """A session that gives each image this many threads. Several threads may call it."""
        key = os.getpid(), threads  # a forked process does not inherit a session's threads
        if key not in self._sessions:
            self._sessions[key] = open_session(self.graph, threads)
        return self._sessions[key]

    def maps(self, image: np.ndarray, threads: int = 1) -> list[np.ndarray]:
        session = self.session(threads)
        try:
            return session.run(None, {INPUT: image})
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise RuntimeError(f"ONNX Runtime failed: {error}") from error

    def serialised(self) -> bytes:
        """The content of a file for `read`."""
        header = {"format_version": _FORMAT_VERSION, "sha256": self.digest, **asdict(self.facts)}
        tensors = {"graph": np.frombuffer(self.graph, np.uint8)}
        return safetensors.numpy.save(tensors, {"mlic_fast": to_json(header)})

    def write(self, path: Path) -> None:
        with staged(path.parent) as staging:
            (staging / path.name).write_bytes(self.serialised())

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises ValueError unless the file holds exactly what was written."""
        try:
            if not path.is_file():  # opening a pipe would wait for ever
                raise ValueError("it is not a file")
            with safetensors.safe_open(path, "numpy") as file:
                header = dict(json.loads(file.metadata()["mlic_fast"]))
                graph = file.get_tensor("graph").tobytes()
            if (version := header.pop("format_version")) not in range(1, _FORMAT_VERSION + 1):
                raise ValueError(f"its format version is {version}, which needs a later mlic_fast")
            digest = header.pop("sha256")
            converted = cls(graph, Facts(**header))
            if converted.digest != digest:
                raise ValueError("its content does not match its checksum")
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be read: {error}") from error
        return converted


def open_session(graph: bytes, threads: int) -> Any:
    """An ONNX Runtime session on the CPU. Raises ValueError for a graph that it cannot run."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Between two calls, its threads would otherwise spin on the cores that torch's head needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise ValueError(f"ONNX Runtime cannot run the graph: {error}") from error
