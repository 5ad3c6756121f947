"""Ways through a reduction, by what lies innermost in memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from zeropoint.arith.folds import Finish, Fold
from zeropoint.arith.reals import Decoder
from zeropoint.kernels.epilogue import Epilogue, Piece
from zeropoint.kernels.reductions import Product
from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Size, Span, Value, f64
from zeropoint.quant import DType

from .folding import Stack, across_rows, clear, fetched, lanes_for, to_register


@dataclass(frozen=True)
class Axes:
    """Axes that are counted through as one, innermost first."""

    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]

    @property
    def count(self) -> Size:
        return functools.reduce(lambda a, b: a * b, self.sizes) if self.sizes else 1

    def offset(self, index: Size) -> Size:
        offset: Size = 0
        for size, stride in zip(self.sizes[:-1], self.strides, strict=False):
            offset += index % size * stride
            index //= size
        return offset + index * self.strides[-1] if self.sizes else 0


@dataclass(frozen=True)
class Reduction:
    """What every order of a fold needs. A result's elements come in `runs` of `length` each."""

    x: Pointer
    y: Epilogue
    fold: Fold
    finish: Finish
    #: The type of the totals.
    dtype: DType
    kept: Axes
    runs: Axes
    length: Size

    def combine(self, k: CpuBuilder) -> Callable[[Value, Value], Value]:
        return functools.partial(self.fold.combine, k)

    def total(
        self, k: CpuBuilder, load: Callable[[Value], Value], count: Size, lanes: int
    ) -> Value:
        """Combine up to `fold.run` vectors, in the narrowest type that holds them."""
        fold = self.fold
        dtype = min(fold.dtype(fold.run * fold.density), self.dtype, key=lambda t: t.itemsize)
        total = k.var(k.value(fold.neutral(dtype), dtype, lanes // fold.density))
        with k.loop(count) as i:
            total.set(fold.combine(k, total.get(), fold.term(k, load(i), dtype, i)))
        return total.get()

    def store(self, k: CpuBuilder, totals: Value, offset: Size, live: Size) -> None:
        start = self.fold.start(k, self.dtype, self.runs.count * self.length)
        totals = totals if start is None else totals + start
        self.y.store(k, self.finish(k, totals), Piece(offset, totals.lanes, live))


@dataclass(frozen=True)
class Shares:
    """Splits a long reduction of few results: one launch writes parts, and a second joins them."""

    totals: Pointer
    #: The parts that this launch computes for each result, and the lines of each.
    parts: Size
    lines: Size
    #: The parts that it finds in `totals`.
    joined: Size


@dataclass(frozen=True)
class Columns(CpuKernel):
    """The innermost axis is kept, so vectors of results are added down the lines of the input.

    Where that axis is short, `stacked` of its rows count as one line, which fills the vectors,
    and their totals meet at the end. Rows are (kept index, part); columns are strips of a line.
    """

    job: Reduction
    lanes: int
    inner: Size
    strip: Size
    #: A power of two, and 1 if there are several strips.
    stacked: Size
    #: The lines that are read side by side.
    band: Size
    shares: Shares
    buffer: Pointer
    ahead: Size | None

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, shares = self.job, self.shares
        whole = isinstance(self.inner, int) and self.inner == self.strip
        with k.loop(*rows) as row, k.loop(*columns) as strip:
            outer, part = row // shares.parts, row % shares.parts
            left: Size = 0 if whole else strip * self.strip
            live = k.min(self.strip, self.inner - left)
            width = live * self.stacked
            clear(k, self.buffer, width, job.fold.neutral(job.dtype))
            with k.loop(job.runs.count) as run:
                source = job.x + (job.kept.offset(outer) + job.runs.offset(run) + left)
                self._add_run(k, source, run * job.length, part, width)
            self._unstack(k, live)

            first = outer * self.inner + left
            results = job.kept.count * self.inner
            with k.loop(shares.joined) as earlier, k.loop(0, live, self.lanes) as column:
                place = earlier * results + first + column
                self._add(k, column, shares.totals.load(place, self.lanes, live - column))
            lanes = lanes_for(live, self.lanes)
            with k.loop(0, live, lanes) as column:
                totals = self.buffer.load(column, lanes)
                count = lanes if isinstance(live, int) and live % lanes == 0 else live - column
                with k.when(shares.parts > 1):
                    shares.totals.store(part * results + first + column, totals, count)
                with k.when(shares.parts <= 1):
                    job.store(k, totals, first + column, count)

    def _add(self, k: CpuBuilder, column: Size, totals: Value) -> None:
        earlier = self.buffer.load(column, totals.lanes)
        self.buffer.store(column, self.job.fold.combine(k, earlier, totals))

    def _add_run(
        self, k: CpuBuilder, source: Pointer, position: Value, part: Value, width: Size
    ) -> None:
        job, fold = self.job, self.job.fold
        pitch, lines = self.inner * self.stacked, job.length // self.stacked
        first = part * self.shares.lines
        last = k.min(first + self.shares.lines, lines)
        with k.loop(first, last, self.band) as top:
            height = k.min(last - top, self.band)
            for column, count in k.strides(0, width, self.lanes):
                corner, lanes = source + (top * pitch + column), lanes_for(count, self.lanes)
                load = functools.partial(_line, k, corner, pitch, lanes, count, self.ahead)
                total = job.total(k, load, height, lanes)
                start = position + top * self.stacked
                self._add(k, column, fold.widen(k, total, job.dtype, start, self.stacked))
        rest = job.length % self.stacked * self.inner
        with k.when(part.eq(0)), k.loop(0, rest, self.lanes) as column:
            x = source.load(lines * pitch + column, self.lanes, rest - column, fill=fold.filler)
            self._add(k, column, fold.term(k, x, job.dtype, position + lines * self.stacked))

    def _unstack(self, k: CpuBuilder, live: Size) -> None:
        fold, lanes = self.job.fold, k.lanes(self.job.dtype)
        half = k.var(k.value(self.stacked // 2, k.index))
        with k.loop_while(lambda: half.get() > 0):
            width = half.get() * live
            with k.loop(0, width, lanes) as column:
                later = fold.delay(k, self.buffer.load(width + column, lanes), half.get())
                # Past the width, a store would reach totals that are still to be read.
                neutral = fold.neutral(later.dtype)
                self._add(
                    k, column, k.select(k.lane_mask(lanes, None, width - column), later, neutral)
                )
            half.set(half.get() >> 1)


def _line(
    k: CpuBuilder,
    corner: Pointer,
    pitch: Size,
    lanes: int,
    count: Size,
    ahead: Size | None,
    line: Value,
) -> Value:
    return fetched(k, corner + line * pitch, ahead).load(0, lanes, count)


@dataclass(frozen=True)
class Rows(CpuKernel):
    """Each row is summed as a stack of vectors, and the lanes of `group` results meet in a tree.

    A row is the innermost reduced axis, with the few kept elements, if any, that lie within it.
    """

    job: Reduction
    stack: Stack
    group: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, stack, inner = self.job, self.stack, self.stack.inner
        width = (
            min(stack.rows // job.fold.density, k.lanes(job.dtype)) if inner == 1 else stack.rows
        )
        buffer, combine = k.local(self.group * width + stack.lanes, job.dtype), job.combine(k)
        with k.loop(*rows, self.group // inner) as first:
            live = k.min(rows.stop - first, self.group // inner)
            with k.loop(live) as i:
                total = self._row(k, job.x + job.kept.offset(first + i))
                total = to_register(k, total, combine) if inner == 1 else stack.transposed(total)
                buffer.store(i * (inner * width), total)
            totals = across_rows(k, buffer, self.group, width, combine)
            job.store(k, totals, first * inner, live * inner)

    def _row(self, k: CpuBuilder, source: Pointer) -> Value:
        job, fold, (height, inner, lanes) = self.job, self.job.fold, self.stack
        size, places = self.stack.size, k.constant([i // inner for i in range(lanes)], job.dtype)

        def last_terms(run: Pointer, done: Size, position: Size) -> Value:
            x = run.load(done * inner, lanes, (job.length - done) * inner, fill=fold.filler)
            return fold.delay(k, fold.term(k, x, job.dtype, places), position + done)

        if not job.runs.sizes and isinstance(job.length, int) and job.length <= height:
            return last_terms(source, 0, 0)
        total = k.var(k.value(fold.neutral(job.dtype), job.dtype, lanes // fold.density))
        vectors, rest = job.length // height, job.length % height
        with k.loop(job.runs.count) as index:
            run, position = source + job.runs.offset(index), index * job.length
            with k.loop(0, vectors, fold.run) as first:
                load = functools.partial(_line, k, run + first * size, size, lanes, size, None)
                part = job.total(k, load, k.min(vectors - first, fold.run), lanes)
                start = places + (position + first * height).cast(job.dtype)
                part = fold.widen(k, part, job.dtype, start, height)
                total.set(fold.combine(k, total.get(), part))
            with k.when(rest > 0):
                total.set(fold.combine(k, total.get(), last_terms(run, vectors * height, position)))
        return total.get()


@dataclass(frozen=True)
class Blocks(CpuKernel):
    """The input is a list of tiny [length, inner] blocks, which shuffles take apart."""

    job: Reduction
    lanes: int
    length: int
    inner: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, inner, size = self.job, self.inner, self.length * self.inner
        blocks = self.lanes // inner
        firsts = [min(i // inner, blocks - 1) * size + i % inner for i in range(self.lanes)]
        for first, count in k.strides(*rows, blocks):
            parts = [
                job.x.load(first * size + offset, self.lanes, count * size - offset)
                for offset in range(0, blocks * size, self.lanes)
            ]
            x = k.concat(parts)
            terms = (
                job.fold.term(k, x.shuffle(lane + i * inner for lane in firsts), job.dtype, i)
                for i in range(self.length)
            )
            job.store(k, functools.reduce(job.combine(k), terms), first * inner, count * inner)


@dataclass(frozen=True)
class InOrder(CpuKernel):
    """A product, or a sum of squares, in float64 from the first element to the last.

    Each lane is one result. Rows are vectors of them: neighbours within `inner` if there is
    one, and otherwise any, whose elements are fetched one by one.
    """

    x: Pointer
    y: Epilogue
    decode: Decoder
    finish: Finish
    multiplies: bool
    lanes: int
    kept: Axes
    inner: Size | None
    runs: Axes
    length: Size
    stride: Size
    #: The factors after which a product's exponent must be set aside.
    safe: Value

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        lanes = self.lanes
        with k.loop(*rows) as row:
            if self.inner is None:
                first, live = row * lanes, self.kept.count - row * lanes
                indices = (k.min(first + i, self.kept.count - 1) for i in range(lanes))
                sources, width = [self.x + self.kept.offset(index) for index in indices], 1
            else:
                vectors = (self.inner + (lanes - 1)) // lanes
                outer, left = row // vectors, row % vectors * lanes
                first, live = outer * self.inner + left, self.inner - left
                sources, width = [self.x + (self.kept.offset(outer) + left)], lanes
            totals = self._total(k, sources, width, live if width > 1 else 1)
            self.y.store(k, self.finish(k, totals), Piece(first, lanes, live))

    def _total(self, k: CpuBuilder, sources: list[Pointer], width: int, live: Size) -> Value:
        product, squares = Product(k, self.lanes), k.var(k.value(0, f64, self.lanes))
        with k.loop(self.runs.count) as run, k.loop(0, self.length, self.safe) as first:
            start = self.runs.offset(run)
            with k.loop(first, k.min(first + self.safe, self.length)) as i:
                x = k.concat([s.load(start + i * self.stride, width, live) for s in sources])
                real = self.decode(x, f64)
                if self.multiplies:
                    product.multiply(real)
                else:
                    squares.set(squares.get() + real * real)
            product.set_exponent_aside()
        return product.result() if self.multiplies else squares.get()
