"""The text of ``photo.txt``: tags between commas, or on lines of their own."""

from collections.abc import Sequence

from mlic_fast.data.names import name_key
from mlic_fast.data.readers.table.text import fields

_SIGNS = ",，、"


def tags(text: str) -> list[str]:
    if "\0" in text:
        raise UnicodeError("NUL characters")
    found = []
    for line in text.splitlines():
        comma = next((sign for sign in _SIGNS if sign in line), ",")
        found += fields(line, comma) if '"' in line else line.split(comma)
    return [tag.strip() for tag in found if name_key(tag)]


def with_tags(text: str, new: Sequence[str]) -> str:
    """``text`` as it is, with these tags after its last."""
    body = text.rstrip()
    if not new:
        return text
    if any(set(tag) & set(_SIGNS[1:]) for tag in new):
        new = [*new, ""]  # a plain comma on the line shows that the others are parts of names
    added = ", ".join(quoted(tag) if set(tag) & set(',"') else tag for tag in new).rstrip()
    last = body.rpartition("\n")[2]
    if not name_key(body):
        return f"{body}{added}\n"
    own_line = "," not in last and (set(last) & set(_SIGNS) or "\n" in body)
    joint = ("\r\n" if "\r\n" in text else "\n") if own_line else " " if last[-1] == "," else ", "
    return body + joint + added + text[len(body) :]


def quoted(tag: str) -> str:
    return '"{}"'.format(tag.replace('"', '""'))
