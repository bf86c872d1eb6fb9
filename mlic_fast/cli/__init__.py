"""The ``mlic-fast`` command.

A command is a function in a file of its own, listed in ``COMMANDS``. It imports the library
inside its body, so that ``--help`` stays quick, and raises where the user made a mistake.
A parameter whose type is a dataclass stands for a group of flags, one for each of its fields.
"""

import atexit
import gc
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib import import_module
from inspect import Parameter, Signature, signature
from typing import Any, NoReturn

import typer

from mlic_fast.cli import console
from mlic_fast.cli.options import Device

COMMANDS: list[str] = [
    "from_names",
    "inspect",
    "train",
    "evaluate",
    "predict",
    "review",
    "report",
    "audit",
    "thresholds",
    "calibrate",
    "suggest",
    "similar",
    "compare",
    "quantize",
    "export",
    "serve",
    "demo",
    "info",
]
"""Each name is a module of this package, and the function in it. ``--help`` keeps this order."""

_ON_THE_CPU = ("inspect", "from_names", "quantize", "export")

_LOST_CONTACT = (
    "lost contact with another process: it has ended, or its machine cannot be reached. Start "
    "the command again on every machine; train goes on from its last checkpoint with --resume."
)
_NO_MEMORY = (
    "out of memory. A lower --batch-size or --image-size needs less. Whatever was saved is intact, "
    "and train goes on from its last checkpoint with --resume."
)
# How torch, its loader's workers, cuBLAS, NumPy and ONNX Runtime say it.
_ALLOCATION_FAILED = re.compile(
    "(can't|cannot|failed to|unable to) allocate|out of (shared )?memory|bad_alloc|_ALLOC_FAILED"
    "|killed by signal: (killed|bus error)",
    re.IGNORECASE,
)


def _import_torch() -> None:
    """With the garbage collector off, this takes a quarter less time.

    What the imports create lives to the end, so the collector need never look through it.
    """
    if "torch" not in sys.modules:
        gc.disable()
        import_module("torch")
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


def _flags(function: Any) -> Iterator[Parameter]:
    for each in signature(function).parameters.values():
        is_group = is_dataclass(each.annotation)
        yield from _flags(each.annotation) if is_group else [each.replace(kind=each.KEYWORD_ONLY)]


def _called(function: Any, flags: dict[str, Any]) -> Any:
    arguments = {
        name: _called(each.annotation, flags) if is_dataclass(each.annotation) else flags[name]
        for name, each in signature(function).parameters.items()
    }
    return function(**arguments)


@contextmanager
def _computing_on(device: str | None, *, cpu_alone: bool) -> Iterator[None]:
    """``--device`` takes the place of its variable for one command."""
    from mlic_fast.inference import devices

    before = os.environ.get(devices.VARIABLE, "")
    os.environ[devices.VARIABLE] = device or before
    try:
        devices.follow_quota()
        named = devices.named_device()
        if cpu_alone and device and named and named.type != "cpu":
            console.note("This command works on the CPU, whatever --device says.")
        if named is None and not cpu_alone:
            with warnings.catch_warnings(action="ignore"):
                if reason := devices.automatic().reason:
                    console.note(reason)
        yield
    finally:
        os.environ[devices.VARIABLE] = before


def _wrapped(command: Callable[..., None]) -> Callable[..., None]:
    def run(device: str | None = None, **arguments: Any) -> None:
        _import_torch()
        from mlic_fast import _system

        _system.print_in_utf8()
        try:
            with _computing_on(device, cpu_alone=command.__name__ in _ON_THE_CPU):
                _called(command, arguments)
            sys.stdout.flush()
        except OSError as error:
            for stream in (sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except OSError:  # it would fail again when Python flushes it at exit
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if isinstance(error, BrokenPipeError):  # as after "| head", which has all it wants
                raise typer.Exit(_system.BROKEN_PIPE) from None
            raise

    flags = list(_flags(command))
    if command.__name__ != "inspect":
        flags.append(Parameter("device", Parameter.KEYWORD_ONLY, default=None, annotation=Device))
    run.__doc__, run.__annotations__ = command.__doc__, {}
    run.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    return run


app = typer.Typer(
    help="Train, evaluate and ship multi-label image classifiers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in COMMANDS:
    _command = getattr(import_module(f"{__name__}.{_name}"), _name)
    app.command(_name.replace("_", "-"))(_wrapped(_command))


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit. A user's mistake exits 2 with one message."""
    try:
        with _unwinding_at_sigterm():
            app(arguments, prog_name="mlic-fast")
    except MemoryError as error:
        _fail(error, _NO_MEMORY)
    except (ValueError, TypeError, OSError) as error:
        _fail(error, "\n".join([str(error), *getattr(error, "__notes__", [])]))
    except RuntimeError as error:
        from mlic_fast.inference.processes import is_lost_contact

        if _ALLOCATION_FAILED.search(str(error)):
            _fail(error, _NO_MEMORY)
        if "No space left on device" in str(error):
            _fail(error, f"{error}".strip().splitlines()[-1])
        if not is_lost_contact(error):
            raise
        _fail(error, _LOST_CONTACT)
    sys.exit(0)


@contextmanager
def _unwinding_at_sigterm() -> Iterator[None]:
    """By default that signal ends the process at once, and leaves what it was writing."""
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _fail(error: Exception, message: str) -> NoReturn:
    if os.environ.get("MLIC_FAST_DEBUG"):
        raise error
    # Under torchrun, one process on each machine says why it ends: the first machine may be gone.
    if os.environ.get("LOCAL_RANK") == "0":
        console.err.quiet = False
    console.error(message)
    sys.exit(2)
