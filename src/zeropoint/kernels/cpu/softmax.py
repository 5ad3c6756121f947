"""Softmax in three passes: the maximum, the terms with their sum, and the results."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zeropoint.arith.folds import Extreme
from zeropoint.arith.softmax import Normaliser, normaliser
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    ceil_div,
    f32,
    round_up,
    u8,
)
from zeropoint.ops.softmax import Softmax

from .blocks import GROUP_BYTES, power_above
from .folding import Stack, across_rows, either, lanes_for, to_register
from .launch import Launch
from .reduce_short import RowBlocks

#: The terms that are kept between the passes at a time. Longer axes compute theirs twice.
_KEPT_TERMS = 32768
#: Several rows share the scalar work, while their terms stay in the first-level cache.
_GROUP_TERMS = 4096
#: Longer rows fill their vectors well enough as they lie.
_LONGEST_TRANSPOSED = 56
#: With other axes within, rows are worth transposing while a block stays in the first-level cache.
_WIDEST_TRANSPOSED = 256


class Line(NamedTuple):
    """A vector of the input, where it lies, and where its terms are kept."""

    x: Value
    piece: Piece
    slot: Size


@dataclass(frozen=True)
class Job:
    x: Pointer
    y: Epilogue
    rule: Normaliser
    length: Size
    kept: Pointer | None

    def lowest(self) -> float:
        return Extreme(self.x.dtype, largest=True).filler

    def comparable(self, x: Value) -> Value:
        return x.cast(f32) if x.dtype.kind == "f" else x

    def weigh(self, k: CpuBuilder, x: Value, top: Value, slot: Size) -> Value:
        """The summands of `x`."""
        kept, summands = self.rule.weigh(k, x, top)
        if self.kept is not None:
            self.kept.store(slot, kept)
        return summands

    def finish(
        self, k: CpuBuilder, x: Value, top: Value, slot: Size, factors: list[Value]
    ) -> Value:
        """The results of `x`."""
        kept = self.rule.weigh(k, x, top)[0] if self.kept is None else self.kept.load(slot, x.lanes)
        return self.rule.finish(k, kept, factors)

    def down(
        self, k: CpuBuilder, stack: Stack, lines: Callable[[], Iterator[Line]]
    ) -> Iterator[tuple[Piece, Value]]:
        """A softmax for each column of the stacks. The body gets each line's place and results."""
        largest = k.var(self.comparable(k.value(self.lowest(), self.x.dtype, stack.lanes)))
        for line in lines():
            largest.set(k.max(self.comparable(line.x), largest.get()))
        top = stack.spread(stack.fold(largest.get(), k.max))
        total = k.var(k.value(0, self.rule.total, stack.lanes))
        for x, piece, slot in lines():
            summands = self.weigh(k, x, top, slot)
            # Only stacked rows meet, and so only theirs may not count what lies past the end.
            summands = _only(k, summands, piece.live, stack.size) if stack.rows > 1 else summands
            total.set(total.get() + summands)
        factors = self.rule.factors(k, stack.fold(total.get(), operator.add))
        factors = [stack.spread(factor) for factor in factors]
        for x, piece, slot in lines():
            yield piece, self.finish(k, x, top, slot, factors)

    def down_lanes(
        self, k: CpuBuilder, source: Pointer, first: Piece, pitch: Size
    ) -> Iterator[tuple[Piece, Value]]:
        """`down` with a softmax in each lane, whose elements lie `pitch` apart."""

        def lines() -> Iterator[Line]:
            with k.loop(self.length) as i:
                piece = first._replace(offset=first.offset + i * pitch)
                yield Line(source.load(*piece), piece, i * first.lanes)

        return self.down(k, Stack(1, first.lanes, first.lanes), lines)


def _only(k: CpuBuilder, summands: Value, live: Size | None, full: int) -> Value:
    """Zero in the lanes from `live` on, unless that is known to be the `full` number."""
    if isinstance(live, int) and live == full:
        return summands
    return k.select(k.lane_mask(summands.lanes, None, live), summands, 0)


@dataclass(frozen=True)
class AlongRows(CpuKernel):
    """The axis is innermost. What each row needs once is done for `group` rows, one in a lane."""

    job: Job
    group: Size
    #: The distance between the rows of kept terms.
    pitch: Size

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, most = self.job, k.lanes(f32)
        lowest = job.comparable(k.value(job.lowest(), job.x.dtype))
        width = lanes_for(job.length, k.lanes(lowest.dtype))
        candidates, tops = k.local(most * width, lowest.dtype), k.local(most, lowest.dtype)
        sums = k.local(most * k.lanes(job.rule.total), job.rule.total)
        with k.loop(*rows, self.group) as first:
            count = k.min(rows.stop - first, self.group)
            with k.loop(count) as i:
                candidates.store(i * width, self._largest(k, first + i, lowest.repeat(width)))
            tops.store(0, across_rows(k, candidates, most, width, k.max))
            with k.loop(count) as i:
                total = self._sum(k, first + i, tops.load(i), i * self.pitch)
                sums.store(i * total.lanes, total)
            factors = job.rule.factors(k, across_rows(k, sums, most, total.lanes, operator.add))
            lists = [k.local(most, factor.dtype) for factor in factors]
            for numbers, factor in zip(lists, factors, strict=True):
                numbers.store(0, factor)
            with k.loop(count) as i:
                top, own = tops.load(i), [numbers.load(i) for numbers in lists]
                for offset, lanes, live in self._pieces(k):
                    piece = Piece((first + i) * job.length + offset, lanes, live)
                    results = job.finish(k, job.x.load(*piece), top, i * self.pitch + offset, own)
                    job.y.store(k, results, piece)

    def _pieces(self, k: CpuBuilder) -> Iterator[Piece]:
        """Cover a row with four registers of terms at a time, then with as few as will do."""
        length, lanes = self.job.length, k.lanes(f32)
        if isinstance(length, int):
            for offset, live in k.strides(0, length, 4 * lanes):
                yield Piece(offset, lanes_for(live, 4 * lanes), live)
            return
        whole = length & (-4 * lanes)
        with k.loop(0, whole, 4 * lanes) as offset:
            yield Piece(offset, 4 * lanes, 4 * lanes)
        with k.loop(whole, length, lanes) as offset:
            yield Piece(offset, lanes, length - offset)

    def _largest(self, k: CpuBuilder, row: Value, lowest: Value) -> Value:
        job, best = self.job, k.var(lowest)
        for offset, live in k.strides(0, job.length, lowest.lanes):
            x = job.x.load(row * job.length + offset, lowest.lanes, live, fill=job.lowest())
            best.set(k.max(job.comparable(x), best.get()))
        return best.get()

    def _sum(self, k: CpuBuilder, row: Value, top: Value, slot: Size) -> Value:
        job = self.job
        total = k.var(k.value(0, job.rule.total, k.lanes(job.rule.total)))
        for offset, lanes, live in self._pieces(k):
            summands = job.weigh(
                k, job.x.load(row * job.length + offset, lanes, live), top, slot + offset
            )
            total.set(total.get() + to_register(k, _only(k, summands, live, lanes), operator.add))
        return total.get()


@dataclass(frozen=True)
class DownColumns(CpuKernel):
    """Other axes lie within the axis, so each lane is a softmax. Columns are vectors of those."""

    job: Job
    inner: Size
    lanes: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, lanes = self.job, self.lanes
        with k.loop(*rows) as outer, k.loop(*columns) as column:
            first = outer * job.length * self.inner + column * lanes
            full = isinstance(self.inner, int) and self.inner % lanes == 0
            live = None if full else self.inner - column * lanes
            for piece, results in job.down_lanes(k, job.x, Piece(first, lanes, live), self.inner):
                job.y.store(k, results, piece)


@dataclass(frozen=True)
class StackedColumns(CpuKernel):
    """So few elements lie within the axis that a vector holds several positions along it."""

    job: Job
    stack: Stack

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        with k.loop(*rows) as row:
            lines = functools.partial(self._lines, k, row)
            for piece, results in self.job.down(k, self.stack, lines):
                self.job.y.store(k, results, piece)

    def _lines(self, k: CpuBuilder, row: Value) -> Iterator[Line]:
        job, stack = self.job, self.stack
        size = job.length * stack.inner
        for offset, live in k.strides(0, size, stack.size):
            piece = Piece(row * size + offset, stack.lanes, live)
            x = job.x.load(*piece, fill=job.lowest())
            yield Line(x, piece, offset // stack.size * stack.lanes)


@dataclass(frozen=True)
class TransposedRows(CpuKernel):
    """Rows of bytes, a register's worth at a time, which are turned into columns and back.

    A row is the axis with the `inner` elements that lie within it.
    """

    job: Job
    inner: Size
    blocks: RowBlocks
    #: A block as columns, and its results as rows again.
    columns: Pointer
    results: Pointer

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, lanes, side = self.job, k.lanes(u8), GROUP_BYTES
        done, size = self.columns.view(self.results.dtype), self.blocks.length
        with self.blocks.loop(k, rows) as (block, first, left):
            with k.loop(0, size, side) as offset:
                square = [self.blocks.load(k, block, i, offset) for i in range(side)]
                for i, column in enumerate(k.interleave(square)):
                    self.columns.store((offset + i) * lanes, column)
            pitch = self.inner * lanes
            with k.loop(0, pitch, lanes) as top:
                for piece, results in job.down_lanes(k, self.columns, Piece(top, lanes), pitch):
                    done.store(piece.offset, results)
            # The last square overruns each row, so it goes first, and so do the earlier rows.
            with k.loop(0, size, side) as skipped:
                start = ((size - 1) & -side) - skipped
                square = k.interleave([done.load((start + i) * lanes, lanes) for i in range(side)])
                for row in range(lanes):
                    part = square[row % side].split(side)[row // side]
                    self.results.store(start + row * size, part)
            for position, live in k.strides(0, k.min(left, lanes) * size, lanes):
                piece = Piece(first * size + position, lanes, live)
                job.y.store(k, self.results.load(position, lanes), piece)


@dataclass(frozen=True)
class ShortRows(CpuKernel):
    """Rows of a few elements, which shuffles turn into columns and back."""

    job: Job
    length: int
    #: The rows that are taken at a time.
    lanes: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, length, lanes = self.job, self.length, self.lanes
        size = length * lanes
        width = power_above(size)
        with k.loop(*rows, lanes) as first:
            piece = Piece(first * length, width, k.min(rows.stop - first, lanes) * length)
            x = job.x.load(*piece)
            elements = [job.comparable(x[i:size:length]) for i in range(length)]
            top = functools.reduce(k.max, elements)
            kept, summands = zip(*(job.rule.weigh(k, e, top) for e in elements), strict=True)
            factors = job.rule.factors(k, functools.reduce(operator.add, summands))
            results = k.concat([job.rule.finish(k, terms, factors) for terms in kept])
            order = (lane % length * lanes + lane // length % lanes for lane in range(width))
            job.y.store(k, results.shuffle(order), piece)


def _sizes(site: Site[Softmax]) -> tuple[int, int, int]:
    """The input as [outer, length, inner]."""
    shape = site.output.shape
    axis = site.op.axis % len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _is_innermost(site: Site[Softmax]) -> bool:
    rank = len(site.output.shape)
    return _sizes(site)[2] == 1 if site.specialised else site.op.axis % rank == rank - 1


def _job(site: Site[Softmax], kept_terms: int) -> Job:
    (x,) = site.inputs
    rule = normaliser(site.op, x.spec, site.output.spec, site)
    kept = site.scratch(kept_terms, rule.kept) if 0 < kept_terms <= _KEPT_TERMS else None
    return Job(site.read(x), Epilogue.of(site), rule, site.size(_sizes(site)[1]), kept)


def _lanes(site: Site[Softmax], count: int) -> int:
    """For so many side by side: at most a register of the input, and at least one of terms."""
    register: int = site.target.vector_bytes
    most = register // site.inputs[0].dtype.itemsize
    return max(lanes_for(site.size(count), most), register // 4)


def _cycles(site: Site[Softmax]) -> float:
    return site.output.spec.size * (0.6 + 4 / _sizes(site)[1])


@candidate(
    Softmax,
    when=lambda site: _is_innermost(site) and _sizes(site)[1] <= (8 if site.specialised else 4),
    fuses=in_epilogue,
)
def softmax_short_rows(site: Site[Softmax]) -> Launch:
    """A few classes: shuffles give each class a vector of its own."""
    outer, length, _ = _sizes(site)
    lanes = _lanes(site, outer)
    return Launch(
        ShortRows(_job(site, 0), length, lanes), outer, _cycles(site), lanes, ordered=True
    )


def _is_bytewise(site: Site[Softmax]) -> bool:
    return site.inputs[0].dtype.itemsize == site.output.dtype.itemsize == 1


def _suits_transposing(site: Site[Softmax]) -> bool:
    (outer, length, inner), lanes = _sizes(site), site.target.vector_bytes
    longest = _LONGEST_TRANSPOSED if inner == 1 else _WIDEST_TRANSPOSED
    return length * inner <= longest and inner <= lanes // 2 and outer >= 2 * lanes


def _transposing(site: Site[Softmax]) -> Launch:
    (outer, length, inner), lanes = _sizes(site), site.target.vector_bytes
    width = min(length * inner, _WIDEST_TRANSPOSED)
    size = round_up(width, GROUP_BYTES) * lanes
    kernel = TransposedRows(
        _job(site, min(length, width) * lanes),
        1 if _is_innermost(site) else site.size(inner),
        RowBlocks.of(site, width, GROUP_BYTES),
        site.scratch(size, site.inputs[0].dtype),
        site.scratch(size + lanes, site.output.dtype),
    )
    return Launch(kernel, outer, _cycles(site), lanes, ordered=True)


def _or_transposing(site: Site[Softmax], launch: Launch) -> Launch:
    """Code for any size must also hold the kernel for many short rows."""
    if site.specialised or not _is_bytewise(site):
        return launch
    return either(site, _suits_transposing(site), _transposing(site), launch)


@candidate(
    Softmax,
    when=lambda site: site.specialised and _is_bytewise(site) and _suits_transposing(site),
    fuses=in_epilogue,
)
def softmax_transposed(site: Site[Softmax]) -> Launch:
    """Many short rows of bytes: transposed, each has a lane of its own."""
    return _transposing(site)


@candidate(Softmax, when=_is_innermost, fuses=in_epilogue)
def softmax_rows(site: Site[Softmax]) -> Launch:
    """Vectors run along the axis, and several rows share each reciprocal."""
    outer, length, _ = _sizes(site)
    lanes = site.target.vector_bytes // 4
    pitch = round_up(length, lanes)
    group = min(max(_GROUP_TERMS // pitch, 1), lanes)
    kernel = AlongRows(_job(site, group * pitch + 4 * lanes), site.size(group), site.size(pitch))
    return _or_transposing(site, Launch(kernel, outer, _cycles(site), ordered=True))


def _stack(site: Site[Softmax]) -> Stack | None:
    rank, (_, length, inner) = len(site.output.shape), _sizes(site)
    # Of all sizes, only the channels may shape code for any size.
    if not site.specialised and site.op.axis % rank != rank - 2:
        return None
    return Stack.of(inner, _lanes(site, length * inner))


@candidate(Softmax, when=lambda site: _stack(site) is not None, fuses=in_epilogue)
def softmax_stacked(site: Site[Softmax]) -> Launch:
    """Few elements lie within the axis, so each vector holds several positions along it."""
    (outer, length, _), stack = _sizes(site), _stack(site)
    assert stack is not None
    job = _job(site, ceil_div(length, stack.rows) * stack.lanes if site.specialised else 0)
    launch = Launch(StackedColumns(job, stack), outer, _cycles(site), ordered=True)
    return _or_transposing(site, launch)


@candidate(Softmax, fuses=in_epilogue)
def softmax_columns(site: Site[Softmax]) -> Launch:
    """The axis is not the last, so each lane holds a softmax of its own."""
    outer, length, inner = _sizes(site)
    lanes = _lanes(site, inner)
    # Code for any size cannot count on the terms of so many lanes fitting.
    job = _job(site, length * lanes if site.specialised else 0)
    kernel = DownColumns(job, site.size(inner), lanes)
    return Launch(kernel, outer, _cycles(site), columns=ceil_div(inner, lanes), ordered=True)


CANDIDATES = (
    softmax_short_rows,
    softmax_transposed,
    softmax_rows,
    softmax_stacked,
    softmax_columns,
)
