"""Pooling. A thread takes one vector of channels, for a few results below each other."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, f32
from zeropoint.lang.gpu import GpuBuilder, GpuKernel, both
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import averaging, same_encoding
from zeropoint.quant import Array, DType

from .folds import Extreme, Fold, Leader, Recoding, Scaling, State, Sum, element_type, worst
from .indexing import Grid, vector_lanes, within
from .launch import Launch
from .window import Axis, axes_of

#: Windows of up to this many taps are unrolled.
_UNROLLED = 25


class Finish(ABC):
    @abstractmethod
    def __call__(self, k: GpuBuilder, state: State, row: Value, column: Value) -> Value:
        """The result at this row and column."""


@dataclass(frozen=True)
class Maximum(Finish):
    recoding: Recoding | None

    def __call__(self, k: GpuBuilder, state: State, row: Value, column: Value) -> Value:
        return self.recoding(k, state[0]) if self.recoding else state[0]


@dataclass(frozen=True)
class Place(Finish):
    dtype: DType

    def __call__(self, k: GpuBuilder, state: State, row: Value, column: Value) -> Value:
        return state[1].cast(self.dtype)


@dataclass(frozen=True)
class ByWindow:
    """A float32 that depends on how many of a window's taps count."""

    #: For each row and each column of the result, its share of an index into `numbers`.
    rows: Pointer
    columns: Pointer
    numbers: Pointer

    @classmethod
    def of(cls, site: Site[Pool], of_counts: Any) -> "ByWindow":
        x = site.inputs[0].spec
        (down, rows), (across, columns) = (
            np.unique(site.op.counts(x, axis), return_inverse=True) for axis in (0, 1)
        )
        numbers: Array = np.asarray(of_counts(np.outer(down, across)), np.float32)
        shares = (rows * len(across)).astype(site.index), columns.astype(site.index)
        return cls(*map(site.constant, (*shares, numbers)))

    def __call__(self, row: Value, column: Value) -> Value:
        return self.numbers.load(self.rows.load(row) + self.columns.load(column))


@dataclass(frozen=True)
class Average(Finish):
    #: What the zero point adds to a window's sum, since padding reads as the zero point too.
    excess: Value | int
    multipliers: ByWindow
    scaling: Scaling

    def __call__(self, k: GpuBuilder, state: State, row: Value, column: Value) -> Value:
        return self.scaling(k, state[0] - self.excess, self.multipliers(row, column))


@dataclass(frozen=True)
class RootMeanSquare(Finish):
    counts: ByWindow
    scaling: Scaling

    def __call__(self, k: GpuBuilder, state: State, row: Value, column: Value) -> Value:
        return self.scaling(k, k.math("sqrt", state[0].cast(f32) / self.counts(row, column)))


@dataclass(frozen=True)
class Pooling(GpuKernel):
    x: Pointer
    #: What a tap outside the input reads.
    fill: Value
    #: [image, tile, column, vector of channels]
    tiles: Grid
    axes: tuple[Axis, Axis]
    #: The results in a tile, and whether their windows are unrolled.
    height: int
    unrolled: bool
    lanes: int
    fold: Fold
    finish: Finish
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        rows, columns = self.axes
        channels = self.tiles.inner[-1].size * self.lanes
        with self.tiles.item(k) as (image, tile, column, vector):
            first = tile * self.height
            top, left = rows.start(first), columns.start(column)
            x = self.x + (image * rows.inputs * columns.inputs * channels + vector * self.lanes)
            states = (self._unrolled if self.unrolled else self._looped)(k, x, top, left, channels)
            results, pieces = [], []
            for i, state in enumerate(states):
                row = k.min(first + i, rows.outputs - 1) if i else first
                results.append(self.finish(k, state, row, column))
                pixel = (image * rows.outputs + row) * columns.outputs + column
                live = k.select(first + i < rows.outputs, self.lanes, 0) if i else None
                pieces.append(Piece(pixel * channels + vector * self.lanes, self.lanes, live))
            self.y.store(k, k.concat(results), *pieces)

    def _unrolled(
        self, k: GpuBuilder, x: Pointer, top: Value, left: Value, channels: Size
    ) -> list[State]:
        """Each input row is folded once, for all the windows that it lies in."""
        (rows, columns), fill = self.axes, self.fill.repeat(self.lanes)
        corner = x + (top * columns.inputs + left) * channels
        across = {j: columns.holds(left + j) for j in columns.positions(0)}
        taps = {}
        for i in rows.reach(self.height):
            line = corner + i * columns.inputs * channels
            down = within(top + i, rows.inputs)
            taps[i] = [k.load_if(both(down, across[j]), line + j * channels, fill) for j in across]
        lines = {}
        for i, line_taps in taps.items():
            lines[i] = self.fold.start(k, self.lanes)
            for tap in line_taps:
                lines[i] = self.fold.add(k, lines[i], tap, top)
        merge = functools.partial(self.fold.merge, k)
        return [
            functools.reduce(merge, (lines[i] for i in rows.positions(result)))
            for result in range(self.height)
        ]

    def _looped(
        self, k: GpuBuilder, x: Pointer, top: Value, left: Value, channels: Size
    ) -> list[State]:
        rows, columns = self.axes
        state = [k.var(value) for value in self.fold.start(k, self.lanes)]
        with k.loop(rows.taps) as i, k.loop(columns.taps) as j:
            row, column = top + i * rows.dilation, left + j * columns.dilation
            pixel, inside = (
                row * columns.inputs + column,
                both(rows.holds(row), columns.holds(column)),
            )
            tap = k.load_if(inside, x + pixel * channels, self.fill.repeat(self.lanes))
            # Padding ties with the lowest element, so it takes the index that loses ties.
            index = k.select(inside, pixel, worst("min", k.index))
            added = self.fold.add(k, [variable.get() for variable in state], tap, index)
            for variable, value in zip(state, added, strict=True):
                variable.set(value)
        return [[variable.get() for variable in state]]


def choose_height(site: Site[Any]) -> int:
    """Windows that overlap share rows, which a taller tile loads and folds only once."""
    op, threads = site.op, site.output.spec.size // 16
    if op.stride[0] >= op.window[0] or (site.specialised and threads < 1024 * site.target.cores):
        return 1
    return 4 if op.stride[0] == 1 and op.window[0] <= 3 else 2


def _launch(site: Site[Any], fold: Fold, fill: float, finish: Finish) -> Launch:
    op, x, (batch, rows, columns, channels) = site.op, site.inputs[0], site.output.shape
    unrolled = math.prod(op.window) <= _UNROLLED and isinstance(op, Pool)
    height = choose_height(site) if unrolled else 1
    lanes = min(vector_lanes(channels, x.dtype), 16 if isinstance(op, Pool) else 4)
    tiles = batch, ceil_div(rows, height), columns, channels // lanes
    kernel = Pooling(
        site.read(x),
        site.scalar(fill, element_type(x.spec)),
        Grid.of(site, tiles),
        axes_of(site, op.window),
        height,
        unrolled,
        lanes,
        fold,
        finish,
        Epilogue.of(site),
    )
    return Launch.over(site, kernel, math.prod(tiles))


def _maximum(site: Site[Pool]) -> Launch:
    dtype = element_type(site.inputs[0].spec)
    return _launch(site, Extreme("max", dtype), worst("max", dtype), Maximum(Recoding.of(site)))


def _keeps_codes(site: Site[Pool]) -> bool:
    return site.op.kind == "max" and same_encoding(site.inputs[0].spec, site.output.spec)


@candidate(Pool, when=_keeps_codes, fuses=in_epilogue)
def max_pool(site: Site[Pool]) -> Launch:
    """Equal quantization: the largest code is the result, with no requantization."""
    return _maximum(site)


@candidate(Pool, when=lambda site: site.op.kind == "max", fuses=in_epilogue)
def max_pool_requantizing(site: Site[Pool]) -> Launch:
    """The quantization changes, so each window's largest code is requantized."""
    return _maximum(site)


@candidate(Pool, when=lambda site: site.op.kind == "avg", fuses=in_epilogue)
def avg_pool(site: Site[Pool]) -> Launch:
    """An exact sum and one rounding, which any change of scale joins."""
    x, out, taps = site.inputs[0].spec, site.output.spec, math.prod(site.op.window)
    fold = Sum.of(site, taps)
    finish = Average(
        site.offset(x.zero_point * taps, fold.dtype),
        ByWindow.of(site, lambda counts: site.op.rescaling(out, x, counts).multiplier),
        Scaling.of(site, averaging(x, out), np.inf if x.quant is None else 2.0**17),
    )
    return _launch(site, fold, x.zero_point, finish)


@candidate(Pool, when=lambda site: site.op.kind == "l2", fuses=in_epilogue)
def l2_pool(site: Site[Pool]) -> Launch:
    """An exact sum of squares, then one root."""
    x, out = site.inputs[0].spec, site.output.spec
    finish = RootMeanSquare(ByWindow.of(site, np.asarray), Scaling.of(site, averaging(x, out)))
    return _launch(
        site, Sum.of(site, math.prod(site.op.window), squares=True), x.zero_point, finish
    )


@candidate(PoolIndices, fuses=in_epilogue)
def max_pool_indices(site: Site[PoolIndices]) -> Launch:
    """Each window's first maximum."""
    dtype = element_type(site.inputs[0].spec)
    return _launch(site, Leader("max", dtype), worst("max", dtype), Place(site.output.dtype))


CANDIDATES = (max_pool, max_pool_requantizing, avg_pool, l2_pool, max_pool_indices)
