"""Convolution of bytes as a matrix product of pixels and filters, straight from registers.

A warp computes one tile. Its thread 4g + t holds the pixels g, g + 8, ... and the t-th quarter
of the tile's filters, which are neighbours in the result and so leave in one store. No operand
passes through shared memory; the first-level cache does that job.
"""

import math
import operator
from collections.abc import Iterable, Iterator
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

from .engines import BLOCK_COLUMNS, BLOCK_ROWS, QUARTERS, Dots, Engine, Tiles
from .indexing import Extent, Grid
from .launch import Launch
from .window import Axis, axes_of

#: A sum of up to this many steps is unrolled, so that all its loads are under way at once.
_UNROLLED = 4


#: One step's bytes of each pixel, and of each block of filters.
Operands = tuple[list[Value], list[Value]]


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
    #: The steps whose loads are all under way at once.
    unroll: int = 1

    @property
    def pixels(self) -> int:
        return self.down * BLOCK_ROWS

    @property
    def filters(self) -> int:
        return self.across * BLOCK_COLUMNS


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

    starts_early = True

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
        sums: Iterable[Value] = self._accumulate(k, origins, start, panel, part, lane)
        if self.remainders is not None:
            remainders = self.remainders.load(mine, lanes)
            sums = (row[:lanes] + row[lanes] * remainders for row in sums)
        if tiling.parts > 1:
            sums = k.combine(operator.add, k.concat(list(sums)), tiling.parts, WARP).split(lanes)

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
    ) -> Iterator[Value]:
        """Each pixel's sums. With remainders, the sum of its own codes follows them.

        A short sum gives one block of pixels before it starts on the next, which saves registers.
        """
        engine, tiling = self.engine, self.tiling
        pairs = start.split(2) + [k.value(0, i32, 2)] * (self.remainders is not None)
        initial, block = [pair.repeat(4) for pair in pairs], BLOCK_COLUMNS * engine.step
        turns = self.steps // tiling.parts
        whole = self.patches.terms // (engine.step * tiling.parts)

        def step(turn: Size) -> Value:
            return part + turn * tiling.parts if tiling.parts > 1 else k.value(turn, k.index)

        def weights_of(turn: Size) -> list[Value]:
            blocks = self.weights + (panel * self.steps + step(turn)) * (tiling.across * block)
            weights = [engine.load(k, blocks + i * block, lane) for i in range(tiling.across)]
            return [*weights, k.value(1, i8, weights[0].lanes)]

        def pixels_of(turn: Size) -> list[Value]:
            first = step(turn) * engine.step + engine.first_term(lane)
            overhangs = whole <= (turn if isinstance(turn, int) else turns - 1)
            return self.patches.load(k, origins, first, engine.share, overhangs)

        def added(i: int, totals: list[Value], operands: Iterable[Operands]) -> list[Value]:
            for pixels, weights in operands:
                totals = [
                    engine.multiply(k, total, pixels[2 * i : 2 * i + 2], columns)
                    for total, columns in zip(totals, weights, strict=False)
                ]
            return totals

        blocks: Iterable[list[Value]]
        if turns == tiling.unroll:
            weights = [weights_of(turn) for turn in range(turns)]
            k.await_inputs()
            operands = [(pixels_of(turn), weights[turn]) for turn in range(turns)]
            blocks = (added(i, initial, operands) for i in range(tiling.down))
        else:
            rows = [k.var(k.concat(initial)) for _ in range(tiling.down)]
            k.await_inputs()
            with k.loop(0, turns, tiling.unroll) as turn:
                operands = [
                    (pixels_of(turn + i), weights_of(turn + i)) for i in range(tiling.unroll)
                ]
                for i, row in enumerate(rows):
                    row.set(k.concat(added(i, row.get().split(4), operands)))
            blocks = (row.get().split(4) for row in rows)
        for totals in blocks:
            for half in (0, 2):
                yield k.concat([total[half : half + 2] for total in totals])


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
    across = min(widest, 1 << (ceil_div(filters, BLOCK_COLUMNS) - 1).bit_length())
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
    engine = kind(next((share for share in (4, 8) if kind(share).step >= terms), WIDEST))
    tiling = choose_tiling(site, engine)
    steps = round_up(ceil_div(terms, engine.step), tiling.parts)
    if steps // tiling.parts <= _UNROLLED and (depth % 4 == 0 or terms <= 32):
        tiling = tiling._replace(unroll=steps // tiling.parts)
    tiling = tiling._replace(unroll=math.gcd(tiling.unroll, steps // tiling.parts))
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
