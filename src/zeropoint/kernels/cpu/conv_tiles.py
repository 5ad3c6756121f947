"""The matrix engine that keeps a block of sums in four matrix tiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zeropoint.lang import CpuBuilder, Pointer, Size, ceil_div, round_up
from zeropoint.lang.cpu import TILE_BYTES, TILE_ROWS
from zeropoint.quant import Array
from zeropoint.target import Dot

from .conv_engine import Engine
from .conv_input import Input

#: The filters in one tile of sums.
_COLUMNS = TILE_BYTES // 4


@dataclass(frozen=True)
class TileEngine(Engine):
    """Tiles 0 to 3 hold the sums. Of the other four, each side gets as many as it can use."""

    @classmethod
    def choices(cls, dot: Dot, runs: int, run: int) -> Iterator["TileEngine"]:
        steps = ceil_div(run, TILE_BYTES)
        step = round_up(ceil_div(run, steps), dot.depth)
        for down, across in ((2, 2), (1, 4), (4, 1)):
            yield cls(dot, down * TILE_ROWS, across * _COLUMNS, runs, steps, step)

    @property
    def cycles(self) -> float:
        return self.runs * self.steps * (64 if self.height == self.width else 80) + 80

    @property
    def slices(self) -> int:
        return min(self.runs * self.steps, 4)

    def arrange(self, words: Array) -> Array:
        panels, _, steps, rows = words.shape
        return words.reshape(panels, -1, _COLUMNS, steps, rows).transpose(0, 3, 1, 4, 2)

    def _operand_tiles(self) -> tuple[range, range]:
        boundary = {1: 5, 2: 6, 4: 7}[self.height // TILE_ROWS]
        return range(4, boundary), range(boundary, 8)

    def start(self, k: CpuBuilder) -> None:
        left, right = self._operand_tiles()
        k.configure_tiles(
            [(TILE_ROWS, TILE_BYTES)] * 4
            + [(TILE_ROWS, self.step)] * len(left)
            + [(self.step // self.dot.depth, TILE_BYTES)] * len(right)
        )

    def multiply(
        self,
        k: CpuBuilder,
        x: Input,
        block: Pointer,
        panel: Pointer,
        bias: Pointer,
        sums: Pointer,
        meanwhile: Callable[[Size], None],
    ) -> None:
        left, right = self._operand_tiles()
        places = [divmod(tile, self.width // _COLUMNS) for tile in range(4)]
        for tile, (_, column) in enumerate(places):
            k.load_tile(tile, bias + column * _COLUMNS, 0)
        with k.loop(self.runs) as run, k.loop(self.steps) as step:
            index = run * self.steps + step
            pixels = block + x.run_offset(run) + step * self.step
            filters = panel + index * (self.step * self.width)
            for tile, (row, column) in enumerate(places):
                a, b = left[row % len(left)], right[column % len(right)]
                if column == 0:
                    k.load_tile(a, pixels + row * TILE_ROWS * x.stride, x.stride)
                if row == 0:
                    k.load_tile(b, filters + column * _COLUMNS * self.step, TILE_BYTES)
                k.dot_tiles(tile, a, b, self.dot.activation)
            meanwhile(index)
        for tile, (row, column) in enumerate(places):
            corner = row * TILE_ROWS * self.width + column * _COLUMNS
            k.store_tile(tile, sums + corner, 4 * self.width)
