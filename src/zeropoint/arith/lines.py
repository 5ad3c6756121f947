"""A table of bytes as the larger of up to two straight lines, in 16-bit arithmetic.

That covers requantizing and the ReLU family, leaky ones too, in a third of the instructions that a
lookup takes without a shuffle over 64 bytes. With q a signed code, a line is

    (((256·q + low) · multiplier >> 16) + offset) >> shift

A search looks for numbers that give every entry of the table. If there are none, the table stays.
"""

import bisect
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.lang import Arguments, Builder, CpuBuilder, Value, i8, i16, i32, u8
from zeropoint.lang.cpu import interleaved_order
from zeropoint.quant import Array, DType, Spec, code_range

from .stage import Stage

_CODES = np.arange(-128, 128)
_UNBOUNDED = 2**50


class Fit(NamedTuple):
    low: int
    shift: int
    #: The multiplier and the offset of each line.
    lines: tuple[tuple[int, int], ...]

    def results(self) -> Array:
        """For each code, before saturating, as 16 bits compute them."""
        values = [((256 * _CODES + self.low) * m >> 16) + offset for m, offset in self.lines]
        return np.asarray(np.array(values).astype(i16).max(axis=0) >> self.shift)


def _line(least: Array, beyond: Array) -> dict[int, tuple[int, int]]:
    """For each low byte that allows one, a line whose products lie within these bounds."""

    def room(multiplier: int) -> tuple[int, int]:
        products = 256 * multiplier * _CODES
        return int((least - products).max()), int((beyond - products).min())

    def width(multiplier: int) -> int:
        start, stop = room(multiplier)
        return stop - start

    # The width is concave, so the best multiplier is the first after which it falls.
    multipliers = range(1 - 2**15, 2**15 - 1)
    best = multipliers.start + bisect.bisect(multipliers, 0, key=lambda m: width(m) - width(m + 1))
    (start, stop), lows = room(best), np.arange(256)
    offsets = -((lows * best - start) >> 16)
    fitting = np.flatnonzero(lows * best + (offsets << 16) < stop)
    return {int(low): (best, int(offsets[low])) for low in fitting}


def _fit(entries: Array, knee: int) -> Fit | None:
    """Entries at either extreme may come from a clamp, so they bound a line on one side only."""
    lowest, highest = entries.min(), entries.max()
    for sides in ([_CODES >= -128], [knee > _CODES, knee <= _CODES]):
        for shift in range(7, 2, -1):
            least = np.where(entries > lowest, entries << 16 + shift, -_UNBOUNDED)
            beyond = np.where(entries < highest, entries + 1 << 16 + shift, _UNBOUNDED)
            found = [_line(np.where(side, least, -_UNBOUNDED), beyond) for side in sides]
            for low in sorted(set.intersection(*map(set, found)))[:1]:
                fit = Fit(low, shift, tuple(lines[low] for lines in found))
                if np.array_equal(fit.results().clip(lowest, highest), entries):
                    return fit
    return None


@dataclass(frozen=True)
class LinesStage(Stage):
    low: Value
    shift: int
    lines: tuple[tuple[Value, Value], ...]
    #: The lowest and the highest result, unless saturating is enough.
    bounds: tuple[Value, ...]
    dtype: DType

    cost = 14

    @classmethod
    def fit(cls, table: bytes, x: Spec, out: Spec, arguments: Arguments) -> "Stage | None":
        """The stage that gives exactly this table, if there is one."""
        entries = np.frombuffer(table, out.dtype).astype(np.int64)
        entries = np.roll(entries, 128) if x.dtype == i8 else entries
        fit = _fit(entries, x.zero_point - (0 if x.dtype == i8 else 128))
        if fit is None:
            return None
        saturates = np.array_equal(fit.results().clip(*code_range(out.dtype)), entries)
        bounds = () if saturates else (entries.min(), entries.max())
        words = np.array(fit.lines).astype(i16)
        return cls(
            arguments.scalar(fit.low, u8),
            fit.shift,
            tuple((arguments.scalar(m, i16), arguments.scalar(offset, i16)) for m, offset in words),
            tuple(arguments.scalar(bound, out.dtype) for bound in bounds),
            out.dtype,
        )

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        assert isinstance(k, CpuBuilder)
        (x,), size = inputs, k.lanes(u8)
        signed = x.view(u8) ^ (0 if x.dtype == i8 else 128)
        registers = signed.repeat(-(-x.lanes // size) * size).split(size)
        codes = k.concat([self._register(k, part) for part in registers])[: x.lanes]
        return k.clamp(codes, *self.bounds) if self.bounds else codes

    def _register(self, k: CpuBuilder, codes: Value) -> Value:
        halves = []
        for half in k.interleave([self.low.repeat(codes.lanes), codes]):
            wide = half.view(i16).cast(i32)
            values = (
                ((wide * multiplier.repeat(wide.lanes).cast(i32)) >> 16).cast(i16) + offset
                for multiplier, offset in self.lines
            )
            halves.append(functools.reduce(k.max, values) >> self.shift)
        order = np.argsort(interleaved_order(k.target, u8, 2))
        return k.narrow(k.concat(halves), self.dtype).shuffle(order)
