"""Convolution of bytes as a matrix product of pixels and filters, straight from registers.

A warp computes one tile. Its thread 4g + t holds the pixels g, g + 8, ... and the t-th quarter
of the tile's filters, which are neighbours in the result and so leave in one store. The order of
a sum's terms is free, so each thread loads consecutive bytes of a pixel, and the weights are
packed to match. No operand passes through shared memory; the first-level cache does that job.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from zeropoint.arith.rescale import Rescaler
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.conv_filters import (
    Filters,
    choose_dot,
    has_constant_filters,
    prepare_filters,
)
from zeropoint.kernels.cpu.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, i8, i32, round_up, u32
from zeropoint.lang.gpu import WARP, WIDEST, GpuBuilder, GpuKernel, both
from zeropoint.ops.conv import Conv
from zeropoint.quant import Array

from .indexing import Extent, Grid
from .launch import Launch
from .window import Axis, axes_of

#: The pixels and the filters of one `dot_tiles`, and the threads that share a pixel.
BLOCK_PIXELS, BLOCK_FILTERS, QUARTERS = 16, 8, 4
#: A sum of up to this many steps is unrolled, so that all its loads are under way at once.
_UNROLLED = 4


@dataclass(frozen=True)
class Engine(ABC):
    """Multiplies one step of a block. A thread's total is 2 pixels by 2 filters."""

    #: The bytes of one pixel that a thread loads in a step.
    share: int

    @property
    @abstractmethod
    def step(self) -> int:
        """The terms of each sum in one step."""

    @abstractmethod
    def first_term(self, quarter: Value) -> Size:
        """Where in a step the thread's share begins."""

    @abstractmethod
    def pack(self, block: Array) -> Array:
        """Order weights [..., quarter, filter of the pair, term] as `weights` reads them."""

    @abstractmethod
    def weights(self, k: GpuBuilder, block: Pointer, lane: Value) -> Value: ...

    @abstractmethod
    def multiply(
        self, k: GpuBuilder, total: Value, pixels: list[Value], weights: Value
    ) -> Value: ...


class Tiles(Engine):
    @property
    def step(self) -> int:
        return QUARTERS * self.share

    def first_term(self, quarter: Value) -> Size:
        return quarter * self.share

    def pack(self, block: Array) -> Array:
        return block

    def weights(self, k: GpuBuilder, block: Pointer, lane: Value) -> Value:
        return block.load(lane * self.share, self.share)

    def multiply(self, k: GpuBuilder, total: Value, pixels: list[Value], weights: Value) -> Value:
        for start in range(0, self.share, 8):
            words = [pixel[i : i + 4] for i in (start, start + 4) for pixel in pixels]
            total = k.dot_tiles(total, k.concat(words), weights[start : start + 8])
        return total


class Dots(Engine):
    @property
    def step(self) -> int:
        return self.share

    def first_term(self, quarter: Value) -> Size:
        return 0

    def pack(self, block: Array) -> Array:
        return block.swapaxes(-2, -3)

    def weights(self, k: GpuBuilder, block: Pointer, lane: Value) -> Value:
        mine = block + (lane & QUARTERS - 1) * self.share
        return k.concat([mine.load(i * QUARTERS * self.share, self.share) for i in (0, 1)])

    def multiply(self, k: GpuBuilder, total: Value, pixels: list[Value], weights: Value) -> Value:
        left = k.concat([pixel for pixel in pixels for _ in (0, 1)])
        return k.dot(total, left, weights.repeat(left.lanes))


class Origin(NamedTuple):
    """The first tap of one result's window."""

    pointer: Pointer
    top: Value
    left: Value


@dataclass(frozen=True)
class Patches:
    """The left matrix: for each result pixel, the bytes of its window in HWC order."""

    x: Pointer
    #: The code of real zero in each byte of a word.
    fill: Value | int
    #: The result's [batch, height, width]; just one axis if pixels map to pixels.
    pixels: Grid
    axes: tuple[Axis, Axis]
    channels: int
    #: The channels of one group.
    depth: int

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
        fill = k.value(self.fill, u32).repeat(ceil_div(unit, 4)).view(self.x.dtype)[:unit]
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


class Tiling(NamedTuple):
    #: A warp's tile in blocks: down the pixels and across the filters.
    down: int
    across: int
    #: The warps that each add up a part of one tile's terms.
    parts: int = 1
    warps: int = 4
    #: Whether a group's warps take the same pixels, as opposed to the same filters.
    share_pixels: bool = True

    @property
    def pixels(self) -> int:
        return self.down * BLOCK_PIXELS

    @property
    def filters(self) -> int:
        return self.across * BLOCK_FILTERS


@dataclass(frozen=True)
class Product(GpuKernel):
    patches: Patches
    engine: Engine
    tiling: Tiling
    #: [panel][step][block], each block as the engine packs it. A panel is one tile's filters.
    weights: Pointer
    steps: int
    #: These have one element for each filter of each panel.
    bias: Pointer
    factors: tuple[Pointer, ...]
    #: What each filter's weights lack of being centred, if any do.
    remainders: Pointer | None
    rescaler: Rescaler
    y: Epilogue
    groups: int
    #: The filters of one group.
    filters: int

    def emit(self, k: GpuBuilder) -> None:
        tiling, thread = self.tiling, k.thread()
        warp, lane = Extent(WARP).split(thread)
        line, quarter = Extent(QUARTERS).split(lane)
        slot, part = Extent(tiling.parts).split(warp)
        slots, per_group = tiling.warps // tiling.parts, ceil_div(self.filters, tiling.filters)
        panels = Extent(self.groups * per_group)
        if tiling.share_pixels:
            band, panel = panels.split(k.group() * slots + slot)
        else:
            stack, panel = panels.split(k.group())
            band = stack * slots + slot
        group, place = Extent(per_group).split(panel)
        lanes = tiling.filters // QUARTERS
        pixels = [band * tiling.pixels + line + 8 * i for i in range(2 * tiling.down)]

        mine = panel * tiling.filters + quarter * lanes
        bias = self.bias.load(mine, lanes)
        factors = [factor.load(mine, lanes) for factor in self.factors]
        origins = [self.patches.locate(k, p, group * self.patches.depth) for p in pixels]
        start = bias if tiling.parts == 1 else k.select(part.eq(0), bias, 0)
        sums = self._accumulate(k, origins, start, panel, part, lane)
        if self.remainders is not None:
            remainders = self.remainders.load(mine, lanes)
            sums = [row[:lanes] + row[lanes] * remainders for row in sums]
        sums = k.combine(_add, sums, tiling.parts, WARP)

        first = place * tiling.filters + quarter * lanes
        live: Size = k.min(self.filters - first, lanes) if self.filters % tiling.filters else lanes
        pieces = [
            Piece(
                (pixel * self.groups + group) * self.filters + first,
                lanes,
                k.select(pixel < self.patches.pixels.count, live, 0),
            )
            for pixel in pixels
        ]
        with k.when(tiling.parts == 1 or part.eq(0)):
            self.y.store(k, k.concat([self.rescaler(k, row, factors) for row in sums]), *pieces)

    def _accumulate(
        self,
        k: GpuBuilder,
        origins: list[Origin],
        start: Value,
        panel: Value,
        part: Value,
        lane: Value,
    ) -> list[Value]:
        """Each pixel's sums. With remainders, the sum of its own codes follows them."""
        engine, tiling = self.engine, self.tiling
        pairs = start.split(2) + [k.value(0, i32, 2)] * (self.remainders is not None)
        totals = [[k.var(pair.repeat(4)) for pair in pairs] for _ in range(tiling.down)]
        block = BLOCK_FILTERS * engine.step
        first_term = engine.first_term(lane & QUARTERS - 1)

        def take(turn: Size, overhangs: bool) -> None:
            step = part + turn * tiling.parts if tiling.parts > 1 else k.value(turn, k.index)
            first = step * engine.step + first_term
            pixels = self.patches.load(k, origins, first, engine.share, overhangs)
            blocks = self.weights + (panel * self.steps + step) * (tiling.across * block)
            weights = [engine.weights(k, blocks + i * block, lane) for i in range(tiling.across)]
            weights.append(k.value(1, i8, weights[0].lanes))
            for i, row in enumerate(totals):
                for total, operand in zip(row, weights, strict=False):
                    total.set(engine.multiply(k, total.get(), pixels[2 * i : 2 * i + 2], operand))

        turns = self.steps // tiling.parts
        whole = self.patches.terms // (engine.step * tiling.parts)
        if turns <= _UNROLLED and self.patches.depth % 4 == 0:
            for unrolled in range(turns):
                take(unrolled, unrolled >= whole)
        else:
            with k.loop(turns) as turn:
                take(turn, whole < turns)
        return [
            k.concat([total.get()[half : half + 2] for total in row])
            for row in totals
            for half in (0, 2)
        ]


def _add(a: list[Value], b: list[Value]) -> list[Value]:
    return [x + y for x, y in zip(a, b, strict=True)]


def byte_filters(site: Site[Conv]) -> Filters:
    """A GPU multiplies signed and unsigned activations alike."""
    return prepare_filters(site, replace(site.target.dot, activation=site.inputs[0].dtype))


def padding_word(site: Site[Any], filters: Filters) -> Value | int:
    return site.offset(filters.padding % 256 * 0x01010101, u32)


def multiplies_bytes(site: Site[Conv]) -> bool:
    return has_constant_filters(site) and choose_dot(site) == site.target.dot


def choose_tiling(site: Site[Conv], engine: Engine) -> Tiling:
    """The largest tile that wastes little and still gives every core several warps."""
    count, *window = site.inputs[1].shape
    filters, steps = count // site.op.groups, ceil_div(math.prod(window), engine.step)
    warps = min(4, site.target.threads // WARP)
    widest = 8 if isinstance(engine, Tiles) and round_up(filters, 64) < 1.2 * filters else 4
    across = min(widest, 1 << (ceil_div(filters, BLOCK_FILTERS) - 1).bit_length())
    tiling = Tiling(2, across, warps=warps)
    if not site.specialised:
        return tiling
    pixels, wanted = site.output.spec.size // count, 8 * site.target.cores

    def starved(t: Tiling) -> bool:
        tiles = ceil_div(pixels, t.pixels) * ceil_div(filters, t.filters) * site.op.groups
        return tiles * t.parts < wanted

    if starved(tiling):
        tiling = tiling._replace(down=1)
    while starved(tiling) and tiling.across > 2:
        tiling = tiling._replace(across=tiling.across // 2)
    while starved(tiling) and tiling.parts < warps and steps > _UNROLLED * tiling.parts:
        tiling = tiling._replace(parts=2 * tiling.parts)
    return tiling


def plan(site: Site[Conv], kind: type[Tiles | Dots]) -> Launch:
    op, x, (count, height, width, depth) = site.op, site.inputs[0], site.inputs[1].shape
    groups, filters, terms = op.groups, count // op.groups, height * width * depth
    engine = kind(8 if kind(8).step >= terms else WIDEST)
    tiling = choose_tiling(site, engine)
    steps = round_up(ceil_div(terms, engine.step), tiling.parts)
    padded = round_up(filters, tiling.filters)

    def per_filter(values: Array) -> Pointer:
        return site.constant(
            np.pad(values.reshape(groups, filters), ((0, 0), (0, padded - filters)))
        )

    prepared = byte_filters(site)
    weights, remainders = prepared.operand()
    matrix = np.zeros((groups, padded, steps * engine.step), np.int8)
    matrix[:, :filters, :terms] = weights.reshape(groups, filters, terms)
    blocks = matrix.reshape(-1, QUARTERS, tiling.across, 2, steps, engine.step)
    # The terms that fill up the last step read as padding, which the sum of codes takes in.
    surplus = remainders * prepared.padding * (steps * engine.step - terms)

    shape = site.output.shape[:3]
    pointwise = (height, width, *op.stride) == (1, 1, 1, 1) and not np.any(op.padding)
    patches = Patches(
        site.read(x),
        padding_word(site, prepared),
        Grid.of(site, [math.prod(shape)] if pointwise else shape),
        axes_of(site, (height, width)),
        x.shape[3],
        depth,
    )
    kernel = Product(
        patches,
        engine,
        tiling,
        site.constant(engine.pack(blocks.transpose(0, 4, 2, 1, 3, 5))),
        steps,
        per_filter((prepared.bias - surplus).astype(np.int32)),
        tuple(map(per_filter, prepared.factors.arrays)),
        per_filter(remainders.astype(np.int32)) if remainders.any() else None,
        prepared.factors.rescaler,
        Epilogue.of(site),
        groups,
        filters,
    )
    bands, panels = ceil_div(math.prod(shape), tiling.pixels), groups * padded // tiling.filters
    slots = tiling.warps // tiling.parts
    launched = (
        ceil_div(bands * panels, slots) if tiling.share_pixels else ceil_div(bands, slots) * panels
    )
    return Launch(kernel, launched, tiling.warps * WARP)


@candidate(
    Conv, when=lambda site: site.target.tensor_cores and multiplies_bytes(site), fuses=in_epilogue
)
def conv_tensor_cores(site: Site[Conv]) -> Launch:
    """Byte products on the tensor cores."""
    return plan(site, Tiles)


@candidate(
    Conv,
    when=lambda site: site.target.threads >= WARP and multiplies_bytes(site),
    fuses=in_epilogue,
)
def conv_dot4(site: Site[Conv]) -> Launch:
    """Byte products as 4-way dot products."""
    return plan(site, Dots)


CANDIDATES = (conv_tensor_cores, conv_dot4)
