"""Ctrl-C and SIGTERM, put off until training is at a point where it can be saved."""

import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

from mlic_fast._progress import Stopped, Track


class StopSignals:
    """In this context, both signals raise ``Stopped``.

    While ``deferred``, they do so only between the items of ``track``. A second Ctrl-C never waits.
    """

    def __init__(self, track: Track) -> None:
        self.deferred = False
        self._track = track
        self._received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def track(self, items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
        for item in self._track(items, description, total):
            if self._received is not None:
                raise Stopped(self._received)
            yield item

    def _receive(self, number: int, frame: object) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        if not self.deferred:
            raise Stopped(number)
