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
    text = inspect.getdoc(value) or ""
    for block in re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", text, re.MULTILINE):
        for names, meaning in re.findall(r"^ {4}(\S[^:]*): (.*(?:\n {5}.*)*)", block, re.MULTILINE):
            found |= {each.strip("* "): plain(meaning) for each in names.split(",")}
    return found
