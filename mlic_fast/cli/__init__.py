"""The ``mlic-fast`` command.

A command is a function in a file of its own, listed in ``COMMANDS``. It imports the library
inside its body, so that ``--help`` stays quick, and raises where the user made a mistake.
"""

import atexit
import functools
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

import typer

from mlic_fast.cli import console

COMMANDS: list[str] = [
    "inspect",
    "train",
    "evaluate",
    "predict",
    "report",
    "similar",
    "compare",
    "quantize",
    "export",
    "demo",
    "info",
]
"""Each name is a module of this package, and the function in it. ``--help`` keeps this order."""

_LOST_CONTACT = (
    "lost contact with another process: it has ended, or its machine cannot be reached. Start "
    "the command again on every machine; train goes on from its last checkpoint with --resume."
)


def _with_torch(command: Callable[..., None]) -> Callable[..., None]:
    """Import torch with the garbage collector off, which saves a quarter of the time.

    What the imports create lives to the end, so the collector need never look through it.
    """

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        if "torch" not in sys.modules:
            gc.disable()
            import_module("torch")
            gc.freeze()
            gc.enable()
            atexit.register(gc.freeze)
        command(**arguments)

    return run


app = typer.Typer(
    help="Train, evaluate and ship multi-label image classifiers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in COMMANDS:
    app.command()(_with_torch(getattr(import_module(f"{__name__}.{_name}"), _name)))


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit. A user's mistake exits 2 with one message."""
    try:
        app(arguments, prog_name="mlic-fast")
    except (ValueError, TypeError, OSError) as error:
        _fail(error, "\n".join([str(error), *getattr(error, "__notes__", [])]))
    except RuntimeError as error:
        from mlic_fast.inference.processes import is_lost_contact

        if not is_lost_contact(error):
            raise
        _fail(error, _LOST_CONTACT)
    sys.exit(0)


def _fail(error: Exception, message: str) -> NoReturn:
    if os.environ.get("MLIC_FAST_DEBUG"):
        raise error
    # Under torchrun, one process on each machine says why it ends: the first machine may be gone.
    if os.environ.get("LOCAL_RANK") == "0":
        console.err.quiet = False
    console.error(message)
    sys.exit(2)
