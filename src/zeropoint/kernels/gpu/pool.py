"""Pooling. A thread takes one vector of channels, for a few results below each other."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.arith.folds import (
    Extreme,
    Finish,
    Index,
    Place,
    Rescaled,
    Squares,
    Sum,
    recoding,
    span,
    stored_type,
)
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.cpu.folding import elements
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, f32, i32
from zeropoint.lang.gpu import GpuBuilder, GpuKernel, both
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import averaging, same_encoding
from zeropoint.quant import Array

from .folding import Totals
from .indexing import Grid, vector_lanes, within
from .launch import Launch
from .window import Axis, axes_of

#: Windows of up to this many taps are unrolled.
_UNROLLED = 25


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


class Closing(ABC):
    @abstractmethod
    def __call__(self, k: GpuBuilder, total: Value, row: Value, column: Value) -> Value:
        """The result at this row and column."""


@dataclass(frozen=True)
class Anywhere(Closing):
    finish: Finish

    def __call__(self, k: GpuBuilder, total: Value, row: Value, column: Value) -> Value:
        return self.finish(k, total)


@dataclass(frozen=True)
class Average(Closing):
    multipliers: ByWindow
    finish: Rescaled

    def __call__(self, k: GpuBuilder, total: Value, row: Value, column: Value) -> Value:
        return self.finish.by(k, total, [self.multipliers(row, column)])


@dataclass(frozen=True)
class RootMeanSquare(Closing):
    counts: ByWindow
    finish: Rescaled

    def __call__(self, k: GpuBuilder, total: Value, row: Value, column: Value) -> Value:
        return self.finish(k, k.math("sqrt", total.cast(f32) / self.counts(row, column)))


@dataclass(frozen=True)
class Pooling(GpuKernel):
    x: Pointer
    #: [image, tile, column, vector of channels]
    tiles: Grid
    axes: tuple[Axis, Axis]
    #: The results in a tile, and whether their windows are unrolled.
    height: int
    unrolled: bool
    lanes: int
    totals: Totals
    close: Closing
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        rows, columns = self.axes
        channels = self.tiles.inner[-1].size * self.lanes
        with self.tiles.item(k) as (image, tile, column, vector):
            first = tile * self.height
            top, left = rows.start(first), columns.start(column)
            x = self.x + (image * rows.inputs * columns.inputs * channels + vector * self.lanes)
            windows = (self._unrolled if self.unrolled else self._looped)(k, x, top, left, channels)
            values, pieces = [], []
            for i, window in enumerate(windows):
                row = k.min(first + i, rows.outputs - 1) if i else first
                total = self.totals.close(k, window, rows.taps * columns.taps)
                values.append(self.close(k, total, row, column))
                pixel = (image * rows.outputs + row) * columns.outputs + column
                live = k.select(first + i < rows.outputs, self.lanes, 0) if i else None
                pieces.append(Piece(pixel * channels + vector * self.lanes, self.lanes, live))
            self.y.store(k, k.concat(values), *pieces)

    def _unrolled(
        self, k: GpuBuilder, x: Pointer, top: Value, left: Value, channels: Size
    ) -> list[Value]:
        """Each input row is folded once, for all the windows that it lies in."""
        (rows, columns), totals, fill = self.axes, self.totals, self._fill(k)
        corner = x + (top * columns.inputs + left) * channels
        across = {j: columns.holds(left + j) for j in columns.positions(0)}
        taps = {}
        for i in rows.reach(self.height):
            line = corner + i * columns.inputs * channels
            down = within(top + i, rows.inputs)
            taps[i] = [k.load_if(both(down, across[j]), line + j * channels, fill) for j in across]
        lines = {}
        for i, (first, *others) in taps.items():
            lines[i] = totals.add(k, None, first, 0)
            for tap in others:
                lines[i] = totals.add(k, lines[i], tap, 0)
        return [
            functools.reduce(functools.partial(totals.merge, k), map(lines.__getitem__, window))
            for window in map(rows.positions, range(self.height))
        ]

    def _looped(
        self, k: GpuBuilder, x: Pointer, top: Value, left: Value, channels: Size
    ) -> list[Value]:
        rows, columns = self.axes
        total = k.var(self.totals.none(k, self.lanes))
        with k.loop(rows.taps) as i, k.loop(columns.taps) as j:
            row, column = top + i * rows.dilation, left + j * columns.dilation
            pixel = row * columns.inputs + column
            inside = both(rows.holds(row), columns.holds(column))
            tap = k.load_if(inside, x + pixel * channels, self._fill(k))
            # Padding ties with the lowest element, so it takes the position that loses ties.
            position = k.select(inside, pixel, rows.inputs * columns.inputs)
            total.set(self.totals.add(k, total.get(), tap, position))
        return [total.get()]

    def _fill(self, k: GpuBuilder) -> Value:
        """What a tap outside the input reads: real zero, or what never wins."""
        fold = self.totals.fold
        fill = fold.zero_point if isinstance(fold, Sum) else fold.filler
        fill = fill.cast(self.x.dtype) if isinstance(fill, Value) else fill
        return k.value(fill, self.x.dtype, self.lanes)


def choose_height(site: Site[Any]) -> int:
    """Windows that overlap share rows, which a taller tile loads and folds only once."""
    op, threads = site.op, site.output.spec.size // 16
    if op.stride[0] >= op.window[0] or (site.specialised and threads < 1024 * site.target.cores):
        return 1
    return 4 if op.stride[0] == 1 and op.window[0] <= 3 else 2


def _launch(site: Site[Any], totals: Totals, close: Closing) -> Launch:
    op, x, (batch, rows, columns, channels) = site.op, site.inputs[0], site.output.shape
    unrolled = math.prod(op.window) <= _UNROLLED and isinstance(op, Pool)
    height = choose_height(site) if unrolled else 1
    lanes = min(vector_lanes(channels, x.dtype), 16 if isinstance(op, Pool) else 4)
    tiles = batch, ceil_div(rows, height), columns, channels // lanes
    kernel = Pooling(
        elements(site),
        Grid.of(site, tiles),
        axes_of(site, op.window),
        height,
        unrolled,
        lanes,
        totals,
        close,
        Epilogue.of(site),
    )
    return Launch.over(site, kernel, math.prod(tiles))


def _maximum(site: Site[Pool]) -> Launch:
    x = site.inputs[0].spec
    totals = Totals.of(Extreme(stored_type(x.dtype), largest=True), 1)
    return _launch(site, totals, Anywhere(recoding(x, site.output.spec, site)))


def _sums(site: Site[Pool], kind: type[Sum | Squares]) -> Totals:
    x = site.inputs[0].spec
    return Totals.of(kind(x.dtype, site.offset(x.zero_point, i32)), math.prod(site.op.window))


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
    op, x, out = site.op, site.inputs[0].spec, site.output.spec
    finish = Rescaled.of(averaging(x, out), site, math.prod(op.window) * span(x.dtype))
    multipliers = ByWindow.of(site, lambda counts: op.rescaling(out, x, counts).multiplier)
    return _launch(site, _sums(site, Sum), Average(multipliers, finish))


@candidate(Pool, when=lambda site: site.op.kind == "l2", fuses=in_epilogue)
def l2_pool(site: Site[Pool]) -> Launch:
    """An exact sum of squares, then one root."""
    x, out = site.inputs[0].spec, site.output.spec
    finish = Rescaled.of(averaging(x, out), site, span(x.dtype) + 1)
    return _launch(
        site, _sums(site, Squares), RootMeanSquare(ByWindow.of(site, np.asarray), finish)
    )


@candidate(PoolIndices, when=lambda site: site.inputs[0].dtype.itemsize <= 4, fuses=in_epilogue)
def max_pool_indices(site: Site[PoolIndices]) -> Launch:
    """The maximum of keys that hold each element above its position."""
    x = site.inputs[0]
    place = Place(stored_type(x.dtype), largest=True, last=False)
    totals = Totals.of(place, x.shape[1] * x.shape[2] + 1)
    return _launch(site, totals, Anywhere(Index(place, 0, site.output.dtype)))


CANDIDATES = (max_pool, max_pool_requantizing, avg_pool, l2_pool, max_pool_indices)
