"""The matrix engine that keeps a block of sums in four matrix tiles."""

from collections.abc import Iterator
from dataclasses import dataclass

from zeropoint.lang import CpuBuilder, Pointer, Size, ceil_div, round_up
from zeropoint.lang.cpu import TILE_BYTES, TILE_ROWS
from zeropoint.quant import Array
from zeropoint.target import Dot

from .conv_engine import Engine, Work
from .conv_input import Input

#: The filters in one tile of sums.
_COLUMNS = TILE_BYTES // 4
#: Blocks of up to this many steps are straight code.
_UNROLLED = 5


@dataclass(frozen=True)
class TileEngine(Engine):
    """Tiles 0 to 3 hold the sums. Of the other four, each side gets as many as it can use."""

    streams: str = ""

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
        count = self.runs * self.steps
        return 4 if count <= _UNROLLED else min(count - 2, 8)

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

    def advance(self, k: CpuBuilder, x: Input, work: Work) -> None:
        """Tiles are not renamed and their instructions barely reorder, so the order is ours.

        A tile is stored two products after its last, when that has had time to complete: two
        tiles at the end of this round and two at the start of the next. Finishing is spread
        between the products, since the vector units run beside the matrix unit only on work
        that is near in the instruction stream.
        """
        count = self.runs * self.steps
        unrolled = count <= _UNROLLED
        # With one row of tiles, no row of sums is whole before the second tile is restarted.
        earliest = 1 if self.height == TILE_ROWS else 0
        slots = [max(i * count * 4 // self.slices, earliest) for i in range(self.slices)]

        def step(index: Size) -> None:
            first, last = (isinstance(index, int) and index == end for end in (0, count - 1))
            pixels = work.block + x.run_offset(index // self.steps) + index % self.steps * self.step
            filters = work.panel + index * (self.step * self.width)
            for tile in range(4):
                with k.when(work.active):
                    if first:
                        k.load_tile(tile, work.bias + self._place(tile)[1] * _COLUMNS, 0)
                    self._product(k, tile, pixels, x.stride, filters)
                if first and tile < 2:
                    self._store(k, tile + 2, work.previous)
                if last and tile >= 2:
                    self._store(k, tile - 2, work.sums)
                if unrolled:
                    for part, slot in enumerate(slots):
                        if slot == index * 4 + tile:
                            work.finish(part)
            work.look_ahead()

        if unrolled:
            for index in range(count):
                step(index)
            return
        step(0)
        with k.loop(1, count - 1) as middle:
            step(middle)
            work.finish(middle - 1)
        step(count - 1)

    def _place(self, tile: int) -> tuple[int, int]:
        return divmod(tile, self.width // _COLUMNS)

    def _product(
        self, k: CpuBuilder, tile: int, pixels: Pointer, stride: int, filters: Pointer
    ) -> None:
        (row, column), (left, right) = self._place(tile), self._operand_tiles()
        a, b = left[row % len(left)], right[column % len(right)]
        if column == 0:
            k.load_tile(a, pixels + row * TILE_ROWS * stride, stride, once=self.streams == "a")
        if row == 0:
            k.load_tile(
                b, filters + column * _COLUMNS * self.step, TILE_BYTES, once=self.streams == "b"
            )
        k.dot_tiles(tile, a, b, self.dot.activation)

    def _store(self, k: CpuBuilder, tile: int, sums: Pointer) -> None:
        row, column = self._place(tile)
        k.store_tile(
            tile, sums + (row * TILE_ROWS * self.width + column * _COLUMNS), 4 * self.width
        )
