"""Symbolic values and pointers. Their operators ask the builder to emit code."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from .types import DType

if TYPE_CHECKING:
    from .builder import Builder


def _forward(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.k.binary(op, self, other)


def _reflected(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.k.binary(op, other, self)


class Value:
    """A scalar (one lane) or a vector of any number of lanes.

    Operands must have one type; Python numbers and scalars spread to the other side's lanes.
    Integers wrap, and `//` and `%` truncate as in C. Every float operation rounds on its own.

    Until a kernel is bound, its values have no builder and `handle` is the argument itself.
    """

    __slots__ = ("dtype", "handle", "k", "lanes", "shuffled")
    __array_ufunc__ = None

    def __init__(self, k: Builder | None, handle: Any, dtype: DType, lanes: int = 1) -> None:
        if k is not None:
            self.k: Builder = k
        self.handle = handle
        self.dtype = dtype
        self.lanes = lanes
        #: The source and lanes of the shuffle that made this value, so that shuffles compose.
        self.shuffled: tuple[Value, list[int]] | None = None

    __add__, __radd__ = _forward("+"), _reflected("+")
    __sub__, __rsub__ = _forward("-"), _reflected("-")
    __mul__, __rmul__ = _forward("*"), _reflected("*")
    __truediv__, __rtruediv__ = _forward("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _forward("/"), _reflected("/")
    __mod__, __rmod__ = _forward("%"), _reflected("%")
    __and__, __rand__ = _forward("&"), _reflected("&")
    __or__, __ror__ = _forward("|"), _reflected("|")
    __xor__, __rxor__ = _forward("^"), _reflected("^")
    __lshift__, __rlshift__ = _forward("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _forward(">>"), _reflected(">>")
    __lt__, __le__ = _forward("<"), _forward("<=")
    __gt__, __ge__ = _forward(">"), _forward(">=")
    eq, ne = _forward("=="), _forward("!=")

    def __neg__(self) -> Value:
        return self * -1.0 if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype.kind == "b" else -1)

    def __bool__(self) -> NoReturn:
        raise TypeError("a run-time value has no truth value; use k.when or k.select")

    def __getitem__(self, lanes: int | slice) -> Value:
        return self.shuffle(range(self.lanes)[lanes] if isinstance(lanes, slice) else [lanes])

    def cast(self, dtype: DType) -> Value:
        """Convert each lane: integers wrap, and floats in range truncate toward zero."""
        return self if dtype == self.dtype else self.k.cast(self, dtype)

    def view(self, dtype: DType) -> Value:
        """The same little-endian bytes as lanes of another type."""
        return self if dtype == self.dtype else self.k.view(self, dtype)

    def shuffle(self, lanes: Iterable[int]) -> Value:
        """The value whose lane i is this one's lane `lanes[i]`."""
        source, indices = self, lanes.tolist() if isinstance(lanes, np.ndarray) else list(lanes)
        if self.shuffled is not None:
            source, indices = self.shuffled[0], list(map(self.shuffled[1].__getitem__, indices))
        if len(indices) == source.lanes and indices == list(range(source.lanes)):
            return source
        result = self.k.shuffle(source, indices)
        result.shuffled = source, indices
        return result

    def split(self, lanes: int) -> list[Value]:
        """Consecutive parts of `lanes` lanes each."""
        if lanes == self.lanes:
            return [self]
        return [self[i : i + lanes] for i in range(0, self.lanes, lanes)]

    def repeat(self, lanes: int) -> Value:
        """This value over and over, or its first part, to fill `lanes` lanes."""
        if lanes == self.lanes:
            return self
        return self.shuffle((list(range(self.lanes)) * ceil_div(lanes, self.lanes))[:lanes])


Operand: TypeAlias = Value | int | float
#: A size known when the code is generated, or only when it runs.
Size: TypeAlias = Value | int
S = TypeVar("S", int, Value, Size)


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. Offsets count elements, and nothing need be aligned."""

    builder: Builder | None
    handle: Any
    dtype: DType
    #: Whether reading a little outside the array is safe. It never is in a caller's array.
    padded: bool = False
    #: Whether the contents stay the same while the kernel runs.
    constant: bool = False

    @property
    def k(self) -> Builder:
        assert self.builder is not None, "the kernel is not bound yet"
        return self.builder

    def __add__(self, offset: Size) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return self.k.advance(self, self.k.value(offset, self.k.index))

    def view(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    def load(
        self,
        offset: Size = 0,
        lanes: int = 1,
        count: Size | None = None,
        *,
        skip: Size | None = None,
        fill: Operand | None = None,
    ) -> Value:
        """Load `lanes` elements, of which only those from `skip` up to `count` need exist.

        Either bound may lie outside the vector. The other lanes hold `fill`, or anything.
        """
        count = _partial(count, lanes)
        if isinstance(skip, int) and skip <= 0:
            skip = None
        if (count is None and skip is None) or (self.padded and fill is None):
            return self.k.load(self + offset, lanes)
        filler = self.k.value(0 if fill is None else fill, self.dtype, lanes)
        return self.k.load_part(self + offset, skip, count, filler)

    def store(self, offset: Size, value: Operand, count: Size | None = None) -> None:
        """Store the value's lanes, or only the first `count`, which may lie outside them."""
        value = self.k.value(value, self.dtype)
        count = _partial(count, value.lanes)
        if count is None:
            self.k.store(self + offset, value)
        elif not isinstance(count, int) or count > 0:
            self.k.store_part(self + offset, value, count)

    def gather(self, indices: Value) -> Value:
        """The elements at each lane's offset."""
        k = self.k
        return k.concat([self.load(index.cast(k.index)) for index in indices.split(1)])


def _partial(count: Size | None, lanes: int) -> Size | None:
    return None if isinstance(count, int) and count >= lanes else count


def ceil_div(size: S, divisor: int) -> S:
    return (size + (divisor - 1)) // divisor


def round_up(size: S, multiple: int) -> S:
    return ceil_div(size, multiple) * multiple
