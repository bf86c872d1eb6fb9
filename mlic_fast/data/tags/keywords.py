"""What a sidecar says of a picture, and which of it `predict` wrote."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlic_fast.data.hierarchy import Steps
from mlic_fast.data.names import name_key


class Record(NamedTuple):
    """The tags that were ``added`` to a sidecar, and whether it was ``labelled`` before that.

    A tag stays on the record when the user deletes it, so that it is never added again.
    """

    added: Sequence[str]
    labelled: bool


class Keywords(NamedTuple):
    """A picture's labels. The ``unsure`` ones are predictions that the user has let stand."""

    paths: Sequence[Steps]
    unsure: Sequence[str] = ()


def users_own(paths: Sequence[Steps], standing: Sequence[str], record: Record) -> Keywords | None:
    """The labels of a sidecar that has these ``paths`` beside the ``standing`` predictions.

    Whoever labels a picture after it was tagged may have left a tag out because it was there.
    """
    if record.labelled:
        return Keywords(paths)
    return Keywords(paths, standing) if paths else None


def others(tags: Iterable[str], known: Iterable[str]) -> list[str]:
    """The tags that are not among the ``known`` ones in any spelling."""
    keys = set(map(name_key, known))
    return [tag for tag in tags if name_key(tag) not in keys]
