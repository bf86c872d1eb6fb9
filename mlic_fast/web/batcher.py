"""One thread runs the model, on all the pictures that have come in meanwhile."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from mlic_fast.inference import Run, Tags

_LARGEST_BATCH = 32


class _Job(NamedTuple):
    picture: bytes
    options: dict[str, Any]
    result: Future[Tags]


class Batcher:
    def __init__(self, run: Run) -> None:
        self._run, self._jobs = run, queue.SimpleQueue[_Job | None]()
        self._thread = threading.Thread(target=self._work, name="model", daemon=True)
        self._thread.start()

    def submit(self, picture: bytes, options: dict[str, Any]) -> Future[Tags]:
        """``options`` are keywords of ``Run.predict``. Bad input gives a ValueError."""
        self._jobs.put(job := _Job(picture, options, Future()))
        return job.result

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            taken = [self._jobs.get()]
            taken += [self._jobs.get() for _ in range(min(self._jobs.qsize(), _LARGEST_BATCH - 1))]
            alike: dict[str, list[_Job]] = {}
            for job in taken:
                if job and job.result.set_running_or_notify_cancel():
                    alike.setdefault(repr(job.options), []).append(job)
            for jobs in alike.values():
                self._answer(jobs)
            if None in taken:
                return

    def _answer(self, jobs: Sequence[_Job]) -> None:
        """Results and faults come in the order of the pictures."""
        waiting = (job.result for job in jobs)
        try:
            for _, tags in self._run.stream(
                [job.picture for job in jobs],
                on_error=lambda error: next(waiting).set_exception(error),
                marked=True,
                **jobs[0].options,
            ):
                next(waiting).set_result(tags)
        except Exception as error:
            for result in waiting:
                result.set_exception(error)
