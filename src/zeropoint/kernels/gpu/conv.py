"""Convolution of bytes as a matrix product of pixels and filters, straight from registers.

A warp computes one tile. Its thread 4g + t holds the pixels g, g + 8, ... and the t-th quarter
of the tile's filters, which are neighbours in the result and so leave in one store. No operand
passes through shared memory; the first-level cache does that job.
"""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zeropoint.arith.rescale import Rescaler
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.filters import (
    Filters,
    choose_dot,
    has_constant_filters,
    prepare_filters,
)
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, i8, i32, round_up
from zeropoint.lang.gpu import WARP, WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.conv import Conv
from zeropoint.quant import Array

from .engines import BLOCK_COLUMNS, BLOCK_ROWS, QUARTERS, Dots, Engine, Tiles
from .indexing import Extent
from .launch import Launch
from .patches import Origin, Patches, can_widen, widen

#: A sum of up to this many steps is unrolled, so that all its loads are under way at once.
_UNROLLED = 4
#: The steps from which a warp's share of a sum is long, and the blocks of a small tile.
_LONG, _SMALL = 4, 4


#: One step's bytes of each pixel, and of each block of filters.
Operands = tuple[list[Value], list[Value]]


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
        # A lazy load waits for the end of the sums, and leaves its registers to them.
        loads = (factor.load(mine, lanes) for factor in self.factors)
        early = list(loads) if self.steps == tiling.parts * tiling.unroll else []
        origins = [self.patches.locate(k, p, group * self.patches.depth) for p in pixels]
        start = bias if tiling.parts == 1 else k.select(part.eq(0), bias, 0)
        sums: Iterable[Value] = self._accumulate(k, origins, start, panel, part, lane)
        factors = [*early, *loads]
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
        return (
            k.concat([total[half : half + 2] for total in totals])
            for totals in blocks
            for half in (0, 2)
        )


def byte_filters(site: Site[Conv]) -> Filters:
    """A GPU multiplies signed and unsigned activations alike."""
    return prepare_filters(site, replace(site.target.dot, activation=site.inputs[0].dtype))


def multiplies_bytes(site: Site[Conv]) -> bool:
    return has_constant_filters(site) and bool(choose_dot(site) == site.target.dot)


def choose_tiling(site: Site[Conv], engine: Engine, steps: int) -> Tiling:
    """The largest tile that wastes little and still gives every core several warps."""
    count = site.inputs[1].shape[0]
    filters, warps = count // site.op.groups, min(4, site.target.threads // WARP)
    widest = 8 if isinstance(engine, Tiles) and round_up(filters, 64) < 1.2 * filters else 4
    across = min(widest, 1 << (ceil_div(filters, BLOCK_COLUMNS) - 1).bit_length())
    tiling = Tiling(2, across, warps=warps)
    pixels, wanted = site.output.spec.size // count, 5 * site.target.cores

    def starved(t: Tiling) -> bool:
        tiles = ceil_div(pixels, t.pixels) * ceil_div(filters, t.filters) * site.op.groups
        return site.specialised and tiles * t.parts < wanted

    def divided(t: Tiling, least_turns: int) -> Tiling:
        while starved(t) and t.parts < warps and steps >= 2 * t.parts * least_turns:
            t = t._replace(parts=2 * t.parts)
        return t

    # Smaller tiles load more for each product, so a long sum is divided first.
    tiling = divided(tiling, _LONG)
    if starved(tiling):
        tiling = tiling._replace(down=1)
    while starved(tiling) and tiling.across > 2:
        tiling = tiling._replace(across=tiling.across // 2)
    tiling = divided(tiling, 1)
    turns = ceil_div(steps, tiling.parts)
    short = turns <= _UNROLLED and (site.inputs[1].shape[3] % 4 == 0 or turns == 1)
    if short:
        return tiling._replace(unroll=turns)
    # A small tile has registers to spare, and too few products to hide the wait for one step.
    small = tiling.down * tiling.across <= _SMALL and site.inputs[1].shape[3] % 4 == 0
    return tiling._replace(unroll=next(n for n in (3, 2, 1) if turns % n == 0) if small else 1)


def should_widen(site: Site[Conv]) -> bool:
    """The extra launch pays where a window has many bytes."""
    return can_widen(site) and math.prod(site.inputs[1].shape[1:]) > 32


def plan(site: Site[Conv], kind: type[Tiles | Dots]) -> list[Launch]:
    prepared, launches = byte_filters(site), []
    patches, centred = Patches.of(site), prepared.centred()
    if should_widen(site):
        launch, patches, centred = widen(site, centred)
        launches.append(launch)
    groups, filters, terms = site.op.groups, len(centred) // site.op.groups, patches.terms
    engine = kind(next((share for share in (4, 8) if kind(share).step >= terms), WIDEST))
    tiling = choose_tiling(site, engine, ceil_div(terms, engine.step))
    steps = round_up(ceil_div(terms, engine.step), tiling.parts * tiling.unroll)
    padded = round_up(filters, tiling.filters)

    def per_filter(values: Array) -> Array:
        grouped = values.reshape(groups, filters, -1)
        return np.pad(grouped, ((0, 0), (0, padded - filters), (0, 0)))

    remainders = prepared.operand()[1].astype(np.int32)
    matrix = np.pad(centred.reshape(-1, terms), ((0, 0), (0, steps * engine.step - terms)))
    matrix = per_filter((matrix - remainders[:, None].astype(matrix.dtype)).astype(np.int8))
    blocks = matrix.reshape(-1, QUARTERS, tiling.across, 2, steps, engine.step)
    kernel = Product(
        patches,
        engine,
        tiling,
        site.constant(engine.pack(blocks.transpose(0, 4, 2, 1, 3, 5))),
        steps,
        site.constant(per_filter(prepared.bias)),
        tuple(site.constant(per_filter(array)) for array in prepared.factors.arrays),
        site.constant(per_filter(remainders)) if remainders.any() else None,
        prepared.factors.rescaler,
        Epilogue.of(site),
        groups,
        filters,
    )
    bands = ceil_div(math.prod(site.output.shape[:3]), tiling.pixels)
    panels, slots = groups * padded // tiling.filters, tiling.warps // tiling.parts
    launched = (
        ceil_div(bands * panels, slots) if tiling.share_pixels else ceil_div(bands, slots) * panels
    )
    return [*launches, Launch(kernel, launched, tiling.warps * WARP)]


@candidate(
    Conv, when=lambda site: site.target.tensor_cores and multiplies_bytes(site), fuses=in_epilogue
)
def conv_tensor_cores(site: Site[Conv]) -> list[Launch]:
    """Byte products on the tensor cores."""
    return plan(site, Tiles)


@candidate(
    Conv,
    when=lambda site: site.target.threads >= WARP and multiplies_bytes(site),
    fuses=in_epilogue,
)
def conv_dot4(site: Site[Conv]) -> list[Launch]:
    """Byte products as 4-way dot products."""
    return plan(site, Dots)


CANDIDATES = (conv_tensor_cores, conv_dot4)
