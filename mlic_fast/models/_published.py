"""timm networks on the Hugging Face Hub or in a folder, described so that they rebuild offline."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mlic_fast._json import plain

PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")

# The fields of timm's pretrained_cfg that shape the network and its input. Others can name files.
_INPUT_FIELDS = ("input_size", "fixed_input_size", "mean", "std", "interpolation")


@dataclass(frozen=True)
class Published:
    """What the ``config.json`` behind an ``hf-hub:`` or ``local-dir:`` name says."""

    name: str
    architecture: str
    arguments: dict[str, Any]
    inputs: dict[str, Any]

    @classmethod
    def fetch(cls, name: str) -> Self:
        """Read the network's ``config.json``, and none of its weights."""
        import timm

        try:
            if not name.startswith("local-dir:"):
                found = timm.models.load_model_config_from_hf(name.partition(":")[2])
                inputs, architecture, arguments = found
            else:
                file = json.loads(Path(name.partition(":")[2], "config.json").read_bytes())
                inputs, architecture = file.get("pretrained_cfg", file), file["architecture"]
                arguments = file.get("model_args")
        except KeyError as error:
            raise ValueError(
                f"backbone {name!r} is not a timm network: its config.json has no {error}. A model "
                "of transformers can be given in Python, as the module itself"
            ) from None
        except Exception as error:  # a failed download raises the HTTP client's own exceptions
            raise ValueError(f"cannot load backbone {name!r}: {error}") from error
        fields = {"architecture": architecture, "arguments": arguments or {}, "inputs": inputs}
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
        return cls(name, architecture, plain(arguments), plain(inputs))

    @property
    def config(self) -> dict[str, Any]:
        """The description as JSON values."""
        return plain(
            {"architecture": self.architecture, "arguments": self.arguments, "inputs": self.inputs}
        )
