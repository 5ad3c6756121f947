"""Pooling. A thread takes a tile of results, a few rows high."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from zeropoint.ir import Node
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.kernels.storage import elements
from zeropoint.lang import Pointer, Size, Value, ceil_div, f32, i32, round_up, u8, u32
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel, both
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import Reduce, averaging, same_encoding
from zeropoint.quant import Array

from .folding import ToMean, Totals
from .indexing import Bytes, Grid, vector_lanes, within
from .launch import Launch
from .reduce import reduction
from .window import Axis, axes_of

#: Windows of up to this many taps are unrolled.
_UNROLLED = 25
_WIDEST_TILE = 8

#: Gives the taps of one input row, from its first one's offset and whether the row exists.
Reader = Callable[[Value, Value], list[Value]]


class Tile(NamedTuple):
    """A thread's results. One of several columns has all channels."""

    height: int
    width: int
    depth: int


@dataclass(frozen=True)
class ByWindow:
    """A float32 that depends on how many of a window's taps count."""

    #: [kind of row][column], and where each row's start.
    numbers: Pointer
    starts: Pointer

    @classmethod
    def of(cls, site: Site[Pool], of_counts: Callable[[Array], Array]) -> "ByWindow":
        op, x = site.op, site.inputs[0].spec
        kinds, kind = np.unique(op.counts(x, 0), return_inverse=True)
        across = np.pad(op.counts(x, 1), (0, -site.output.shape[2] % _WIDEST_TILE), "edge")
        numbers = np.asarray(of_counts(np.outer(kinds, across)), np.float32)
        starts = kind.astype(site.index) * (len(across) // _WIDEST_TILE)
        return cls(site.constant(numbers), site.constant(starts))

    def __call__(self, row: Value, column: Value, tile: Tile) -> Value:
        numbers = self.numbers.load(self.starts.load(row) * _WIDEST_TILE + column, tile.width)
        return numbers.shuffle(np.arange(tile.width).repeat(tile.depth))


@dataclass(frozen=True)
class Closing:
    """Turns the totals of one row of a tile into results."""

    finish: Finish

    def __call__(self, k: GpuBuilder, total: Value, row: Value, column: Value, tile: Tile) -> Value:
        return self.finish(k, total)


@dataclass(frozen=True)
class Average(Closing):
    finish: Rescaled
    multipliers: ByWindow

    def __call__(self, k: GpuBuilder, total: Value, row: Value, column: Value, tile: Tile) -> Value:
        return self.finish.by(k, total, [self.multipliers(row, column, tile)])


@dataclass(frozen=True)
class RootMeanSquare(Closing):
    counts: ByWindow

    def __call__(self, k: GpuBuilder, total: Value, row: Value, column: Value, tile: Tile) -> Value:
        return self.finish(k, k.math("sqrt", total.cast(f32) / self.counts(row, column, tile)))


@dataclass(frozen=True)
class Pooling(GpuKernel):
    x: Pointer
    #: The elements of `x`, if tiles do not start at whole words of it.
    size: Size | None
    channels: int
    #: [image, row, column, vector of channels]
    tiles: Grid
    tile: Tile
    #: Whether the tiles fill a row of the result exactly.
    even: bool
    axes: tuple[Axis, Axis]
    unrolled: bool
    totals: Totals
    close: Closing
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        (rows, columns), (height, width, depth) = self.axes, self.tile
        with self.tiles.item(k) as (image, tile_row, tile_column, vector):
            first, column, channel = tile_row * height, tile_column * width, vector * depth
            if self.channels % depth:
                channel = k.min(channel, self.channels - depth)
            top, left = rows.start(first), columns.start(column)
            corner = ((image * rows.inputs + top) * columns.inputs + left) * self.channels + channel
            x = self.x if self.size is None else Bytes(k, self.x, self.size)
            windows = (self._unrolled if self.unrolled else self._looped)(k, x, corner, top, left)
            pitch = self.tiles.inner[1].size * width if self.even else columns.outputs
            live: Size = width * depth if self.even else (columns.outputs - column) * depth
            values, pieces = [], []
            for i, window in enumerate(windows):
                row = k.min(first + i, rows.outputs - 1) if i else first
                total = self.totals.close(k, window, rows.taps * columns.taps)
                values.append(self.close(k, total, row, column, self.tile))
                offset = ((image * rows.outputs + row) * pitch + column) * self.channels
                exists = k.select(first + i < rows.outputs, live, 0) if i else live
                pieces.append(
                    Piece(offset + channel if width == 1 else offset, total.lanes, exists)
                )
            self.y.store(k, k.concat(values), *pieces)

    def _unrolled(
        self, k: GpuBuilder, x: Pointer | Bytes, corner: Value, top: Value, left: Value
    ) -> list[Value]:
        """Each input row is folded once, for all the windows that it lies in."""
        (rows, columns), totals = self.axes, self.totals
        read = (self._pixels if self.tile.width == 1 else self._runs)(k, x, left)
        taps = {
            i: read(corner + i * columns.inputs * self.channels, within(top + i, rows.inputs))
            for i in rows.reach(self.tile.height)
        }
        lines = {}
        for i, (first, *others) in taps.items():
            lines[i] = totals.add(k, None, first, 0)
            for tap in others:
                lines[i] = totals.add(k, lines[i], tap, 0)
        return [
            functools.reduce(functools.partial(totals.merge, k), map(lines.__getitem__, window))
            for window in map(rows.positions, range(self.tile.height))
        ]

    def _pixels(self, k: GpuBuilder, x: Pointer | Bytes, left: Value) -> Reader:
        """Each tap is a load."""
        columns = self.axes[1]
        across = {j: columns.holds(left + j) for j in columns.positions(0)}
        return lambda line, down: [
            self._tap(k, x, line + j * self.channels, both(down, across[j])) for j in across
        ]

    def _runs(self, k: GpuBuilder, x: Pointer | Bytes, left: Value) -> Reader:
        """One run of bytes holds all taps of a row of windows."""
        columns, (_, width, depth) = self.axes[1], self.tile
        pixels = range(columns.reach(width)[-1] + 1)
        lanes = round_up(len(pixels) * depth, 4)
        inside = k.concat(
            [k.select(within(left + j, columns.inputs), k.value(255, u8), 0) for j in pixels]
        )
        mask = inside.shuffle(min(lane // depth, pixels[-1]) for lane in range(lanes)).view(u32)
        fill = self._fill(k, lanes).view(u32)
        picks = np.array([columns.positions(result) for result in range(width)]).T
        orders = picks[..., None] * depth + np.arange(depth)

        def read(line: Value, down: Value) -> list[Value]:
            words = x.load(line, lanes).view(u32)
            run = k.select(down, fill ^ ((words ^ fill) & mask), fill).view(self.x.dtype)
            return [run.shuffle(order.ravel()) for order in orders]

        return read

    def _looped(
        self, k: GpuBuilder, x: Pointer | Bytes, corner: Value, top: Value, left: Value
    ) -> list[Value]:
        rows, columns = self.axes
        total = k.var(self.totals.none(k, self.tile.depth))
        with k.loop(rows.taps) as i, k.loop(columns.taps) as j:
            down, across = i * rows.dilation, j * columns.dilation
            inside = both(rows.holds(top + down), columns.holds(left + across))
            distance = down * columns.inputs + across
            tap = self._tap(k, x, corner + distance * self.channels, inside)
            # Padding ties with the lowest element, so it takes the position that loses ties.
            pixel = top * columns.inputs + left + distance
            position = k.select(inside, pixel, rows.inputs * columns.inputs)
            total.set(self.totals.add(k, total.get(), tap, position))
        return [total.get()]

    def _tap(self, k: GpuBuilder, x: Pointer | Bytes, offset: Value, inside: Value | bool) -> Value:
        fill = self._fill(k, self.tile.depth)
        if isinstance(x, Pointer):
            return k.load_if(inside, x + offset, fill)
        words = x.load(offset, fill.lanes).view(u32)
        return k.select(inside, words, fill.view(u32)).view(fill.dtype)

    def _fill(self, k: GpuBuilder, lanes: int) -> Value:
        """What a tap outside the input reads: real zero, or what never wins."""
        fold = self.totals.fold
        fill = fold.zero_point if isinstance(fold, Sum) else fold.filler
        fill = fill.cast(self.x.dtype) if isinstance(fill, Value) else fill
        return k.value(fill, self.x.dtype, lanes)


def _is_unrolled(site: Site[Any]) -> bool:
    return math.prod(site.op.window) <= _UNROLLED and isinstance(site.op, Pool)


def choose_tile(site: Site[Any]) -> Tile:
    """Windows that overlap share rows, which a taller tile loads and folds only once.

    Bytes come by whole words: from several pixels, or with a last vector that overlaps another.
    """
    op, x, channels = site.op, site.inputs[0], site.output.shape[3]
    crowded = not site.specialised or site.output.spec.size >= 16384 * site.target.cores
    height = 1
    if crowded and _is_unrolled(site) and op.stride[0] < op.window[0]:
        height = 4 if op.stride[0] == 1 and op.window[0] <= 3 else 2
    depth = min(vector_lanes(channels, x.dtype), WIDEST if isinstance(op, Pool) else 4)
    if x.dtype.itemsize > 1 or depth >= 4:
        return Tile(height, 1, depth)
    if channels > 4:
        return Tile(height, 1, 8 if channels > 8 else 4)
    if not _is_unrolled(site) or op.stride[1] > 4 or op.dilation[1] > 2:
        return Tile(height, 1, depth)
    wide = channels == 1 and site.output.shape[2] % _WIDEST_TILE == 0
    return Tile(height, _WIDEST_TILE if wide else 4, channels)


def _launch(site: Site[Any], totals: Totals, close: Closing) -> Launch:
    (x,), (batch, *sizes), tile = site.inputs, site.output.shape, choose_tile(site)
    tiles, channels = (batch, *map(ceil_div, sizes, tile)), sizes[2]
    kernel = Pooling(
        elements(site),
        site.size(x.spec.size) if tile.width > 1 or channels % tile.depth else None,
        channels,
        Grid.of(site, tiles),
        tile,
        sizes[1] % tile.width == 0,
        axes_of(site, site.op.window),
        _is_unrolled(site),
        totals,
        close,
        Epilogue.of(site),
    )
    return Launch.over(site, kernel, math.prod(tiles))


def _maximum(site: Site[Pool]) -> Launch:
    x = site.inputs[0].spec
    totals = Totals.of(Extreme(stored_type(x.dtype), largest=True), 1)
    return _launch(site, totals, Closing(recoding(x, site.output.spec, site)))


def _sums(site: Site[Pool], kind: type[Sum | Squares]) -> Totals:
    x = site.inputs[0].spec
    return Totals.of(kind(x.dtype, site.offset(x.zero_point, i32)), math.prod(site.op.window))


def _covers_the_image(site: Site[Pool]) -> bool:
    op = site.op
    whole = op.window == site.inputs[0].shape[1:3] and site.output.shape[1:3] == (1, 1)
    return whole and not np.any(op.padding) and op.kind != "l2" and not _is_unrolled(site)


@candidate(Pool, when=_covers_the_image, fuses=in_epilogue)
def pool_globally(site: Site[Pool]) -> list[Launch]:
    """One window covers the image, so many threads share it, as in a reduction."""
    op = Reduce("max" if site.op.kind == "max" else "mean", (1, 2), keepdims=True)
    alike: Site[Any] = copy.copy(site)
    alike.node = Node(op, site.inputs, site.output)
    return reduction(alike)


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
    if x.quant is not None and same_encoding(x, out):
        finish = replace(finish, rescaler=ToMean(out.dtype, site.offset(out.zero_point, i32)))
    multipliers = ByWindow.of(site, lambda counts: op.rescaling(out, x, counts).multiplier)
    return _launch(site, _sums(site, Sum), Average(finish, multipliers))


@candidate(Pool, when=lambda site: site.op.kind == "l2", fuses=in_epilogue)
def l2_pool(site: Site[Pool]) -> Launch:
    """An exact sum of squares, then one root."""
    x, out = site.inputs[0].spec, site.output.spec
    finish = Rescaled.of(averaging(x, out), site, span(x.dtype) + 1)
    return _launch(
        site, _sums(site, Squares), RootMeanSquare(finish, ByWindow.of(site, np.asarray))
    )


@candidate(PoolIndices, when=lambda site: site.inputs[0].dtype.itemsize <= 4, fuses=in_epilogue)
def max_pool_indices(site: Site[PoolIndices]) -> Launch:
    """The maximum of keys that hold each element above its position."""
    x = site.inputs[0]
    place = Place(stored_type(x.dtype), largest=True, last=False)
    totals = Totals.of(place, x.shape[1] * x.shape[2] + 1)
    return _launch(site, totals, Closing(Index(place, 0, site.output.dtype)))


CANDIDATES = (pool_globally, max_pool, max_pool_requantizing, avg_pool, l2_pool, max_pool_indices)
