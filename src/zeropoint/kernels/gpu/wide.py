"""Convolutions whose operands or sums are too wide for products of bytes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.arith.rescale import Rescaler, prepare
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, f32, i32, i64
from zeropoint.lang.gpu import GpuBuilder, GpuKernel, both
from zeropoint.ops.conv import Conv
from zeropoint.quant import DType, Rescaling

from .indexing import Extent, Grid
from .launch import Launch
from .window import Axis, axes_of


@dataclass(frozen=True)
class Operand:
    """One side of the products, centred and in the type of their sum."""

    elements: Pointer
    #: One in all, or one for each filter or column.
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
    #: One element for each filter or column.
    factors: tuple[Pointer, ...]
    y: Epilogue

    @classmethod
    def of(cls, site: Site[Any], rescaling: Rescaling, columns: int) -> "Ending":
        factors = prepare(rescaling, site)
        bias = site.read(site.inputs[2]) if len(site.inputs) > 2 else None
        arrays = tuple(site.constant(np.broadcast_to(array, columns)) for array in factors.arrays)
        return cls(bias, factors.rescaler, arrays, Epilogue.of(site))

    def finish(self, k: GpuBuilder, sums: Value, column: Value, live: Size | None = None) -> Value:
        if self.bias is not None:
            wide = sums.dtype if sums.dtype == f32 else i64
            sums = sums.cast(wide) + self.bias.load(column, sums.lanes, live).cast(wide)
        return self.rescaler(k, sums, [f.load(column, sums.lanes, live) for f in self.factors])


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
            result = self.ending.finish(k, total.get(), first)
            self.ending.y.store(k, result, Piece(k.position() * self.lanes, self.lanes))


@candidate(Conv, fuses=in_epilogue)
def conv_wide(site: Site[Conv]) -> Launch:
    """Floats, 16-bit codes or sums beyond int32, multiplied in a wide type."""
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
        Ending.of(site, op.rescaling(out, x.spec, weights.spec), count),
    )
    return Launch.over(site, kernel, out.size // lanes)


CANDIDATES = (conv_wide,)
