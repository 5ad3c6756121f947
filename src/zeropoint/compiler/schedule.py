"""Divide launches among threads."""

from itertools import pairwise
from typing import NamedTuple

from zeropoint.kernels.cpu.launch import Launch
from zeropoint.lang import ceil_div

#: What it costs threads to meet and hand their results over, in cycles.
_MEETING = 2500
#: Bytes per cycle that one core draws from other cores' caches and from the shared one.
_BANDWIDTH = 8


class Rectangle(NamedTuple):
    row_start: int
    row_stop: int
    column_start: int
    column_stop: int


def divide(launch: Launch, threads: int) -> list[Rectangle]:
    """The rectangles, at most one a thread, that should finish the launch soonest."""
    bands = ceil_div(launch.rows, launch.grain)

    def time(grid: tuple[int, int]) -> float:
        height = ceil_div(bands, grid[0]) / bands
        width = ceil_div(launch.columns, grid[1]) / launch.columns
        traffic = launch.shared_by_rows * width + launch.shared_by_columns * height
        parts = grid[0] * grid[1]
        meeting = _MEETING + 50 * parts if parts > 1 else 0
        return launch.cycles * height * width + traffic / _BANDWIDTH + meeting

    grids = [
        (down, across)
        for across in range(1, min(threads, launch.columns) + 1)
        for down in range(1, min(threads // across, bands) + 1)
    ]
    down, across = min(grids, key=time)
    rows = [min(bands * i // down * launch.grain, launch.rows) for i in range(down + 1)]
    columns = [launch.columns * i // across for i in range(across + 1)]
    return [Rectangle(*r, *c) for r in pairwise(rows) for c in pairwise(columns)]
