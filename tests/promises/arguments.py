"""The meaning of each argument: from a docstring's "Args", or else from arguments.toml."""

import inspect
import re
import tomllib
from pathlib import Path

WRITTEN = tomllib.loads(Path(__file__).with_name("arguments.toml").read_text("utf-8"))
SHARED = WRITTEN.pop("shared")


def plain(text):
    return re.sub(r":\w+:(?=`)", "", " ".join(text.split())).replace("``", "`")


def explained(name, value):
    """By argument, for the public ``name``."""
    found = {}
    for key, table in WRITTEN.items():
        found |= table if name.endswith(f".{key}") else {}
    for names, meaning in entries(value, "Args|Attributes").items():
        found |= {each.strip("* "): meaning for each in names.split(",")}
    return found


def entries(value, title):
    """The lines "names: meaning" under this title of a docstring."""
    blocks = re.findall(rf"^(?:{title}):\n((?: .*\n?)+)", inspect.getdoc(value) or "", re.MULTILINE)
    lines = re.findall(r"^ {4}(\S[^:]*): (.*(?:\n {5}.*)*)", "".join(blocks), re.MULTILINE)
    return {names: plain(meaning) for names, meaning in lines}
