import math

import pytest

from zeropoint.tools import timing


class Clocks:
    """Stands in for `time`. CPU time counts in ticks, and a worker spins until `spinning_until`."""

    def __init__(self, tick):
        self.tick, self.now, self.cpu, self.spinning_until = tick, 0.0, 0.0, 0.0

    def work(self, seconds):
        self.now += seconds
        self.cpu += seconds

    def sleep(self, seconds):
        self.cpu += min(max(self.spinning_until - self.now, 0), seconds)
        self.now += seconds

    def perf_counter(self):
        return self.now

    def process_time(self):
        self.work(1e-5)
        return math.floor(self.cpu / self.tick) * self.tick


@pytest.mark.parametrize("tick", [1e-9, 0.0156])
def test_a_race_waits_for_the_last_contestant_s_workers(tick, monkeypatch):
    monkeypatch.setattr(timing, "time", clocks := Clocks(tick))
    monkeypatch.setattr(timing, "_cpu_clock_tick", timing._cpu_clock_tick.__wrapped__)

    def spinner():
        clocks.work(0.002)
        clocks.spinning_until = clocks.now + 0.5

    def victim():
        clocks.work(0.1 if clocks.now < clocks.spinning_until else 0.001)

    timings = timing.race({"spinner": spinner, "victim": victim}, seconds=0.05)
    assert timings["spinner"].median == pytest.approx(0.002)
    assert timings["victim"].percentile(100) == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(4.42e-7, "442 ns"), (9.996e-4, "1.00 ms"), (0.0123, "12.3 ms"), (75, "75.00 s")],
)
def test_duration(seconds, text):
    assert timing.duration(seconds) == text
