"""What the kernel language adds on a CPU: register widths, matrix tiles and threads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zeropoint.target import Target

from .builder import Builder
from .types import DType, i32
from .values import Operand, Pointer, Size, Value

#: A matrix tile has up to this many rows, of up to this many bytes.
TILE_ROWS, TILE_BYTES = 16, 64


class Span(NamedTuple):
    """The part of a launch's rows or columns that one call computes."""

    start: Value
    stop: Value


class CpuBuilder(Builder):
    target: Target

    def lanes(self, dtype: DType) -> int:
        """The elements in one vector register."""
        return self.target.vector_bytes // dtype.itemsize

    def interleave(self, rows: Sequence[Value]) -> list[Value]:
        """Bring the same lane of 1, 2 or 4 registers together, as `dot` wants them.

        Lanes stay in their 16 bytes of the register, as the cheapest shuffles require;
        `interleaved_order` says which lane each group came from.
        """
        parts = list(rows)
        dtype, group = parts[0].dtype, 1
        while group < len(rows):
            merged = []
            for i in range(0, len(parts), 2 * group):
                for a, b in zip(
                    parts[i : i + group], parts[i + group : i + 2 * group], strict=True
                ):
                    merged += self._zip(a, b, group * dtype.itemsize)
            parts, group = merged, 2 * group
        return parts

    def dot_square(self, total: Value, a: Value, b: Value) -> Value:
        """The 2×2 sums total[i][j] += Σ a[i]·b[j], where each half of `a` and of `b` is a row."""
        (a0, a1), (b0, b1) = a.split(a.lanes // 2), b.split(b.lanes // 2)
        return self.dot(total, self.concat([a0, a0, a1, a1]), self.concat([b0, b1, b0, b1]))

    def pick(self, table: Value, indices: Value) -> Value:
        """The bytes of one register at run-time `indices`, each less than its lanes."""
        staged = self.local(table.lanes, table.dtype)
        staged.store(0, table)
        return self.lookup(staged, indices.cast(i32))

    def _zip(self, a: Value, b: Value, size: int) -> list[Value]:
        """Alternate units of `size` bytes from the low halves of each 16 bytes, then the high."""
        unit = np.dtype(f"u{size}")
        both = self.concat([a.view(unit), b.view(unit)])
        lanes, block = both.lanes // 2, 16 // size
        return [
            both.shuffle(
                side * lanes + start + half + i
                for start in range(0, lanes, block)
                for i in range(block // 2)
                for side in (0, 1)
            ).view(a.dtype)
            for half in (0, block // 2)
        ]

    @abstractmethod
    def pinned(self, index: Value, *, each_time: bool = False) -> Value:
        """The same number, as one register whose origin the optimiser cannot see.

        In a loop over many arrays it keeps one index, where LLVM would step a pointer for each.
        With `each_time`, nothing that depends on it moves out of a loop.
        """

    def settle(self, value: Value) -> None:
        """Have a value of whole registers computed by here.

        LLVM would move the work into a later branch that alone uses it, and spill the operands.
        """

    @abstractmethod
    def local(self, count: int, dtype: DType) -> Pointer:
        """A small array on the stack."""

    @abstractmethod
    def prefetch(self, pointer: Pointer, level: int = 1) -> None:
        """Start bringing an address, valid or not, into the cache of this level."""

    @abstractmethod
    def address(self, pointer: Pointer) -> Value: ...

    @abstractmethod
    def pointer(self, address: Value, dtype: DType) -> Pointer: ...

    @abstractmethod
    def either(self, condition: Value, a: Pointer, b: Pointer) -> Pointer:
        """`select` for pointers."""

    # Matrix tiles, where `target.tiles` is set. Strides are in bytes.

    def configure_tiles(self, shapes: Sequence[tuple[int, int]]) -> None:
        """Give the tile registers their (rows, bytes per row) until the kernel returns."""
        raise NotImplementedError

    def load_tile(self, tile: int, pointer: Pointer, stride: Size) -> None:
        raise NotImplementedError

    def store_tile(self, tile: int, pointer: Pointer, stride: Size) -> None:
        raise NotImplementedError

    def dot_tiles(self, total: int, a: int, b: int, activation: DType) -> None:
        """total[m][n] += Σ a[m][4j + i] · b[j][4n + i], with int8 in `b`."""
        raise NotImplementedError

    # The runtime's own routines.

    @abstractmethod
    def call(self, address: Operand, *arguments: Operand | Pointer) -> Value:
        """Call a C function whose arguments and result are machine words."""

    @abstractmethod
    def finish(self, result: Operand | Pointer) -> None:
        """Return a machine word from the routine."""

    @abstractmethod
    def atomic(self, op: str, pointer: Pointer, value: Operand) -> Value:
        """ "add", "max" or "xchg", sequentially consistent; gives the old value."""

    @abstractmethod
    def load_shared(self, pointer: Pointer) -> Value:
        """A sequentially consistent load."""

    @abstractmethod
    def publish(self, pointer: Pointer, value: Operand) -> None:
        """A store that becomes visible after all earlier writes."""

    @abstractmethod
    def ticks(self) -> Value:
        """A counter that runs at a steady rate."""

    def pause(self) -> None:
        """Tell the core that this thread is spinning."""


class CpuKernel(ABC):
    """A frozen dataclass that describes one native function.

    Fields that hold a `Value` or a `Pointer` are run-time arguments. All others, at any depth
    of tuples and dataclasses, shape the code and form its cache key.
    """

    @abstractmethod
    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        """Compute one rectangle of the launch's work. Neither span is empty."""


def interleaved_order(target: Target, dtype: DType, depth: int) -> list[int]:
    """The lane that each group of `CpuBuilder.interleave`'s concatenated result came from."""
    block = 16 // dtype.itemsize
    share = block // depth
    return [
        start + part * share + i
        for part in range(depth)
        for start in range(0, target.vector_bytes // dtype.itemsize, block)
        for i in range(share)
    ]
