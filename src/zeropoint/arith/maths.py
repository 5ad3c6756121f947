"""The primitives of the elementwise formulas, on vector values."""

from typing import Any

import numpy as np

from zeropoint.lang import Builder, Value, f32, f64, i32
from zeropoint.ops.portable import Maths
from zeropoint.quant import DType


class VectorMaths(Maths):
    """Gives the bits of `portable.NUMPY`; for the transcendental functions, only in float64."""

    def __init__(self, k: Builder, dtype: DType) -> None:
        self.k, self.dtype = k, dtype
        if dtype.kind == "f":
            self.precision = np.finfo(dtype).nmant
            self._bias = np.finfo(dtype).maxexp - 1
            self._bits = np.dtype(f"i{dtype.itemsize}")

    def where(self, condition: Any, a: Any, b: Any) -> Value:
        return self.k.select(condition, a, b)

    def equal(self, a: Any, b: Any) -> Value:
        return self.k.binary("==", a, b)

    def abs(self, x: Any) -> Value:
        return self.k.math("fabs", x) if self.dtype.kind == "f" else self.where(x < 0, -x, x)

    def floor(self, x: Any) -> Value:
        return self.k.math("floor", x)

    def sqrt(self, x: Any) -> Value:
        return self.k.math("sqrt", x)

    def ldexp(self, x: Any, n: Any) -> Value:
        # Two factors reach the results that are subnormal or overflow, and only the last rounds.
        large = self.k.constant(1.5 * 2.0**self.precision, self.dtype)
        total = (n + large).view(self._bits) - (large.view(self._bits) - 2 * self._bias)
        half = total >> 1
        first, second = ((e << self.precision).view(self.dtype) for e in (half, total - half))
        result: Value = x * first * second
        return result

    def frexp(self, x: Any) -> tuple[Value, Value]:
        subnormal = x < float(np.finfo(self.dtype).smallest_normal)
        bits = self.where(subnormal, x * 2.0**64, x).view(self._bits)
        n = ((bits >> self.precision).cast(i32) - (self._bias - 1)).cast(self.dtype)
        mantissa = (bits & ((1 << self.precision) - 1)) | ((self._bias - 1) << self.precision)
        return mantissa.view(self.dtype), self.where(subnormal, n - 64, n)


#: erf(x) / x as a quotient of polynomials in x², fitted up to where float32 rounds erf to 1.
_ERF_LIMIT = 3.9
_ERF_ABOVE = (1.1283791, 0.18966632, 0.052668016, 0.0037383246, 0.00028506172, 2.0664775e-06)
_ERF_BELOW = (1.0, 0.5014202, 0.11381875, 0.014914234, 0.0011573709, 3.827004e-05)


class QuickMaths(VectorMaths):
    """The transcendental functions in float32, to a few units in the last place."""

    exp_limit = 110
    ln2 = (0.693359375, -2.1219444005469057e-4)

    def __init__(self, k: Builder, fma: bool) -> None:
        super().__init__(k, f32)
        self._fma = fma

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        operands = (self.k.value(operand, f32) for operand in (a, b, c))
        return self.k.math("fma", *operands) if self._fma else a * b + c

    def sine(self, x: Any, quarter_turns: int) -> Value:
        """Removing whole turns needs more digits than float32 has."""
        result: Value = VectorMaths(self.k, f64).sine(x.cast(f64), quarter_turns)
        return result.cast(f32)

    def erf(self, x: Any) -> Value:
        square = x * x
        quotient = x * self.polynomial(square, _ERF_ABOVE) / self.polynomial(square, _ERF_BELOW)
        result: Value = self.clip(self.where(square > _ERF_LIMIT**2, x, quotient), -1, 1)
        return result
