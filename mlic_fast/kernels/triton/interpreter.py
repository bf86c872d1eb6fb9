"""Running a kernel in Triton's interpreter, with the types that it has on a card."""

import threading
import warnings
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_SCALARS = {"int32": np.int32, "int64": np.int64, "fp32": np.float32, "fp64": np.float64}
_lock = threading.Lock()  # the interpreter patches `triton.language` while it runs


def interpret(
    form: Any,
    programs: int,
    arguments: tuple[Any, ...],
    types: list[Any],
    constants: dict[str, Any],
) -> None:
    typed = [_as_declared(value, kind) for value, kind in zip(arguments, types, strict=True)]
    with _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, on lanes that are then masked
        form[(programs,)](*typed, **constants)


def _as_declared(value: Any, kind: Any) -> Any:
    """The interpreter ignores annotations: it would make sizes int32 and floats doubles."""
    if not isinstance(kind, tl.dtype):
        return value
    return tl.tensor(TensorHandle(np.array([value], _SCALARS[kind.name]), kind), kind)
