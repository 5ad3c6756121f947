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


#: Polynomials fitted to erf(x)/x in x² up to 1, and ln(1 − erf(x)) in x from 1 to 4.
_ERF_NEAR = (
    1.12837917,
    -0.376126267,
    0.112835947,
    -0.026854212,
    0.00518908742,
    -0.000801686429,
    7.87587508e-05,
)
_ERF_FAR = (
    0.00012702558,
    -1.12930009,
    -0.63375358,
    -0.107861602,
    0.0248669263,
    -0.00408186485,
    0.000417407966,
    -1.97360165e-05,
)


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
        size = self.clip(self.abs(x), 0, 4)
        far = 1 - self.exp(self.polynomial(size, _ERF_FAR))
        near = x * self.polynomial(x * x, _ERF_NEAR)
        return self.where(size < 1, near, self.where(x < 0, -far, far))
