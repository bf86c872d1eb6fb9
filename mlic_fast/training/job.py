"""How a run is carried out. None of it changes the result."""

from dataclasses import dataclass

from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.inference.store import Store


@dataclass(frozen=True)
class Job:
    """``train`` describes the others.

    Attributes:
        remark: As ``note``, for a line about the data that the run's summary keeps too.
    """

    processes: Processes = ALONE
    track: Track = untracked
    note: Note = unnoted
    remark: Note = unnoted
    feature_cache: Store | None = None
    skip_broken: bool = False
    workers: int | None = None
    compile: bool = False
    cuda_graphs: bool = False
