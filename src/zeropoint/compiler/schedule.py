"""Divide launches among threads."""

from itertools import pairwise
from typing import NamedTuple

from zeropoint.kernels.cpu.launch import Launch
from zeropoint.lang import ceil_div

#: What it costs threads to meet and hand their results over, in cycles.
MEETING = 2500
#: Bytes per cycle that one core draws from other cores' caches and from the shared one.
BANDWIDTH = 8


class Rectangle(NamedTuple):
    row_start: int
    row_stop: int
    column_start: int
    column_stop: int


def _best_grid(launch: Launch, threads: int) -> tuple[float, int, int]:
    """The shortest time, and the parts down and across that give it."""
    bands = ceil_div(launch.rows, launch.grain)

    def time(down: int, across: int) -> float:
        height = ceil_div(bands, down) / bands
        width = ceil_div(launch.columns, across) / launch.columns
        traffic = launch.shared_by_rows * width + launch.shared_by_columns * (
            height - 1 / down / across
        )
        meeting = MEETING + 50 * down * across if down * across > 1 else 0
        return launch.cycles * height * width + traffic / BANDWIDTH + meeting

    return min(
        (time(down, across), down, across)
        for across in range(1, min(threads, launch.columns) + 1)
        for down in range(1, min(threads // across, bands) + 1)
    )


def shared_time(launch: Launch, threads: int) -> float:
    """The estimated cycles until `divide`'s rectangles are all done."""
    return _best_grid(launch, threads)[0]


def divide(launch: Launch, threads: int) -> list[Rectangle]:
    """The rectangles, at most one a thread, that should finish the launch soonest."""
    _, down, across = _best_grid(launch, threads)
    bands = ceil_div(launch.rows, launch.grain)
    rows = [min(bands * i // down * launch.grain, launch.rows) for i in range(down + 1)]
    columns = [launch.columns * i // across for i in range(across + 1)]
    return [Rectangle(*r, *c) for r in pairwise(rows) for c in pairwise(columns)]
