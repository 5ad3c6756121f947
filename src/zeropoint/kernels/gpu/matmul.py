"""Matrix products of two run-time operands. One with a constant has become a convolution."""

import math
from dataclasses import dataclass

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, i32
from zeropoint.lang.gpu import WARP, WIDEST, GpuBuilder, GpuKernel
from zeropoint.ops.matmul import MatMul
from zeropoint.quant import Rescaling

from .engines import BLOCK_COLUMNS, BLOCK_ROWS, QUARTERS, Dots, Engine, Tiles, transpose
from .indexing import Extent, Grid, Multiple
from .launch import Launch
from .wide import Ending, Operand, total_type

#: The blocks across a warp's tile of bytes, and the rows of a thread's tile of other types.
_ACROSS = _ROWS = 4


def _sizes(site: Site[MatMul]) -> tuple[int, int, int]:
    """Rows, terms and columns."""
    a, b = (tensor.shape for tensor in site.inputs[:2])
    return math.prod(a[-2:-1]), a[-1], math.prod(b[1:][-1:])


@dataclass(frozen=True)
class Matrices:
    a: Operand
    b: Operand
    #: For `a` and `b`: 1 if each batch has a matrix of its own, and 0 if they share one.
    batched: tuple[Size, ...]
    rows: Size
    terms: Multiple
    columns: Multiple
    ending: Ending

    @classmethod
    def of(cls, site: Site[MatMul]) -> "Matrices":
        (a, b), (rows, terms, columns) = (x.spec for x in site.inputs[:2]), _sizes(site)
        total = total_type(site, terms)
        return cls(
            Operand.of(site, 0, 1, total),
            Operand.of(site, 1, columns, total),
            tuple(site.size(math.prod(x.shape[:-2]) > 1) for x in (a, b)),
            site.size(rows),
            Multiple.of(site, terms),
            Multiple.of(site, columns, 2 * _ACROSS),
            Ending.of(site, Rescaling.of_product(a, b, site.output.spec, site.op.rule), columns),
        )

    def locate(
        self, k: GpuBuilder, batch: Value, rows: list[Value]
    ) -> tuple[list[Pointer], Pointer]:
        """The rows of `a`, the last one again for those past its end, and the matrix of `b`."""
        first_a, first_b = (batch * step for step in self.batched)
        lines = [
            (first_a * self.rows + k.min(row, self.rows - 1)) * self.terms.value for row in rows
        ]
        b = self.b.elements + first_b * self.terms.value * self.columns.value
        return [self.a.elements + line for line in lines], b

    def store(
        self, k: GpuBuilder, sums: list[Value], batch: Value, rows: list[Value], column: Value
    ) -> None:
        lanes, columns = sums[0].lanes, self.columns.value
        live = columns - column
        pieces = [
            Piece(
                (batch * self.rows + row) * columns + column,
                lanes,
                k.select(row < self.rows, live, 0),
            )
            for row in rows
        ]
        results = [self.ending.finish(k, total, column, live) for total in sums]
        self.ending.y.store(k, k.concat(results), *pieces)


@dataclass(frozen=True)
class ByteProduct(GpuKernel):
    """A warp takes a tile, and transposes `b` in registers as it goes.

    The engine multiplies raw codes. A row and a column of ones give the sums of the codes, and
    Σ(a − p)(b − q) = Σab − p·Σb − q·(Σa − n·p).
    """

    matrices: Matrices
    engine: Engine
    #: The blocks down a tile.
    down: int
    #: [batch, tile row, tile column]
    tiles: Grid

    def emit(self, k: GpuBuilder) -> None:
        m, engine, lanes = self.matrices, self.engine, 2 * _ACROSS
        tile, lane = Extent(WARP).split(k.position())
        line, quarter = Extent(QUARTERS).split(lane)
        with k.when(tile < self.tiles.count):
            batch, tile_row, tile_column = self.tiles.unravel(tile)
            rows = [
                tile_row * (self.down * BLOCK_ROWS) + line + 8 * i for i in range(2 * self.down)
            ]
            left = tile_column * (_ACROSS * BLOCK_COLUMNS)
            lines, b = m.locate(k, batch, rows)
            totals = [k.var(k.value(0, i32, 4 * _ACROSS + 4)) for _ in range(self.down + 1)]
            with k.loop(0, m.terms.value, engine.step) as start:
                term = start + engine.first_term(lane)
                codes = [a.load(term, engine.share, m.terms.value - term, fill=0) for a in lines]
                codes += [k.value(1, codes[0].dtype, engine.share)] * 2
                blocks = self._blocks(k, b, term, left, lane)
                blocks.append(k.value(1, blocks[0].dtype, blocks[0].lanes))
                for i, total in enumerate(totals):
                    pairs = zip(total.get().split(4), blocks, strict=True)
                    two = codes[2 * i : 2 * i + 2]
                    total.set(k.concat([engine.multiply(k, s, two, block) for s, block in pairs]))

            order = [4 * block + pair for pair in (0, 1) for block in range(_ACROSS)]
            column = left + quarter * lanes
            p = m.a.zero_points.load()
            q = m.b.zero_points.load(column, lanes, m.columns.value - column)
            excess = totals.pop().get().shuffle(order) * p
            middle = p * k.value(m.terms.value, k.index).cast(i32)
            halves = [total.get()[half:] for total in totals for half in (0, 2)]
            sums = [s.shuffle(order) - excess - q * (s[4 * _ACROSS] - middle) for s in halves]
            m.store(k, sums, batch, rows, column)

    def _blocks(
        self, k: GpuBuilder, b: Pointer, term: Size, left: Value, lane: Value
    ) -> list[Value]:
        """The thread's operand for each block i, whose column j is the tile's 4j + i."""
        terms, columns = self.matrices.terms.value, self.matrices.columns.value
        own, count = self.engine.columns(lane)
        column, width = left + own * _ACROSS, count * _ACROSS
        rows = [
            b.load(t * columns + column, width, k.select(t < terms, columns - column, 0), fill=0)
            for t in (term + i for i in range(self.engine.share))
        ]
        quads = [transpose(k, rows[i : i + 4]).split(4) for i in range(0, len(rows), 4)]
        return [
            k.concat([quad[j] for j in range(i, width, _ACROSS) for quad in quads])
            for i in range(_ACROSS)
        ]


def _takes_bytes(site: Site[MatMul]) -> bool:
    a, b = (tensor.spec for tensor in site.inputs[:2])
    narrow = a.dtype.itemsize == b.dtype.itemsize == 1 and total_type(site, a.shape[-1]) == i32
    return narrow and site.target.threads >= WARP


def _of_bytes(site: Site[MatMul], engine: Engine, down: int) -> Launch:
    rows, _, columns = _sizes(site)
    batch = site.output.spec.size // (rows * columns)
    tiles = batch, ceil_div(rows, down * BLOCK_ROWS), ceil_div(columns, _ACROSS * BLOCK_COLUMNS)
    kernel = ByteProduct(Matrices.of(site), engine, down, Grid.of(site, tiles))
    return Launch.over(site, kernel, math.prod(tiles) * WARP)


@candidate(
    MatMul, when=lambda site: site.target.tensor_cores and _takes_bytes(site), fuses=in_epilogue
)
def matmul_tensor_cores(site: Site[MatMul]) -> Launch:
    """Two run-time operands of bytes, multiplied on the tensor cores."""
    return _of_bytes(site, Tiles(WIDEST), 4)


@candidate(MatMul, when=_takes_bytes, fuses=in_epilogue)
def matmul_dot4(site: Site[MatMul]) -> Launch:
    """Two run-time operands of bytes, multiplied by 4-way dot products."""
    return _of_bytes(site, Dots(8), 2)


@dataclass(frozen=True)
class WideProduct(GpuKernel):
    """A thread takes a few rows by a few columns, and the terms four at a time if it can."""

    matrices: Matrices
    #: [batch, tile of rows, vector of columns]
    tiles: Grid
    lanes: int

    def emit(self, k: GpuBuilder) -> None:
        m, lanes, step = self.matrices, self.lanes, min(self.matrices.terms.factor, 4)
        with self.tiles.item(k) as (batch, tile, vector):
            rows, column = [tile * _ROWS + i for i in range(_ROWS)], vector * lanes
            lines, b = m.locate(k, batch, rows)
            p, q = m.a.zero_points.load(), m.b.zero_points.load(column, lanes)
            totals = [k.var(k.value(0, p.dtype, lanes)) for _ in rows]
            with k.loop(0, m.terms.value, step) as term:
                right = [
                    b.load((term + i) * m.columns.value + column, lanes).cast(p.dtype) - q
                    for i in range(step)
                ]
                for total, line in zip(totals, lines, strict=True):
                    left = line.load(term, step).cast(p.dtype) - p
                    for i in range(step):
                        total.set(total.get() + left[i] * right[i])
            m.store(k, [total.get() for total in totals], batch, rows, column)


@candidate(MatMul, fuses=in_epilogue)
def matmul_wide(site: Site[MatMul]) -> Launch:
    """Floats, 16-bit codes or sums beyond int32, multiplied in a wide type."""
    rows, _, columns = _sizes(site)
    lanes = math.gcd(columns, 4)
    tiles = site.output.spec.size // (rows * columns), ceil_div(rows, _ROWS), columns // lanes
    kernel = WideProduct(Matrices.of(site), Grid.of(site, tiles), lanes)
    return Launch.over(site, kernel, math.prod(tiles))


CANDIDATES = (matmul_tensor_cores, matmul_dot4, matmul_wide)
