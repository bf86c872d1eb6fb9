"""What a header or a cell says, on its own."""

import re
from enum import IntEnum

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.labelset import NEGATIVE, POSITIVE, UNSURE
from mlic_fast.data.names import name_key

DECLARED_HEADER = "labels (separated by |)"
REVIEWED_HEADER = "reviewed (separated by |)"
SPLIT_HEADERS = ("split", "subset", "set", "partition", "data split", "dataset", "usage", "phase")
# A space of no width. A written table puts it before a name that would be taken for something else.
AS_TEXT = "\u200b"
NOT_LABELS = {"is valid", "fold", "kfold", "annotator"}
PLURALS = {"labels", "tags", "classes", "genres", "targets"}
MEASURES = {"id", "age", "index", "year", "grade", "level", "rating", "version"}
MAYBE_CONFIDENCE = {"score", "probability", "prob", "value", "present", "presence"}

_PICTURE = {"image", "img", "photo", "picture", "pic", "file", "path", "图片", "图像", "文件名"}
_NAMING = {"id", "name", "index", "no", "number", "url", "full", "relative"}
_GLUED = re.compile(r"(image|img|photo|file)(name|path|id|file)")
_KEYWORD = re.compile(r"(label|tag|genre|target)s?|class(es)?|标签")
_GROUP_HEADERS = [  # the first that a table has is its group
    re.compile(r"patient(u?id|identifier|number|num|no|nr|code|name)|idpatient"),
    re.compile(r"subject(u?id|identifier|number)|idsubject"),
    re.compile(r"group(u?id|identifier)|idgroup"),
]
_BOOKKEEPING = {"count", "num", "number", "n", "source", "date", "by", "url", "confidence", "score"}


class Flag(IntEnum):
    """What a cell of a 0/1 column holds."""

    BLANK = 0
    ZERO = 1
    ONE = 2
    MINUS_ONE = 3
    UNKNOWN = 4
    OTHER = 5


_FLAG_NUMBERS = {0.0: Flag.ZERO, 1.0: Flag.ONE, -1.0: Flag.MINUS_ONE, UNKNOWN: Flag.UNKNOWN}
_FLAG_WORDS = {  # spreadsheets translate TRUE and FALSE
    **dict.fromkeys(("true", "yes", "y", "wahr", "vrai", "verdadero", "vero", "是"), Flag.ONE),
    **dict.fromkeys(("false", "no", "n", "falsch", "faux", "falso", "否"), Flag.ZERO),
    **dict.fromkeys(("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"), Flag.BLANK),
}
TICKS = {"x", "✓", "✔", "√"}


def number(text: str) -> float | None:
    """A cell's value, written with a decimal point or a decimal comma."""
    try:
        return float(name_key(text).replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


def flag(text: str) -> Flag:
    if (word := _FLAG_WORDS.get(name_key(text))) is not None:
        return word
    value = number(text)
    return Flag.OTHER if value is None else _FLAG_NUMBERS.get(value, Flag.OTHER)


def is_blank(text: str) -> bool:
    """Whether a cell is empty, or is how a program writes that."""
    return _FLAG_WORDS.get(text.lower()) == Flag.BLANK


def confidence_mark(text: str) -> int:
    """0 for a text that is no confidence."""
    if (kind := flag(text)) != Flag.OTHER:
        return {Flag.ONE: POSITIVE, Flag.ZERO: NEGATIVE}.get(kind, UNSURE)
    value = number(text.removesuffix("%"))
    if value is None or not 0 <= (value := value / 100 if text.endswith("%") else value) <= 1:
        return 0
    return POSITIVE if value >= 0.5 else NEGATIVE


def words(header: str) -> list[str]:
    """``ImageID``, ``image_id`` and ``Image Id`` all give image and id. A mere name gives none."""
    if header.startswith(AS_TEXT):
        return []
    return re.findall(r"[^\W\d_]+|\d+", name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)))


def is_comment(first_cell: str) -> bool:
    """A space must follow the signs, as ``#1.jpg`` is a file's name."""
    return bool(re.match("#+ ", first_cell))


def image_rank(header: str) -> int:
    """2 for a header such as ``file_name``, 1 for a mere ``id`` or ``name``, else 0."""
    parts = {"file" if _GLUED.fullmatch(w) else w.removesuffix("s") for w in words(header)}
    if not parts or not parts <= _PICTURE | _NAMING:
        return 0
    return 2 if parts & _PICTURE else int(bool(parts & {"id", "name"}))


def label_rank(header: str) -> int:
    """3 for ``labels``, 2 for ``Finding Labels``, 1 for ``hashtags``, else 0."""
    parts = words(header)
    if is_bookkeeping(header) or not any(map(_KEYWORD.search, parts)):
        return int(parts == ["choice"])  # Label Studio's
    return 1 if not any(map(_KEYWORD.fullmatch, parts)) else 2 if len(parts) > 1 else 3


def group_rank(header: str) -> int:
    """3 for ``Patient ID``, 2 for ``subject_id``, 1 for ``GroupID``, else 0."""
    glued = "".join(words(header))
    return next((3 - at for at, form in enumerate(_GROUP_HEADERS) if form.fullmatch(glued)), 0)


def has_meaning(header: str) -> bool:
    """Whether a 0/1 column under this header might be taken for something else than a label."""
    known = {*SPLIT_HEADERS, *NOT_LABELS, *MAYBE_CONFIDENCE, "patient", "conf", "to check"}
    ranks = image_rank(header), label_rank(header), group_rank(header), is_bookkeeping(header)
    return " ".join(words(header)) in known or any(ranks)


def is_bookkeeping(header: str) -> bool:
    """Whether a header, such as ``num_labels``, is about the labels or the row."""
    return "#" in header or not _BOOKKEEPING.isdisjoint(words(header))
