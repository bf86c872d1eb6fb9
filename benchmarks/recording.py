"""Files of results with a row on each line, which a benchmark fills as it goes."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def record(path: Path, rows: Iterable[Row]) -> None:
    """Print each row, and add it to the file as soon as it comes."""
    for row in rows:
        print(line := json.dumps(row), flush=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")


def in_parallel(measure: Callable[..., Row], cases: Iterable[Any], jobs: int) -> Iterator[Row]:
    """``measure(*case)`` of each, on one thread each. A failure cancels those that still wait."""
    pool = ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, (1,))
    try:
        for run in as_completed([pool.submit(measure, *case) for case in cases]):
            yield run.result()
    finally:
        pool.shutdown(cancel_futures=True)
