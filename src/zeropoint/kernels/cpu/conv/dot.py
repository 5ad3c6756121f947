"""The matrix engines that keep a block of sums in vector registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

import numpy as np

from zeropoint.ir import Tensor
from zeropoint.lang import CpuBuilder, Pointer, Size, Span, Value, Variable, ceil_div, i16, i32, i64
from zeropoint.quant import Array, code_range
from zeropoint.target import Dot, Target

from .engine import NEAR, Convolution, Engine
from .inputs import Band, Block, Geometry, rows_per_block
from .results import add_neighbours

#: Per cycle, about what the cores of every target manage: products, loads, and bytes from the
#: second-level cache.
_PRODUCTS, _LOADS, _FAR_BYTES = 2, 1.6, 32
#: The cycles that a load takes from the products on Arm cores, many of which start few
#: instructions at once.
_NARROW_LOAD = 0.4
#: The cycles until a sum can take its next product.
_LATENCY = 4
#: The registers of sums whose finishing a core can hold back while it starts on the next block.
_WINDOW = 12

#: Gives the address of each of a block's pixels, for a run and an element in it.
Rows = Callable[[Value, Size], list[Pointer]]


@dataclass(frozen=True)
class DotEngine(Engine):
    """Each step spreads one dot product's activations per pixel against all filters."""

    #: The filters in one register of sums.
    lanes: int
    #: The steps in one round of the loop.
    unroll: int
    #: Whether a pixel's activations for a round are one register, of which each step takes a lane.
    by_lane: bool

    longest_round: ClassVar[int] = 4

    @classmethod
    def choices(
        cls, target: Target, dot: Dot, runs: int, run: int, *, paired: bool = False
    ) -> Iterator["DotEngine"]:
        """`paired` says that `PairedEngine` suits the weights."""
        if target.dot_square and dot == target.dot:
            yield from SquareEngine.blocks(target, dot, runs, run)
        if target.dot_by_lane and dot.weight.itemsize > 1:
            # A widening multiply-add is one instruction there, and a sum of two is four.
            dot = replace(dot, depth=1)
        engine = cls
        if (dot.depth, dot.weight.itemsize) == (2, 1):
            engine = PairedEngine if paired else WideningEngine
        yield from engine.blocks(target, dot, runs, run)
        if dot.total == i32 and not target.dot_by_lane:
            yield from SplitEngine.blocks(target, dot, runs, run)

    @classmethod
    def blocks(cls, target: Target, dot: Dot, runs: int, run: int) -> Iterator["DotEngine"]:
        """The blocks that are worth trying, of those that fit the registers."""
        lanes, steps = target.vector_bytes // dot.total.itemsize, ceil_div(run, dot.depth)
        # Out of a loop, LLVM would load all of a long round's weights first, and spill them.
        unroll = min(cls.longest_round if steps >= 8 else 2, lanes) if target.dot_by_lane else 1
        for vectors in (6, 5, 4, 3, 2, 1):
            for height in range(1, 17):
                if cls._needs(height, vectors, target.dot_by_lane) <= target.registers:
                    block = height, vectors * lanes, runs, steps, dot.depth
                    yield cls(dot, *block, lanes, unroll, target.dot_by_lane)

    @staticmethod
    def _needs(height: int, vectors: int, by_lane: bool) -> int:
        """The registers for the sums, the weights, the activations and one product."""
        return (height + 1) * vectors + (height + 1 if by_lane else 1) + 1

    def cycles(self, g: Geometry, panels: int) -> float:
        down = rows_per_block(g.y[2], self.height)
        lines, blocks = ceil_div(g.y[1], down), ceil_div(g.y[2], self.height)
        # Each piece of a pixel is a store, unless whole pixels lie side by side.
        pieces = self.height * self.width.bit_count() / 2 * (panels > 1)
        step, size = self._step_cycles, self._step_size * self.dot.weight.itemsize
        if self.runs * self.steps * size > NEAR:
            step = max(step, size / _FAR_BYTES)
        block = self.runs * (self.steps * step + 1) + self._finishing + pieces + 4
        block += g.fused_cost / _PRODUCTS * self._code_registers
        leftovers = self.is_ragged(g) * (2 * self._registers + 20)
        return panels * lines * (blocks * block + leftovers)

    def is_ragged(self, g: Geometry) -> bool:
        return g.y[2] % self.height != 0

    def grain(self, g: Geometry) -> int:
        return 1 if self.is_ragged(g) else self.height

    @property
    def _finishing(self) -> float:
        """Four registers of sums make one of codes."""
        registers = self._registers
        return registers + 2 * ceil_div(registers, 4) + 1.5 * max(registers - _WINDOW, 0)

    @property
    def _code_registers(self) -> int:
        return ceil_div(self._registers, 4)

    @property
    def _registers(self) -> int:
        return self.height * self.width // self.lanes

    @property
    def _step_cycles(self) -> float:
        loads = self.width // self.lanes + self.height / (self.unroll if self.by_lane else 1)
        if self.by_lane:
            return max(self._registers / _PRODUCTS + loads * _NARROW_LOAD, _LATENCY)
        # Among equals, the block with fewer loads leaves more room for everything else.
        return max(self._registers / _PRODUCTS, loads / _LOADS, _LATENCY) + loads / 50

    def arrange(self, words: Array) -> Array:
        return words.transpose(0, 2, 3, 1)

    def sweep(self, k: CpuBuilder, conv: Convolution, band: Band, panels: Span) -> None:
        """The core by itself overlaps the finishing of one block and the products of the next."""
        ahead = conv.looking_ahead(k, panels)
        if conv.results.panels.total == 1:
            panels = Span(k.value(0, k.index), k.value(1, k.index))
        if conv.panels_inside:
            for block in conv.x.blocks(k, band, self.height):
                with k.loop(*panels) as panel:
                    self._block(k, conv, band, block, panel, ahead)
        else:
            with k.loop(*panels) as panel:
                for block in conv.x.blocks(k, band, self.height):
                    self._block(k, conv, band, block, panel, ahead)

    def _block(
        self,
        k: CpuBuilder,
        conv: Convolution,
        band: Band,
        block: Block,
        panel: Value,
        ahead: Callable[[int], None],
    ) -> None:
        x, results = conv.x, conv.results
        rows = [x.spacing(self.height, i) for i in range(self.height)]
        # There are no registers to spare for what the panel's blocks have in common.
        panel = k.pinned(panel, each_time=True)
        origin = conv.block(band, block.row, panel)
        totals = [[k.var(v) for v in row] for row in self._starts(conv.bias + panel * self.width)]

        def pixels(run: Value, element: Size) -> list[Pointer]:
            first = origin + x.run_offset(run) + element
            return [first + row * x.stride for row in rows]

        self._multiply(k, conv, totals, pixels, panel, block.runs or (0, self.runs), ahead)
        sums = self._rows(k, totals)
        with k.when(block.live >= self.height if conv.ragged else True):
            count, vectors = self._finished_together(k.target), len(sums) // self.height
            for first in range(0, self.height, count):
                column = results.column(k, k.pinned(panel, each_time=True) if first else panel)
                own = sums[first * vectors :][: count * vectors]
                places = [block.row + row for row in rows[first:][:count]]
                results.store(k, column, own, places, block.pixel + first)
        if conv.ragged:
            with k.when(block.live < self.height):
                for i, register in enumerate(sums):
                    conv.buffers.store(i * self.lanes, register)
                with k.loop(block.live) as pixel:
                    own = conv.buffers.load(pixel * self.width, self.width).split(self.lanes)
                    row = block.row + x.spacing(self.height, pixel)
                    results.store(k, results.column(k, panel), own, [row], block.pixel + pixel)

    def _finished_together(self, target: Target) -> int:
        """The pixels that share the loads of their factors. Kept too long, those would spill."""
        if target.registers > 16 or self._registers + 2 * self.width // self.lanes <= 13:
            return self.height
        return target.vector_bytes // math.gcd(target.vector_bytes, self.width)

    def _multiply(
        self,
        k: CpuBuilder,
        conv: Convolution,
        totals: list[list[Variable]],
        pixels: Rows,
        panel: Value,
        runs: tuple[Size, Size],
        ahead: Callable[[int], None],
    ) -> None:
        weights = conv.weights + panel * self.panel_size
        with k.loop(*runs) as run:
            for step, count in k.strides(0, self.steps, self.unroll):
                assert isinstance(count, int)
                filters = weights + (run * self.steps + step) * self._step_size
                self._round(k, totals, pixels(run, self._element(step)), filters, count)
                ahead(count)

    @property
    def _step_size(self) -> int:
        """The elements of a panel that one step takes."""
        return self.step * self.width

    def _element(self, step: Size) -> Size:
        """Where in a run a step's activations start."""
        return step * self.step

    def _starts(self, bias: Pointer) -> list[list[Value]]:
        """The block's registers before the first step."""
        return [bias.load(0, self.width).split(self.lanes)] * self.height

    def _rows(self, k: CpuBuilder, totals: list[list[Variable]]) -> list[Value]:
        """The block's registers after the last step, pixel by pixel."""
        return [total.get() for row in totals for total in row]

    def _round(
        self,
        k: CpuBuilder,
        totals: list[list[Variable]],
        pixels: Sequence[Pointer],
        filters: Pointer,
        count: int,
    ) -> None:
        activations = self._words(pixels)
        for step in range(count):
            weights = self._weights(filters, step)
            for row, row_totals in enumerate(totals):
                spread = self._spread(activations(row, step))
                for total, factors in zip(row_totals, weights, strict=True):
                    total.set(k.dot(total.get(), spread, factors))

    def _words(self, pixels: Sequence[Pointer]) -> Callable[[int, int], Value]:
        """A function that gives one pixel's activations for one step of the round, as a scalar."""
        words = [pixel.view(self.word) for pixel in pixels]
        if not self.by_lane:
            return lambda row, step: words[row].load(step)
        loaded = [row.load(0, self.unroll) for row in words]
        return lambda row, step: loaded[row][step]

    def _spread(self, word: Value) -> Value:
        return word.repeat(self.lanes).view(self.dot.activation)

    def _weights(self, filters: Pointer, step: int) -> list[Value]:
        columns = range(step * self.width, (step + 1) * self.width, self.lanes)
        return [filters.load(column * self.step, self.lanes * self.step) for column in columns]


@dataclass(frozen=True)
class SplitEngine(DotEngine):
    """Neighbouring lanes share a filter's products, so that few filters fill whole registers."""

    #: The lanes for each filter.
    shares: int

    @classmethod
    def blocks(cls, target: Target, dot: Dot, runs: int, run: int) -> Iterator["SplitEngine"]:
        for e, shares in product(DotEngine.blocks(target, dot, runs, run), (2, 4)):
            depth, lanes = shares * dot.depth, e.lanes // shares
            if e.height * e.width % (shares * e.lanes) == 0 and lanes > 1:
                block = e.height, e.width // shares, runs, ceil_div(run, depth), depth
                yield cls(replace(dot, depth=depth), *block, lanes, 1, False, shares)

    @property
    def _finishing(self) -> float:
        """Three instructions add up two registers."""
        merged = self._registers // self.shares
        return super()._finishing + 0.5 * (self._registers - merged)

    @property
    def _code_registers(self) -> int:
        return ceil_div(self._registers, 4 * self.shares)

    def _starts(self, bias: Pointer) -> list[list[Value]]:
        zero = bias.k.value(0, i32, self.lanes)
        lanes = [self.lanes * (i > 0) + j for j in range(self.lanes) for i in range(self.shares)]
        parts = (bias.load(i, self.lanes) for i in range(0, self.width, self.lanes))
        return [[bias.k.concat([part, zero]).shuffle(lanes) for part in parts]] * self.height

    def _rows(self, k: CpuBuilder, totals: list[list[Variable]]) -> list[Value]:
        merged = add_neighbours(k, super()._rows(k, totals), self.shares)
        return [part for register in merged for part in register.split(self.lanes)]

    def _words(self, pixels: Sequence[Pointer]) -> Callable[[int, int], Value]:
        # As 8-byte words, which one load can spread.
        return lambda row, step: pixels[row].load(step * self.step, self.step).view(i64)

    def _spread(self, word: Value) -> Value:
        return word.repeat(self.lanes * word.lanes).view(self.dot.activation)


@dataclass(frozen=True)
class WideningEngine(DotEngine):
    """For pairs of bytes, whose products pass through 16 bits on their way into the sums."""

    longest_round = 2

    @staticmethod
    def _needs(height: int, vectors: int, by_lane: bool) -> int:
        """Also a second step's weights, the spread activations, and products under way."""
        return DotEngine._needs(height, vectors, by_lane) + vectors + height + 3

    @property
    def _step_cycles(self) -> float:
        """Two instructions make a product, and spreading takes one of its own."""
        products = (2 * self._registers + self.height) / _PRODUCTS
        return max(products + self.width // self.lanes * _NARROW_LOAD, _LATENCY)


@dataclass(frozen=True)
class PairedEngine(WideningEngine):
    """Two steps' products widen together. They fit 16 bits unless all four factors are −128."""

    @staticmethod
    def suits(weights: Tensor) -> bool:
        """Whether no two lowest codes are a step apart. A dead filter is all zero points."""
        lowest = code_range(weights.dtype)[0]
        marks = weights.values.reshape(weights.shape[0], -1) == lowest
        return not (
            np.any(marks[:, 2:] & marks[:, :-2]) or np.any(weights.spec.zero_point == lowest)
        )

    def _round(
        self,
        k: CpuBuilder,
        totals: list[list[Variable]],
        pixels: Sequence[Pointer],
        filters: Pointer,
        count: int,
    ) -> None:
        activations, ones = self._words(pixels), k.value(1, i16, 2 * self.lanes)
        for first in range(0, count, 2):
            weights = {s: self._weights(filters, s) for s in range(first, min(first + 2, count))}
            for row, row_totals in enumerate(totals):
                spread = {s: self._spread(activations(row, s)).cast(i16) for s in weights}
                for i, total in enumerate(row_totals):
                    products = [spread[step] * weights[step][i].cast(i16) for step in weights]
                    total.set(k.dot(total.get(), sum(products[1:], products[0]), ones))


@dataclass(frozen=True)
class SquareEngine(DotEngine):
    """Each register holds the sums of two pixels by two filters, and takes twice the products."""

    @classmethod
    def blocks(cls, target: Target, dot: Dot, runs: int, run: int) -> Iterator["SquareEngine"]:
        deep = replace(dot, depth=2 * dot.depth)
        steps = ceil_div(run, deep.depth)
        unroll = 2 if steps >= 4 else 1
        for height, width in product((2, 4, 6, 8), range(24, 0, -4)):
            # Beside the sums are two steps' activations, and some weights.
            if height * width // 4 + height + 4 <= target.registers:
                yield cls(deep, height, width, runs, steps, deep.depth, 4, unroll, by_lane=True)

    @property
    def _finishing(self) -> float:
        """The sums are shuffled into rows at the end."""
        return super()._finishing + self._registers / _PRODUCTS

    @property
    def _step_cycles(self) -> float:
        """Joining two pixels' activations takes the place of a product."""
        loads = self.width / 2 + self.height / self.unroll
        return max((self._registers + self.height / 2) / _PRODUCTS + loads * _NARROW_LOAD, _LATENCY)

    def _starts(self, bias: Pointer) -> list[list[Value]]:
        pairs = [bias.load(column, 2).repeat(4) for column in range(0, self.width, 2)]
        return [pairs] * (self.height // 2)

    def _rows(self, k: CpuBuilder, totals: list[list[Variable]]) -> list[Value]:
        return [
            k.concat([left.get().view(i64), right.get().view(i64)])[pixel::2].view(self.dot.total)
            for squares in totals
            for pixel in range(2)
            for left, right in zip(squares[::2], squares[1::2], strict=True)
        ]

    def _round(
        self,
        k: CpuBuilder,
        totals: list[list[Variable]],
        pixels: Sequence[Pointer],
        filters: Pointer,
        count: int,
    ) -> None:
        rows = [pixel.view(self.word).load(0, self.unroll) for pixel in pixels]
        for step in range(count):
            pairs = [k.concat(rows[i : i + 2])[step :: self.unroll] for i in range(0, len(rows), 2)]
            for column, squares in enumerate(zip(*totals, strict=True)):
                weights = filters.load((step * self.width + 2 * column) * self.step, 2 * self.step)
                for total, pair in zip(squares, pairs, strict=True):
                    total.set(k.dot_square(total.get(), pair.view(self.dot.activation), weights))
