"""Fold many elements into one total, within a thread and across a team of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zeropoint.arith.folds import Extreme, Fold, Place, Sum
from zeropoint.arith.rescale import Rescaler
from zeropoint.kernels.site import Site
from zeropoint.lang import Builder, Size, Value, ceil_div, f32, i32, u8
from zeropoint.lang.gpu import GpuBuilder
from zeropoint.ops.layout import Layout
from zeropoint.quant import DType, Shape

from .indexing import Digits, Extent

#: The groups per core that it takes to keep memory busy.
GROUPS_PER_CORE = 8


@dataclass(frozen=True)
class Totals:
    """A fold, with the type of its totals."""

    fold: Fold
    dtype: DType

    @classmethod
    def of(cls, fold: Fold, count: int) -> "Totals":
        """Narrow sums and keys would gain nothing in 32-bit registers."""
        dtype = fold.dtype(count)
        stays = isinstance(fold, Extreme) and not isinstance(fold, Place)
        return cls(fold, dtype if stays or dtype.itemsize >= 4 else i32)

    def none(self, k: GpuBuilder, lanes: int) -> Value:
        return k.value(self.fold.neutral(self.dtype), self.dtype, lanes)

    def _sums_words(self, x: Value) -> bool:
        return isinstance(self.fold, Sum) and x.dtype.itemsize == 1 and x.lanes % 4 == 0

    def add(self, k: GpuBuilder, total: Value | None, x: Value, position: Size) -> Value:
        """Take one more element into each lane of the total, if there is one yet."""
        if self._sums_words(x) and self.dtype == i32:
            # One dot product picks a byte out of its word, widens it and adds it.
            words = k.concat([word for word in x.split(4) for _ in range(4)])
            start = self.none(k, x.lanes) if total is None else total
            return k.dot(start, words, k.constant(np.eye(4), u8).repeat(words.lanes))
        term = self.fold.term(k, x, self.dtype, position)
        return term if total is None else self.merge(k, total, term)

    def absorb(self, k: GpuBuilder, total: Value, x: Value, position: Value) -> Value:
        """Take in as many elements as `x` has for each lane: one, or all from `position` on."""
        if x.lanes == total.lanes:
            return self.add(k, total, x, position)
        if self._sums_words(x):
            return total + k.dot(k.value(0, i32), x, k.value(1, u8, x.lanes)).cast(self.dtype)
        terms = self.add(k, None, x, position + k.iota(x.lanes, k.index))
        while terms.lanes > 1:
            terms = self.merge(k, *terms.split(terms.lanes // 2))
        return self.merge(k, total, terms)

    def merge(self, k: GpuBuilder, a: Value, b: Value) -> Value:
        return self.fold.combine(k, a, b)

    def close(self, k: GpuBuilder, total: Value, count: Size) -> Value:
        """The total of `count` elements, less their zero points."""
        start = self.fold.start(k, self.dtype, count)
        return total if start is None else total + start


@dataclass(frozen=True)
class ToMean(Rescaler):
    """Under equal quantization a mean of codes is a code, so nothing saturates."""

    dtype: DType
    zero_point: Value | int

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        assert isinstance(k, GpuBuilder)
        return k.round_to_codes(sums.cast(f32) * factors[0], self.dtype, self.zero_point)


@dataclass(frozen=True)
class Member:
    """A thread's place in its team."""

    #: The thread's vector of results, or the last if it is beyond them.
    vector: Value
    exists: Value
    part: Value


@dataclass(frozen=True)
class Team:
    """Threads that fold some axes of a tensor. A group is [slot][part][neighbour].

    Vectors always lie along the last axis, so loads are wide whether that is kept or folded.
    The parts of one slot and neighbour share a vector of results, and take its loads in turn.
    """

    #: Where each result's first element lies, and each of its elements from there.
    kept: Digits
    folded: Digits
    #: The lanes of a load, and of a vector of results: as many, or one.
    load_lanes: int
    lanes: int
    #: The narrow loads that are under way at once.
    unroll: int
    #: Powers of two.
    parts: Extent
    neighbours: Extent
    #: The vectors of results in all, and of one group; the loads behind each.
    vectors: Size
    per_group: Size
    loads: Size

    def member(self, k: GpuBuilder, group: Value) -> Member:
        rest, neighbour = self.neighbours.split(k.thread())
        slot, part = self.parts.split(rest)
        vector = group * self.per_group + slot * self.neighbours.size + neighbour
        return Member(k.min(vector, self.vectors - 1), vector < self.vectors, part)

    def position(self, load: Value) -> Value:
        """The number of a load's first element among those of its result."""
        return load * (self.load_lanes // self.lanes)

    def places(self, member: Member) -> Callable[[Value], Value]:
        """Gives the offset of each of the member's loads."""
        first = self.kept.place(member.vector * self.lanes)
        return lambda load: first + self.folded.place(self.position(load))

    def fold(
        self,
        k: GpuBuilder,
        totals: Totals,
        span: tuple[Size, Size],
        load: Callable[[Value], Value],
        add: Callable[[Value, Value, Value], Value],
        unrolled: bool = True,
    ) -> Value:
        """Give every `parts`-th load of the span to `add(total, x, position)`; merge the parts."""
        (start, stop), step = span, self.parts.size
        total, turn = k.var(totals.none(k, self.lanes)), k.var(k.value(start, k.index))

        def take(count: int) -> None:
            with k.loop_while(lambda: turn.get() + (count - 1) * step < stop):
                numbers = [turn.get() + i * step for i in range(count)]
                for number, x in zip(numbers, [load(number) for number in numbers], strict=True):
                    total.set(add(total.get(), x, self.position(number)))
                turn.set(numbers[-1] + step)

        if unrolled:
            # Memory stays busy only with enough bytes under way, so narrow loads must be many.
            take(4 if self.load_lanes * totals.fold.element.itemsize >= 8 else self.unroll)
        take(1)
        return k.combine(partial(totals.merge, k), total.get(), step, self.neighbours.size)


def split_axes(shape: Shape, axes: tuple[int, ...]) -> tuple[Layout, Layout]:
    """The axes that are kept, and those that are folded."""
    digits = [(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape)]
    kept = Layout.of(digit for i, digit in enumerate(digits) if i not in axes)
    return kept, Layout.of(digits[i] for i in axes if 0 not in shape)


class Form(NamedTuple):
    """A team, with the sizes that its launch needs."""

    team: Team
    groups: int
    parts: int
    #: The loads of each part.
    turns: int


def form_team(site: Site[Any], shape: Shape, axes: tuple[int, ...], most_lanes: int) -> Form:
    (kept, folded), threads = split_axes(shape, axes), site.target.threads
    count, results = math.prod(shape[i] for i in axes), math.prod(d.size for d in kept.digits)
    along = next((d for d in (*kept.digits, *folded.digits) if d.stride == 1), None)
    load_lanes = math.gcd(along.size, most_lanes) if along else 1
    adjacent = along.size if along and along in kept.digits[-1:] else 1
    lanes = min(load_lanes, adjacent)
    vectors, loads = results // lanes, count * lanes // load_lanes

    neighbours = min(1 << (adjacent // lanes - 1).bit_length(), 8, threads)
    # Threads in a row read whole cache lines of long rows; more only pay while cores are idle.
    wanted = max(
        min(8 // neighbours, loads // 4),
        ceil_div(GROUPS_PER_CORE * site.target.cores * threads, vectors),
    )
    parts = min(wanted, max(loads // (2 if adjacent > lanes else 1), 1), threads // neighbours)
    parts = 1 << parts.bit_length() - 1
    team = Team(
        Digits.of(site, kept, load_lanes),
        Digits.of(site, folded, load_lanes),
        load_lanes,
        lanes,
        16 if loads >= 32 * parts else 4,
        Extent.of(site, parts) if parts > 1 else Extent(1),
        Extent.of(site, neighbours),
        *map(site.size, (vectors, threads // parts, loads)),
    )
    return Form(team, ceil_div(vectors * parts, threads), parts, ceil_div(loads, parts))
