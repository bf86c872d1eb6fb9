"""Loading each step's batches ahead of the network, and agreeing among processes to take them."""

import gc
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from mlic_fast import _system
from mlic_fast._progress import Stopped
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.processes import Processes
from mlic_fast.training.batches import Batch, Batches, PixelBatches
from mlic_fast.training.job import Job
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.sampling import Steps

MEET_EVERY = 8
"""Steps between two meetings of the processes on the host."""

SHARED_MEMORY = Path("/dev/shm")
_STEPS_A_WORKER = 3  # in shared memory at once: two that wait, and one that is being passed on


def make_loader(
    batches: Batches, steps: Steps, workers: int, device: torch.device
) -> DataLoader[Any]:
    return DataLoader(
        batches,
        sampler=steps,
        batch_size=None,
        collate_fn=_as_it_is,
        num_workers=workers,
        worker_init_fn=_start_worker,
        multiprocessing_context=_system.worker_context() if workers else None,
        persistent_workers=workers > 0,
        pin_memory=workers > 0 and device.type == "cuda",
    )


def _start_worker(worker: int) -> None:
    gc.freeze()  # a forked process must not free the CUDA objects that it inherited
    _system.shield_worker()


def _as_it_is(step: Any) -> Any:
    return step


def fitting_workers(batches: Batches, recipe: Recipe, job: Job) -> int:
    """How many processes load the batches. Features need none."""
    if recipe.freeze_backbone or job.workers is not None:
        return job.workers or 0
    numbers = recipe.batch_size * recipe.accumulate * 3 * (recipe.image_size or 1) ** 2
    wanted = hardware.default_workers(devices.default_device())
    fitting = workers_that_fit(wanted, numbers * (1 if isinstance(batches, PixelBatches) else 4))
    if fitting < wanted:
        job.note(
            f"/dev/shm has room for {fitting} of the {wanted} processes that could load images. "
            "In Docker, --shm-size gives it more."
        )
    return fitting


def workers_that_fit(workers: int, step_bytes: int) -> int:
    """At most ``workers``, and no more than shared memory can serve. Docker gives it 64 MB."""
    if not SHARED_MEMORY.is_dir():
        return workers
    return min(workers, shutil.disk_usage(SHARED_MEMORY).free // (_STEPS_A_WORKER * step_bytes))


def agreed_steps(
    loaded: Iterable[list[Batch] | ValueError], processes: Processes, check: Callable[[], None]
) -> Iterator[tuple[list[Batch], bool]]:
    """Each step's batches, and whether the processes meet after that step.

    A process cannot leave a step that the others have begun. So each loads all the steps up to the
    next meeting beforehand, and an unreadable image or a signal is raised at a meeting, in all of
    them. So is whatever ``check`` raises. A process that is alone meets after every step.
    """
    span, source = MEET_EVERY if processes.count > 1 else 1, iter(loaded)
    ready: deque[list[Batch]] = deque()
    faults: list[BaseException] = []

    def load() -> None:
        try:
            if isinstance(step := None if faults else next(source, None), ValueError):
                faults.append(step)
            elif step is not None:
                ready.append(step)
        except (TypeError, OSError, Stopped) as fault:
            faults.append(fault)

    for _ in range(span):
        load()
    while True:
        with processes.together():
            check()
            if faults:
                raise faults[0]
        if not ready:
            return
        for left in reversed(range(len(ready))):
            yield ready.popleft(), left == 0
            load()
