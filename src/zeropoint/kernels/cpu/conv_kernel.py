"""The convolution kernel: an input, a matrix engine and an epilogue, pipelined."""

from dataclasses import dataclass
from typing import NamedTuple

from zeropoint.arith.rescale import Rescaler
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value, ceil_div, u8

from .conv_engine import Engine, Work
from .conv_input import Band, Input
from .epilogue import Epilogue, Piece


class Remainders(NamedTuple):
    """What it takes to add remainder · Σa, for weights that are not centred."""

    #: A panel of equal filters, each summing the activations, and its zero bias.
    panel: Pointer
    bias: Pointer
    #: Per filter; None if the remainder is common, and so is part of the panel.
    values: Pointer | None


class Block(NamedTuple):
    """Where a block of sums belongs, and where it is."""

    start: Value
    stop: Value
    sums: Pointer
    #: The result's channel for the first filter, and how many of the filters exist.
    channel: Value
    live: Size
    factors: list[Value]
    remainders: Value | None


@dataclass(frozen=True)
class Convolution(CpuKernel):
    """A launch's columns are panels of filters; its rows are as the input says.

    The sums of a block go through one of two small buffers, and are finished while the next
    block multiplies.
    """

    x: Input
    engine: Engine
    panels: Pointer
    #: Like the factors, padded to whole panels.
    bias: Pointer
    rescaler: Rescaler
    factors: tuple[Pointer, ...]
    remainders: Remainders | None
    #: Two blocks of sums, then the activations' sums if there are remainders.
    buffers: Pointer
    y: Epilogue
    groups: int
    #: Per group.
    channels: int
    filters: int
    #: Cache lines of the next panel to request with each step; 0 if the weights stay in cache.
    lookahead: int
    #: Whether a block of pixels meets every panel in turn, or a panel every block of the band.
    panels_inside: bool
    #: The pixels finished at once, to fill a register with codes, and whether a row of results
    #: may end with fewer. Rows and blocks start at multiples of it.
    together: int
    ragged: bool

    @property
    def _panels_per_group(self) -> int:
        return ceil_div(self.filters, self.engine.width)

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        self.engine.start(k)
        for band in self.x.bands(k, rows):
            if self.groups > 1 and self.remainders is not None:
                with k.loop(*columns) as panel:
                    self._band(k, band, Span(panel, panel + 1))
            else:
                self._band(k, band, columns)

    def _band(self, k: CpuBuilder, band: Band, panels: Span) -> None:
        engine, extra, zero = self.engine, self.remainders, k.value(0, k.index)
        # The sums of the activations come first, like one more panel that is never finished.
        first_panel = panels.start - (extra is not None)
        rounds = ceil_div(band.pixels, engine.height) * (panels.stop - first_panel)
        next_pixel, next_panel = k.var(zero), k.var(first_panel)
        last_start, last_stop, last_panel = k.var(zero), k.var(zero), k.var(panels.start)
        size = engine.height * engine.width
        last_sums, ahead = k.var(zero + size), k.var(zero)

        with k.loop(rounds + 1) as number:
            pixel, panel, active = next_pixel.get(), next_panel.get(), number < rounds
            real = k.max(panel, panels.start) if extra else panel
            weights = self.panels + real * engine.panel_size
            bias, sums = self.bias + real * engine.width, (number & 1) * size
            stop = k.min(pixel + engine.height, band.pixels)
            if extra is not None:
                summing = (panel < panels.start) & active
                weights = k.either(summing, extra.panel, weights)
                bias = k.either(summing, extra.bias, bias)
                sums = k.select(summing, self._activation_sums(pixel), sums)
                stop = k.select(summing, pixel, stop)
            group = real // self._panels_per_group if self.groups > 1 else 0
            previous = self._block(
                band,
                last_start.get(),
                last_stop.get(),
                last_panel.get(),
                self.buffers + last_sums.get(),
            )

            def look_ahead() -> None:
                upcoming = (self.panels + (panels.start + 1) * engine.panel_size).view(u8)
                for line in range(self.lookahead):
                    k.prefetch(upcoming + (ahead.get() + 64 * line), level=2)
                ahead.set(ahead.get() + 64 * self.lookahead)

            work = Work(
                active,
                band.elements + (pixel * self.x.stride + group * self.channels),
                weights,
                bias,
                self.buffers + sums,
                previous.sums,
                lambda part: self._finish_slice(k, band, previous, part),
                look_ahead,
            )
            engine.advance(k, self.x, work)
            self._finish_leftovers(k, band, previous)
            last_start.set(pixel)
            last_stop.set(stop)
            last_panel.set(real)
            last_sums.set(sums)
            if self.panels_inside:
                wraps = panel + 1 >= panels.stop
                next_panel.set(k.select(wraps, first_panel, panel + 1))
                next_pixel.set(k.select(wraps, pixel + engine.height, pixel))
            else:
                wraps = pixel + engine.height >= band.pixels
                next_pixel.set(k.select(wraps, 0, pixel + engine.height))
                next_panel.set(k.select(wraps, panel + 1, panel))

    def _activation_sums(self, pixel: Value) -> Value:
        """Where in the buffers the activations' sums are, for the block that starts at `pixel`."""
        height = self.engine.height
        return (
            2 * height + (pixel % (2 * height) if self.panels_inside else pixel)
        ) * self.engine.width

    def _block(self, band: Band, start: Value, stop: Value, panel: Value, sums: Pointer) -> Block:
        width = self.engine.width
        column = panel * width
        channel = panel % self._panels_per_group * width if self.groups > 1 else column
        live: Size = width
        if self.filters % width:
            live = self.filters if self.filters < width else self.filters - channel
        if self.groups > 1:
            channel += panel // self._panels_per_group * self.filters
        factors = [array.load(column, width) for array in self.factors]
        values = self.remainders and self.remainders.values
        remainders = values.load(column, width) if values else None
        return Block(start, stop, sums, channel, live, factors, remainders)

    def _finish_slice(self, k: CpuBuilder, band: Band, block: Block, part: Size) -> None:
        together, start, stop = self.together, block.start, block.stop
        if self.engine.slices > 1:
            rows = ceil_div(self.engine.height, self.engine.slices * together) * together
            start += part * rows
            stop = k.min(start + rows, stop)
        with k.when(start < stop):
            for begin, end, shift in self.x.results(k, band, start, stop):
                with k.loop(begin, end - (together - 1), together) as row:
                    self._finish(k, block, row, together, shift)

    def _finish_leftovers(self, k: CpuBuilder, band: Band, block: Block) -> None:
        """The pixels at the end of a result row that are too few to fill a register."""
        if self.ragged:
            with k.when(block.start < block.stop):
                for begin, end, shift in self.x.results(k, band, block.start, block.stop):
                    with k.loop(end - ((end - begin) & (self.together - 1)), end) as row:
                        self._finish(k, block, row, 1, shift)

    def _finish(self, k: CpuBuilder, block: Block, row: Value, count: int, shift: Size) -> None:
        """Rescale `count` pixels and hand them to the epilogue."""
        width, total = self.engine.width, self.groups * self.filters
        lanes, inside = count * width, (row - block.start) * width
        sums = block.sums.load(inside, lanes)
        if self.remainders is not None:
            lacking = self.buffers.load(self._activation_sums(block.start) + inside, lanes)
            sums += (
                lacking if block.remainders is None else lacking * block.remainders.repeat(lanes)
            )
        results = self.rescaler(k, sums, [factor.repeat(lanes) for factor in block.factors])
        offset = (row + shift) * total
        if self.filters == total <= width:
            # Whole pixels lie side by side in the result.
            results = results.shuffle(i // total % count * width + i % total for i in range(lanes))
            self.y.store(k, results, Piece(offset, lanes, count * total))
        else:
            pieces = (
                Piece(offset + block.channel + i * total, width, block.live) for i in range(count)
            )
            self.y.store(k, results, *pieces)
