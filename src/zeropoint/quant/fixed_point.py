"""Fixed-point functions, held in int64 arrays, as LiteRT defines them.

`width` counts a number's bits besides the sign: 31, or 15 inside an LSTM.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from .spec import Array

ONE = 2**31
#: 48/17 and -32/17 with 29 fraction bits: the line that starts Newton's reciprocal best.
RECIPROCAL_START = 1515870810, -1010580540


def high_product(a: ArrayLike, b: ArrayLike, width: int = 31) -> Array:
    """a · b / 2^width, ties upward."""
    product = np.asarray(a, np.int64) * np.asarray(b, np.int64)
    return np.asarray((product + (1 << (width - 1))) >> width)


def shift_away(a: Array, bits: ArrayLike) -> Array:
    """a / 2^bits, ties away from zero."""
    return np.asarray(np.sign(a) * ((np.abs(a) + (np.left_shift(1, bits) >> 1)) >> bits))


def exp_of_negative(a: Array, fraction_bits: int, width: int = 31) -> Array:
    """eᵃ with `width` fraction bits, for a ≤ 0."""
    one, times = 1 << width, partial(high_product, width=width)
    # A Taylor series around -1/8 covers the last quarter, and a factor each higher bit.
    quarter = 1 << (fraction_bits - 2)
    rest = a % quarter - quarter
    t = (rest << (width - fraction_bits)) + one // 8
    t2 = times(t, t)
    higher = times(shift_away(times(t2, t2), 2) + times(t2, t), round(one / 3))
    centre = round(one * math.exp(-1 / 8))
    y = np.minimum(centre + times(centre, t + shift_away(higher + t2, 1)), one - 1)
    for bit in range(fraction_bits - 2, width):
        factor = round(one * math.exp(-(2.0 ** (bit - fraction_bits))))
        y = np.where((rest - a) >> bit & 1, times(y, factor), y)
    return np.where(a == 0, one - 1, y)


def reciprocal_of_one_plus(a: Array, width: int = 31) -> Array:
    """1 / (1 + a) for 0 ≤ a < 1, both with `width` fraction bits, by three of Newton's steps."""
    one, times = 1 << width, partial(high_product, width=width)
    start, slope = shift_away(np.array(RECIPROCAL_START), 31 - width)
    half = (a + one) >> 1
    x = start + times(half, slope)
    for _ in range(3):
        x = x + 4 * times(x, one // 4 - times(half, x))
    return np.asarray(np.minimum(2 * x, one - 1))
