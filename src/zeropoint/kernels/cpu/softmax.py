"""Softmax in three passes: the maximum, the terms with their sum, and the results."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from zeropoint.arith.folds import Extreme
from zeropoint.arith.softmax import Normaliser, normaliser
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
    f32,
    round_up,
    u8,
)
from zeropoint.ops.softmax import Softmax

from .blocks import GROUP_BYTES
from .epilogue import Epilogue, Piece, in_epilogue
from .folding import across_rows, either, lanes_for, to_register
from .launch import Launch
from .reduce_short import RowBlocks

#: The terms that are kept between the passes at a time. Longer axes compute theirs twice.
_KEPT_TERMS = 32768
#: Several rows share the scalar work, while their terms stay in the first-level cache.
_GROUP_TERMS = 4096
#: Longer rows fill their vectors well enough as they lie.
_LONGEST_TRANSPOSED = 56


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
        self, k: CpuBuilder, source: Pointer, pitch: Size, lanes: int, live: Size | None
    ) -> Iterator[tuple[Value, Value]]:
        """A softmax in each lane. The loop's body gets each position with its results."""
        top = k.var(self.comparable(k.value(self.lowest(), source.dtype, lanes)))
        with k.loop(self.length) as i:
            top.set(k.max(self.comparable(source.load(i * pitch, lanes, live)), top.get()))
        total = k.var(k.value(0, self.rule.total, lanes))
        with k.loop(self.length) as i:
            x = source.load(i * pitch, lanes, live)
            total.set(total.get() + self.weigh(k, x, top.get(), i * lanes))
        factors = self.rule.factors(k, total.get())
        with k.loop(self.length) as i:
            yield (
                i,
                self.finish(k, source.load(i * pitch, lanes, live), top.get(), i * lanes, factors),
            )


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
            if isinstance(live, Value) or live != lanes:
                summands = k.select(k.lane_mask(lanes, None, live), summands, 0)
            total.set(total.get() + to_register(k, summands, operator.add))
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
            for i, results in job.down(k, job.x + first, self.inner, lanes, live):
                job.y.store(k, results, Piece(first + i * self.inner, lanes, live))


@dataclass(frozen=True)
class TransposedRows(CpuKernel):
    """Rows of bytes, a register's worth at a time, which are turned into columns and back."""

    job: Job
    blocks: RowBlocks
    #: A block as columns, and its results as rows again.
    columns: Pointer
    results: Pointer

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, lanes, side = self.job, k.lanes(u8), GROUP_BYTES
        done = self.columns.view(self.results.dtype)
        with self.blocks.loop(k, rows) as (block, first, left):
            with k.loop(0, job.length, side) as offset:
                square = [self.blocks.load(k, block, i, offset) for i in range(side)]
                for i, column in enumerate(k.interleave(square)):
                    self.columns.store((offset + i) * lanes, column)
            for index, results in job.down(k, self.columns, lanes, lanes, None):
                done.store(index * lanes, results)
            # The last square overruns each row, so it goes first, and so do the earlier rows.
            with k.loop(0, job.length, side) as skipped:
                start = ((job.length - 1) & -side) - skipped
                square = k.interleave([done.load((start + i) * lanes, lanes) for i in range(side)])
                for row in range(lanes):
                    part = square[row % side].split(side)[row // side]
                    self.results.store(start + row * job.length, part)
            for position, live in k.strides(0, k.min(left, lanes) * job.length, lanes):
                piece = Piece(first * job.length + position, lanes, live)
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
        width = 1 << (size - 1).bit_length()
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
    register = site.target.vector_bytes
    most = register // site.inputs[0].dtype.itemsize
    lanes = max(lanes_for(site.size(outer), most), register // 4)
    return Launch(
        ShortRows(_job(site, 0), length, lanes), outer, _cycles(site), lanes, ordered=True
    )


def _is_bytewise(site: Site[Softmax]) -> bool:
    return _is_innermost(site) and site.inputs[0].dtype.itemsize == site.output.dtype.itemsize == 1


def _suits_transposing(site: Site[Softmax]) -> bool:
    outer, length, _ = _sizes(site)
    return length <= _LONGEST_TRANSPOSED and outer >= 2 * site.target.vector_bytes


def _transposing(site: Site[Softmax]) -> Launch:
    (outer, length, _), lanes = _sizes(site), site.target.vector_bytes
    size = round_up(min(length, _LONGEST_TRANSPOSED), GROUP_BYTES) * lanes
    kernel = TransposedRows(
        _job(site, size),
        RowBlocks.of(site, length, GROUP_BYTES),
        site.scratch(size, site.inputs[0].dtype),
        site.scratch(size + lanes, site.output.dtype),
    )
    return Launch(kernel, outer, _cycles(site), lanes, ordered=True)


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
    launch = Launch(kernel, outer, _cycles(site), ordered=True)
    if site.specialised or not _is_bytewise(site):
        return launch
    return either(site, _suits_transposing(site), _transposing(site), launch)


@candidate(Softmax, fuses=in_epilogue)
def softmax_columns(site: Site[Softmax]) -> Launch:
    """The axis is not the last, so each lane holds a softmax of its own."""
    outer, length, inner = _sizes(site)
    lanes = lanes_for(site.size(inner), site.target.vector_bytes // site.inputs[0].dtype.itemsize)
    lanes = max(lanes, site.target.vector_bytes // 4)
    # Code for any size cannot count on the terms of so many lanes fitting.
    job = _job(site, length * lanes if site.specialised else 0)
    kernel = DownColumns(job, site.size(inner), lanes)
    return Launch(kernel, outer, _cycles(site), columns=ceil_div(inner, lanes), ordered=True)


CANDIDATES = (softmax_short_rows, softmax_transposed, softmax_rows, softmax_columns)
