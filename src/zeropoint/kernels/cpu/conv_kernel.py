"""The convolution kernel: an input, a matrix engine and an epilogue, pipelined."""

from dataclasses import dataclass
from typing import NamedTuple

from zeropoint.arith.rescale import Rescaler
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value, ceil_div, u8

from .conv_engine import Engine
from .conv_input import Band, Input
from .epilogue import Epilogue, Piece


class Remainders(NamedTuple):
    """What it takes to add remainder · Σa, for weights that are not centred."""

    #: A panel of equal filters, each summing the activations, and its zero bias.
    panel: Pointer
    bias: Pointer
    #: Room for a band of those sums.
    sums: Pointer
    #: Per filter; None if the remainder is common, and so is part of the panel.
    values: Pointer | None


class Block(NamedTuple):
    """Where a block of sums belongs, and where it is."""

    start: Value
    stop: Value
    panel: Value
    sums: Pointer


@dataclass(frozen=True)
class Convolution(CpuKernel):
    """A launch's columns are panels of filters; its rows are as the input says.

    A band of pixels meets one panel after another, so both stay in cache. The sums of a block
    go through one of two small buffers, and are finished while the next block multiplies.
    """

    x: Input
    engine: Engine
    panels: Pointer
    #: Like the factors, padded to whole panels.
    bias: Pointer
    rescaler: Rescaler
    factors: tuple[Pointer, ...]
    remainders: Remainders | None
    buffers: Pointer
    y: Epilogue
    groups: int
    #: Per group.
    channels: int
    filters: int
    #: Cache lines of the next panel to request with each step; 0 if the weights stay in cache.
    lookahead: int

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

    def _block(self, band: Band, pixel: Value, panel: Value) -> Pointer:
        group = panel // self._panels_per_group if self.groups > 1 else 0
        return band.elements + (pixel * self.x.stride + group * self.channels)

    def _band(self, k: CpuBuilder, band: Band, panels: Span) -> None:
        engine, zero = self.engine, k.value(0, k.index)
        if (extra := self.remainders) is not None:
            with k.loop(0, band.pixels, engine.height) as first:
                block = self._block(band, first, panels.start)
                sums = extra.sums + first * engine.width
                engine.multiply(k, self.x, block, extra.panel, extra.bias, sums, lambda _: None)

        size = engine.height * engine.width
        start, stop, previous_panel, buffer = (k.var(zero) for _ in range(4))

        def previous() -> Block:
            return Block(start.get(), stop.get(), previous_panel.get(), self.buffers + buffer.get())

        with k.loop(*panels) as panel:
            weights = self.panels + panel * engine.panel_size
            ahead = k.var(zero)
            with k.loop(0, band.pixels, engine.height) as pixel:
                waiting = previous()

                def meanwhile(part: Size) -> None:
                    upcoming = (weights + engine.panel_size).view(u8) + ahead.get()
                    for line in range(self.lookahead):
                        k.prefetch(upcoming + 64 * line, level=2)
                    ahead.set(ahead.get() + 64 * self.lookahead)
                    self._finish_part(k, band, waiting, part)

                buffer.set(size - buffer.get())
                engine.multiply(
                    k,
                    self.x,
                    self._block(band, pixel, panel),
                    weights,
                    self.bias + panel * engine.width,
                    self.buffers + buffer.get(),
                    meanwhile,
                )
                start.set(pixel)
                stop.set(k.min(pixel + engine.height, band.pixels))
                previous_panel.set(panel)
        last = previous()
        self._finish(k, band, last, last.start, last.stop)

    def _finish_part(self, k: CpuBuilder, band: Band, block: Block, part: Size) -> None:
        rows = self.engine.height
        if self.engine.slices > 1:
            together = self._pixels_per_vector(k)
            rows = ceil_div(rows, self.engine.slices * together) * together
        start = block.start + part * rows
        with k.when(start < block.stop):
            self._finish(k, band, block, start, k.min(start + rows, block.stop))

    def _pixels_per_vector(self, k: CpuBuilder) -> int:
        """Enough to fill a register with codes, so that no pack works on half of one."""
        return max(min(k.lanes(u8) // self.engine.width, self.engine.height), 1)

    def _finish(self, k: CpuBuilder, band: Band, block: Block, start: Value, stop: Value) -> None:
        """Rescale some of a block's rows and hand them to the epilogue."""
        width, together = self.engine.width, self._pixels_per_vector(k)
        total, column = self.groups * self.filters, block.panel * width
        factors = [array.load(column, width) for array in self.factors]
        extra = self.remainders
        remainders = extra.values.load(column, width) if extra and extra.values else None
        channel: Size = column
        live: Size = width
        if self.groups > 1:
            channel = block.panel % self._panels_per_group * width
        if self.filters % width:
            live = self.filters if self.filters < width else self.filters - channel
        if self.groups > 1:
            channel += block.panel // self._panels_per_group * self.filters

        def finish(row: Value, count: int, shift: Size) -> None:
            lanes = count * width
            sums = block.sums.load((row - block.start) * width, lanes)
            if extra is not None:
                lacking = extra.sums.load(row * width, lanes)
                sums += lacking if remainders is None else lacking * remainders.repeat(lanes)
            results = self.rescaler(k, sums, [factor.repeat(lanes) for factor in factors])
            offset = (row + shift) * total + channel
            if self.filters == total <= width:
                # Whole pixels lie side by side in the result.
                results = results.shuffle(
                    i // total % count * width + i % total for i in range(lanes)
                )
                self.y.store(k, results, Piece(offset, lanes, count * total))
            else:
                pieces = (Piece(offset + i * total, width, live) for i in range(count))
                self.y.store(k, results, *pieces)

        for begin, end, shift in self.x.results(k, band, start, stop):
            whole = end - (end - begin) % together if together > 1 else end
            with k.loop(begin, whole, together) as row:
                finish(row, together, shift)
            if together > 1:
                with k.loop(whole, end) as row:
                    finish(row, 1, shift)
