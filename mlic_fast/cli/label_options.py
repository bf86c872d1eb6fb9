"""The flags that say how to read a label file, for every command that reads one."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from typer import Option

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet

_HELP = {
    "images": "The images' folder, if it is not near the label file.",
    "image_column": "The header of a table's image names.",
    "label_column": "The header of its labels; several as a,b or first..last.",
    "delimiter": "What separates the labels within a cell; also space or none.",
    "encoding": "The encoding of text files (default UTF-8).",
    "blank": "An empty cell of a 0/1 column: negative, positive or unknown.",
    "minus_one": "A cell of -1: negative, positive or unknown.",
    "names": "A file with the name of each label, for labels that are ids or numbers.",
}
_FLAGS = [
    inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[str | None, Option(help=text)],
    )
    for name, text in _HELP.items()
]


class LabelReader(Protocol):
    """``read_labels``, with the user's flags filled in."""

    def __call__(
        self, path: Path, *, split: str | None = None, locate: bool = True
    ) -> "LabelSet": ...


def with_label_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags, in place of its parameter ``read: LabelReader``."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from mlic_fast.data import read_labels

        flags = {name: value for name in _HELP if (value := arguments.pop(name)) is not None}
        command(**arguments, read=functools.partial(read_labels, **flags))

    own = inspect.signature(command).parameters
    parameters = [own[name] for name in own if name != "read"] + _FLAGS
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
