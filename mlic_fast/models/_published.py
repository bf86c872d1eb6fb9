"""Networks on the Hugging Face Hub or in a folder, described so that they rebuild offline."""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mlic_fast._json import plain
from mlic_fast.models import _siglip

PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")

# The fields of timm's pretrained_cfg that shape the network and its input. Others can name files.
_INPUT_FIELDS = ("input_size", "fixed_input_size", "mean", "std", "interpolation")


@dataclass(frozen=True)
class Published:
    """What the ``config.json`` behind an ``hf-hub:`` or ``local-dir:`` name says, in timm's terms.

    Attributes:
        windows: Whether it is a SigLIP of ``transformers``, which gives a `window_map`.
    """

    name: str
    architecture: str
    arguments: dict[str, Any]
    inputs: dict[str, Any]
    windows: bool = False

    @classmethod
    def fetch(cls, name: str) -> Self:
        """Read the network's ``config.json``, and none of its weights."""
        import timm

        location = name.partition(":")[2]
        with loading(name):
            try:
                if not name.startswith("local-dir:"):
                    inputs, architecture, arguments = timm.models.load_model_config_from_hf(
                        location
                    )
                else:
                    file = json.loads(Path(location, "config.json").read_bytes())
                    inputs, architecture = file.get("pretrained_cfg", file), file["architecture"]
                    arguments = file.get("model_args")
            except KeyError as error:
                if (fields := _siglip.description(location)) is None:
                    raise ValueError(
                        f"it is not a timm network, as its config.json has no {error}, and not a "
                        "SigLIP. Another model of transformers can be given in Python, as the "
                        "module itself"
                    ) from None
            else:
                fields = {"architecture": architecture, "arguments": arguments or {}}
                fields["inputs"] = inputs
        return cls.from_config(name, fields)

    @classmethod
    def from_config(cls, name: str, config: Mapping[str, Any]) -> Self:
        """The inverse of `config`. It refuses whatever could make timm open a file or download."""
        import timm

        architecture, arguments = config["architecture"], dict(config["arguments"])
        if not isinstance(architecture, str) or not timm.is_model(architecture):
            raise ValueError(
                f"backbone {name!r} is a {architecture!r}, which timm {timm.__version__} lacks"
            )
        if reserved := sorted(arguments.keys() & inspect.signature(timm.create_model).parameters):
            raise ValueError(f"the description of backbone {name!r} may not set {reserved[0]}")
        inputs = {key: config["inputs"][key] for key in _INPUT_FIELDS if key in config["inputs"]}
        return cls(name, architecture, plain(arguments), plain(inputs), "windows" in config)

    @property
    def location(self) -> str:
        """Its name on the Hub, or its folder."""
        return self.name.partition(":")[2]

    @property
    def config(self) -> dict[str, Any]:
        """The description as JSON values."""
        fields = {key: getattr(self, key) for key in ("architecture", "arguments", "inputs")}
        return plain(fields | ({"windows": True} if self.windows else {}))


@contextmanager
def loading(name: str, hint: str = "") -> Iterator[None]:
    """Give any failure to fetch or read a backbone as one message."""
    try:
        yield
    except Exception as error:  # a failed download raises the HTTP client's own exceptions
        causes = {type(error).__name__, type(error.__cause__).__name__}
        why = str(error).strip()
        if "LocalEntryNotFoundError" in causes:
            why = (
                "it has not been downloaded, and the Hugging Face Hub cannot be reached. Connect "
                "once, or copy its files into a folder and give --backbone local-dir:FOLDER"
            )
        raise ValueError(f"cannot load backbone {name!r}{hint}: {why}") from error
