"""The steps of a depthwise convolution: their shape, their cost, and their weights' order."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from zeropoint.kernels.site import Site
from zeropoint.lang import (
    ceil_div,
    i32,
    round_up,
)
from zeropoint.lang.cpu import interleaved_order
from zeropoint.ops.conv import Conv
from zeropoint.ops.window import Pair
from zeropoint.quant import Array
from zeropoint.target import Dot, Target

#: A step may need this many registers even where there are fewer: a carried column that spills
#: still costs less than interleaving it again.
_LEAST_ROOM = 22


@dataclass(frozen=True)
class Tiling:
    """Which results one step computes, and which inputs it needs for them."""

    dot: Dot
    #: The activations in a register.
    lanes: int
    channels: int
    window: Pair
    stride: Pair
    dilation: Pair
    #: The pixels that count as one wide pixel, which is cut into chunks of one register.
    pixels: int
    #: The result rows and wide pixels of a step.
    height: int
    width: int
    #: Whether columns that the next step needs again stay in registers.
    carries: bool

    @property
    def chunks(self) -> int:
        return ceil_div(self.pixels * self.channels, self.lanes)

    @cached_property
    def spacing(self) -> Pair:
        """The distance of results that share inputs: dilation interleaves separate images."""
        down, across = (d if s == 1 else 1 for d, s in zip(self.dilation, self.stride, strict=True))
        return down, across if self.pixels == 1 else self.pixels

    def input_row(self, result: int, tap: int) -> int:
        return result * self.spacing[0] * self.stride[0] + tap * self.dilation[0]

    def input_column(self, result: int, tap: int) -> int:
        return result * self.spacing[1] * self.stride[1] + tap * self.dilation[1]

    @cached_property
    def bundles(self) -> list[list[int]]:
        """The step's input rows, as many at a time as one dot product takes."""
        pairs = product(range(self.height), range(self.window[0]))
        rows = sorted({self.input_row(*pair) for pair in pairs})
        return [rows[i : i + self.dot.depth] for i in range(0, len(rows), self.dot.depth)]

    @property
    def terms(self) -> list[tuple[int, int]]:
        """The (result row, bundle) pairs that take a dot product."""
        return [
            (result, index)
            for result in range(self.height)
            for index, bundle in enumerate(self.bundles)
            if any(self.input_row(result, tap) in bundle for tap in range(self.window[0]))
        ]

    @cached_property
    def columns(self) -> list[int]:
        pairs = product(range(self.width), range(self.window[1]))
        return sorted({self.input_column(*pair) for pair in pairs})

    def sides(self, column: int) -> tuple[int, ...]:
        """The column itself if it comes from memory, or else the two that it straddles."""
        # A shift must move whole interleaved registers, or whole 16 bytes of them.
        aligned = self.channels * self.dot.activation.itemsize * self.dot.depth % 16 == 0
        dense = self.pixels * self.channels == self.lanes and self.stride[1] == 1
        past = column % self.pixels
        if past and aligned and dense and self.carries and self.dot.total == i32:
            return column - past, column - past + self.pixels
        return (column,)

    @cached_property
    def loaded(self) -> list[int]:
        return sorted({side for column in self.columns for side in self.sides(column)})

    @property
    def carried(self) -> list[int]:
        columns, advance = self.loaded, self.input_column(self.width, 0)
        return [c for c in columns if c + advance in columns] if self.carries else []

    @property
    def registers(self) -> int:
        columns = len(self.carried) + 1 + (self.loaded != self.columns)
        return self.dot.depth * (self.height * self.width + columns * len(self.bundles)) + 2

    @property
    def worthwhile(self) -> bool:
        """Whether the step's results share enough inputs to repay the registers they crowd.

        Wide pixels cost masks and loads across cache lines, so they must fill many idle lanes.
        """
        if self.pixels == 1:
            return self.height == 1 or self.stride[0] == 1
        sparse = self.channels < 0.85 * round_up(self.channels, self.lanes)
        return sparse and (self.width == 1 or self.window[1] > 3 or bool(self.carried))

    def cycles(self, rows: int, width: int, registers: int) -> float:
        """An estimate for a result of this size, from the vector instructions."""
        depth, bundles = self.dot.depth, len(self.bundles)
        gathering = depth if self.pixels > 1 and self.stride[1] > 1 else 0
        column = bundles * (depth * math.log2(depth) + gathering + 1)
        products = len(self.terms) * self.window[1] * self.width * depth
        # Factors that find no registers are loaded again for each result.
        crowded = self.registers + 2 * depth > registers and (self.pixels == 1 or self.chunks < 4)
        finishing = self.height * self.width * ((3 + crowded) * depth + 1)
        shifts = len({*self.columns} - {*self.loaded}) * bundles * depth
        step = (len(self.loaded) - len(self.carried)) * column + shifts + products + finishing + 12
        step += max(self.registers - registers, 0)
        row = ceil_div(width, self.pixels * self.width) * step + len(self.carried) * column + 30
        return ceil_div(rows, self.height) * self.chunks * row / 2

    def spread(self, values: Array, target: Target) -> Array:
        """From [..., channel] to [chunk, ..., lane], lanes in the order of the sums."""
        order = interleaved_order(target, self.dot.activation, self.dot.depth)
        elements = np.arange(0, self.chunks * self.lanes, self.lanes)[:, None] + order
        return np.moveaxis(values[..., elements % self.channels], -2, 0)

    def pack(self, weights: Array, target: Target) -> Array:
        """From [row, column, channel] to [chunk, column, term, lane, row of the bundle]."""
        terms, bundles = self.terms, self.bundles
        packed = np.zeros(
            (self.window[1], len(terms), self.dot.depth, self.channels), self.dot.weight
        )
        for (term, (result, index)), tap in product(enumerate(terms), range(self.window[0])):
            if (row := self.input_row(result, tap)) in bundles[index]:
                packed[:, term, bundles[index].index(row)] = weights[tap]
        return self.spread(packed, target).swapaxes(-1, -2)


def choose_tiling(site: Site[Conv], dot: Dot) -> Tiling:
    op, (channels, *window, _) = site.op, site.inputs[1].shape
    lanes = site.target.vector_bytes // dot.activation.itemsize
    # A strided wide pixel is gathered by one shuffle, so it must fit one register.
    most = 64 if op.stride[1] == 1 else lanes // channels if op.stride[1] == 2 else 1
    counts = {1, max(lanes // channels, 1), 2, 4, lanes // math.gcd(lanes, channels)}
    steps = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))
    choices = [
        Tiling(
            dot,
            lanes,
            channels,
            (window[0], window[1]),
            op.stride,
            op.dilation,
            pixels,
            step[0],
            step[1],
            carries,
        )
        for pixels, step, carries in product(sorted(counts), steps, (False, True))
        if pixels == 1 or (pixels <= most and pixels * channels <= 16 * lanes)
    ]
    choices = [t for t in choices if t.worthwhile]
    room = max(site.target.registers, _LEAST_ROOM)
    fitting = [t for t in choices if t.registers <= room] or choices[:1]
    rows, width = site.output.shape[1:3] if site.specialised else (28, 28)
    # Larger steps must earn their longer code.
    return min(
        fitting,
        key=lambda t: (
            t.cycles(rows, width, site.target.registers) * (1 + 0.03 * t.height * t.width)
        ),
    )
