"""Splits a cell into its labels, by a delimiter that is already chosen."""

import ast
import json
import re
from collections.abc import Callable

from mlic_fast.data.readers.table.columns import BadCell
from mlic_fast.data.readers.table.text import fields

# In order: the first that occurs separates, and the later ones may then be part of a name.
SIGNS = {"bar": "|｜", "semicolon": ";；", "comma": ",，、", "newline": "\n", "tab": "\t"}
CHOICES = re.compile(r"""\{\s*["']choices["']\s*:\s*(\[.*\])\s*\}$""", re.S)  # Label Studio's

_NAMED = SIGNS | {"space": " ", "\\t": "\t", "\\n": "\n", "none": ""}
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_ITEM = re.compile(r""" '((?:[^'\\]|\\.)*)' | "((?:[^"\\]|\\.)*)" | ([^,;|\s][^,;|]*) """, re.X)
_NESTED = re.compile(r"""[\[({]\s*([\[{] | \(['"]) | \{\s*('[^']*'|"[^"]*"|\w+)\s*:""", re.X)
_NUMPY_WRAPPER = re.compile(r"np\.\w+\(('[^']*'|\"[^\"]*\"|\d+)\)")


def splitter(delimiter: str | None) -> Callable[[str], list[str]]:
    word = (delimiter or "none").lower()
    if word in ("brackets", "choices"):
        return _list_items if word == "brackets" else _choices
    if word == "none":
        return lambda text: [text]
    first, *others = list(_NAMED[word]) if word in _NAMED else [delimiter or ""]

    def parts(text: str) -> list[str]:
        for other in others:
            text = text.replace(other, first)
        if '"' in text and first != "\n":  # "Cucumber, gourd", tomato
            return fields(" ".join(text.splitlines()), first)
        return text.split(None if first == " " else first)

    return parts


def is_bracketed(text: str) -> bool:
    """Whether it is a list, set or tuple; a name such as "(other)" is none."""
    return text[-1] == _BRACKETS.get(text[0]) and not (text[0] == "(" and text[1].isalpha())


def _choices(text: str) -> list[str]:
    """Label Studio writes one choice as plain text, and several as JSON."""
    found = CHOICES.match(text)
    try:
        return _list_items(found[1] if found else text) if text[0] in "[{" else [text]
    except BadCell as error:
        raise BadCell(text, error.args[1]) from None


def _list_items(text: str) -> list[str]:
    """The items of a list as Python, NumPy or JSON prints it, or as people type it."""
    if text[1:2] in ("'", '"') and "\\" not in text:  # the usual case needs no regular expression
        pieces = text.split(text[1])
        if pieces[0] + pieces[-1] == "[]" and {", ", ","}.issuperset(pieces[2:-1:2]):
            return pieces[1::2]
    if text[0] in "[{" and not is_bracketed(text):
        raise BadCell(text, "opens a list and does not close it; in CSV, a list needs quotes")
    if _NESTED.match(text):
        raise BadCell(text, "is not a plain list of label names")
    inner = text[1:-1].strip() if is_bracketed(text) else "" if text == "set()" else text
    if "".join(inner.split()).isdecimal():
        return inner.split()
    items = _ITEM.finditer(_NUMPY_WRAPPER.sub(r"\1", inner))
    if "\\" not in inner:
        return [item[1] or item[2] or item[3] or "" for item in items]
    try:
        return [item[3] or (json.loads if item[2] else ast.literal_eval)(item[0]) for item in items]
    except (ValueError, SyntaxError):
        raise BadCell(text, "has a backslash that is no valid escape") from None
