"""Telling the user, early in a long run, how long all of it will take."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mlic_fast._progress import Note, Track

AFTER = 25.0
"""The seconds after which a run that is still going gets its estimate."""

_TIMED = 0.1  # of those, for which a stage must have run before its rate is believed
_WORTH_SAYING = 0.8  # of those, that must be left


class Stage(NamedTuple):
    """A part of a run, whose progress bars begin with ``title``.

    Attributes:
        seconds: Tries a little of its work, and tells from that how long all of it takes.
        items: Of all its bars together, if it has several.
    """

    title: str
    seconds: Callable[[], float]
    items: int | None = None


class Forecast:
    """Its ``track`` times the stage under way. The later ones are tried only in a long run."""

    def __init__(self, track: Track, note: Note) -> None:
        self._track, self._note, self._started = track, note, time.monotonic()
        self._stages: Sequence[Stage] = ()
        self._done, self._took, self._told = Counter[str](), defaultdict[str, float](float), False

    def expect(self, stages: Sequence[Stage]) -> None:
        """These are to come, in this order."""
        self._stages, self._told = stages, False

    def track(self, items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
        titles = [stage.title for stage in self._stages]
        title = next(filter(description.startswith, titles), description)
        last = time.monotonic()
        for item in self._track(items, description, total):
            yield item
            self._done[title] += 1
            if self._done[title] > 1:  # the first item also pays for the start
                self._took[title] += time.monotonic() - last
            is_due = time.monotonic() - self._started >= AFTER and not self._told
            if is_due and self._took[title] > _TIMED * AFTER and (title in titles or not titles):
                self._told = True
                with suppress(ValueError, RuntimeError):  # the real work will name such a fault
                    self._tell(title, total)
            last = time.monotonic()

    def _tell(self, title: str, total: int) -> None:
        titles, done = [stage.title for stage in self._stages], self._done[title]
        own, *later = self._stages[titles.index(title) :] if titles else [Stage(title, float)]
        left = ((own.items or total) - done) * self._took[title] / (done - 1)
        left += sum(stage.seconds() for stage in later)
        if left < _WORTH_SAYING * AFTER:
            self._told = bool(titles)
        elif titles:
            whole = left + time.monotonic() - self._started
            self._note(f"The whole job will take about {spoken(whole)}.")
        else:
            self._note(f"{title} will take about {spoken(left)} more, and training then begins.")


def spoken(seconds: float) -> str:
    """A rough length of time."""
    if seconds < 95:
        return f"{max(10, 10 * round(seconds / 10))} seconds"
    if seconds < 95 * 60:
        return f"{round(seconds / 60)} minutes"
    hours = seconds / 3600
    return f"{round(hours, 1 if hours < 10 else 0):,g} hours"
