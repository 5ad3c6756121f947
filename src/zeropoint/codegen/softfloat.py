"""IEEE 754 arithmetic in integers, for devices whose own is missing or inexact.

Every function takes and gives the bits of floats as uint64 scalars, and rounds ties to even.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.lang import Builder, Value, i32, i64, u64
from zeropoint.lang.types import DType


class Parts(NamedTuple):
    """The number ±mantissa · 2^exponent. Bit 0 may stand for all that was shifted out."""

    negative: Value
    exponent: Value
    mantissa: Value


@dataclass(frozen=True)
class SoftFloat:
    """The operations of one format."""

    k: Builder
    dtype: DType

    @property
    def fraction_bits(self) -> int:
        return int(np.finfo(self.dtype).nmant)

    @property
    def bias(self) -> int:
        return int(np.finfo(self.dtype).maxexp) - 1

    @property
    def sign(self) -> int:
        return 1 << 8 * self.dtype.itemsize - 1

    @property
    def infinity(self) -> int:
        return 2 * self.bias + 1 << self.fraction_bits

    # Taking numbers apart and putting them together.

    def _size(self, x: Value) -> Value:
        return x & self.sign - 1

    def _unpack(self, x: Value) -> Parts:
        field = self.k.max(self._size(x) >> self.fraction_bits, 1)
        mantissa = self._size(x) - (field - 1 << self.fraction_bits)
        return Parts(x >= self.sign, field.cast(i32) - (self.bias + self.fraction_bits), mantissa)

    def _normalise(self, x: Parts) -> Parts:
        """Move the leading one to bit 63."""
        negative, exponent, mantissa = x
        for bits in (32, 16, 8, 4, 2, 1):
            short = mantissa < 1 << 64 - bits
            mantissa = self.k.select(short, mantissa << bits, mantissa)
            exponent = self.k.select(short, exponent - bits, exponent)
        return Parts(negative, exponent, mantissa)

    def _shift_right(self, mantissa: Value, bits: Value) -> Value:
        count = self.k.min(bits, 63).cast(u64)
        kept = mantissa >> count
        return kept | (kept << count).ne(mantissa).cast(u64)

    def _pack(self, x: Parts) -> Value:
        k, (negative, exponent, mantissa) = self.k, self._normalise(x)
        field = k.min(exponent + (63 + self.bias), 2 * self.bias + 1)
        quarters = self._shift_right(mantissa, k.max(1 - field, 0) + (61 - self.fraction_bits))
        rounded = quarters + 1 + (quarters >> 2 & 1) >> 2
        # The leading one, and any carry of the rounding, add to the exponent's field.
        size = k.min((k.max(field - 1, 0).cast(u64) << self.fraction_bits) + rounded, self.infinity)
        return self._signed(negative, k.select(mantissa.eq(0), 0, size))

    def _signed(self, negative: Value, size: Value | int) -> Value:
        size = self.k.value(size, u64)
        return self.k.select(negative, size | self.sign, size)

    def _unless(self, result: Value, negative: Value, infinite: Value, invalid: Value) -> Value:
        result = self.k.select(infinite, self._signed(negative, self.infinity), result)
        return self.k.select(invalid, self.infinity | 1 << self.fraction_bits - 1, result)

    def _is_nan(self, *numbers: Value) -> Value:
        return self.k.max(self._size(numbers[0]), self._size(numbers[-1])) > self.infinity

    def _is_infinite(self, x: Value) -> Value:
        return self._size(x).eq(self.infinity)

    # Arithmetic.

    def add(self, a: Value, b: Value) -> Value:
        k, swapped = self.k, self._size(a) < self._size(b)
        a, b = k.select(swapped, b, a), k.select(swapped, a, b)
        large, small, room = self._unpack(a), self._unpack(b), 61 - self.fraction_bits
        first = large.mantissa << room
        second = self._shift_right(small.mantissa << room, large.exponent - small.exponent)
        opposed = large.negative ^ small.negative
        total = k.select(opposed, first - second, first + second)
        negative = large.negative & (small.negative | total.ne(0))
        result = self._pack(Parts(negative, large.exponent - room, total))
        invalid = self._is_nan(a) | (self._is_infinite(b) & opposed)
        return self._unless(result, large.negative, self._is_infinite(a), invalid)

    def subtract(self, a: Value, b: Value) -> Value:
        return self.add(a, b ^ self.sign)

    def multiply(self, a: Value, b: Value) -> Value:
        x, y = (self._normalise(self._unpack(number)) for number in (a, b))
        (x1, x0), (y1, y0) = ((p.mantissa >> 32, p.mantissa & 2**32 - 1) for p in (x, y))
        carried = x1 * y0 + (x0 * y0 >> 32)
        middle = x0 * y1 + (carried & 2**32 - 1)
        high = x1 * y1 + (carried >> 32) + (middle >> 32)
        inexact = (x.mantissa * y.mantissa).ne(0).cast(u64)
        negative, infinite = x.negative ^ y.negative, self._is_infinite(a) | self._is_infinite(b)
        result = self._pack(Parts(negative, x.exponent + y.exponent + 64, high | inexact))
        return self._unless(
            result, negative, infinite, self._is_nan(a, b) | (infinite & high.eq(0))
        )

    def divide(self, a: Value, b: Value) -> Value:
        """Long division, with digits as wide as 64 bits have room for."""
        k, (x, y) = self.k, (self._normalise(self._unpack(number)) for number in (a, b))
        width = 62 - self.fraction_bits
        digits = -(-(self.fraction_bits + 4) // width)
        rest, divisor = x.mantissa >> width + 1, k.max(y.mantissa >> width + 1, 1)
        quotient = k.value(0, u64)
        for _ in range(digits):
            digit = (rest << width) // divisor
            quotient, rest = (quotient << width) + digit, (rest << width) - digit * divisor
        quotient = k.select(self._is_infinite(b), 0, quotient | rest.ne(0).cast(u64))
        negative = x.negative ^ y.negative
        result = self._pack(Parts(negative, x.exponent - y.exponent - digits * width, quotient))
        infinite = self._is_infinite(a) | y.mantissa.eq(0)
        invalid = self._is_nan(a, b) | (infinite & self._size(a).eq(self._size(b)))
        return self._unless(result, negative, infinite, invalid)

    def sqrt(self, a: Value) -> Value:
        """One bit of the root for every two of the mantissa."""
        k, (negative, exponent, mantissa) = self.k, self._normalise(self._unpack(a))
        odd, bits = exponent & 1, self.fraction_bits + 4
        supply = k.var(mantissa >> odd.cast(u64))
        root, rest = k.var(k.value(0, u64)), k.var(k.value(0, u64))
        with k.loop(bits):
            have, need = rest.get() << 2 | supply.get() >> 62, root.get() << 2 | 1
            rest.set(k.select(have >= need, have - need, have))
            root.set(root.get() << 1 | (have >= need).cast(u64))
            supply.set(supply.get() << 2)
        mantissa = root.get() | rest.get().ne(0).cast(u64)
        result = self._pack(Parts(negative, (exponent + odd >> 1) + (32 - bits), mantissa))
        return self._unless(
            result, negative, a.eq(self.infinity), self._is_nan(a) | (a > self.sign)
        )

    def floor(self, a: Value) -> Value:
        negative, exponent, mantissa = self._unpack(a)
        halves = self._shift_right(mantissa << 1, self.k.max(-exponent, 0))
        whole = (halves >> 1) + self.k.select(negative, halves & 1, 0)
        result = self._pack(Parts(negative, self.k.value(0, i32), whole))
        return self.k.select(exponent < 0, result, a)

    def compare(self, a: Value, b: Value, op: str) -> Value:
        sizes = [self._size(x).view(i64) for x in (a, b)]
        keys = (self.k.select(x >= self.sign, -n, n) for x, n in zip((a, b), sizes, strict=True))
        return self.k.select(self._is_nan(a, b), op == "!=", self.k.binary(op, *keys))

    # Conversions.

    def from_float(self, source: "SoftFloat", a: Value) -> Value:
        x = source._unpack(a)
        return self._unless(self._pack(x), x.negative, source._is_infinite(a), source._is_nan(a))

    def from_integer(self, signed: bool, a: Value) -> Value:
        negative = (a.view(i64) if signed else a) < 0
        return self._pack(Parts(negative, self.k.value(0, i32), self.k.select(negative, -a, a)))

    def to_integer(self, a: Value) -> Value:
        """Toward zero."""
        k, (negative, exponent, mantissa) = self.k, self._unpack(a)
        left, right = (k.clamp(bits, 0, 63).cast(u64) for bits in (exponent, -exponent))
        size = mantissa << left >> right
        return k.select(negative, -size, size)
