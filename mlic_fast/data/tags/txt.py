"""The text of ``photo.txt``: tags between commas or other signs, or on lines of their own."""

import re
from collections.abc import Sequence

from mlic_fast.data.names import name_key
from mlic_fast.data.readers.table.text import fields
from mlic_fast.data.tags.keywords import Keywords, Record, others, users_own

_COMMAS, _OTHER_SIGNS = ",，、", ";；|\t"
_QUOTED = re.compile(r'"[^"]*"')
_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
BOX = re.compile(rf"(\d{{1,9}})(?:\.0*)?(?:e\+00)?(?:\s+{_NUMBER}){{4,}}")
"""A line of YOLO's files, which have the same names: a class, and its box or outline."""


def read(text: str, record: Record | None, *, predicted: bool = False) -> Keywords | None:
    """None if the picture is unlabelled. What was ``predicted`` counts only if it is asked for."""
    found = tags(text)
    if record is None or predicted:
        return Keywords([(tag,) for tag in found])
    own = others(found, record.added)
    return users_own([(tag,) for tag in own], others(found, own), record)


def tags(text: str) -> list[str]:
    if "\0" in text:
        raise UnicodeError("NUL characters")
    found = []
    for line in text.splitlines():
        signs = _separators(_QUOTED.sub("x", line))
        if '"' not in line:
            found += re.split("|".join(map(re.escape, signs)), line)
            continue
        for sign in signs[1:]:  # the even pieces lie outside quotes
            pieces = enumerate(line.split('"'))
            line = '"'.join(p if at % 2 else p.replace(sign, signs[0]) for at, p in pieces)
        found += fields(line, signs[0])
    return [tag.strip() for tag in found if name_key(tag)]


def _separators(line: str) -> list[str]:
    """Tag sites have names such as ``;)`` and ``steins;gate``, which stand between commas."""
    comma = next((sign for sign in _COMMAS if sign in line), None)
    present = (sign for sign in _OTHER_SIGNS if sign in line)
    if comma is None:
        return [s for s in present if re.search(rf"[^\W_]\)? *{re.escape(s)}", line)] or [","]
    return [comma, *(f"{s} " for s in present if re.search(rf"\w *{re.escape(s)} ", line))]


def with_tags(text: str, new: Sequence[str]) -> str:
    """``text`` as it is, with these tags after its last."""
    body = text.rstrip()
    if not new:
        return text
    signs = set(f'{_COMMAS}{_OTHER_SIGNS}"')
    added = ", ".join(quoted(tag) if signs & set(tag) else tag for tag in new)
    last = body.rpartition("\n")[2]
    if not name_key(body):
        return f"{body}{added}\n"
    own_line = "," not in last and (signs & set(last) or "\n" in body)
    joint = ("\r\n" if "\r\n" in text else "\n") if own_line else " " if last[-1] == "," else ", "
    return body + joint + added + text[len(body) :]


def quoted(tag: str) -> str:
    return '"{}"'.format(tag.replace('"', '""'))
