"""Divide launches among threads."""

from itertools import pairwise
from typing import NamedTuple

from zeropoint.kernels.cpu.launch import BANDWIDTH, Launch
from zeropoint.lang import ceil_div

#: What it costs threads to meet, in cycles.
MEETING = 2500
#: Bytes per cycle that a core exchanges with other cores.
_EXCHANGE = 2
#: The most of one tensor that another core still holds. The rest is as far for one thread.
_HELD = 512 << 10
#: The least work, in cycles, that repays bringing one more thread into a run.
_SHARE = 35_000


class Rectangle(NamedTuple):
    row_start: int
    row_stop: int
    column_start: int
    column_stop: int


def useful_threads(cycles: float, threads: int) -> int:
    """How many threads to use for a program that takes one of them this long."""
    return max(min(threads, int(cycles // _SHARE)), 1)


def handover(size: float, parts: int) -> float:
    """The cycles to meet after writing `size` bytes to memory that other cores have used."""
    return MEETING + 50 * parts + min(size / parts, _HELD) / _EXCHANGE / 2 if parts > 1 else 0


def _best_grid(launch: Launch, threads: int, written: int) -> tuple[float, int, int]:
    """The shortest time, and the parts down and across that give it.

    Steps around this one tend to split by rows, so only a split by columns must fetch its
    inputs from other cores, and they its results.
    """
    bands = ceil_div(launch.rows, launch.grain)

    def time(down: int, across: int) -> float:
        height = ceil_div(bands, down) / bands
        width = ceil_div(launch.columns, across) / launch.columns
        foreign = (launch.shared_by_columns + written / across) * height * (1 - 1 / across)
        own = launch.cycles * height * width + launch.shared_by_rows * width / BANDWIDTH
        return own + foreign / _EXCHANGE + handover(written, down * across)

    return min(
        (time(down, across), down, across)
        for across in range(1, min(threads, launch.columns) + 1)
        for down in range(1, min(threads // across, bands) + 1)
    )


def shared_time(launch: Launch, threads: int, written: int) -> float:
    """The estimated cycles until `divide`'s rectangles are all done."""
    return _best_grid(launch, threads, written)[0]


def divide(launch: Launch, threads: int, written: int) -> list[Rectangle]:
    """The rectangles, at most one a thread, that should finish the launch soonest."""
    _, down, across = _best_grid(launch, threads, written)
    bands = ceil_div(launch.rows, launch.grain)
    rows = [min(bands * i // down * launch.grain, launch.rows) for i in range(down + 1)]
    columns = [launch.columns * i // across for i in range(across + 1)]
    return [Rectangle(*r, *c) for r in pairwise(rows) for c in pairwise(columns)]
