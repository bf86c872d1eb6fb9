"""The speed of the two commands, each as a whole process."""

import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil

import mlic_fast as mf

CLIENTS = 8


@contextmanager
def running(*arguments: object) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Gives the process and its address, and kills it at the end."""
    command = [sys.executable, "-m", "mlic_fast.cli", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process, next(w for w in process.stdout.readline().split() if "://" in w)
        finally:
            process.kill()


def screens(run: Path, pictures: Sequence[Path], count: int, work: Path) -> dict[str, Any]:
    """A library of ``count`` links to the ``pictures``. An untimed review caches the scores."""
    library, table = work / f"library of {count}", work / "answers.csv"
    if not library.exists():
        for at in range(count):
            (folder := library / f"{at // 1000:03}").mkdir(parents=True, exist_ok=True)
            (folder / f"{at:06}.jpg").symlink_to(pictures[at % len(pictures)])
    command, rounds = (
        ("review", run, library, "--table", table, "--feature-cache", work / "features"),
        [],
    )
    for _ in range(4):
        table.unlink(missing_ok=True)
        started = time.perf_counter()
        with running(*command) as (_, address), closing(_connect(address)) as client:
            api = json.loads(_ask(client, "/start"))["api"]

            def next_screen(api: str = api, client: Any = client) -> dict[str, Any]:
                while not (screen := json.loads(_ask(client, f"{api}/screen")))["cards"]:
                    pass  # too few pictures have been scored
                for card in screen["cards"]:
                    _ask(client, f"{api}/pictures/small/{card['row']}")
                return screen

            screen, first = next_screen(), time.perf_counter() - started
            while json.loads(_ask(client, f"{api}/progress/0"))["scoring"]:
                time.sleep(0.1)
            whole, times = time.perf_counter() - started, []
            for _ in range(10):
                started, rows = time.perf_counter(), [card["row"] for card in screen["cards"]]
                body = {"label": screen["label"], "rows": rows, "answers": screen["cards"]}
                _ask(client, f"{api}/answers", json.dumps(body).encode(), "application/json")
                screen = next_screen()
                times.append(time.perf_counter() - started)
            rounds.append((first, whole, statistics.median(times)))
    medians = (round(statistics.median(each), 3) for each in zip(*rounds[1:], strict=True))
    return {"library": count} | dict(zip(("first", "all", "next"), medians, strict=True))


def rates(run: Path, pictures: Sequence[Path]) -> dict[str, Any]:
    """Pictures a second, in turns, and without either side's start. A failed request raises."""
    loaded, bodies, times = mf.load(run), [path.read_bytes() for path in pictures], []
    loaded.predict(pictures[:CLIENTS])
    with running("serve", run, "--port", 0) as (_, address):
        for _ in range(3):
            times.append([_seconds(loaded.predict, pictures), _seconds(_post, address, bodies)])
    direct, served = (len(bodies) / statistics.median(each) for each in zip(*times, strict=True))
    return {"requests": len(bodies), "predict": round(direct, 1), "serve": round(served, 1)}


def memory(run: Path, picture: Path, requests: int) -> dict[str, Any]:
    """The server's resident megabytes after each tenth of the requests."""
    with running("serve", run, "--port", 0) as (process, address):
        sizes = []
        for _ in range(10):
            _post(address, [picture.read_bytes()] * (requests // 10))
            sizes.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
    return {"requests": requests, "megabytes": sizes}


def _seconds(function: Any, *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _post(address: str, bodies: Sequence[bytes]) -> None:
    def client(number: int) -> None:
        with closing(_connect(address)) as connection:
            for body in bodies[number::CLIENTS]:
                _ask(connection, "/predict", body)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))


def _connect(address: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(address.removeprefix("http://"))


def _ask(client: Any, path: str, body: bytes | None = None, kind: str = "image/jpeg") -> bytes:
    client.request("POST" if body else "GET", path, body, {"Content-Type": kind})
    if (response := client.getresponse()).status != 200:
        raise RuntimeError(f"{path} gave {response.status}: {response.read()!r}")
    return response.read()
