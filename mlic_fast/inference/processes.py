"""The processes that share one command under ``torchrun``, or the one that runs it alone."""

import atexit
import functools
import itertools
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mlic_fast._progress import Stopped
from mlic_fast.inference.devices import default_device, own_card

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    """This process among ``count``. Every method but ``share`` waits for all of them."""

    rank: int = 0
    count: int = 1
    group: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def share(self, total: int) -> range:
        """This process's indices. Each below ``total`` is in one share; a share may be empty."""
        return range(self.rank, total, self.count)

    def gather(self, value: T) -> list[T]:
        """Every process's ``value``, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block whose fault, in any process, is raised in all: none is left waiting.

        The block itself must not wait for the other processes.
        """
        try:
            yield
        except (ValueError, TypeError, OSError, Stopped) as fault:
            self.gather((fault, socket.gethostname()))
            raise
        for rank, failed in enumerate(self.gather(None)):
            if failed is not None:
                other, machine = failed
                other.add_note(f"This happened in process {rank}, on the machine {machine}.")
                raise other

    def check_same(self, what: str, value: object) -> None:
        """Refuse a ``value`` that differs between the processes. ``what`` names it for the user."""
        values = self.gather(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise ValueError(
                    f"processes 0 and {rank} do not see the same {what}: "
                    "every machine needs the same command and a whole copy of the data"
                )

    def on_main(self, function: Callable[[], T]) -> T:
        """Call ``function`` in the main process, and return its result in all."""
        box: list[Any] = [None]
        with self.together():
            if self.is_main:
                box[0] = function()
        if self.count > 1:
            dist.broadcast_object_list(box, 0, self.group)
        return box[0]

    def merged(self, items: Iterable[T]) -> Iterator[T]:
        """Yield, in every process, the ``items`` of all. Their numbers may differ."""
        iterator = iter(items)
        while True:
            with self.together():
                own = next(iterator, None)
            found = [item for item in self.gather(own) if item is not None]
            if not found:
                return
            yield from found

    def in_order(self, items: Iterable[T], at_once: int) -> Iterator[T]:
        """From an item for each index of its ``share``, yield in every process those of all.

        They come in the order of their indices. A process sends ``at_once`` of them at a time.
        """
        iterator = iter(items)
        if self.count == 1:
            yield from iterator
            return
        while True:
            with self.together():
                own = list(itertools.islice(iterator, at_once))
            parts = self.gather(own)
            if not any(parts):
                return
            for place in range(at_once):
                yield from (part[place] for part in parts if place < len(part))


ALONE = Processes()


@functools.cache
def join() -> Processes:
    """Meet the processes that ``torchrun`` or ``accelerate launch`` started with this one."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "LOCAL_RANK" not in os.environ:
        return ALONE
    if (device := default_device()).type != "cpu":
        torch.accelerator.set_device_index(own_card(device))
    try:
        if not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_leave)
        # Messages go by way of the CPU, so that none waits for a GPU's queue.
        group = dist.new_group(backend="gloo")
    except RuntimeError as error:
        raise ConnectionError(
            f"cannot connect to the other processes ({error}). On several machines, set "
            "GLOO_SOCKET_IFNAME on each to the network interface that leads to the others"
        ) from error
    return Processes(dist.get_rank(), dist.get_world_size(), group)


def _leave() -> None:
    if dist.is_initialized():  # the user's program may have left already
        dist.destroy_process_group()


def is_lost_contact(error: BaseException) -> bool:
    """Whether torch raised ``error`` because another process has ended or cannot be reached."""
    # Gloo's errors have no type of their own, but each names the source file that raised it.
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)
