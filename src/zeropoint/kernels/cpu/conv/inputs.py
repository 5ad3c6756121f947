"""A convolution's input as the left matrix of a product, with no copy per window.

A matrix row is a pixel. Rows lie a fixed stride apart, and each consists of a few runs of
consecutive elements at fixed offsets. An engine may read whole blocks of rows and whole steps
of a run; what lies beyond meets zero weights or is never stored.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.filters import as_activations
from zeropoint.kernels.site import Site
from zeropoint.lang import CpuBuilder, Pointer, Size, Span, Value, ceil_div, round_up
from zeropoint.ops.conv import Conv
from zeropoint.ops.window import Pair, extent
from zeropoint.quant import DType, Shape

from .stack import Stack

#: The most matrix rows whose activations are summed at once.
_SUMMED = 16


class Geometry(NamedTuple):
    """A convolution's sizes. It may treat several neighbouring pixels as one."""

    x: Shape
    y: Shape
    window: Pair
    stride: Pair
    dilation: Pair
    #: The padding at the top and on the left.
    corner: Pair
    groups: int
    #: Whether each input pixel is the window of one result; an image's pixels then form one row.
    pointwise: bool = False
    #: How many of the true input's rows are stacked in each row of `x`.
    stacked: int = 1
    #: The instructions that fused nodes take for each register of results.
    fused_cost: int = 0

    @property
    def joined(self) -> bool:
        """Whether a row of the window is one run."""
        return self.groups == 1 and self.dilation[1] == 1

    @property
    def runs(self) -> int:
        return self.window[0] * (1 if self.joined else self.window[1])

    @property
    def run(self) -> int:
        return self.x[3] // self.groups * (self.window[1] if self.joined else 1)


class Band(NamedTuple):
    """Matrix rows that are ready in memory."""

    elements: Pointer
    pixels: Size
    #: The index of the first one's result pixel.
    first: Size


class Block(NamedTuple):
    """Consecutive result pixels, whose matrix rows are `Input.spacing` from the first."""

    row: Size
    pixel: Size
    #: How many result pixels follow in this way, which may be more or fewer than a block takes.
    live: Size
    #: The runs that may hold anything but zeros, if that is known to be fewer than all.
    runs: tuple[Size, Size] | None = None


class Input(ABC):
    #: The elements from one matrix row to the next.
    stride: int

    @abstractmethod
    def bands(self, k: CpuBuilder, rows: Span) -> Iterator[Band]:
        """Loop over a launch's rows, a band at a time."""

    @abstractmethod
    def run_offset(self, run: Size) -> Size: ...

    @abstractmethod
    def results(
        self, k: CpuBuilder, band: Band, start: Size, stop: Size
    ) -> Iterator[tuple[Size, Size, Size]]:
        """Loop over the band's rows that are result pixels, as (start, stop, index − row)."""

    @abstractmethod
    def blocks(self, k: CpuBuilder, band: Band, height: int) -> Iterator[Block]:
        """Loop over the band's result pixels, up to `height` at a time."""

    def spacing(self, height: int, index: Size) -> Size:
        """The matrix rows from a block's first pixel to another."""
        return index


def _copy(k: CpuBuilder, source: Pointer, destination: Pointer, count: Size) -> None:
    """Convert `count` elements to activations. It may write up to a register beyond them."""
    lanes = k.lanes(destination.dtype)
    for i, live in k.strides(0, count, lanes):
        destination.store(i, as_activations(source.load(i, lanes, live), destination.dtype))


@dataclass(frozen=True)
class Pixels(Input):
    """A 1×1 convolution's input is the matrix already. A launch's rows are pixels."""

    x: Pointer
    #: Room for one band, if the input has the wrong type or cannot be over-read.
    staged: Pointer | None
    stride: int
    band: Size

    @classmethod
    def of(cls, site: Site[Conv], channels: int, dtype: DType, band: int, block: int) -> "Pixels":
        x = site.read(site.inputs[0], ((block + _SUMMED) * channels + 64) * dtype.itemsize)
        usable = x.padded and x.dtype == dtype
        staged = None if usable else site.scratch((band + _SUMMED) * channels + 128, dtype)
        return cls(x, staged, channels, site.scalar(band))

    def bands(self, k: CpuBuilder, rows: Span) -> Iterator[Band]:
        with k.loop(*rows, self.band) as first:
            pixels, source = k.min(rows.stop - first, self.band), self.x + first * self.stride
            if self.staged is not None:
                _copy(k, source, self.staged, pixels * self.stride)
            yield Band(self.staged or source, pixels, first)

    def run_offset(self, run: Size) -> Size:
        return 0

    def results(
        self, k: CpuBuilder, band: Band, start: Size, stop: Size
    ) -> Iterator[tuple[Size, Size, Size]]:
        yield start, stop, band.first

    def blocks(self, k: CpuBuilder, band: Band, height: int) -> Iterator[Block]:
        with k.loop(0, band.pixels, height) as row:
            yield Block(row, band.first + row, band.pixels - row)


@dataclass(frozen=True)
class Windows(Input):
    """Padded copies of the input's rows. A launch's rows are those of the result.

    The copies go to one plane per remainder of their index by the vertical stride. So the next
    result row is always one copied row further, and the windows of a whole band lie evenly
    spaced, counting the few that straddle two rows and give no result. A row's right padding
    doubles as the next one's left.
    """

    x: Pointer
    staged: Pointer
    offsets: Pointer
    fill: Value
    stride: int
    vertical_stride: int
    #: Per plane, its remainder and how many more rows it needs than the result has.
    planes: Pointer
    plane_count: int
    plane_size: Size
    height: Size
    top: Size
    #: In elements: the left padding, the part of an input row that is used, and the whole row.
    left: Size
    used: Size
    row: Size
    result_height: Size
    result_width: Size
    #: The windows in a copied row, dropped ones included.
    pitch: Size
    band: Size
    stack: Stack | None
    #: The window's height, if it pays to skip those of its rows that are padding with zeros.
    skipping: int | None

    @staticmethod
    def windows_per_row(g: Geometry, multiple: int) -> int:
        needed = (g.y[2] - 1) * g.stride[1] + extent(g.window[1], g.dilation[1])
        filled = max(min(g.corner[1] + g.x[2], needed), needed - g.corner[1])
        return round_up(max(g.y[2], ceil_div(filled, g.stride[1])), multiple)

    @classmethod
    def of(
        cls,
        site: Site[Conv],
        g: Geometry,
        fill: int,
        dtype: DType,
        pitch: int,
        band: int,
        block: int,
    ) -> "Windows":
        channels = g.x[3]
        stride = g.stride[1] * channels
        taps = [divmod(row * g.dilation[0], g.stride[0]) for row in range(g.window[0])]
        extra_rows = {remainder: down for down, remainder in taps}
        left = min(g.corner[1] * channels, pitch * stride)
        plane_rows = band + max(extra_rows.values())
        plane_size = round_up(plane_rows * pitch * stride + g.corner[1] * channels + 64, 64)
        across = [0] if g.joined else range(0, g.window[1] * g.dilation[1], g.dilation[1])
        offsets = [
            list(extra_rows).index(remainder) * plane_size + down * pitch * stride + i * channels
            for down, remainder in taps
            for i in across
        ]
        skips = fill == 0 and g.joined and g.dilation[0] == 1 and 16 * g.corner[0] >= g.y[1]
        reach = block + (rows_per_block(g.y[2], block) - 1) * pitch + _SUMMED
        beyond = reach * stride + extent(g.window[1], g.dilation[1]) * channels + 64
        return cls(
            site.read(site.inputs[0]),
            site.scratch(len(extra_rows) * plane_size + beyond, dtype),
            site.constant(np.array(offsets, np.int64)),
            site.scalar(fill, dtype),
            stride,
            g.stride[0],
            site.constant(np.array(list(extra_rows.items()), np.int64)),
            len(extra_rows),
            plane_size=site.size(plane_size),
            height=site.size(g.x[1]),
            top=site.size(g.corner[0]),
            left=site.size(g.corner[1] * channels),
            used=site.size(min(g.x[2] * channels, pitch * stride - left)),
            row=site.size(g.x[2] * channels),
            result_height=site.size(g.y[1]),
            result_width=site.size(g.y[2]),
            pitch=site.size(pitch),
            band=site.scalar(band),
            stack=Stack.of(site) if g.stacked > 1 else None,
            skipping=g.window[0] if skips and site.specialised else None,
        )

    def bands(self, k: CpuBuilder, rows: Span) -> Iterator[Band]:
        row = k.var(rows.start)
        with k.loop_while(lambda: row.get() < rows.stop):
            start = row.get()
            image, y = start // self.result_height, start % self.result_height
            count = k.min(k.min(rows.stop - start, self.result_height - y), self.band)
            row.set(start + count)
            with k.loop(self.plane_count) as plane:
                remainder, extra = self.planes.load(2 * plane), self.planes.load(2 * plane + 1)
                with k.loop(count + extra) as i:
                    copy = self.staged + plane * self.plane_size + i * self.pitch * self.stride
                    source = (y + i) * self.vertical_stride + remainder - self.top
                    self._stage(k, copy, image, source)
            pixels = (count - 1) * self.pitch + self.result_width
            yield Band(self.staged, pixels, start * self.result_width)

    def _stage(self, k: CpuBuilder, copy: Pointer, image: Value, y: Value) -> None:
        """Each part overwrites what the one before spilled."""
        lanes = k.lanes(copy.dtype)

        def pad(start: Size, stop: Size) -> None:
            with k.loop(start, stop, lanes) as i:
                copy.store(i, self.fill.repeat(lanes))

        inside = (y >= 0) & (y < self.height)
        pad(0, self.left)
        with k.when(inside):
            if self.stack is None:
                source = self.x + (image * self.height + y) * self.row
                _copy(k, source, copy + self.left, self.used)
            else:
                assert isinstance(self.used, int)
                self.stack.copy(k, self.x, image, y, copy + self.left, self.used)
        pad(self.left + k.select(inside, self.used, 0), self.left + self.pitch * self.stride)

    def run_offset(self, run: Size) -> Size:
        return self.offsets.load(run)

    def results(
        self, k: CpuBuilder, band: Band, start: Size, stop: Size
    ) -> Iterator[tuple[Size, Size, Size]]:
        with k.loop(start // self.pitch, (stop + self.pitch - 1) // self.pitch) as y:
            left = y * self.pitch
            begin = k.max(left, start)
            end = k.max(k.min(left + self.result_width, stop), begin)
            yield begin, end, band.first + y * self.result_width - left

    def blocks(self, k: CpuBuilder, band: Band, height: int) -> Iterator[Block]:
        width, rows = self.result_width, (band.pixels + self.pitch - 1) // self.pitch
        down = rows_per_block(width, height)
        with k.loop(0, rows, down) as y, k.loop(0, width, height) as x:
            live = (rows - y) * width if down > 1 else width - x
            block = Block(y * self.pitch + x, band.first + y * width + x, live)
            if self.skipping and down == 1:
                above = (
                    self.top - (band.first // width % self.result_height + y) * self.vertical_stride
                )
                block = block._replace(
                    runs=(k.max(above, 0), k.min(above + self.height, self.skipping))
                )
            yield block

    def spacing(self, height: int, index: Size) -> Size:
        if rows_per_block(self.result_width, height) == 1:
            return index
        return index // self.result_width * self.pitch + index % self.result_width


def rows_per_block(width: Size, height: int) -> int:
    """A block lies within one row of results, unless it holds several whole ones."""
    return height // width if isinstance(width, int) and height % width == 0 else 1
