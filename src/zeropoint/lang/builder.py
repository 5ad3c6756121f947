"""The builder: what a code generator must provide, and the primitives built on that.

Each primitive here is written in basic operations, which defines its meaning and serves any
target. A code generator overrides those for which it has better instructions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from .types import DType, boolean, f32, i32, i64, unsigned
from .values import Operand, Pointer, Size, Value

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class Variable(ABC):
    """A value that changes across loops and branches. It lives in a register."""

    @abstractmethod
    def get(self) -> Value: ...

    @abstractmethod
    def set(self, value: Operand) -> None: ...


class Builder(ABC):
    #: The type of sizes, offsets and loop counters.
    index: DType = i64

    # What a code generator provides.

    @abstractmethod
    def constant(self, values: ArrayLike, dtype: DType) -> Value:
        """A scalar from a number, or a vector from a sequence."""

    @abstractmethod
    def operate(self, op: str, a: Value, b: Value) -> Value:
        """An arithmetic, bitwise or comparing operator, "min" or "max", on matching values.

        Float "min" is `a if a < b else b`, and "max" likewise: a NaN in `a` gives `b`.
        """

    @abstractmethod
    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        """`select` on matching values."""

    @abstractmethod
    def cast(self, value: Value, dtype: DType) -> Value: ...

    @abstractmethod
    def view(self, value: Value, dtype: DType) -> Value: ...

    @abstractmethod
    def shuffle(self, value: Value, lanes: Sequence[int]) -> Value: ...

    @abstractmethod
    def concat(self, values: Sequence[Value]) -> Value:
        """One vector with the lanes of all the values."""

    @abstractmethod
    def math(self, function: str, *values: Value) -> Value:
        """The IEEE-exact float function "sqrt", "floor", "fabs" or "fma"."""

    @abstractmethod
    def advance(self, pointer: Pointer, offset: Value) -> Pointer: ...

    @abstractmethod
    def load(self, pointer: Pointer, lanes: int) -> Value: ...

    @abstractmethod
    def store(self, pointer: Pointer, value: Value) -> None: ...

    @abstractmethod
    def load_part(
        self, pointer: Pointer, skip: Size | None, count: Size | None, fill: Value
    ) -> Value: ...

    @abstractmethod
    def store_part(self, pointer: Pointer, value: Value, count: Size) -> None: ...

    @abstractmethod
    def var(self, initial: Value) -> Variable: ...

    @abstractmethod
    def when(self, condition: Value | bool) -> AbstractContextManager[None]:
        """Run the body if the scalar condition holds."""

    @abstractmethod
    def loop_while(self, condition: Callable[[], Value]) -> AbstractContextManager[None]:
        """Run the body for as long as the condition, emitted before each round, holds."""

    # Operands.

    def value(self, operand: Operand, dtype: DType, lanes: int | None = None) -> Value:
        """A Python number or a value as a value of this type, scalars spread over `lanes`."""
        if not isinstance(operand, Value):
            return self.constant([operand] * (lanes or 1), dtype)
        if operand.dtype != dtype:
            raise TypeError(f"expected {dtype}, got {operand.dtype}; cast it first")
        if lanes is None or operand.lanes == lanes:
            return operand
        if operand.lanes != 1:
            raise TypeError(f"expected {lanes} lanes, got {operand.lanes}")
        return operand.repeat(lanes)

    def _match(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype if values else self.index
        lanes = max([lanes, *(value.lanes for value in values)])
        return [self.value(operand, dtype, lanes) for operand in operands]

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        if isinstance(a, Value) and isinstance(b, int) and a.dtype.kind in "iu":  # noqa: SIM102
            if (op, b) in (("+", 0), ("-", 0), ("*", 1), ("/", 1), ("^", 0), ("<<", 0), (">>", 0)):
                return a
        return self.operate(op, *self._match(a, b))

    def select(self, condition: Value | bool, a: Operand, b: Operand) -> Value:
        """`a` in the lanes where the condition holds, else `b`. Two numbers give an index."""
        if not isinstance(condition, Value):
            return self._match(a, b)[0 if condition else 1]
        return self.choose(condition, *self._match(a, b, lanes=condition.lanes))

    @overload
    def min(self, a: Value, b: Operand) -> Value: ...
    @overload
    def min(self, a: Size, b: Size) -> Size: ...
    def min(self, a: Any, b: Any) -> Any:
        symbolic = isinstance(a, Value) or isinstance(b, Value)
        return self.binary("min", a, b) if symbolic else min(a, b)

    @overload
    def max(self, a: Value, b: Operand) -> Value: ...
    @overload
    def max(self, a: Size, b: Size) -> Size: ...
    def max(self, a: Any, b: Any) -> Any:
        symbolic = isinstance(a, Value) or isinstance(b, Value)
        return self.binary("max", a, b) if symbolic else max(a, b)

    def clamp(self, value: Value, lowest: Operand, highest: Operand) -> Value:
        """Limit the value; NaN becomes `lowest`."""
        return self.min(self.max(value, lowest), highest)

    def iota(self, lanes: int, dtype: DType = i32) -> Value:
        return self.constant(range(lanes), dtype)

    def lane_mask(self, lanes: int, skip: Size | None, count: Size | None) -> Value:
        """True in the lanes from `skip` up to `count`."""
        mask = self.value(True, boolean, lanes)
        for bound, op in ((skip, ">="), (count, "<")):
            if bound is not None:
                limit = self.clamp(self.value(bound, self.index), 0, lanes)
                narrow = np.dtype("int8" if lanes < 128 else "int16")
                mask &= self.binary(op, self.iota(lanes, narrow), limit.cast(narrow))
        return mask

    # Loops.

    @contextmanager
    def loop(self, start: Size, stop: Size | None = None, step: Size = 1) -> Iterator[Value]:
        """Count upward like `range`."""
        if stop is None:
            start, stop = 0, start
        static = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if static and start < stop <= start + step:
            yield self.value(start, self.index)
            return
        counter = self.var(self.value(start, self.index))
        with self.loop_while(lambda: counter.get() < stop):
            position = counter.get()
            yield position
            counter.set(position + step)

    def strides(self, start: Size, stop: Size, step: int) -> Iterator[tuple[Size, Size]]:
        """Cover a range in pieces of `step`, as `for position, count in k.strides(...)`.

        The body is emitted twice: in a loop with `count == step`, then for a shorter last piece.
        Static bounds drop whichever part never runs.
        """
        rest = (stop - start) % step if step > 1 else 0
        whole = stop - rest
        if not (isinstance(start, int) and isinstance(whole, int) and whole <= start):
            with self.loop(start, whole, step) as position:
                yield position, step
        if isinstance(rest, Value):
            with self.when(rest > 0):
                yield whole, rest
        elif rest:
            yield whole, rest

    # Primitives.

    def round(self, value: Value) -> Value:
        """float32 below 2³¹ in magnitude to the nearest int32, ties to even.

        Beyond 2²² the result may be any integer of that sign and at least that magnitude,
        which saturates to the same code.
        """
        # Adding 1.5·2²³ pushes the fraction out of the mantissa, which leaves the integer.
        shifted = self.clamp(value, -(2.0**22), 2.0**22) + 1.5 * 2**23
        return shifted.view(i32) - self.constant(1.5 * 2**23, f32).view(i32)

    def narrow(self, value: Value, dtype: DType, offset: Value | int = 0) -> Value:
        """`value + offset`, saturated to a narrower type. The int32 offset lies in its range."""
        info = np.iinfo(dtype)
        shift = offset.cast(value.dtype) if isinstance(offset, Value) else offset
        return (self.clamp(value, int(info.min) - shift, int(info.max) - shift) + shift).cast(dtype)

    def high_product(self, a: Value, b: Value) -> Value:
        """a · b / 2³¹ in int32, ties upward. `a` and `b` must not both be the lowest int32."""
        return ((a.cast(i64) * b.cast(i64) + 2**30) >> 31).cast(i32)

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        """Add to each lane of `total` the products of its share of neighbouring lanes.

        Integers are exact while the result fits. Floats may fuse the multiply and the add.
        """
        depth = a.lanes // total.lanes
        products = a.cast(total.dtype) * b.cast(total.dtype)
        for i in range(depth):
            total += products[i::depth]
        return total

    def lookup(self, table: Pointer, codes: Value) -> Value:
        """The table's entries at the codes' bit patterns, read as unsigned."""
        return table.gather(codes.view(unsigned(codes.dtype)).cast(i32))

    def reduce(self, op: str, value: Value) -> Value:
        """Combine a power of two of lanes by "+", "min", "max" or kin, halving each round."""
        while value.lanes > 1:
            value = self.binary(op, *value.split(value.lanes // 2))
        return value
