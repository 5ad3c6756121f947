"""Time functions against each other fairly."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from zeropoint.quant import Array

#: Faster calls are timed in groups of about this many seconds, to hide the clock's own cost.
_SHORTEST_SAMPLE = 20e-6


@dataclass(frozen=True, eq=False)
class Timing:
    """Seconds per call."""

    samples: Array

    @property
    def median(self) -> float:
        return self.percentile(50)

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.samples, percent))


def race(
    contestants: Mapping[str, Callable[[], object]], seconds: float = 0.5, rounds: int = 5
) -> dict[str, Timing]:
    """Time each contestant for about `seconds` in all.

    They take turns, so that a change in the machine's load or clock rate meets them all.
    """
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            _await_idle_threads()
            samples[name] += _turn(call, seconds / rounds)
    return {name: Timing(np.array(values)) for name, values in samples.items()}


def duration(seconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    for unit, size in (("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:#.3g}".rstrip(".") + f" {unit}"
    return f"{seconds:.2f} s"


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    clock = time.perf_counter
    # The first calls wake the threads and fill the caches.
    start, calls = clock(), 0
    while calls == 0 or clock() - start < seconds / 8:
        call()
        calls += 1
    group = range(max(1, int(_SHORTEST_SAMPLE * calls / (clock() - start))))
    samples: list[float] = []
    end = clock() + seconds
    while not samples or clock() < end:
        start = clock()
        for _ in group:
            call()
        samples.append((clock() - start) / len(group))
    return samples


def _await_idle_threads(patience: float = 2.0) -> None:
    """A runtime's workers spin for a while after its last call, on cores that the next needs."""
    nap, end = max(0.005, 3 * _cpu_clock_tick()), time.perf_counter() + patience
    while time.perf_counter() < end:
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 4:
            return


@functools.cache
def _cpu_clock_tick() -> float:
    """Windows and some sandboxes count CPU time in steps of 10 ms or more."""
    start = time.process_time()
    while (now := time.process_time()) == start:
        pass
    return now - start
