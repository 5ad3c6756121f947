"""Transcendental functions that give the same bits on every platform.

NumPy's own come from the C library or from vector code chosen by CPU model, and differ in the
last place, which is enough to flip a table entry. These use only operations that IEEE 754
defines exactly. In float64 they are good to about 15 digits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

_EXPM1 = [1 / math.factorial(n) for n in range(1, 14)]
_ATANH = [1 / n for n in range(1, 22, 2)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_ERF = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(36)]


class Maths(ABC):
    """What a formula may use besides arithmetic operators and ordering comparisons.

    The numbers are NumPy arrays in a reference, and vector values in a kernel. The constants
    suit float64; a subclass may put in those of float32.
    """

    #: The bits of the mantissa.
    precision = 52
    #: eˣ is zero or infinite beyond this.
    exp_limit = 800
    #: Constants in parts whose products with a whole number of moderate size are exact.
    ln2: Sequence[float] = (0.6931471803691238, 1.9082149292705877e-10)
    half_pi: Sequence[float] = (1.570796251296997, 7.549789415861596e-08, 5.390302858158119e-15)

    @abstractmethod
    def where(self, condition: Any, a: Any, b: Any) -> Any: ...

    @abstractmethod
    def equal(self, a: Any, b: Any) -> Any: ...

    @abstractmethod
    def abs(self, x: Any) -> Any: ...

    @abstractmethod
    def floor(self, x: Any) -> Any: ...

    @abstractmethod
    def sqrt(self, x: Any) -> Any: ...

    @abstractmethod
    def ldexp(self, x: Any, n: Any) -> Any:
        """x·2ⁿ for x near 1 and a float n that is whole."""

    @abstractmethod
    def frexp(self, x: Any) -> tuple[Any, Any]:
        """Floats m and n with x = m·2ⁿ and ½ ≤ m < 1, for a finite positive x."""

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        total: Any = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = self.multiply_add(x, total, coefficient)
        return total

    def _series(self, x: Any, terms: Sequence[float]) -> Any:
        """A series that is long enough for float64, cut in proportion to the precision."""
        return self.polynomial(x, terms[: math.ceil(len(terms) * (self.precision + 2) / 54)])

    def clip(self, x: Any, lowest: Any, highest: Any) -> Any:
        """NaN stays NaN."""
        x = self.where(x < lowest, lowest, x)
        return self.where(x > highest, highest, x)

    def rint(self, x: Any) -> Any:
        """The nearest whole number, ties to even: a large addend pushes the fraction out."""
        large, size = 2.0**self.precision, self.abs(x)
        whole = (size + large) - large
        return self.where((size < large) & (size > 0), self.where(x < 0, -whole, whole), x)

    def _reduce(self, x: Any, period: Sequence[float]) -> tuple[Any, Any]:
        """The nearest whole number of periods, and what is left of x."""
        large = 1.5 * 2.0**self.precision
        count = self.multiply_add(x, 1 / math.fsum(period), large) - large
        for part in period:
            x = self.multiply_add(count, -part, x)
        return count, x

    def _exponential(self, x: Any) -> tuple[Any, Any]:
        """(n, f) with eˣ = 2ⁿ·(1 + f)."""
        n, rest = self._reduce(self.clip(x, -self.exp_limit, self.exp_limit), self.ln2)
        return n, rest * self._series(rest, _EXPM1)

    def exp(self, x: Any) -> Any:
        n, fraction = self._exponential(x)
        return self.ldexp(1 + fraction, n)

    def expm1(self, x: Any) -> Any:
        n, fraction = self._exponential(x)
        return self.where(self.equal(n, 0), fraction, self.ldexp(1 + fraction, n) - 1)

    def log(self, x: Any) -> Any:
        mantissa, n = self.frexp(x)
        low = mantissa < math.sqrt(0.5)
        mantissa, n = self.where(low, 2 * mantissa, mantissa), self.where(low, n - 1, n)
        t = (mantissa - 1) / (mantissa + 1)
        result = 2 * t * self._series(t * t, _ATANH)
        for part in self.ln2[::-1]:
            result = self.multiply_add(n, part, result)
        special = self.where(self.equal(x, 0), -math.inf, self.where(x < 0, math.nan, x))
        return self.where((x > 0) & (x < math.inf), result, special)

    def sine(self, x: Any, quarter_turns: int) -> Any:
        """sin(x + quarter_turns·π/2). It loses digits beyond |x| = 2²⁸."""
        turns, rest = self._reduce(x, self.half_pi)
        rest = self.clip(rest, -1, 1)
        sine = rest * self._series(rest * rest, _SINE)
        cosine = self._series(rest * rest, _COSINE)
        turns = turns + quarter_turns
        quadrant = turns - 4 * self.floor(turns * 0.25)
        value = self.where(self.equal(self.abs(quadrant - 2), 1), cosine, sine)
        return self.where(quadrant >= 2, -value, value)

    def erf(self, x: Any) -> Any:
        """A power series near zero, and the continued fraction of 1 − erf further out."""
        size = fraction = self.clip(self.abs(x), 0, 7)
        for n in range(32, 0, -1):
            fraction = size + (n / 2) / fraction
        bell = self.exp(-size * size) / math.sqrt(math.pi)
        series = 2 * bell * size * self._series(size * size, _ERF)
        value = self.where(size < 2.5, series, 1 - bell / fraction)
        return self.where(x < 0, -value, value)


class ArrayMaths(Maths):
    """On NumPy arrays, which must be float64 for the transcendental functions."""

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, a, b)

    def equal(self, a: Any, b: Any) -> Any:
        return a == b

    def abs(self, x: Any) -> Any:
        return np.abs(x)

    def floor(self, x: Any) -> Any:
        return np.floor(x)

    def rint(self, x: Any) -> Any:
        return np.rint(x)

    def sqrt(self, x: Any) -> Any:
        return np.sqrt(x)

    def ldexp(self, x: Any, n: Any) -> Any:
        return np.ldexp(x, n.astype(np.int32))

    def frexp(self, x: Any) -> tuple[Any, Any]:
        mantissa, n = np.frexp(x)
        return mantissa, n.astype(np.float64)


NUMPY = ArrayMaths()
exp, log, erf = NUMPY.exp, NUMPY.log, NUMPY.erf
