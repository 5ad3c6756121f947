"""The matrix engine that keeps a block of sums in four matrix tiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zeropoint.lang import CpuBuilder, Pointer, Size, Span, Value, ceil_div, round_up
from zeropoint.lang.cpu import TILE_BYTES, TILE_ROWS
from zeropoint.quant import Array
from zeropoint.target import Dot

from .engine import Convolution, Engine
from .inputs import Band, Geometry, Input, Windows
from .results import Column

#: The filters in one tile of sums.
_COLUMNS = TILE_BYTES // 4
#: Blocks of up to this many steps are straight code.
_UNROLLED = 5


class Work(NamedTuple):
    """One round of the pipeline: sums[pixel][filter] = bias[filter] + block · panel."""

    #: False in a last round, which only completes the previous one.
    active: Value
    block: Pointer
    panel: Pointer
    bias: Pointer
    sums: Pointer
    #: The previous round's `sums`, of which half are still in their tiles.
    previous: Pointer
    #: `finish(i)` emits the use of the i-th slice of the previous sums' rows.
    finish: Callable[[Size], None]
    #: Emits a request for some of the weights to come.
    look_ahead: Callable[[], None]


class Pending(NamedTuple):
    """A block of sums that waits to be finished, with its rows in the matrix."""

    start: Value
    stop: Value
    sums: Pointer
    column: Column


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
    def together(self) -> int:
        """The pixels finished at once, to fill a register with codes."""
        return TILE_BYTES // self.width

    def cycles(self, g: Geometry, panels: int) -> float:
        pixels = (g.y[1] - 1) * Windows.windows_per_row(g, self.together) + g.y[2]
        products = self.runs * self.steps * (64 if self.height == self.width else 80) + 80
        vectors = self.height / self.together
        # Pieces of a cache line cost a store each, and a fused node may load them too.
        pieces = self.height * (1 + (g.fused_cost > 8)) if panels > 1 else vectors
        finishing = (6 + g.fused_cost / 2) * vectors + pieces
        return ceil_div(pixels, self.height) * panels * (products + finishing)

    def is_ragged(self, g: Geometry) -> bool:
        return g.y[2] % self.together != 0

    @property
    def slices(self) -> int:
        """Into how many parts the finishing of a block is cut, to run beside the next one."""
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

    def sweep(self, k: CpuBuilder, conv: Convolution, band: Band, panels: Span) -> None:
        """A block's sums go through one of two buffers, and are finished beside the next block."""
        zero, size = k.value(0, k.index), self.height * self.width
        rounds = ceil_div(band.pixels, self.height) * (panels.stop - panels.start)
        next_pixel, next_panel = k.var(zero), k.var(panels.start)
        last_start, last_stop, last_panel = k.var(zero), k.var(zero), k.var(panels.start)
        ahead = conv.looking_ahead(k, panels)
        with k.loop(rounds + 1) as number:
            pixel, panel = next_pixel.get(), next_panel.get()
            previous = Pending(
                last_start.get(),
                last_stop.get(),
                conv.buffers + (~number & 1) * size,
                conv.results.column(k, last_panel.get()),
            )
            work = Work(
                number < rounds,
                conv.block(band, pixel, panel),
                conv.weights + panel * self.panel_size,
                conv.bias + panel * self.width,
                conv.buffers + (number & 1) * size,
                previous.sums,
                lambda part: self._finish_slice(k, conv, band, previous, part),
                lambda: ahead(1),
            )
            self._advance(k, conv.x, work)
            if conv.ragged and self.together > 1:
                self._finish_leftovers(k, conv, band, previous)
            last_start.set(pixel)
            last_stop.set(k.min(pixel + self.height, band.pixels))
            last_panel.set(panel)
            if conv.panels_inside:
                wraps = panel + 1 >= panels.stop
                next_panel.set(k.select(wraps, panels.start, panel + 1))
                next_pixel.set(k.select(wraps, pixel + self.height, pixel))
            else:
                wraps = pixel + self.height >= band.pixels
                next_pixel.set(k.select(wraps, 0, pixel + self.height))
                next_panel.set(k.select(wraps, panel + 1, panel))

    def _finish_slice(
        self, k: CpuBuilder, conv: Convolution, band: Band, block: Pending, part: Size
    ) -> None:
        together = self.together
        rows = ceil_div(self.height, self.slices * together) * together
        start = block.start + part * rows
        stop = k.min(start + rows, block.stop)
        with k.when(start < stop):
            for begin, end, shift in conv.x.results(k, band, start, stop):
                with k.loop(begin, end - (together - 1), together) as row:
                    self._finish(k, conv, block, row, together, shift)

    def _finish_leftovers(
        self, k: CpuBuilder, conv: Convolution, band: Band, block: Pending
    ) -> None:
        """The pixels at the end of a result row that are too few to fill a register."""
        with k.when(block.start < block.stop):
            for begin, end, shift in conv.x.results(k, band, block.start, block.stop):
                with k.loop(end - ((end - begin) & (self.together - 1)), end) as row:
                    self._finish(k, conv, block, row, 1, shift)

    def _finish(
        self, k: CpuBuilder, conv: Convolution, block: Pending, row: Value, count: int, shift: Size
    ) -> None:
        first = block.sums + (row - block.start) * self.width
        sums = [first.load(i, _COLUMNS) for i in range(0, count * self.width, _COLUMNS)]
        conv.results.store(k, block.column, sums, [row + i for i in range(count)], row + shift)

    def _advance(self, k: CpuBuilder, x: Input, work: Work) -> None:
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
            k.load_tile(a, pixels + row * TILE_ROWS * stride, stride)
        if row == 0:
            k.load_tile(b, filters + column * _COLUMNS * self.step, TILE_BYTES)
        k.dot_tiles(tile, a, b, self.dot.activation)

    def _store(self, k: CpuBuilder, tile: int, sums: Pointer) -> None:
        row, column = self._place(tile)
        k.store_tile(
            tile, sums + (row * TILE_ROWS * self.width + column * _COLUMNS), 4 * self.width
        )
