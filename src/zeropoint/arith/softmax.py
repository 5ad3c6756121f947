"""The three rules of `ops.softmax`, for kernels that bring their own loops."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from zeropoint.lang import (
    Arguments,
    Builder,
    CpuBuilder,
    Pointer,
    Value,
    f32,
    f64,
    i32,
    i64,
    u8,
    u32,
)
from zeropoint.ops import softmax
from zeropoint.ops.softmax import LOWEST_POWER, SUM_BITS, SUM_SHIFT, Softmax
from zeropoint.quant import Array, DType, Spec

from .fixed_point import reciprocal_of_one_plus
from .folds import Rescaled
from .stage import Abilities


@dataclass(frozen=True)
class Terms:
    """A term of four bytes for each distance below the maximum."""

    #: One table; or, where four shuffled lookups beat a gather, one for each byte of the terms.
    tables: tuple[Pointer, ...]
    dtype: DType

    @staticmethod
    def are_shuffled(arguments: Arguments) -> bool:
        abilities = Abilities.of(arguments)
        return abilities.quick_lookup and abilities.vector_bytes == 64

    @classmethod
    def of(cls, terms: Array, arguments: Arguments) -> "Terms":
        tables = terms.view(u8).reshape(-1, 4).T.copy() if cls.are_shuffled(arguments) else [terms]
        return cls(tuple(map(arguments.constant, tables)), terms.dtype)

    def __call__(self, k: Builder, x: Value, top: Value) -> Value:
        distances = (top - x).view(u8)
        if len(self.tables) == 1:
            return k.lookup(self.tables[0], distances)
        assert isinstance(k, CpuBuilder)
        # The bytes are joined within each 16 of a register, so the distances go where that needs.
        places = np.arange(64).reshape(4, 4, 4).swapaxes(0, 1).ravel()
        terms: list[Value] = []
        for register in distances.repeat(-(-x.lanes // 64) * 64).split(64):
            planes = [k.lookup(table, register.shuffle(places)) for table in self.tables]
            terms += k.interleave(planes)
        return k.concat(terms).view(self.dtype)[: x.lanes]


class Normaliser(ABC):
    """Weigh each element against the maximum, add up the summands, then finish each element."""

    #: The types of what `weigh` gives. Factors have the type of what is kept.
    kept: ClassVar[DType]
    total: ClassVar[DType]

    @abstractmethod
    def weigh(self, k: Builder, x: Value, top: Value) -> tuple[Value, Value]:
        """What to keep for `finish`, and the element's summand."""

    @abstractmethod
    def factors(self, k: Builder, total: Value) -> list[Value]:
        """What `finish` needs to know of the total."""

    @abstractmethod
    def finish(self, k: Builder, kept: Value, factors: list[Value]) -> Value: ...


@dataclass(frozen=True)
class FixedPoint(Normaliser):
    exponentials: Terms
    dtype: DType

    kept, total = i32, i32

    def weigh(self, k: Builder, x: Value, top: Value) -> tuple[Value, Value]:
        term = self.exponentials(k, x, top)
        return term, ((term.view(u32) + (1 << SUM_SHIFT - 1)) >> SUM_SHIFT).view(i32)

    def factors(self, k: Builder, total: Value) -> list[Value]:
        # Less its low byte the total converts exactly, and the exponent gives its bit length.
        length = ((total >> 8).cast(f32).view(i32) >> 23) - (126 - 8)
        fraction = (total << (32 - length)) & (2**31 - 1)
        return [reciprocal_of_one_plus(k, fraction), k.min(length + 2, 31)]

    def finish(self, k: Builder, kept: Value, factors: list[Value]) -> Value:
        reciprocal, shift = factors
        halves = k.high_product(kept, k.value(reciprocal, i32, kept.lanes)) >> shift
        codes = k.narrow((halves + 1) >> 1, u8)
        return codes if self.dtype == u8 else (codes ^ 128).view(self.dtype)


@dataclass(frozen=True)
class ForCodes(Normaliser):
    """Float32 terms, whose sum is exact."""

    natural: Value
    binary: Value
    log: bool
    encode: Rescaled
    #: For bytes, where looking the terms up is quicker than computing them.
    terms: Terms | None = None

    kept, total = f32, i64

    def _multiply_add(self, k: Builder, a: Value, b: Value, c: float) -> Value:
        return a * b + c

    def _polynomial(self, k: Builder, series: tuple[np.float32, ...], x: Value) -> Value:
        total = k.value(float(series[0]), f32, x.lanes)
        for coefficient in series[1:]:
            total = self._multiply_add(k, total, x, float(coefficient))
        return total

    def _terms(self, k: Builder, below: Value) -> tuple[Value, Value]:
        power = below * self.binary
        limited = k.binary("max", LOWEST_POWER, power)
        # This addend leaves the nearest integer, with the exponent's bias, in the lowest bits.
        large = 1.5 * 2**23 + 128
        shifted = limited + large
        fraction = self._polynomial(k, softmax.EXP2_SERIES, limited - (shifted - large))
        term = fraction * ((shifted.view(i32) - 1) << 23).view(f32)
        term = k.select(power <= LOWEST_POWER, 0, term)
        return below * self.natural if self.log else term, term

    def weigh(self, k: Builder, x: Value, top: Value) -> tuple[Value, Value]:
        kept, term = self._terms(k, (x.cast(i32) - top.cast(i32)).cast(f32))
        if self.terms is not None:
            term = self.terms(k, x, top)
            kept = kept if self.log else term
        large = k.constant(2.0 ** (52 - SUM_BITS), f64)
        return kept, (term.cast(f64) + large).view(i64) - large.view(i64)

    def factors(self, k: Builder, total: Value) -> list[Value]:
        real = total if total.dtype == f32 else total.cast(f32) * 2.0**-SUM_BITS
        if not self.log:
            return [1 / real]
        bits = real.view(i32)
        mantissa = ((bits & (2**23 - 1)) | (127 << 23)).view(f32)
        u = (mantissa - 1) / (mantissa + 1)
        whole = ((bits >> 23) - 127).cast(f32) * float(softmax.LN2)
        logarithm = whole + u * self._polynomial(k, softmax.LOG_SERIES, u * u)
        return [k.select(real.eq(real), logarithm, real)]

    def finish(self, k: Builder, kept: Value, factors: list[Value]) -> Value:
        return self.encode(k, kept - factors[0] if self.log else kept * factors[0])


@dataclass(frozen=True)
class ForFloats(ForCodes):
    """Floats need agree only to rounding error, so products fuse and the sum is float32."""

    total = f32

    def _multiply_add(self, k: Builder, a: Value, b: Value, c: float) -> Value:
        return k.dot(k.value(c, f32, a.lanes), a, b)

    def weigh(self, k: Builder, x: Value, top: Value) -> tuple[Value, Value]:
        return self._terms(k, x.cast(f32) - top.cast(f32))


def normaliser(op: Softmax, x: Spec, out: Spec, arguments: Arguments) -> Normaliser:
    if op.is_fixed_point(out, x):
        return FixedPoint(Terms.of(op.exponentials(x), arguments), out.dtype)
    natural, binary = (arguments.scalar(slope, f32) for slope in op.slopes(x))
    if x.quant is None:
        return ForFloats(natural, binary, op.log, Rescaled.of(op.rescaling(out), arguments, np.inf))
    bound = 2.0**17 * op.beta * x.scale + 32 if op.log else 2
    terms = None
    if x.dtype.itemsize == 1 and Terms.are_shuffled(arguments):
        terms = Terms.of(softmax.exp2(-np.arange(256, dtype=f32) * op.slopes(x)[1]), arguments)
    encode = Rescaled.of(op.rescaling(out), arguments, bound)
    return ForCodes(natural, binary, op.log, encode, terms)
