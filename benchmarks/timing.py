"""Timing contenders in turns, once they have shown that they give the same answer."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from benchmarks.results import Results
from mlic_fast.kernels import BACKENDS, use_backend

OURS = "mlic_fast"
Run = Callable[[], Any]


@dataclass
class Case:
    """One piece of work, as we do it and as each peer does."""

    op: str
    shape: str
    ours: Run
    peers: dict[str, Run]
    answer: Callable[[Any], Sequence[Tensor]] = list
    """The tensors to compare, from what a contender returns."""
    floors: dict[str, Run] = field(default_factory=dict)
    """A copy of the bytes that the op must move, and a product with its multiply-adds."""
    variants: dict[str, Run] = field(default_factory=dict)
    """Other ways to run ours, which are timed but are not peers."""
    tolerance: float = 1e-3
    repeatable: bool = True
    """Whether a second call gives the first one's answer."""


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> Run:
    """Forward and backward: returns the output, then the gradient of each input."""
    upstream: list[Tensor] = []

    def run() -> list[Tensor]:
        out = function(*inputs)
        if not upstream:  # the same for every contender; 1 for a loss, as in training
            wave = torch.arange(out.numel(), device=out.device).cos()
            upstream.append(wave.to(out.dtype).view(out.shape))
        return [out, *torch.autograd.grad(out, inputs, upstream[0])]

    return run


def assert_same_answers(case: Case, runs: dict[str, Run]) -> None:
    expected = [x.detach().float() for x in case.answer(case.ours())]
    for name, run in runs.items():
        for i, (got, want) in enumerate(zip(case.answer(run()), expected, strict=True)):
            error = ((got.detach().float() - want).norm() / want.norm().clamp(min=1e-30)).item()
            assert error <= case.tolerance, f"{name} differs by {error:.2g} in result {i}"


def peak_megabytes(run: Run, device: torch.device) -> float:
    """The most that torch's allocator holds during a call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 1e6


def device_milliseconds(run: Run, wall_ms: float) -> float:
    """A call's time on the GPU alone: the host queues all of it while the card is kept waiting.

    A call that waits for the card, as building a graph does, still includes the host's time.
    """
    cycles = int((2 * wall_ms + 0.5) * 2e6)  # at about 2 GHz
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(9 if wall_ms < 5 else 3):
        torch.cuda._sleep(cycles)
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


class Race:
    """pytest-benchmark times our call. Before each of its rounds, every peer takes a turn."""

    def __init__(self, benchmark: Any, results: Results, seconds: float) -> None:
        self.benchmark, self.results, self.seconds = benchmark, results, seconds

    def __call__(self, section: str, case: Case, *, memory: bool = False, **facts: Any) -> None:
        device = self.results.device
        others = self._other_back_ends(case) | case.variants | case.peers
        assert_same_answers(case, others)
        floors = {f"floor: {name}": run for name, run in case.floors.items()}
        ms = self._time({name: self._waiting(run) for name, run in (others | floors).items()}, case)
        row = {"section": section, "op": case.op, "shape": case.shape, **facts}
        if ms:
            row["ms"] = _rounded(ms)
        if ms and device.type == "cuda" and case.repeatable:
            runs = {OURS: case.ours} | others | floors
            row["device_ms"] = _rounded({n: device_milliseconds(runs[n], ms[n]) for n in runs})
        if ms and case.peers:
            row["speedup"] = round(min(ms[name] for name in case.peers) / ms[OURS], 2)
        if memory:
            runs = {OURS: case.ours} | case.peers
            row["peak_mb"] = {name: round(peak_megabytes(r, device), 3) for name, r in runs.items()}
        self.benchmark.group = f"{section}: {case.op}"
        self.benchmark.extra_info.update(row)
        self.results.add(row)

    def _other_back_ends(self, case: Case) -> dict[str, Run]:
        """On a GPU, each back end beside the automatic choice."""
        device = self.results.device
        if device.type == "cpu" or not case.peers or not case.repeatable:
            return {}
        names = [n for n in ("cuda", "triton") if BACKENDS[n].refusal(device) is None]
        return {f"{OURS}, {n}": use_backend(n)(case.ours) for n in names}

    def _waiting(self, run: Run) -> Run:
        device = self.results.device
        if device.type == "cpu":
            return run
        return lambda: (run(), torch.cuda.synchronize(device))

    def _time(self, others: dict[str, Run], case: Case) -> dict[str, float]:
        ours = self._waiting(case.ours)
        if not self.seconds or self.benchmark.disabled:
            for run in others.values():
                run()
            self.benchmark.pedantic(ours, rounds=1)
            return {}
        # A short call is timed after a few of its own, so that no one pays for a rival's traffic.
        runs = others | {OURS: ours}
        first = {name: min(_seconds(run), _seconds(run)) for name, run in runs.items()}
        warm_ups = {name: 3 if took < 2e-3 else int(took < 0.05) for name, took in first.items()}
        a_round = sum(took * (1 + warm_ups[name]) for name, took in first.items())
        samples: dict[str, list[float]] = {name: [] for name in others}

        def take_turns() -> None:
            for name, run in runs.items():
                for _ in range(warm_ups[name]):
                    run()
                if name != OURS:
                    samples[name].append(_seconds(run))

        def once() -> None:
            ours()

        rounds = min(max(int(self.seconds / a_round), 5), 1000)
        self.benchmark.pedantic(once, setup=take_turns, rounds=rounds)
        samples = {OURS: self.benchmark.stats.stats.data} | samples
        return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def _rounded(times: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in times.items()}


def _seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
