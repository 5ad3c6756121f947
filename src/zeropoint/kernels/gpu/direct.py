"""Convolutions and matrix products of any types, whose weights may be run-time values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.arith.rescale import Rescaler, prepare
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, f32, i32, i64
from zeropoint.lang.gpu import GpuBuilder, GpuKernel, both
from zeropoint.ops.conv import Conv
from zeropoint.ops.matmul import MatMul
from zeropoint.quant import Array, DType, Quantization, Rescaling, Shape, Spec

from .indexing import Digits, Extent, Grid, broadcast_layout
from .launch import Launch
from .window import Axis, axes_of

#: The rows of a thread's tile in a matrix product.
_ROWS = 4


@dataclass(frozen=True)
class Operand:
    """One side of the products, centred and in the type of their sum."""

    elements: Pointer
    #: One for each filter, row or column.
    zero_points: Pointer

    @classmethod
    def of(cls, site: Site[Any], position: int, count: int, total: DType) -> "Operand":
        tensor = site.inputs[position]
        zero_points = np.broadcast_to(tensor.spec.zero_point, count).astype(total)
        return cls(site.read(tensor), site.constant(zero_points))


@dataclass(frozen=True)
class Ending:
    """Adds the bias, rescales and stores."""

    bias: Pointer | None
    rescaler: Rescaler
    #: [row][column], with just one row unless each has a scale of its own.
    factors: tuple[Pointer, ...]
    y: Epilogue

    @classmethod
    def of(cls, site: Site[Any], rescalings: list[Rescaling], columns: int) -> "Ending":
        multipliers: Array = np.stack([np.broadcast_to(r.multiplier, columns) for r in rescalings])
        factors = prepare(Rescaling(multipliers, site.output.spec, rescalings[0].rule), site)
        bias = site.read(site.inputs[2]) if len(site.inputs) > 2 else None
        arrays = tuple(map(site.constant, factors.arrays))
        return cls(bias, factors.rescaler, arrays, Epilogue.of(site))

    def finish(self, k: GpuBuilder, sums: Value, column: Value, factor: Size) -> Value:
        if self.bias is not None:
            wide = sums.dtype if sums.dtype == f32 else i64
            sums = sums.cast(wide) + self.bias.load(column, sums.lanes).cast(wide)
        return self.rescaler(k, sums, [array.load(factor, sums.lanes) for array in self.factors])


def total_type(site: Site[Any], terms: int) -> DType:
    a, b = (tensor.dtype for tensor in site.inputs[:2])
    if a == f32:
        return f32
    return i32 if terms * 256 ** (a.itemsize + b.itemsize) <= 2**31 else i64


@dataclass(frozen=True)
class Convolution(GpuKernel):
    """A thread takes a few neighbouring filters of one pixel."""

    x: Operand
    weights: Operand
    #: [image, row, column, vector of filters]
    results: Grid
    axes: tuple[Axis, Axis]
    groups: int
    #: The channels and the filters of one group.
    depth: int
    filters: int
    lanes: int
    ending: Ending

    def emit(self, k: GpuBuilder) -> None:
        (rows, columns), step = self.axes, math.gcd(self.depth, 4)
        terms = rows.taps * columns.taps * self.depth
        with self.results.item(k) as (image, row, column, vector):
            first = vector * self.lanes
            channel = Extent(self.filters).split(first)[0] * self.depth
            centre, centres = (
                self.x.zero_points.load(),
                self.weights.zero_points.load(first, self.lanes),
            )
            total = k.var(k.value(0, centre.dtype, self.lanes))
            with k.loop(rows.taps) as i, k.loop(columns.taps) as j:
                down = rows.start(row) + i * rows.dilation
                across = columns.start(column) + j * columns.dilation
                pixel = (image * rows.inputs + down) * columns.inputs + across
                x = self.x.elements + (pixel * (self.groups * self.depth) + channel)
                weights = self.weights.elements + (
                    first * terms + (i * columns.taps + j) * self.depth
                )
                with (
                    k.when(both(rows.holds(down), columns.holds(across))),
                    k.loop(0, self.depth, step) as c,
                ):
                    left = x.load(c, step).cast(centre.dtype) - centre
                    right = [
                        weights.load(c + f * terms, step).cast(centre.dtype) - centres[f]
                        for f in range(self.lanes)
                    ]
                    total.set(k.dot(total.get(), left.repeat(step * self.lanes), k.concat(right)))
            result = self.ending.finish(k, total.get(), first, first)
            self.ending.y.store(k, result, Piece(k.position() * self.lanes, self.lanes))


@candidate(Conv, fuses=in_epilogue)
def conv_wide(site: Site[Conv]) -> Launch:
    """Floats, 16-bit codes, sums beyond int32 or run-time weights, multiplied in a wide type."""
    op, (x, weights), out = site.op, site.inputs[:2], site.output.spec
    count, height, width, depth = weights.shape
    total, lanes = total_type(site, height * width * depth), math.gcd(count // op.groups, 4)
    kernel = Convolution(
        Operand.of(site, 0, 1, total),
        Operand.of(site, 1, count, total),
        Grid.of(site, (*out.shape[:3], count // lanes)),
        axes_of(site, (height, width)),
        op.groups,
        depth,
        count // op.groups,
        lanes,
        Ending.of(site, [op.rescaling(out, x.spec, weights.spec)], count),
    )
    return Launch.over(site, kernel, out.size // lanes)


@dataclass(frozen=True)
class Multiplication(GpuKernel):
    """A thread takes a few rows by a few columns, and the terms four at a time if it can."""

    a: Operand
    b: Operand
    #: The number of each batch's matrix in `a` and in `b`.
    matrices: tuple[Digits, Digits]
    #: [batch, tile of rows, vector of columns]
    tiles: Grid
    rows: Size
    #: The terms of a sum, as steps and the terms of a step.
    steps: Size
    step: int
    lanes: int
    per_row: bool
    ending: Ending

    def emit(self, k: GpuBuilder) -> None:
        lanes, step = self.lanes, self.step
        columns, terms = self.tiles.inner[-1].size * lanes, self.steps * step
        with self.tiles.item(k) as (batch, tile, vector):
            column = vector * lanes
            # Rows past the end repeat the last, and store its results again.
            rows = [k.min(tile * _ROWS + i, self.rows - 1) for i in range(_ROWS)]
            first_a, first_b = (digits.place(batch) for digits in self.matrices)
            lines = [self.a.elements + (first_a * self.rows + row) * terms for row in rows]
            b = self.b.elements + (first_b * terms * columns + column)
            centres = [self.a.zero_points.load(row if self.per_row else 0) for row in rows]
            centre = self.b.zero_points.load(column, lanes)
            totals = [k.var(k.value(0, centre.dtype, lanes)) for _ in rows]
            with k.loop(0, terms, step) as term:
                right = [
                    b.load((term + i) * columns, lanes).cast(centre.dtype) - centre
                    for i in range(step)
                ]
                for total, line, zero in zip(totals, lines, centres, strict=True):
                    left = line.load(term, step).cast(centre.dtype) - zero
                    for i in range(step):
                        total.set(total.get() + left[i] * right[i])
            results = [
                self.ending.finish(
                    k, total.get(), column, row * columns + column if self.per_row else column
                )
                for total, row in zip(totals, rows, strict=True)
            ]
            pieces = [Piece((batch * self.rows + row) * columns + column, lanes) for row in rows]
            self.ending.y.store(k, k.concat(results), *pieces)


def _matrices(site: Site[MatMul], shape: Shape, batch: Shape) -> Digits:
    return Digits.of(site, broadcast_layout(shape[:-2], batch), 1)


@candidate(MatMul, fuses=in_epilogue)
def matmul_wide(site: Site[MatMul]) -> Launch:
    """Two run-time operands of any type, multiplied in a wide one."""
    (a, b), out = (tensor.spec for tensor in site.inputs[:2]), site.output.spec
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, terms, columns = math.prod(a.shape[-2:-1]), a.shape[-1], math.prod(b.shape[1:][-1:])
    total, lanes, step = total_type(site, terms), math.gcd(columns, 4), math.gcd(terms, 4)
    scales = (Spec((), a.dtype, Quantization(s)) for s in a.scale) if a.per_channel else [a]
    tiles = math.prod(batch), ceil_div(rows, _ROWS), columns // lanes
    kernel = Multiplication(
        Operand.of(site, 0, rows if a.per_channel else 1, total),
        Operand.of(site, 1, columns, total),
        (_matrices(site, a.shape, batch), _matrices(site, b.shape, batch)),
        Grid.of(site, tiles),
        site.size(rows),
        site.size(terms // step),
        step,
        lanes,
        a.per_channel,
        Ending.of(site, [Rescaling.of_product(s, b, out, site.op.rule) for s in scales], columns),
    )
    return Launch.over(site, kernel, math.prod(tiles))


CANDIDATES = (conv_wide, matmul_wide)
