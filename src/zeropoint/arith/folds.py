"""Reductions whose terms may be combined in any order, and what turns their totals into results."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from zeropoint.lang import (
    Arguments,
    Builder,
    Operand,
    Pointer,
    Size,
    Value,
    f32,
    f64,
    i16,
    i32,
    i64,
    u8,
    unsigned,
)
from zeropoint.ops.reduce import LARGEST_INTEGER, averaging, recode, same_encoding
from zeropoint.quant import DType, Rescaling, Spec, code_range

from .reals import encode
from .rescale import Rescaler, prepare
from .stage import Abilities


def stored_type(dtype: DType) -> DType:
    """The type in which kernels move elements: booleans are bytes, complex numbers two floats."""
    return {"b": u8, "c": f32}.get(dtype.kind, dtype)


def span(dtype: DType) -> float:
    """The largest distance between two values of a type."""
    return math.inf if dtype.kind == "f" else 2 ** (8 * dtype.itemsize) - 1


def converted(k: Builder, number: Size, dtype: DType) -> Value:
    """A size or a zero point, known now or at run time, as a value of another type."""
    return number.cast(dtype) if isinstance(number, Value) else k.value(number, dtype)


@dataclass(frozen=True)
class Fold(ABC):
    """How elements become terms, and terms a total. Fewer terms may fit a narrower type."""

    element: DType

    @property
    def run(self) -> int:
        """The terms to combine in the narrowest type before they are widened."""
        return 128

    @property
    def density(self) -> int:
        """The neighbouring elements that make one term."""
        return 1

    @property
    def filler(self) -> Operand:
        """An element that may stand in lanes past the end."""
        return 0

    @abstractmethod
    def dtype(self, count: int) -> DType:
        """The type that holds the total of so many elements."""

    def neutral(self, dtype: DType) -> float:
        """The total of no terms."""
        return 0

    def start(self, k: Builder, dtype: DType, count: Size) -> Value | None:
        """What must join the terms of `count` elements, if anything."""
        return None

    def term(self, k: Builder, x: Value, dtype: DType, position: Size) -> Value:
        return x.cast(dtype)

    def combine(self, k: Builder, a: Value, b: Value) -> Value:
        return a + b

    def widen(self, k: Builder, total: Value, dtype: DType, start: Size, step: Size) -> Value:
        """The total in `dtype`, had the term at position p stood at `start + p · step`."""
        return total.cast(dtype)

    def delay(self, k: Builder, total: Value, positions: Size) -> Value:
        """The total, had its terms stood so many positions later."""
        return total


@dataclass(frozen=True)
class Sum(Fold):
    """Adds the codes as they are; `start` takes their zero points off again."""

    zero_point: Value | int

    def dtype(self, count: int) -> DType:
        if self.element.kind == "f":
            return f32
        bound = max(count, 1) * span(self.element)
        return i16 if bound < 2**15 else i32 if bound < 2**31 else i64

    def start(self, k: Builder, dtype: DType, count: Size) -> Value | None:
        if not isinstance(self.zero_point, Value):
            return None
        return -(self.zero_point.cast(dtype) * converted(k, count, dtype))


@dataclass(frozen=True)
class Squares(Fold):
    """The sum of the squares of floats, or of centred codes."""

    zero_point: Value | int

    @property
    def filler(self) -> Operand:
        zero_point = self.zero_point
        return zero_point.cast(self.element) if isinstance(zero_point, Value) else zero_point

    def dtype(self, count: int) -> DType:
        if self.element.kind == "f":
            return f32
        return i32 if max(count, 1) * span(self.element) ** 2 < 2**31 else i64

    def term(self, k: Builder, x: Value, dtype: DType, position: Size) -> Value:
        if dtype == f32:
            return x.cast(f32) * x.cast(f32)
        signed = i16 if x.dtype.itemsize == 1 else i32
        centred = x.cast(signed) - converted(k, self.zero_point, signed)
        # The square fills its type, sign bit included.
        return (centred * centred).view(unsigned(signed)).cast(dtype)


@dataclass(frozen=True)
class Extreme(Fold):
    """The maximum or the minimum. NaN wins."""

    largest: bool

    @property
    def filler(self) -> float:
        limits = (-math.inf, math.inf) if self.element.kind == "f" else code_range(self.element)
        return limits[not self.largest]

    def dtype(self, count: int) -> DType:
        return f32 if self.element.kind == "f" else self.element

    def neutral(self, dtype: DType) -> float:
        return self.filler

    def combine(self, k: Builder, a: Value, b: Value) -> Value:
        extreme = k.binary("max" if self.largest else "min", a, b)
        return k.select(a.ne(a), a, extreme) if a.dtype.kind == "f" else extreme


@dataclass(frozen=True)
class Place(Extreme):
    """Where the extreme lies: the maximum of keys that hold an element's rank above its position.

    A `filler` that wins means that all elements are equal, so a position past the end stands
    for the last one.
    """

    #: Whether the last of equal extremes wins. If not, keys hold their position inverted.
    last: bool

    @property
    def _rank_bits(self) -> int:
        return 32 if self.element.kind == "f" else 8 * self.element.itemsize

    def _position_bits(self, dtype: DType) -> int:
        return 8 * dtype.itemsize - 1 - self._rank_bits

    def _inversion(self, dtype: DType) -> int:
        return 0 if self.last else (1 << self._position_bits(dtype)) - 1

    def dtype(self, count: int) -> DType:
        return next((t for t in (i16, i32) if count <= 2.0 ** self._position_bits(t)), i64)

    def neutral(self, dtype: DType) -> float:
        return code_range(dtype)[0] // 2

    def low_bits(self, k: Builder, dtype: DType, position: Size) -> Value:
        """What an exclusive or turns an element's bits into its key with, once they are shifted."""
        # Flipping these bits turns the element into an unsigned number that grows as it gains.
        top = 1 << self._rank_bits - 1
        flip = (0 if self.element.kind == "u" else top) ^ (0 if self.largest else 2 * top - 1)
        shifted = flip << self._position_bits(dtype)
        return converted(k, position, dtype) ^ (shifted | self._inversion(dtype))

    def term(self, k: Builder, x: Value, dtype: DType, position: Size) -> Value:
        top = 1 << self._rank_bits - 1
        if x.dtype.kind == "f":
            real = x.cast(f32) + 0.0  # Adding zero turns -0 into 0.
            bits = real.view(i32)
            ordered = bits ^ ((bits >> 31) & (top - 1))
            x = k.select(real.eq(real), ordered, top - 1 if self.largest else -top)
        shifted = x.view(unsigned(x.dtype)).cast(dtype) << self._position_bits(dtype)
        return shifted ^ self.low_bits(k, dtype, position)

    def combine(self, k: Builder, a: Value, b: Value) -> Value:
        return k.max(a, b)

    def position(self, key: Value) -> Value:
        return (key & ((1 << self._position_bits(key.dtype)) - 1)) ^ self._inversion(key.dtype)

    def widen(self, k: Builder, total: Value, dtype: DType, start: Size, step: Size) -> Value:
        rank = (total >> self._position_bits(total.dtype)).cast(dtype)
        position = self.position(total).cast(dtype) * converted(k, step, dtype)
        position += converted(k, start, dtype)
        return (rank << self._position_bits(dtype)) | (position ^ self._inversion(dtype))

    def delay(self, k: Builder, total: Value, positions: Size) -> Value:
        return k.binary("+" if self.last else "-", total, converted(k, positions, total.dtype))


class Finish(ABC):
    """Turns totals into results."""

    @abstractmethod
    def __call__(self, k: Builder, totals: Value) -> Value: ...


@dataclass(frozen=True)
class Converted(Finish):
    """The totals are the results."""

    dtype: DType

    def __call__(self, k: Builder, totals: Value) -> Value:
        return totals.cast(self.dtype)


@dataclass(frozen=True)
class Rescaled(Finish):
    """A `Rescaling` of the totals less `zero_point`."""

    rescaler: Rescaler
    factors: tuple[Value, ...]
    zero_point: Value | int
    #: Whether the totals may be NaN, which no code stands for.
    clears_nan: bool

    @classmethod
    def of(
        cls, rescaling: Rescaling, arguments: Arguments, bound: float, zero_point: int | None = None
    ) -> "Rescaled":
        """`bound` limits the totals' magnitude, and is infinite for those of floats."""
        prepared = prepare(rescaling, arguments, bound)
        factors = tuple(arguments.scalar(array.flat[0], array.dtype) for array in prepared.arrays)
        centre = 0 if zero_point is None else arguments.offset(zero_point, i32)
        clears_nan = bound == math.inf and rescaling.out.quant is not None
        return cls(prepared.rescaler, factors, centre, clears_nan)

    def __call__(self, k: Builder, totals: Value) -> Value:
        return self.by(k, totals, list(self.factors))

    def by(self, k: Builder, totals: Value, factors: list[Value]) -> Value:
        """The results under other factors of the same rule."""
        if totals.dtype.kind == "f":
            totals = totals.cast(f32)
            totals = k.select(totals.eq(totals), totals, 0) if self.clears_nan else totals
        elif totals.dtype.itemsize < 4:
            totals = totals.cast(i32)
        return self.rescaler(k, totals - self.zero_point, factors)


@dataclass(frozen=True)
class Tabulated(Finish):
    """The result for each byte, looked up."""

    table: Pointer

    def __call__(self, k: Builder, totals: Value) -> Value:
        return k.lookup(self.table, totals)


@dataclass(frozen=True)
class Divided(Finish):
    """The totals over their divisors in float64. Plain integers round and saturate as codes do."""

    #: The count and the scale, where there are such.
    divisors: tuple[Value, ...]
    zero_point: Value | int
    dtype: DType

    @classmethod
    def of(cls, out: Spec, arguments: Arguments, count: int | None = None) -> "Divided":
        numbers = count, out.quant and out.quant.scale
        divisors = tuple(arguments.scalar(number, f64) for number in numbers if number is not None)
        return cls(divisors, arguments.offset(out.zero_point, i32), out.dtype)

    def __call__(self, k: Builder, totals: Value) -> Value:
        steps = functools.reduce(operator.truediv, self.divisors, totals.cast(f64))
        if self.dtype.kind == "f":
            return steps.cast(f32).cast(self.dtype)
        if self.dtype.itemsize == 8:
            steps = k.clamp(steps, -LARGEST_INTEGER, LARGEST_INTEGER)
        return encode(k, steps, self.dtype, self.zero_point)


@dataclass(frozen=True)
class Index(Finish):
    """The position in a `Place`'s key."""

    place: Place
    last: Size
    dtype: DType

    def __call__(self, k: Builder, totals: Value) -> Value:
        position = self.place.position(totals)
        if self.place.last:
            position = k.min(position, converted(k, self.last, totals.dtype))
        return position.view(unsigned(position.dtype)).cast(self.dtype)


def recoding(x: Spec, out: Spec, arguments: Arguments) -> Finish:
    """From elements of `x` to the same values in `out`, as `ops.reduce.recode` has it."""
    if same_encoding(x, out):
        return Converted(stored_type(out.dtype))
    if x.dtype.itemsize == out.dtype.itemsize == 1 and Abilities.of(arguments).quick_lookup:
        codes = np.arange(256, dtype=u8).view(x.dtype)
        return Tabulated(arguments.constant(recode(codes, x, out)))
    zero_point = None if x.quant is None else x.zero_point
    return Rescaled.of(averaging(x, out), arguments, span(x.dtype), zero_point)
