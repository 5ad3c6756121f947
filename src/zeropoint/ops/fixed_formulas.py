"""LiteRT's formulas in 32-bit fixed point, over a few primitives.

References evaluate them on NumPy arrays and kernels on vector values, each with primitives of
its own. No intermediate result leaves int32. A formula takes the primitives, its inputs and
then its parameters; a multiplier is a mantissa and an exponent, as `quant.rescaling.split` gives.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from zeropoint.quant import fixed_point
from zeropoint.quant.fixed_point import ONE


class Integers(ABC):
    """What a formula may use besides +, -, *, shifts and ordering comparisons."""

    @abstractmethod
    def where(self, condition: Any, a: Any, b: Any) -> Any: ...

    @abstractmethod
    def times(self, a: Any, b: Any) -> Any:
        """a · b / 2³¹, ties upward."""

    @abstractmethod
    def shift_away(self, a: Any, bits: Any) -> Any:
        """a / 2^bits, ties away from zero."""

    @abstractmethod
    def reciprocal_of_one_plus(self, a: Any) -> Any: ...

    def max(self, a: Any, b: Any) -> Any:
        return self.where(a > b, a, b)

    def min(self, a: Any, b: Any) -> Any:
        return self.where(a < b, a, b)

    def shift_left(self, a: Any, bits: Any) -> Any:
        """a · 2^bits, saturated."""
        limit = (ONE - 1) >> bits
        return self.where(a > limit, ONE - 1, self.where(a < -limit, -ONE, a << bits))

    def scale(self, a: Any, mantissa: Any, exponent: Any) -> Any:
        """The product with a multiplier, rounded twice."""
        left, right = self.max(exponent, 0), self.min(self.max(-exponent, 0), 31)
        limit = (ONE - 1) >> left
        return self.shift_away(
            self.times(self.min(self.max(a, -limit), limit) << left, mantissa), right
        )

    def bit_length(self, a: Any) -> Any:
        """Of a positive number; 1 for zero."""
        length = a * 0
        for step in (16, 8, 4, 2, 1):
            length = self.where(a >> length >> step > 0, length + step, length)
        return length + 1


class Arrays(Integers):
    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, a, b)

    def times(self, a: Any, b: Any) -> Any:
        return fixed_point.high_product(a, b)

    def shift_away(self, a: Any, bits: Any) -> Any:
        return fixed_point.shift_away(a, bits)

    def reciprocal_of_one_plus(self, a: Any) -> Any:
        return fixed_point.reciprocal_of_one_plus(a)


ARRAYS = Arrays()


def _aligned(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Bring two inputs to one scale with `headroom` more bits, combine them, and rescale."""

    def formula(m: Integers, a: Any, b: Any, headroom: Any, *multipliers: Any) -> Any:
        left = m.scale(a << headroom, *multipliers[:2])
        right = m.scale(b << headroom, *multipliers[2:4])
        return m.scale(combine(left, right), *multipliers[4:])

    return formula


def _prelu(m: Integers, x: Any, slope: Any, *multipliers: Any) -> Any:
    return m.where(x < 0, m.scale(x * slope, *multipliers[2:]), m.scale(x, *multipliers[:2]))


_ROOT_OF_HALF = round(ONE * 0.5**0.5)


def _spare_pairs(m: Integers, x: Any) -> Any:
    """How many factors of 4 bring x between 2²⁷ and 2²⁹."""
    return ((31 - m.bit_length(x)) >> 1) - 1


def inverse_root_exponent(m: Integers, x: Any) -> Any:
    return m.where(x > 1, m.min(_spare_pairs(m, x) - 11, 0), 0)


def inverse_root(m: Integers, x: Any) -> Any:
    """The mantissa of 1/√x, by five of Newton's steps with 28 fraction bits."""
    pairs = _spare_pairs(m, m.max(x, 2))
    normal = m.where(pairs < 0, x >> 2, m.max(x, 2) << 2 * m.max(pairs, 0))
    half, root = m.shift_away(normal >> 1, 1), x * 0 + ONE // 8
    for _ in range(5):
        cube = m.shift_left(m.times(m.times(root, root), root), 6)
        root = m.shift_left(m.times(root, 3 * ONE // 16) - m.times(half, cube), 3)
    return m.where(x > 1, m.times(root, _ROOT_OF_HALF) << m.max(pairs - 11, 0), ONE - 1)


def _normalize(m: Integers, x: Any, squares: Any, root: Any, before: Any, after: Any) -> Any:
    """x/√squares, with 7 more bits: some `before` the product, the others `after` it."""
    return m.scale(x << before, root, inverse_root_exponent(m, squares) + after)


def _log_of_sum(m: Integers, total: Any) -> Any:
    """From 19 fraction bits to 26. The total is a power of √2, times a rest near 2^(-1/4)."""
    length = m.bit_length(total)
    lower = m.bit_length(m.times(total, _ROOT_OF_HALF))
    rest = m.min(
        m.shift_left(m.times(total << (31 - length), _ROOT_OF_HALF), 1),
        m.shift_left(total, 31 - lower),
    )
    power = m.max(4 * (length - 20) + 1, 4 * (lower - 19) - 1) << 23

    fourth_root = 2**0.25
    centre = round(ONE / fourth_root)
    mean, q = (rest >> 1) + (centre >> 1) + ((rest | centre) & 1), 2 * (rest - centre)
    square = m.times(q, q)
    above = m.times(q, rest) + m.times(m.times(q, square), round(ONE * fourth_root * 11 / 240))
    series = round(ONE * (2 / fourth_root - fourth_root)) + q
    series += m.times(square, round(ONE * fourth_root / 20))
    below = m.times(mean, series) + m.times(q, round(ONE * fourth_root / 4))
    fraction = m.times(m.shift_away(above, 6), m.reciprocal_of_one_plus(below))
    return 2 * (m.times(power, round(ONE * 0.6931471805599453)) + fraction)


def _reciprocal(m: Integers, total: Any) -> Any:
    """The mantissa of 1/total."""
    return m.reciprocal_of_one_plus(2 * ((total << (31 - m.bit_length(total))) - ONE // 2))


def _probability(m: Integers, term: Any, reciprocal: Any, total: Any, bits: Any) -> Any:
    """A softmax term over the total of the terms, with `bits` fraction bits."""
    shift = m.bit_length(total) + 11 - bits
    return m.where(shift > 31, 0, m.shift_away(m.times(term, reciprocal), m.min(shift, 31)))


def _leading_bits(m: Integers, total: Any) -> Any:
    """The 16 bits after the leading one, rounded, as an int16."""
    return (((total << (31 - m.bit_length(total)) >> 13) + 1) >> 1) - 3 * 2**15


FORMULAS: dict[str, Callable[..., Any]] = {
    "saturate": lambda m, x: x,
    "halve": lambda m, x: (x + 1 + (x >> 31)) >> 1,
    "sum": lambda m, a, b: m.min(m.max(a, -(2**30)), 2**30) + b,
    "difference": lambda m, a, b: a - b,
    "scale": lambda m, x, *multiplier: m.scale(x, *multiplier),
    "add": _aligned(lambda a, b: a + b),
    "subtract": _aligned(lambda a, b: a - b),
    "squared_difference": _aligned(lambda a, b: (a - b) * (a - b)),
    "multiply": lambda m, a, b, *multiplier: m.scale(a * b, *multiplier),
    "shifted_product": lambda m, a, b, bits: m.shift_away(a * b, bits),
    "prelu": _prelu,
    "inverse_root": inverse_root,
    "normalize": _normalize,
    # The parts of softmax and its logarithm.
    "reciprocal": _reciprocal,
    "probability": _probability,
    "log_of_sum": _log_of_sum,
    "log_probability": lambda m, exponent, log: m.shift_away(exponent - log, 22),
    "leading_bits": _leading_bits,
    "share": lambda m, term, total, inverse: m.shift_away(term * inverse, m.bit_length(total) - 1),
}
