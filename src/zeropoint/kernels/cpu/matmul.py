"""Matrix products whose right side cannot be packed ahead of time, such as those of attention.

The kernel packs it a panel of columns at a time. It multiplies raw codes, and then applies

    Σ (a − za)·(b − zb)  =  Σ a·b − za·Σb − zb·Σ (a − za).

Sums may wrap on the way, as only the end counts.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.arith.rescale import Rescaler, prepare
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.filters import FLOATS, LONGS, WORD_PAIRS, as_activations, note_slow_products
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
    i64,
    round_up,
    u16,
)
from zeropoint.ops.matmul import MatMul
from zeropoint.quant import Array, DType, Rescaling, Spec, code_range
from zeropoint.target import Dot

from .launch import Launch

#: The bytes of the left side that meet each packed panel; they stay in the second-level cache.
_BAND_BYTES = 256 << 10


class Centring(NamedTuple):
    """The zero points in the dot product's types, negated; `b` has one for each column."""

    a: Value
    b: Pointer
    #: Room for Σ (a − za) of each row of a band.
    row_sums: Pointer


@dataclass(frozen=True)
class Product(CpuKernel):
    """A launch's rows are those of all the batches, and its columns are panels."""

    a: Pointer
    b: Pointer
    #: The elements from one batch of `a` to the next; 0 if all share it.
    a_stride: Size
    #: Those that meet one matrix of `b`.
    rows: Size
    depth: Size
    columns: Size
    dot: Dot
    #: The block of sums that stays in registers.
    height: int
    width: int
    #: Rows of `a` and a panel of `b` in the dot product's types, their depth padded with zeros.
    band: Pointer
    band_rows: Size
    panel: Pointer
    centring: Centring | None
    bias: Pointer | None
    #: The type that holds a sum with its bias.
    biased: DType
    rescaler: Rescaler
    factors: tuple[Pointer, ...]
    y: Epilogue

    @property
    def _pitch(self) -> Size:
        return round_up(self.depth, self.dot.depth)

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        sums, position = k.local(self.height * self.width, self.dot.total), k.var(rows.start)
        with k.loop_while(lambda: position.get() < rows.stop):
            first = position.get()
            batch, top = first // self.rows, first % self.rows
            count = k.min(k.min(rows.stop - first, self.rows - top), self.band_rows)
            position.set(first + count)
            self._stage(k, self.a + batch * self.a_stride + top * self.depth, count)
            with k.loop(*columns) as panel:
                left = panel * self.width
                whole = isinstance(self.columns, int) and self.columns % self.width == 0
                live = self.width if whole else self.columns - left
                starts = self._pack(k, self.b + batch * self.depth * self.columns + left, live)
                with k.loop(0, count, self.height) as block:
                    self._multiply(k, self.band + block * self._pitch, starts, sums)
                    with k.loop(block, k.min(block + self.height, count)) as row:
                        totals = sums.load((row - block) * self.width, self.width)
                        piece = Piece((first + row) * self.columns + left, self.width, live)
                        self.y.store(k, self._finish(k, totals, row, left, live), piece)

    def _stage(self, k: CpuBuilder, a: Pointer, count: Value) -> None:
        """Each row overwrites what the one before spilled."""
        dot, lanes = self.dot, k.lanes(self.dot.total)
        size, ones = lanes * dot.depth, k.value(1, dot.weight, lanes * dot.depth)
        with k.loop(count) as row:
            total = k.var(k.value(0, dot.total, lanes))
            for i, live in k.strides(0, self.depth, size):
                values = _load(a + row * self.depth + i, size, live, dot.activation)
                self.band.store(row * self._pitch + i, values)
                if self.centring is not None:
                    total.set(k.dot(total.get(), values, ones))
            if self.centring is not None:
                excess = self.centring.a * k.value(self.depth, k.index).cast(dot.total)
                self.centring.row_sums.store(row, k.reduce("+", total.get()) + excess)

    def _pack(self, k: CpuBuilder, b: Pointer, live: Size) -> list[Value]:
        """Lay the panel out as [step][column][depth]. Returns what each row's sums start from."""
        dot, lanes = self.dot, k.lanes(self.dot.total)
        size, ones = lanes * dot.depth, k.value(1, dot.activation, lanes * dot.depth)
        totals = [k.var(k.value(0, dot.total, lanes)) for _ in range(0, self.width, lanes)]
        for step, count in k.strides(0, self.depth, dot.depth):
            for left, total in zip(range(0, self.width, lanes), totals, strict=True):
                corner, exist = b + step * self.columns + left, live - left
                # Rows past the end meet the zeros of the band, but must not count in the sums.
                rows = [
                    _load(
                        corner + i * self.columns, lanes, _if_below(k, i, count, exist), dot.weight
                    )
                    for i in range(dot.depth)
                ]
                words = k.concat(rows).shuffle(sorted(range(size), key=lambda i: i % lanes))
                self.panel.store(step * self.width + left * dot.depth, words)
                if self.centring is not None:
                    total.set(k.dot(total.get(), ones, words))
        return [total.get() * self.centring.a if self.centring else total.get() for total in totals]

    def _multiply(self, k: CpuBuilder, block: Pointer, starts: list[Value], sums: Pointer) -> None:
        dot, lanes = self.dot, starts[0].lanes
        word = np.dtype(f"u{dot.depth * dot.activation.itemsize}")
        totals = [[k.var(start) for start in starts] for _ in range(self.height)]
        with k.loop(0, self._pitch, dot.depth) as step:
            panel = self.panel.load(step * self.width, self.width * dot.depth)
            for row, row_totals in enumerate(totals):
                spread = (block + step + row * self._pitch).view(word).load().repeat(lanes)
                for total, factors in zip(row_totals, panel.split(lanes * dot.depth), strict=True):
                    total.set(k.dot(total.get(), spread.view(dot.activation), factors))
        for i, total in enumerate(total for row_totals in totals for total in row_totals):
            sums.store(i * lanes, total.get())

    def _finish(self, k: CpuBuilder, sums: Value, row: Value, left: Value, live: Size) -> Value:
        if self.centring is not None:
            sums += self.centring.b.load(left, self.width) * self.centring.row_sums.load(row)
        if self.bias is not None:
            bias = self.bias.load(left, self.width, live)
            sums = sums.cast(self.biased) + bias.cast(self.biased)
        return self.rescaler(k, sums, [array.load(left, self.width) for array in self.factors])


def _if_below(k: CpuBuilder, row: int, rows: Size, count: Size) -> Size:
    """`count` if the row exists, else 0."""
    if isinstance(rows, int):
        return count if row < rows else 0
    return k.select(rows > row, count, 0)


def _load(codes: Pointer, lanes: int, count: Size, dtype: DType) -> Value:
    """Codes in a dot product's type, followed by zeros of that type."""
    fill = -_shift(codes.dtype, dtype)
    if isinstance(count, int) and count <= 0:
        return codes.k.value(0, dtype, lanes)
    return as_activations(codes.load(0, lanes, count, fill=fill), dtype)


def _shift(codes: DType, dtype: DType) -> int:
    """What `as_activations` adds to a code."""
    moves = codes != dtype and codes.itemsize == dtype.itemsize
    return code_range(dtype)[0] - code_range(codes)[0] if moves else 0


def _batches(x: Spec) -> int:
    return math.prod(x.shape[:-2])


def _shares_or_matches(site: Site[MatMul]) -> bool:
    """The passes broadcast other batches, and take a scale per row apart."""
    a, b = (x.spec for x in site.inputs[:2])
    batches = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return {_batches(a), _batches(b)} <= {1, batches} and a.shape[-1] > 0 and not a.per_channel


def _choose_dot(site: Site[MatMul], a: Spec, b: Spec) -> tuple[Dot, float]:
    """The fastest dot product that holds every sum, and a bound on the sums."""
    if a.quant is None:
        return FLOATS, np.inf
    bound = a.shape[-1] * math.prod(256.0**x.dtype.itemsize - 1 for x in (a, b))
    if bound >= 2**31 or u16 in (a.dtype, b.dtype):
        return LONGS, bound
    return site.target.dot if a.dtype.itemsize == b.dtype.itemsize == 1 else WORD_PAIRS, bound


def _block(site: Site[MatMul], lanes: int, rows: int, columns: int) -> tuple[int, int, float]:
    """The height and width of the block, and the cycles for one step over all the blocks."""

    def cycles(height: int, vectors: int) -> float:
        blocks = ceil_div(rows, height) * ceil_div(columns, vectors * lanes)
        return blocks * max(height * vectors / 2, (height + vectors) / 1.6, 4)

    if not site.specialised:
        return (site.target.registers - 6) // 4, 4 * lanes, cycles(6, 4)
    height, vectors = min(
        (
            (height, vectors)
            for vectors in (4, 2, 1)
            for height in range(1, min((site.target.registers - 2) // vectors, 13))
        ),
        key=lambda block: cycles(*block),
    )
    return height, vectors * lanes, cycles(height, vectors)


@candidate(MatMul, when=_shares_or_matches, fuses=in_epilogue)
def matmul_dot(site: Site[MatMul]) -> Launch:
    """The right side is packed a panel at a time, for dot products into a block of registers."""
    a, b, *bias = site.inputs
    depth, columns = a.shape[-1], math.prod(b.shape[1:][-1:])
    total_rows = site.output.spec.size // columns
    rows = total_rows // _batches(b.spec)
    dot, bound = _choose_dot(site, a.spec, b.spec)
    note_slow_products(site, dot)
    lanes = site.target.vector_bytes // dot.total.itemsize
    height, width, cycles = _block(site, lanes, rows, columns)
    pitch = round_up(depth, dot.depth)
    band_rows = round_up(min(rows, _BAND_BYTES // (pitch * dot.activation.itemsize) + 1), height)

    def per_column(values: Array) -> Pointer:
        padding = 0, -columns % width
        return site.constant(np.pad(np.broadcast_to(values, columns), padding))

    centring = None
    if a.quant is not None:
        centring = Centring(
            site.scalar(-a.spec.zero_point - _shift(a.dtype, dot.activation), dot.total),
            per_column(np.asarray(-b.spec.zero_point - _shift(b.dtype, dot.weight), dot.total)),
            site.scratch(band_rows, dot.total),
        )
    if bias:
        known = bias[0].data if site.specialised else None
        bound += np.inf if known is None else np.abs(known.astype(np.float64)).max()
    rescaling = Rescaling.of_product(a.spec, b.spec, site.output.spec, site.op.rule)
    factors = prepare(rescaling, site, bound)
    kernel = Product(
        site.read(a),
        site.read(b),
        site.size(0 if _batches(a.spec) < _batches(b.spec) else rows * depth),
        site.size(rows),
        site.size(depth),
        site.size(columns),
        dot,
        height,
        width,
        site.scratch(band_rows * pitch + lanes * dot.depth, dot.activation),
        site.size(band_rows),
        site.scratch(pitch * width, dot.weight),
        centring,
        site.read(bias[0]) if bias else None,
        i64 if dot.total != f32 and bound >= 2**31 else dot.total,
        factors.rescaler,
        tuple(map(per_column, factors.arrays)),
        Epilogue.of(site),
    )
    steps = pitch // dot.depth + 8
    return Launch(
        kernel,
        total_rows,
        cycles * steps * total_rows / rows,
        grain=math.gcd(rows, 4 * height) if total_rows > rows else height,
        columns=ceil_div(columns, width),
        shared_by_rows=b.spec.nbytes if total_rows == rows else 0,
        shared_by_columns=a.spec.nbytes,
    )


CANDIDATES = (matmul_dot,)
