"""Pooling in two passes: down the window's rows into a buffer, then along its columns.

The first pass sees a row as one run of elements, and the second takes as many pixels as fit a
vector, so vectors are full whatever the channels.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zeropoint.arith import folds
from zeropoint.arith.folds import Finish, Fold, Place, Rescaled, span, stored_type
from zeropoint.arith.rescale import prepare
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.reductions import keeps_encoding, zero_point_of
from zeropoint.kernels.site import Site
from zeropoint.kernels.storage import elements, results
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    ceil_div,
    f32,
    i32,
    i64,
    round_up,
)
from zeropoint.lang.values import S
from zeropoint.ops.pool import Pool, PoolIndices, Windowed
from zeropoint.ops.reduce import averaging
from zeropoint.ops.window import extent
from zeropoint.quant import Array, DType

from .folding import block_lanes, clear, lanes_for
from .launch import Launch

#: The buffer between the passes stays in the first-level cache.
_BUFFER_BYTES = 16384
#: Windows up to this size along an axis are unrolled.
_UNROLLED = 5
#: A shuffle draws one vector of pixels from at most this many.
_SHUFFLED = 4


class Spot(NamedTuple):
    """Where a vector of totals lies in the output's plane."""

    row: Value
    column: Size
    #: For each lane, how many pixels it lies after `column`.
    pixels: list[int]


class Closing(ABC):
    """Turns the totals of windows into results."""

    @abstractmethod
    def __call__(self, k: CpuBuilder, totals: Value, spot: Spot) -> Value: ...


@dataclass(frozen=True)
class Anywhere(Closing):
    finish: Finish

    def __call__(self, k: CpuBuilder, totals: Value, spot: Spot) -> Value:
        return self.finish(k, totals)


@dataclass(frozen=True)
class ByCount(Closing):
    """Windows at the edges count fewer taps, so the numbers that depend on that are tables."""

    finish: Rescaled
    #: Whether the one table holds the counts, for the root of the mean. Else they hold factors.
    root: bool
    tables: tuple[Pointer, ...]
    #: Where each output row's entries start.
    starts: Pointer

    def __call__(self, k: CpuBuilder, totals: Value, spot: Spot) -> Value:
        start, lanes = self.starts.load(spot.row) + spot.column, 1 << max(spot.pixels).bit_length()
        numbers = [table.load(start, lanes).shuffle(spot.pixels) for table in self.tables]
        if self.root:
            return self.finish(k, k.math("sqrt", totals.cast(f32) / numbers[0]))
        return self.finish.by(k, totals, numbers)


@dataclass(frozen=True)
class Slide:
    """The window along one axis."""

    size: Size
    outputs: Size
    padding: Size
    window: int
    stride: int
    dilation: int

    def start(self, output: Size) -> Size:
        return output * self.stride - self.padding

    def reach(self, outputs: S) -> S:
        """The inputs from the first tap of so many outputs to the last."""
        return (outputs - 1) * self.stride + extent(self.window, self.dilation)


@dataclass(frozen=True)
class InPlane(Closing):
    """From the winning tap to its index in the input's plane."""

    place: Place
    down: Slide
    across: Slide
    dtype: DType

    def __call__(self, k: CpuBuilder, totals: Value, spot: Spot) -> Value:
        down, across = self.down, self.across
        tap = self.place.position(totals).cast(i32)
        row = tap // across.window
        column = (tap - row * across.window) * across.dilation
        column += k.constant(np.array(spot.pixels) * across.stride, i32)
        corner = down.start(spot.row) * across.size + across.start(spot.column)
        return (row.cast(i64) * (across.size * down.dilation) + column.cast(i64) + corner).cast(
            self.dtype
        )


@dataclass(frozen=True)
class Pooling(CpuKernel):
    """Rows are the output's, over the batch. Columns are strips of `strip` output pixels."""

    x: Pointer
    y: Epilogue
    fold: Fold
    close: Closing
    #: The type of whole windows' totals. The buffer's may be narrower.
    dtype: DType
    lanes: int
    down: Slide
    across: Slide
    channels: int
    strip: Size
    buffer: Pointer
    #: The buffer's rows and their distance. Filling several first lets their stores complete.
    band: Size
    pitch: Size

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        whole = isinstance(self.strip, int) and self.strip == self.across.outputs
        with k.loop(*rows, self.band) as top, k.loop(*columns) as strip:
            left: Size = 0 if whole else strip * self.strip
            count = k.min(self.strip, self.across.outputs - left)
            for step in (self._fold_down, self._fold_across):
                with k.loop(top, k.min(top + self.band, rows.stop)) as row:
                    step(k, self.buffer + (row - top) * self.pitch, row, left, count)

    def _fold_down(self, k: CpuBuilder, line: Pointer, row: Value, left: Size, count: Size) -> None:
        """Fill `line` for `count` outputs, with neutral totals where there is padding."""
        down, across, channels, fold = self.down, self.across, self.channels, self.fold
        start, reach = across.start(left), across.reach(count)
        before = k.max(-start, 0)
        inside = k.min(reach, across.size - start) - before
        top, row_size = down.start(row % down.outputs), across.size * channels
        source = self.x + ((row // down.outputs * down.size + top) * row_size)
        source += (start + before) * channels
        first = ceil_div(k.max(-top, 0), down.dilation)
        last = k.min(ceil_div(down.size - top, down.dilation), down.window)
        neutral, destination = fold.neutral(line.dtype), line + before * channels

        def term(tap: Size, offset: Size, live: Size) -> Value:
            x = source.load(tap * (down.dilation * row_size) + offset, self.lanes, live)
            return fold.term(k, x, line.dtype, tap * across.window)

        clear(k, line, before * channels, neutral)
        unrolled = k.binary("==", last - first, down.window) & (down.window <= _UNROLLED)
        if down.window <= _UNROLLED:
            with k.when(unrolled):
                extra = fold.start(k, line.dtype, down.window)
                for offset, live in k.strides(0, inside * channels, self.lanes):
                    terms = [term(tap, offset, live) for tap in range(down.window)]
                    terms += [] if extra is None else [extra]
                    destination.store(offset, functools.reduce(self._combine(k), terms))
        with k.when(~unrolled):
            extra = fold.start(k, line.dtype, last - first)
            for offset, live in k.strides(0, inside * channels, self.lanes):
                total = k.var(k.value(neutral if extra is None else extra, line.dtype, self.lanes))
                with k.loop(first, last) as tap:
                    total.set(fold.combine(k, total.get(), term(tap, offset, live)))
                destination.store(offset, total.get())
        clear(k, destination + inside * channels, (reach - before - inside) * channels, neutral)

    def _combine(self, k: CpuBuilder) -> Any:
        return functools.partial(self.fold.combine, k)

    def _fold_across(
        self, k: CpuBuilder, line: Pointer, row: Value, left: Size, count: Size
    ) -> None:
        channels, step = self.channels, self.across.stride * self.channels
        first = (row * self.across.outputs + left) * channels
        plane_row = row % self.down.outputs

        def finish(totals: Value, pixel: Size, pixels: list[int], offset: Size, live: Size) -> None:
            result = self.close(k, totals, Spot(plane_row, left + pixel, pixels))
            self.y.store(k, result, Piece(first + pixel * channels + offset, totals.lanes, live))

        most = min(self.lanes // channels, (_SHUFFLED * self.lanes - channels) // step + 1)
        if most <= 1 or step >= self.lanes:
            with k.loop(count) as pixel:
                for offset, live in k.strides(0, channels, self.lanes):
                    lanes = lanes_for(live, self.lanes)
                    totals = self._window(k, line + (pixel * step + offset), lanes)
                    finish(totals, pixel, [0] * lanes, offset, live)
            return
        for start, live in k.strides(0, count, most):
            taken = live if isinstance(live, int) else most
            lanes = lanes_for(taken * channels, self.lanes)
            pixels = [min(lane // channels, taken - 1) for lane in range(lanes)]
            wanted = [p * step + lane % channels for lane, p in enumerate(pixels)]
            wanted = list(range(lanes)) if step == channels else wanted
            totals = self._window(k, line + start * step, round_up(max(wanted) + 1, lanes))
            finish(totals.shuffle(wanted), start, pixels, 0, live * channels)

    def _window(self, k: CpuBuilder, line: Pointer, lanes: int) -> Value:
        """The totals of the windows that start at each of so many elements."""
        fold, across = self.fold, self.across

        def term(tap: Size) -> Value:
            column = line.load(tap * (across.dilation * self.channels), lanes)
            return fold.delay(k, column.cast(self.dtype), tap)

        if across.window <= _UNROLLED:
            return functools.reduce(self._combine(k), map(term, range(across.window)))
        # LLVM would carry a variable of three registers through the loop lane by lane.
        totals = [k.var(part) for part in term(0).split(self.lanes)]
        with k.loop(1, across.window) as tap:
            for total, part in zip(totals, term(tap).split(self.lanes), strict=True):
                total.set(fold.combine(k, total.get(), part))
        return k.concat([total.get() for total in totals])


def _slide(site: Site[Windowed], axis: int) -> Slide:
    op, x = site.op, site.inputs[0].spec
    sizes = x.shape[1 + axis], op.outputs(x, axis), op.padding[axis][0]
    size, outputs, padding = map(site.size, sizes)
    return Slide(size, outputs, padding, op.window[axis], op.stride[axis], op.dilation[axis])


def _launch(site: Site[Windowed], fold: Fold, close: Closing) -> Launch:
    op, (batch, height, width, channels) = site.op, site.output.shape
    dtype = fold.dtype(op.window[0] * op.window[1])
    partial = dtype if isinstance(fold, Place) else fold.dtype(op.window[0])
    lanes = block_lanes(site, dtype)
    if site.inputs[0].dtype.itemsize > 1 or dtype.itemsize > 2:
        lanes //= 2

    across, room = _slide(site, 1), _BUFFER_BYTES // partial.itemsize
    # Neighbouring strips fold their common columns twice, which must remain a small share.
    least = ceil_div(4 * extent(across.window, across.dilation), across.stride)
    strips = ceil_div(width, max(room // (channels * across.stride), least))
    strip = ceil_div(width, strips)
    pitch = round_up(across.reach(strip) * channels + lanes, lanes)
    band = min(max(room // 4 // pitch, 1), 16)
    buffer = site.scratch(band * pitch + (_SHUFFLED + 1) * lanes, partial)
    kernel = Pooling(
        elements(site),
        results(site),
        fold,
        close,
        dtype,
        lanes,
        _slide(site, 0),
        across,
        channels,
        site.size(strip),
        buffer,
        site.size(band),
        site.size(pitch),
    )
    taps = op.window[0] * op.stride[1] + op.window[1] + 6
    cycles = site.output.spec.size * taps * partial.itemsize / 64 + 20 * batch * height
    return Launch(kernel, batch * height, cycles, columns=ceil_div(width, strip), ordered=True)


def _maximum(site: Site[Pool]) -> Launch:
    x = site.inputs[0].spec
    finish = folds.recoding(x, site.output.spec, site)
    return _launch(site, folds.Extreme(stored_type(x.dtype), largest=True), Anywhere(finish))


@candidate(Pool, when=lambda s: s.op.kind == "max" and keeps_encoding(s), fuses=in_epilogue)
def max_pool_codes(site: Site[Pool]) -> Launch:
    """Equal quantization: the maximum of the codes is the result."""
    return _maximum(site)


@candidate(Pool, when=lambda site: site.op.kind == "max", fuses=in_epilogue)
def max_pool_requantize(site: Site[Pool]) -> Launch:
    """The quantization differs: take the maximum of the codes, then requantize it."""
    return _maximum(site)


def _counts(site: Site[Pool]) -> tuple[Array, Pointer]:
    """The divisors of each kind of output row, and where each row's start among them."""
    op, x = site.op, site.inputs[0].spec
    kinds, kind = np.unique(op.counts(x, 0), return_inverse=True)
    counts = np.outer(kinds, op.counts(x, 1))
    return counts, site.constant(kind.astype(site.index) * counts.shape[1])


def _average(site: Site[Pool]) -> Launch:
    op, x = site.op, site.inputs[0].spec
    counts, starts = _counts(site)
    rescaling = op.rescaling(site.output.spec, x, counts)
    bound = op.window[0] * op.window[1] * span(x.dtype)
    finish = Rescaled.of(rescaling, site, bound)
    close: Closing = Anywhere(finish)
    if not site.specialised or np.ptp(counts):
        tables = tuple(map(site.constant, prepare(rescaling, site, bound).arrays))
        close = ByCount(finish, False, tables, starts)
    return _launch(site, folds.Sum(x.dtype, zero_point_of(site)), close)


@candidate(Pool, when=lambda s: s.op.kind == "avg" and keeps_encoding(s), fuses=in_epilogue)
def avg_pool_codes(site: Site[Pool]) -> Launch:
    """Equal quantization: the exact sum of the codes is only divided by its count."""
    return _average(site)


@candidate(Pool, when=lambda site: site.op.kind == "avg", fuses=in_epilogue)
def avg_pool_requantize(site: Site[Pool]) -> Launch:
    """The quantization differs: one multiplier both divides the exact sum and requantizes it."""
    return _average(site)


@candidate(Pool, when=lambda site: site.op.kind == "l2", fuses=in_epilogue)
def l2_pool(site: Site[Pool]) -> Launch:
    """An exact sum of squares, then the root of its mean."""
    x = site.inputs[0].spec
    counts, starts = _counts(site)
    finish = Rescaled.of(averaging(x, site.output.spec), site, span(x.dtype) + 1)
    close = ByCount(finish, True, (site.constant(counts.astype(f32)),), starts)
    return _launch(site, folds.Squares(x.dtype, zero_point_of(site)), close)


@candidate(PoolIndices, when=lambda site: site.inputs[0].dtype.itemsize <= 4, fuses=in_epilogue)
def max_pool_indices(site: Site[PoolIndices]) -> Launch:
    """The maximum of keys that hold each element above its tap."""
    place = Place(stored_type(site.inputs[0].dtype), largest=True, last=False)
    return _launch(site, place, InPlane(place, _slide(site, 0), _slide(site, 1), site.output.dtype))


CANDIDATES = (
    max_pool_codes,
    max_pool_requantize,
    avg_pool_codes,
    avg_pool_requantize,
    l2_pool,
    max_pool_indices,
)
