"""From a convolution's sums to its stored results."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from zeropoint.arith.rescale import Rescaler
from zeropoint.kernels.epilogue import Epilogue, Piece
from zeropoint.lang import CpuBuilder, Pointer, Size, Value, ceil_div, i32, u8
from zeropoint.quant import Array

from .inputs import Band, Input


class Panels(NamedTuple):
    """How the filters are cut into panels of one engine's width.

    A group's last panel moves back until it is full, so only a lone panel has idle lanes.
    """

    groups: int
    #: Per group.
    filters: int
    width: int

    @property
    def per_group(self) -> int:
        return ceil_div(self.filters, self.width)

    @property
    def total(self) -> int:
        return self.groups * self.per_group

    def cut(self, values: Array) -> Array:
        """From [filter, ...] to [panel, lane, ...]. Idle lanes repeat a filter."""
        if self.filters % self.width:
            starts = np.minimum(np.arange(self.per_group) * self.width, self._last_start)
            lanes = (starts[:, None] + np.arange(self.width)) % self.filters
            values = values.reshape(self.groups, self.filters, *values.shape[1:])[:, lanes]
            return values.reshape(-1, *values.shape[2:])
        return values.reshape(-1, self.width, *values.shape[1:])

    @property
    def _last_start(self) -> int:
        return max(self.filters - self.width, 0)

    def group(self, panel: Value) -> Size:
        return panel // self.per_group if self.groups > 1 else 0

    def channel(self, k: CpuBuilder, panel: Value) -> Size:
        """The result's channel for the panel's first lane."""
        start: Size = 0
        if self.per_group > 1:
            start = (panel % self.per_group if self.groups > 1 else panel) * self.width
            start = k.min(start, self._last_start) if self.filters % self.width else start
        return self.group(panel) * self.filters + start


def add_neighbours(k: CpuBuilder, registers: list[Value], count: int) -> list[Value]:
    """The sum of each `count` consecutive lanes, in a `count`-th as many registers."""
    for _ in range(count.bit_length() - 1):
        pairs = [k.concat(registers[i : i + 2]) for i in range(0, len(registers), 2)]
        registers = [pair[::2] + pair[1::2] for pair in pairs]
    return registers


@dataclass(frozen=True)
class Remainders:
    """Adds remainder · Σa, for weights that are not centred."""

    #: Σa for each of a band's matrix rows, times `common`.
    sums: Pointer
    common: Value
    #: By panel, unless the filters agree.
    per_filter: Pointer | None
    #: A one for each element of a run, padded with zeros to `steps` registers.
    ones: Pointer
    runs: int
    steps: int

    def add_up(self, k: CpuBuilder, x: Input, band: Band, channel: Size) -> None:
        """Fill `sums` for the group that starts at this input channel."""
        lanes, dot = k.lanes(i32), k.target.dot
        step = lanes * dot.depth
        with k.loop(0, band.pixels, lanes) as first:
            totals = [k.var(k.value(0, i32, lanes)) for _ in range(lanes)]
            with k.loop(self.runs) as run, k.loop(0, self.steps * step, step) as i:
                ones = self.ones.load(i, step)
                pixels = band.elements + (first * x.stride + x.run_offset(run) + channel + i)
                for row, total in enumerate(totals):
                    a, b = pixels.load(row * x.stride, step), ones
                    if a.dtype != dot.activation:
                        a, b = b.view(dot.activation), a
                    total.set(k.dot(total.get(), a, b))
            (sums,) = add_neighbours(k, [total.get() for total in totals], lanes)
            self.sums.store(first, sums * self.common)


class Column(NamedTuple):
    """What the results of one panel share."""

    channel: Size
    factors: list[Value]
    remainders: Value | None


@dataclass(frozen=True)
class Results:
    panels: Panels
    rescaler: Rescaler
    #: By panel.
    factors: tuple[Pointer, ...]
    remainders: Remainders | None
    y: Epilogue

    def column(self, k: CpuBuilder, panel: Value) -> Column:
        width, remainders = self.panels.width, self.remainders and self.remainders.per_filter
        return Column(
            self.panels.channel(k, panel),
            [array.load(panel * width, width) for array in self.factors],
            remainders.load(panel * width, width) if remainders else None,
        )

    def store(
        self,
        k: CpuBuilder,
        column: Column,
        sums: Sequence[Value],
        rows: Sequence[Size],
        pixel: Size,
    ) -> None:
        """Finish consecutive result pixels, a register of codes at a time.

        `sums` are their registers, pixel by pixel, and `rows` their rows in the band's matrix.
        """
        (groups, filters, width), lanes = self.panels, sums[0].lanes
        if self.remainders is not None:
            lacking = [self.remainders.sums.load(row) for row in rows]
            terms = [lacking[i * lanes // width].repeat(lanes) for i in range(len(sums))]
            if column.remainders is not None:
                remainders = column.remainders.split(lanes) * len(rows)
                terms = [term * factor for term, factor in zip(terms, remainders, strict=True)]
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        channels, count = groups * filters, k.lanes(u8) // lanes
        origin = pixel * channels + column.channel
        for first in range(0, len(sums), count):
            part = k.concat(sums[first : first + count])
            places = range(first * lanes, first * lanes + part.lanes)
            factors = [factor.shuffle(i % width for i in places) for factor in column.factors]
            results = self.rescaler(k, part, factors)
            if channels <= width and groups == 1:
                # Whole pixels lie side by side in the result.
                live = [lane for lane, i in enumerate(places) if i % width < filters]
                start = sum(i % width < filters for i in range(places[0]))
                # Fused stages are at their best on whole registers.
                whole = count * lanes
                results = results.shuffle(
                    [*live, *(i % part.lanes for i in range(len(live), whole))]
                )
                self.y.store(k, results, Piece(origin + start, whole, len(live)))
                continue
            pieces = []
            for row, run in groupby(places, lambda i: i // width):
                own = [i % width for i in run]
                pieces.append(Piece(origin + (row * channels + own[0]), len(own), filters - own[0]))
            self.y.store(k, results, *pieces)
