"""Transcendental functions of float64 arrays that give the same bits on every platform.

NumPy's own come from the C library or from vector code chosen by CPU model, and differ in the
last place, which is enough to flip a table entry. These use only operations that IEEE 754
defines exactly, and are good to about 14 digits.
"""

import math
from collections.abc import Sequence

import numpy as np

from zeropoint.quant import Array

#: Constants in parts whose products with a whole number of moderate size are exact.
LN2_PARTS = (0.6931471803691238, 1.9082149292705877e-10)
HALF_PI_PARTS = (1.570796251296997, 7.549789415861596e-08, 5.390302858158119e-15)

_EXPM1 = [1 / math.factorial(n) for n in range(1, 14)]
_ATANH = [1 / n for n in range(1, 22, 2)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_ERF = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(36)]


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = np.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total *= x
        total += coefficient
    return total


def _reduce(x: Array, period: Sequence[float]) -> tuple[Array, Array]:
    """The nearest whole number of periods, and what is left of x."""
    count = np.rint(x / math.fsum(period))
    for part in period:
        x = x - count * part
    return count.astype(np.int32), x


def _exponential(x: Array) -> tuple[Array, Array]:
    """(n, f) with eˣ = 2ⁿ·(1 + f)."""
    n, rest = _reduce(np.clip(x, -800, 800), LN2_PARTS)
    return n, rest * _polynomial(rest, _EXPM1)


def exp(x: Array) -> Array:
    n, fraction = _exponential(x)
    return np.asarray(np.ldexp(1 + fraction, n))


def expm1(x: Array) -> Array:
    n, fraction = _exponential(x)
    return np.where(n == 0, fraction, np.ldexp(1 + fraction, n) - 1)


def log(x: Array) -> Array:
    mantissa, n = np.frexp(x)
    low = mantissa < math.sqrt(0.5)
    mantissa, n = np.where(low, 2 * mantissa, mantissa), n - low
    t = (mantissa - 1) / (mantissa + 1)
    result = n * LN2_PARTS[0] + (2 * t * _polynomial(t * t, _ATANH) + n * LN2_PARTS[1])
    return np.select([x == 0, x < 0, x == np.inf], [-np.inf, np.nan, np.inf], result)


def sine(x: Array, quarter_turns: int) -> Array:
    """sin(x + quarter_turns·π/2). It loses accuracy beyond |x| = 2²⁸."""
    turns, rest = _reduce(np.fmod(x, 2**26 * math.tau), HALF_PI_PARTS)
    turns, square = turns + quarter_turns, rest * rest
    value = np.where(turns & 1, _polynomial(square, _COSINE), rest * _polynomial(square, _SINE))
    return np.where(turns & 2, -value, value)


def erf(x: Array) -> Array:
    """A power series near zero, and the continued fraction of 1 − erf further out."""
    size = np.minimum(np.abs(x), 7)
    fraction = size
    for n in range(32, 0, -1):
        fraction = size + (n / 2) / fraction
    bell = exp(-size * size) / math.sqrt(math.pi)
    series = 2 * bell * size * _polynomial(size * size, _ERF)
    return np.asarray(np.copysign(np.where(size < 2.5, series, 1 - bell / fraction), x))
