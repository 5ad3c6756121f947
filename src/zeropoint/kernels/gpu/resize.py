"""Resizing. Positions and weights come from tables, so no ratio is part of the code."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zeropoint.arith.exact import mix_corners
from zeropoint.arith.folds import Finish, Rescaled, recoding
from zeropoint.arith.long_sum import long_sum
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.kernels.storage import elements
from zeropoint.lang import Pointer, Size, Value, ceil_div, f32, i32, u8
from zeropoint.lang.gpu import GpuBuilder, GpuKernel
from zeropoint.ops.exact import ExactBilinear
from zeropoint.ops.reduce import same_encoding
from zeropoint.ops.resize import Interpolation, Resize
from zeropoint.ops.sampling import Taps

from .elementwise import InRuns, map_launch
from .folding import ToMean
from .indexing import Extent, Grid, vector_lanes
from .launch import Launch


class Column(NamedTuple):
    """Some of a thread's channels, all of one output column."""

    output: Value
    channel: Value


class Band(NamedTuple):
    """One thread's share."""

    columns: list[Column]
    rows: tuple[Value, Value]
    #: Give the start of an input row, and the thread's place in a row of the result.
    line: Callable[[Value], Pointer]
    piece: Callable[[Value], Piece]


@dataclass(frozen=True)
class Bands:
    """A thread takes one vector of each output row in a band, from the top down."""

    x: Pointer
    #: The input's height and width, and the result's height.
    sizes: tuple[Size, Size, Size]
    channels: int
    #: [image, band, vector of the row]
    grid: Grid
    height: Size
    #: The elements of a row of the result, unless they are whole vectors.
    ragged: Size | None
    lanes: int

    @classmethod
    def of(cls, site: Site[Resize]) -> tuple["Bands", int]:
        """The bands, and their threads."""
        (x,), (batch, height, width, channels) = site.inputs, site.output.shape
        lanes = choose_lanes(site)
        count = ceil_div(height, choose_height(site, lanes))
        shape = batch, count, ceil_div(width * channels, lanes)
        bands = cls(
            elements(site),
            (site.size(x.shape[1]), site.size(x.shape[2]), site.size(height)),
            channels,
            Grid.of(site, shape),
            site.size(ceil_div(height, count)),
            site.size(width * channels) if width * channels % lanes else None,
            lanes,
        )
        return bands, math.prod(shape)

    @property
    def unit(self) -> int:
        """The lanes of a `Column`."""
        return math.gcd(self.channels, self.lanes)

    @contextmanager
    def mine(self, k: GpuBuilder) -> Iterator[Band]:
        (height, width, outputs), unit = self.sizes, self.unit
        with self.grid.item(k) as (image, band, vector):
            first = vector * self.lanes
            pitch, live = self.grid.inner[-1].size * self.lanes, None
            starts = [first + i for i in range(0, self.lanes, unit)]
            if self.ragged is not None:
                pitch, live = self.ragged // unit * unit, self.ragged - first
                starts = [k.min(start, pitch - unit) for start in starts]
            yield Band(
                [Column(*Extent(self.channels).split(start)) for start in starts],
                (band * self.height, k.min((band + 1) * self.height, outputs)),
                lambda row: self.x + (image * height + row) * width * self.channels,
                lambda row: Piece((image * outputs + row) * pitch + first, self.lanes, live),
            )

    def load(self, line: Pointer, column: Column, index: Value) -> Value:
        """The column's channels of the input's pixel `index`."""
        return line.load(index * self.channels + column.channel, self.unit)


def choose_lanes(site: Site[Resize]) -> int:
    """A vector of channels; or, if those are few or odd, of a row whose pixels it crosses."""
    return max(vector_lanes(site.output.shape[3], site.inputs[0].dtype), 4)


def choose_height(site: Site[Resize], lanes: int) -> int:
    """Long bands share more input rows, short ones make more threads."""
    return int(
        np.clip(
            site.output.spec.size // (lanes * 2048 * site.target.cores), 1, 10 if lanes > 4 else 32
        )
    )


@dataclass(frozen=True)
class Picking(GpuKernel):
    bands: Bands
    #: The source of each row and each column of the result.
    rows: Pointer
    columns: Pointer
    finish: Finish
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        with self.bands.mine(k) as band:
            sources = [(column, self.columns.load(column.output)) for column in band.columns]
            with k.loop(*band.rows) as row:
                line = band.line(self.rows.load(row))
                codes = k.concat([self.bands.load(line, *source) for source in sources])
                self.y.store(k, self.finish(k, codes), band.piece(row))


@candidate(Resize, when=lambda site: site.op.picks(site.inputs[0].spec), fuses=in_epilogue)
def resize_nearest(site: Site[Resize]) -> Launch:
    """Each result is a copy of one code, requantized only if the quantization changes."""
    x, (bands, threads) = site.inputs[0].spec, Bands.of(site)
    rows, columns = (
        site.constant(site.op.taps(x, a).indices[:, 0].astype(site.index)) for a in (0, 1)
    )
    kernel = Picking(bands, rows, columns, recoding(x, site.output.spec, site), Epilogue.of(site))
    return Launch.over(site, kernel, threads)


@dataclass(frozen=True)
class Table:
    """One axis's taps, as [output][tap]."""

    indices: Pointer
    weights: Pointer
    taps: Size

    @classmethod
    def of(cls, site: Site[Resize], taps: Taps, *, walked: bool = False) -> "Table":
        """`walked` pairs have their even row first, so a row keeps its place in the next pair."""
        indices, weights, count = taps.indices, taps.weights, taps.indices.shape[1]
        if count == 2 and walked:
            if site.inputs[0].dtype.kind != "f":
                # A weightless second tap may be anywhere. The next row is the one needed soonest.
                ahead = np.minimum(indices[:, 0] + 1, indices.max())
                second = np.where(weights[:, 1], indices[:, 1], ahead)
                indices = np.stack([indices[:, 0], second], 1)
            odd = indices[:, :1] % 2
            indices, weights = (np.where(odd, pair[:, ::-1], pair) for pair in (indices, weights))
        return cls(
            site.constant(indices.astype(site.index)),
            site.constant(weights.astype(np.float32)),
            2 if count == 2 else site.size(count),
        )

    @property
    def paired(self) -> bool:
        return isinstance(self.taps, int) and self.taps == 2

    def pair(self, output: Value) -> tuple[list[Value], list[Value]]:
        """The indices and the weights of an output's two taps."""
        return self.indices.load(output * 2, 2).split(1), self.weights.load(output * 2, 2).split(1)

    def mix(self, k: GpuBuilder, output: Value, lanes: int, at: Callable[[Value], Value]) -> Value:
        """Σ weight · at(index), over the output's taps."""
        indices, weights = (table + output * self.taps for table in (self.indices, self.weights))
        return long_sum(k, self.taps, lanes, lambda tap: at(indices.load(tap)) * weights.load(tap))


@dataclass(frozen=True)
class Interpolating(GpuKernel):
    bands: Bands
    rows: Table
    columns: Table
    centre: Value
    #: Whether bytes meet whole weights below 256, so that no sum rounds and any order will do.
    exact: bool
    border: tuple[Pointer, ...]
    finish: Rescaled
    y: Epilogue

    def emit(self, k: GpuBuilder) -> None:
        with self.bands.mine(k) as band:
            readers = [self._reader(k, column) for column in band.columns]

            def along(row: Value) -> Value:
                line = band.line(row)
                return k.concat([read(line) for read in readers])

            down = (self._walker if self.rows.paired else self._mixer)(k, along)
            with k.loop(*band.rows) as row:
                sums = down(row)
                if self.border:
                    a, b, c = self.border
                    shares = [
                        c.load(column.output).repeat(self.bands.unit) for column in band.columns
                    ]
                    sums += a.load(row) + b.load(row) * k.concat(shares)
                self.y.store(k, self.finish(k, sums), band.piece(row))

    def _reader(self, k: GpuBuilder, column: Column) -> Callable[[Pointer], Value]:
        """Gives the column's sums along any input row."""
        lanes = self.bands.unit

        def codes(line: Pointer, index: Value) -> Value:
            return self.bands.load(line, column, index)

        def centred(line: Pointer, index: Value) -> Value:
            return codes(line, index).cast(f32) - self.centre

        if not self.columns.paired:
            return lambda line: self.columns.mix(
                k, column.output, lanes, lambda i: centred(line, i)
            )
        (left, right), (w0, w1) = self.columns.pair(column.output)
        if not self.exact:
            return lambda line: centred(line, left) * w0 + centred(line, right) * w1
        start = (-self.centre * (w0 + w1)).cast(i32).repeat(lanes)
        w0, w1 = w0.cast(i32), w1.cast(i32)
        if lanes % 4:
            return lambda line: (
                start + codes(line, left).cast(i32) * w0 + codes(line, right).cast(i32) * w1
            ).cast(f32)
        pair = w0 | w1 << 8
        weights = k.concat([pair, pair << 16]).repeat(lanes).view(u8)

        def by_dots(line: Pointer) -> Value:
            words = zip(codes(line, left).split(4), codes(line, right).split(4), strict=True)
            zipped = [k.permute(a, b, [i, i + 4, i + 1, i + 5]) for a, b in words for i in (0, 2)]
            twice = k.concat([word for word in zipped for _ in (0, 1)])
            return k.dot(start, twice, weights).cast(f32)

        return by_dots

    def _mixer(self, k: GpuBuilder, along: Callable[[Value], Value]) -> Callable[[Value], Value]:
        return lambda row: self.rows.mix(k, row, self.bands.lanes, along)

    def _walker(self, k: GpuBuilder, along: Callable[[Value], Value]) -> Callable[[Value], Value]:
        """Keeps the sums of two input rows for as long as output rows lie between them."""
        sums = [k.var(k.value(0, f32, self.bands.lanes)) for _ in (0, 1)]
        held = [k.var(k.value(-1, k.index)) for _ in (0, 1)]

        def down(row: Value) -> Value:
            sources, (w0, w1) = self.rows.pair(row)
            for source, have, kept in zip(sources, held, sums, strict=True):
                with k.when(source.ne(have.get())):
                    kept.set(along(source))
                    have.set(source)
            if self.exact and k.target.fma:
                return k.math("fma", sums[0].get(), w0, sums[1].get() * w1)
            return sums[0].get() * w0 + sums[1].get() * w1

        return down


def _is_exact(site: Site[Resize], mixing: Interpolation) -> bool:
    weights = np.concatenate([taps.weights.ravel() for taps in (mixing.rows, mixing.columns)])
    whole = np.array_equal(weights, np.rint(weights)) and weights.min() >= 0
    small = mixing.columns.denominator < 256 and mixing.rows.denominator <= 256
    return bool(site.inputs[0].dtype.itemsize == 1 and whole and small)


def _interpolate(site: Site[Resize]) -> Launch:
    x, out = site.inputs[0].spec, site.output.spec
    (bands, threads), mixing = Bands.of(site), site.op.interpolation(out, x)
    finish = Rescaled.of(mixing.rescaling, site, math.inf if x.quant is None else 2.0**100)
    if _keeps_codes(site) and mixing.border is None and site.op.mode != "cubic":
        # The centre is the same for every quantization.
        finish = replace(finish, rescaler=ToMean(out.dtype, mixing.centre))
    kernel = Interpolating(
        bands,
        Table.of(site, mixing.rows, walked=True),
        Table.of(site, mixing.columns),
        site.scalar(mixing.centre, f32),
        _is_exact(site, mixing),
        () if mixing.border is None else tuple(map(site.constant, mixing.border_terms())),
        finish,
        Epilogue.of(site),
    )
    return Launch.over(site, kernel, threads)


def _keeps_codes(site: Site[Resize]) -> bool:
    x = site.inputs[0].spec
    return x.dtype.kind != "f" and same_encoding(x, site.output.spec)


@candidate(Resize, when=_keeps_codes, fuses=in_epilogue)
def resize_codes(site: Site[Resize]) -> Launch:
    """Equal quantization: the codes themselves are interpolated, with no dequantization."""
    return _interpolate(site)


@candidate(Resize, fuses=in_epilogue)
def resize_rescaling(site: Site[Resize]) -> Launch:
    """Centred values are interpolated, and rounded once to the result's scale."""
    return _interpolate(site)


@dataclass(frozen=True)
class Corners(InRuns):
    """LiteRT's bilinear resize: each pixel from its four neighbours."""

    x: Pointer
    #: The input's height and width.
    sizes: tuple[Size, Size]
    #: The result's [image, row, column, channel].
    grid: Grid
    rows: Table
    columns: Table
    unit: int

    def run(self, first: Value, lanes: int) -> Value:
        (image, row, column, channel), (height, width) = self.grid.unravel(first), self.sizes
        lines = list(zip(*self.rows.pair(row), strict=True))
        x, channels = self.x + channel, self.grid.inner[-1].aligned
        corners = [
            (x.load(((image * height + line) * width + side) * channels, lanes), down, across)
            for side, across in zip(*self.columns.pair(column), strict=True)
            for line, down in lines
        ]
        return mix_corners(corners)


@candidate(ExactBilinear, fuses=in_epilogue)
def bilinear_exact(site: Site[ExactBilinear]) -> Launch:
    """Four weighted neighbours for each pixel, summed in LiteRT's order."""
    (x,), shape = site.inputs, site.output.shape
    rows, columns = (
        Table(site.constant(indices.astype(site.index)), site.constant(weights), 2)
        for indices, weights in (site.op.taps(x.spec, axis) for axis in (0, 1))
    )
    sizes, unit = (site.size(x.shape[1]), site.size(x.shape[2])), math.gcd(shape[3], 4)
    return map_launch(
        site, Corners(site.read(x), sizes, Grid.of(site, shape, unit), rows, columns, unit), 4
    )


CANDIDATES = (resize_nearest, resize_codes, resize_rescaling, bilinear_exact)
