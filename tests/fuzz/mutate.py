"""Changes that keep a file's syntax, which changing single bytes seldom does."""

import json
import re

VALUES = [
    *[None, True, False, 0, 1, -1, 2, 3, 7, 0.5, 255, 10**5, 10**9, 2**63, 10**400, 1e39, 1e-50],
    *[float("nan"), float("inf"), "", " ", "a", "\0", "\ud800", "\u200b", "max", "paper", "linear"],
    *["ml_gcn", "test_vit", "test_resnet.x", [], {}, [[]], [0], [10**5] * 3, ["a"], {"a": 1}],
]
WORDS = [
    *[b"", b"0", b"1", b"-1", b"2", b"1e39", b"1e308", b"nan", b"inf", b"65536", b"999999999"],
    *[b"9" * 20, b"9" * 4400, b"\\ud800", b"\\x", b"\\N{", b"\0", b"\r", b"\n", b'"', b"'", b"()"],
    *[b"[", b"[" * 2000, b"set()", b"image", b"labels", b"split", b"score", b"total", b"a.jpg"],
    *[text.encode() for text in ("\u200b", "\ufeff", "\x85", "²", "٣", "¨", "猫", "，", "İ")],
]


def change_word(content, random):
    """Replace a word or a number, by another of the file's or by an awkward one."""
    in_xml = content.startswith(b"<")  # there, only attributes and text, as tags must pair up
    words = list(re.finditer(rb'(?<=[ ">/])\w+(?=["<=./])' if in_xml else rb"\w+", content))
    if not words:
        return content
    word = random.choice(words)
    new = random.choice(WORDS) if random.random() < 0.8 else random.choice(words)[0]
    return content[: word.start()] + new + content[word.end() :]


def change_value(content, random):
    """Replace or drop one value of a JSON document. None if it is no JSON."""
    try:
        document = [json.loads(content)]
    except (ValueError, RecursionError):
        return None
    places = [(document, 0)]
    for parent, key in places:
        if isinstance(value := parent[key], dict | list):
            keys = value if isinstance(value, dict) else range(min(len(value), 2))
            places += [(value, key) for key in keys]
    parent, key = random.choice(places)
    if parent is not document and random.random() < 0.15:
        del parent[key]
    else:
        parent[key] = random.choice(VALUES)
    return json.dumps(document[0]).encode() + b"\n"
