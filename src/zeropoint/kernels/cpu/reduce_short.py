"""Reductions of short rows. A register holds 16 bytes from each of several rows.

No shuffle here leaves its 16 bytes, and no load has a mask.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from zeropoint.arith.folds import Finish, converted
from zeropoint.kernels.epilogue import Epilogue, Piece
from zeropoint.kernels.reductions import Product
from zeropoint.kernels.site import Site
from zeropoint.kernels.storage import elements
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    f64,
    i8,
    i64,
    u8,
    u64,
)

from .blocks import GROUP_BYTES
from .folding import CACHE_LINE, reading_ahead
from .reduce_kernels import Reduction

#: The most elements in a row that is folded, and in one that is multiplied.
LONGEST, LONGEST_PRODUCT = 128, 8192
#: So many bytes, each times a number from ½ to 1, have a product well within float64.
_SAFE_FACTORS = 112


@dataclass(frozen=True)
class RowBlocks:
    """Rows in blocks, which take `registers` registers side by side."""

    x: Pointer
    length: Size
    registers: int
    #: The last rows are copied here, where it is safe to read a whole block and beyond.
    spare: Pointer
    ahead: Size | None

    @classmethod
    def of(cls, site: Site[Any], length: int, registers: int) -> "RowBlocks":
        x, rows = elements(site), registers * site.target.vector_bytes // GROUP_BYTES
        size = rows * min(length, LONGEST_PRODUCT) + 2 * site.target.vector_bytes
        spare = site.scratch(size, x.dtype)
        return cls(
            x, site.size(length), registers, spare, reading_ahead(site, max(rows * length, 4096))
        )

    @property
    def chunk(self) -> int:
        """The elements of one row in a register."""
        return GROUP_BYTES // self.x.dtype.itemsize

    def rows(self, vector_bytes: int) -> int:
        return self.registers * vector_bytes // GROUP_BYTES

    @contextmanager
    def loop(self, k: CpuBuilder, rows: Span) -> Iterator[tuple[Pointer, Value, Value]]:
        """Each block's elements, its first row, and the number of rows from there on."""
        count, lanes = self.rows(k.target.vector_bytes), k.lanes(self.x.dtype)
        with k.loop(*rows, count) as first:
            source, left = self.x + first * self.length, (rows.stop - first) * self.length
            near_end = left < count * self.length + self.chunk
            with k.when(near_end), k.loop(0, left, lanes) as i:
                self.spare.store(i, source.load(i, lanes, left - i))
            if self.ahead is not None:
                with k.loop(0, count * self.length, CACHE_LINE // self.x.dtype.itemsize) as i:
                    k.prefetch(source + self.ahead + i)
            yield k.either(near_end, self.spare, source), first, rows.stop - first

    def load(self, k: CpuBuilder, block: Pointer, register: Size, offset: Size) -> Value:
        """Elements from `offset` on, of row `register` and every `registers`-th after it."""
        start = block + (register * self.length + offset)
        rows = range(0, self.rows(k.target.vector_bytes), self.registers)
        return k.concat([start.load(row * self.length, self.chunk) for row in rows])


@dataclass(frozen=True)
class ShortRows(CpuKernel):
    """For folds whose terms take up just the bytes of their elements."""

    job: Reduction
    blocks: RowBlocks

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        job, count, lanes = self.job, self.blocks.registers, k.lanes(self.job.dtype)
        buffer = k.local(count * lanes, job.dtype)
        with self.blocks.loop(k, rows) as (block, first, left):
            with k.loop(count) as i:
                buffer.store(i * lanes, self._fold(k, block, i))
            totals = [buffer.load(i * lanes, lanes) for i in range(count)]
            while len(totals) > 1:
                # Each round interleaves the rows of two registers, and halves their lanes.
                pairs = zip(totals, totals[len(totals) // 2 :], strict=False)
                totals = [job.fold.combine(k, *k.interleave(pair)) for pair in pairs]
            job.store(k, totals[0], first, left)

    def _fold(self, k: CpuBuilder, block: Pointer, register: Value) -> Value:
        job, chunk, length = self.job, self.blocks.chunk, self.blocks.length
        lanes = k.lanes(job.x.dtype)

        def term(offset: Size, live: Size) -> Value:
            x = self.blocks.load(k, block, register, offset)
            if isinstance(live, Value) or live < chunk:
                x = k.select(k.lane_mask(chunk, None, live).repeat(lanes), x, job.fold.filler)
            places = k.constant([i % chunk for i in range(0, lanes, job.fold.density)], job.dtype)
            return job.fold.term(k, x, job.dtype, places + converted(k, offset, job.dtype))

        if isinstance(length, int):
            terms = (term(offset, length - offset) for offset in range(0, length, chunk))
            return functools.reduce(job.combine(k), terms)
        last = (length - 1) & -chunk
        total = k.var(term(last, length - last))
        with k.loop(0, last, chunk) as offset:
            total.set(job.fold.combine(k, total.get(), term(offset, chunk)))
        return total.get()


@dataclass(frozen=True)
class ShortProducts(CpuKernel):
    """Products of bytes. A lane holds eight factors of one row, and takes them in order."""

    blocks: RowBlocks
    y: Epilogue
    finish: Finish
    #: The scale's mantissa m, and -(256 + z) · m for the zero point z of unsigned codes.
    mantissa: Value
    offset: Value
    #: The scale's exponent, times the length.
    exponent: Value

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        blocks, lanes = self.blocks, k.lanes(f64)
        count = blocks.rows(k.target.vector_bytes)
        with blocks.loop(k, rows) as (block, first, left):
            products = [Product(k, lanes, self.exponent) for _ in range(count // lanes)]
            with k.loop(0, blocks.length, _SAFE_FACTORS) as start:
                stop = k.min(start + _SAFE_FACTORS, blocks.length)
                with k.loop(start, stop, GROUP_BYTES) as offset:
                    self._multiply(k, products, block, offset)
                for product in products:
                    product.set_exponent_aside()
            order = (
                row % blocks.registers // 2 * lanes + row // blocks.registers * 2 + row % 2
                for row in range(count)
            )
            totals = k.concat([product.result() for product in products]).shuffle(order)
            self.y.store(k, self.finish(k, totals), Piece(first, count, left))

    def _multiply(
        self, k: CpuBuilder, products: list[Product], block: Pointer, offset: Value
    ) -> None:
        blocks = self.blocks
        loaded = [blocks.load(k, block, i, offset) for i in range(blocks.registers)]
        loaded = [(x.view(u8) ^ (128 if x.dtype == i8 else 0)).view(u64) for x in loaded]
        halves = map(k.interleave, zip(loaded[::2], loaded[1::2], strict=True))
        for half, words in enumerate(zip(*halves, strict=True)):
            rest = [k.var(word) for word in words]
            with k.loop(k.min(blocks.length - offset - 8 * half, 8)):
                for product, word in zip(products, rest, strict=True):
                    product.multiply(self._factor(k, word.get()))
                    word.set(word.get() >> 8)

    def _factor(self, k: CpuBuilder, word: Value) -> Value:
        """In the top of the mantissa of 256, the lowest byte adds its value. Nothing rounds."""
        raised = ((word << 44) & (255 << 44)).view(i64) | k.constant(256, f64).view(i64)
        offset, mantissa = (x.repeat(word.lanes) for x in (self.offset, self.mantissa))
        return k.dot(offset, raised.view(f64), mantissa)
