"""The left matrix of a convolution: for each result pixel, the bytes of its window."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, u32
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuKernel, both
from zeropoint.ops.conv import Conv
from zeropoint.ops.window import extent
from zeropoint.quant import Array, DType, Spec

from .indexing import Extent, Grid, within
from .launch import Launch
from .window import Axis, axes_of


@dataclass(frozen=True)
class Padding:
    """The code of real zero, in each byte of a word."""

    word: Value | int

    @classmethod
    def of(cls, site: Site[Conv]) -> "Padding":
        return cls(site.offset(site.inputs[0].spec.zero_point % 256 * 0x01010101, u32))

    def __call__(self, k: GpuBuilder, dtype: DType, lanes: int) -> Value:
        return k.value(self.word, u32).repeat(ceil_div(lanes, 4)).view(dtype)[:lanes]


class Origin(NamedTuple):
    """The first tap of one result's window."""

    pointer: Pointer
    top: Value
    left: Value


@dataclass(frozen=True)
class Patches:
    """A window's bytes are in HWC order."""

    x: Pointer
    padding: Padding
    #: The result's [batch, height, width]; just one axis if pixels map to pixels.
    pixels: Grid
    axes: tuple[Axis, Axis]
    channels: int
    #: The channels of one group.
    depth: int

    @classmethod
    def of(cls, site: Site[Conv]) -> "Patches":
        op, x, (_, height, width, depth) = site.op, site.inputs[0], site.inputs[1].shape
        shape = site.output.shape[:3]
        pointwise = (height, width, *op.stride) == (1, 1, 1, 1) and not np.any(op.padding)
        pixels = Grid.of(site, [math.prod(shape)] if pointwise else shape)
        axes = axes_of(site, (height, width))
        return cls(site.read(x), Padding.of(site), pixels, axes, x.shape[3], depth)

    @property
    def terms(self) -> int:
        return self.axes[0].taps * self.axes[1].taps * self.depth

    def locate(self, k: GpuBuilder, pixel: Value, channel: Size) -> Origin:
        """A tile that overhangs the last pixel computes that one again."""
        pixel = k.min(pixel, self.pixels.count - 1)
        top = left = pixel
        if self.pixels.inner:
            (image, row, column), (rows, columns) = self.pixels.unravel(pixel), self.axes
            top, left = rows.start(row), columns.start(column)
            pixel = (image * rows.inputs + top) * columns.inputs + left
        return Origin(self.x + (pixel * self.channels + channel), top, left)

    def load(
        self, k: GpuBuilder, origins: list[Origin], first: Value, count: int, overhangs: bool
    ) -> list[Value]:
        """`count` terms of each window. If the step `overhangs`, terms past the end are padding."""
        rows, columns = self.axes
        unit = math.gcd(self.depth, count)
        fill = self.padding(k, self.x.dtype, unit)
        parts: list[list[Value]] = [[] for _ in origins]
        for start in range(0, count, unit):
            term = offset = first + start
            down: Size = 0
            across: Size = 0
            if self.terms > self.depth:
                tap, channel = Extent(self.depth).split(term)
                row, column = Extent(columns.taps).split(tap)
                down, across = row * rows.dilation, column * columns.dilation
                offset = (down * columns.inputs + across) * self.channels + channel
            exists = term < self.terms if overhangs else True
            for part, origin in zip(parts, origins, strict=True):
                inside = rows.holds(origin.top + down), columns.holds(origin.left + across)
                part.append(k.load_if(both(exists, *inside), origin.pointer + offset, fill))
        return [k.concat(part) for part in parts]


@dataclass(frozen=True)
class Widening(GpuKernel):
    """Pads an image, and makes one aligned vector of the pixels within each stride."""

    x: Pointer
    padding: Padding
    axes: tuple[Axis, Axis]
    channels: int
    #: [image, row, vector]
    vectors: Grid
    lanes: int
    y: Pointer

    def emit(self, k: GpuBuilder) -> None:
        (rows, columns), fill = self.axes, self.padding(k, self.x.dtype, self.lanes)
        with self.vectors.item(k) as (image, row, vector):
            top, left = row - rows.padding, columns.start(vector)
            x = self.x + ((image * rows.inputs + top) * columns.inputs + left) * self.channels
            pixels = [
                k.load_if(
                    within(top, rows.inputs) & within(left + j, columns.inputs),
                    x + j * self.channels,
                    fill[: self.channels],
                )
                for j in range(columns.stride)
            ]
            self.y.store(k.position() * self.lanes, k.concat(pixels).repeat(self.lanes))


def can_widen(site: Site[Conv]) -> bool:
    op, channels = site.op, site.inputs[0].shape[3]
    thin = channels % 4 != 0 and channels * op.stride[1] <= WIDEST
    # The copy is a few times larger than the image, and must stay within 32-bit offsets.
    return thin and op.groups == op.dilation[1] == 1 and site.inputs[0].spec.size < 2**27


def widen(site: Site[Conv], weights: Array) -> tuple[Launch, Patches, Array]:
    """An image of a few channels loads byte by byte, once for each tap. Its wider copy does not.

    Gives the launch that makes the copy, the patches of that, and the centred weights for them.
    """
    op, given, (batch, height, width, _) = site.op, Patches.of(site), site.output.shape
    (rows, columns), run = given.axes, op.stride[1] * given.channels
    lanes, taps = max(1 << (run - 1).bit_length(), 4), ceil_div(columns.taps, op.stride[1])
    shape = batch, (height - 1) * rows.stride + extent(rows.taps, rows.dilation), width + taps - 1
    copy = site.write(site.temporary(Spec((*shape, lanes), given.x.dtype)))
    vectors = Grid.of(site, shape)
    kernel = Widening(given.x, given.padding, given.axes, given.channels, vectors, lanes, copy)
    axes = (
        replace(rows, inputs=site.size(shape[1]), padding=0, overhangs=False),
        Axis(site.size(shape[2]), columns.outputs, taps, 1, 1, 0, False),
    )
    patches = Patches(
        copy, given.padding, Grid.of(site, (batch, height, width)), axes, lanes, lanes
    )
    weights = np.pad(weights, [(0, 0), (0, 0), (0, taps * op.stride[1] - columns.taps), (0, 0)])
    runs = weights.reshape(len(weights), rows.taps, taps, run)
    weights = np.pad(runs, [(0, 0), (0, 0), (0, 0), (0, lanes - run)])
    return Launch.over(site, kernel, math.prod(shape)), patches, weights
