"""The largest elements of each row, by a tournament of two rounds."""

import math
from dataclasses import dataclass

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.site import Site
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    ceil_div,
    i32,
    i64,
    round_up,
)
from zeropoint.ops.ranking import TopK

from .launch import Launch

_TAKEN, _LAST = -(2**63), 2**31 - 1
#: The most int64 lanes of any target.
_LANES = 8


@dataclass(frozen=True)
class Tournament(CpuKernel):
    """An element's key is its value above its reversed position, so no two keys are equal.

    A pick takes the best of the blocks' winners, and plays only that block again.
    """

    x: Pointer
    y: Pointer
    keys: Pointer
    winners: Pointer
    length: Size
    count: Size
    block: Size
    blocks: Size

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        lanes = k.lanes(i64)
        with k.loop(*rows) as row:
            with k.loop(0, self.blocks * self.block, lanes) as first:
                values = self.x.load(row * self.length + first, lanes, self.length - first)
                places = k.iota(lanes, i64) + first
                keys = _ordered(k, values).cast(i64) << 32 | (_LAST - places)
                self.keys.store(first, k.select(places < self.length, keys, _TAKEN))
            with k.loop(0, self.blocks, lanes) as first:
                self.winners.store(first, k.value(_TAKEN, i64, lanes))
            with k.loop(self.blocks) as block:
                self._play(k, block)
            with k.loop(self.count) as pick:
                place = _LAST - (_highest(k, self.winners, self.blocks) & _LAST)
                self.y.store(row * self.count + pick, place.cast(i32))
                self.keys.store(place, _TAKEN)
                self._play(k, place // self.block)

    def _play(self, k: CpuBuilder, block: Value) -> None:
        self.winners.store(block, _highest(k, self.keys + block * self.block, self.block))


def _ordered(k: CpuBuilder, x: Value) -> Value:
    """int32 in the order of the values."""
    if x.dtype.kind != "f":
        return x.cast(i32)
    magnitude = x.view(i32) & _LAST
    return k.select(x.eq(x), k.select(x < 0, -magnitude, magnitude), _LAST)


def _highest(k: CpuBuilder, keys: Pointer, count: Size) -> Value:
    lanes = k.lanes(i64)
    highest = k.var(k.value(_TAKEN, i64, lanes))
    with k.loop(0, count, lanes) as first:
        highest.set(k.max(highest.get(), keys.load(first, lanes)))
    return k.reduce("max", highest.get())


@candidate(TopK)
def top_k_tournament(site: Site[TopK]) -> Launch:
    """One vector pass over a row, then two of the root of its length for each result."""
    (x,), count = site.inputs, site.op.count
    length = x.shape[-1]
    block = round_up(math.isqrt(length), _LANES)
    blocks, rows = ceil_div(length, block), x.spec.size // length
    kernel = Tournament(
        site.read(x, margin=4 * (block + _LANES)),
        site.write(site.output),
        site.scratch(blocks * block, i64),
        site.scratch(round_up(blocks, _LANES), i64),
        *map(site.size, (length, count, block, blocks)),
    )
    return Launch(kernel, rows, cycles=rows * (length + count * (40 + block / 4)))


CANDIDATES = (top_k_tournament,)
