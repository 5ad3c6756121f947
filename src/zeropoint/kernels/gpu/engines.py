"""Two ways for a warp to multiply blocks of bytes: tensor cores, and 4-way dot products.

In both, the thread 4g + t holds the sums of the block's rows g and g + 8 with its columns 2t and
2t + 1. The order of a sum's terms is free, so each thread loads consecutive bytes of a row.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product

from zeropoint.lang import Pointer, Size, Value
from zeropoint.lang.gpu import GpuBuilder
from zeropoint.quant import Array

#: The rows and the columns of a block, and the threads that share a row.
BLOCK_ROWS, BLOCK_COLUMNS, QUARTERS = 16, 8, 4


@dataclass(frozen=True)
class Engine(ABC):
    #: The bytes of one row that a thread loads in a step.
    share: int

    @property
    @abstractmethod
    def step(self) -> int:
        """The terms of each sum in one step."""

    @abstractmethod
    def first_term(self, lane: Value) -> Size:
        """Where in a step the thread's share begins."""

    @abstractmethod
    def columns(self, lane: Value) -> tuple[Value, int]:
        """The first of a block's columns that the thread loads, and how many it loads."""

    @abstractmethod
    def pack(self, block: Array) -> Array:
        """Order a step's weights [..., quarter, column of the pair, term] for `load`."""

    @abstractmethod
    def load(self, k: GpuBuilder, block: Pointer, lane: Value) -> Value:
        """The thread's share of each of its columns, from packed weights."""

    @abstractmethod
    def multiply(self, k: GpuBuilder, total: Value, rows: list[Value], columns: Value) -> Value:
        """Add one step's products to the thread's four sums."""


class Tiles(Engine):
    @property
    def step(self) -> int:
        return QUARTERS * self.share

    def first_term(self, lane: Value) -> Size:
        return (lane & QUARTERS - 1) * self.share

    def columns(self, lane: Value) -> tuple[Value, int]:
        return lane >> 2, 1

    def pack(self, block: Array) -> Array:
        return block

    def load(self, k: GpuBuilder, block: Pointer, lane: Value) -> Value:
        return block.load(lane * self.share, self.share)

    def multiply(self, k: GpuBuilder, total: Value, rows: list[Value], columns: Value) -> Value:
        depth = min(self.share, 8)
        for start in range(0, self.share, depth):
            words = [row[i : i + 4] for i in range(start, start + depth, 4) for row in rows]
            total = k.dot_tiles(total, k.concat(words), columns[start : start + depth])
        return total


class Dots(Engine):
    @property
    def step(self) -> int:
        return self.share

    def first_term(self, lane: Value) -> Size:
        return 0

    def columns(self, lane: Value) -> tuple[Value, int]:
        return (lane & QUARTERS - 1) * 2, 2

    def pack(self, block: Array) -> Array:
        return block.swapaxes(-2, -3)

    def load(self, k: GpuBuilder, block: Pointer, lane: Value) -> Value:
        mine = block + (lane & QUARTERS - 1) * self.share
        return k.concat([mine.load(i * QUARTERS * self.share, self.share) for i in (0, 1)])

    def multiply(self, k: GpuBuilder, total: Value, rows: list[Value], columns: Value) -> Value:
        left = k.concat([row for row in rows for _ in (0, 1)])
        return k.dot(total, left, columns.repeat(left.lanes))


def transpose(k: GpuBuilder, rows: list[Value]) -> Value:
    """Up to four rows of bytes as [column][4 rows]. Missing rows hold anything."""
    lanes = rows[0].lanes
    a, b, c, d = (rows + rows[-1:] * 3)[:4]
    if lanes % 4:
        return k.concat([a, b, c, d]).shuffle(i % 4 * lanes + i // 4 for i in range(4 * lanes))
    words = []
    for start, half in product(range(0, lanes, 4), (0, 2)):
        zipped = [half, half + 4, half + 1, half + 5]
        upper = k.permute(a[start : start + 4], b[start : start + 4], zipped)
        if len(rows) < 4:
            lower, picks = c[start : start + 4], [[0, 1, half + 4, 0], [2, 3, half + 5, 0]]
        else:
            lower = k.permute(c[start : start + 4], d[start : start + 4], zipped)
            picks = [[0, 1, 4, 5], [2, 3, 6, 7]]
        words += [k.permute(upper, lower, pick) for pick in picks]
    return k.concat(words)
