"""Fixed-point functions of 32-bit numbers, held in int64 arrays, as LiteRT defines them."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .spec import Array

ONE = 2**31
#: 48/17 and -32/17 with 29 fraction bits: the line that starts Newton's reciprocal best.
RECIPROCAL_START = 1515870810, -1010580540


def high_product(a: ArrayLike, b: ArrayLike) -> Array:
    """a · b / 2³¹, ties upward."""
    return np.asarray((np.asarray(a, np.int64) * np.asarray(b, np.int64) + ONE // 2) >> 31)


def shift_away(a: Array, bits: ArrayLike) -> Array:
    """a / 2^bits, ties away from zero."""
    return np.asarray(np.sign(a) * ((np.abs(a) + (np.left_shift(1, bits) >> 1)) >> bits))


def exp_of_negative(a: Array, fraction_bits: int) -> Array:
    """eᵃ with 31 fraction bits, for a ≤ 0."""
    # A Taylor series around -1/8 covers the last quarter, and a factor each higher bit.
    quarter = 1 << (fraction_bits - 2)
    rest = a % quarter - quarter
    t = (rest << (31 - fraction_bits)) + ONE // 8
    t2 = high_product(t, t)
    higher = high_product(shift_away(high_product(t2, t2), 2) + high_product(t2, t), round(ONE / 3))
    centre = round(ONE * math.exp(-1 / 8))
    y = centre + high_product(centre, t + shift_away(higher + t2, 1))
    for bit in range(fraction_bits - 2, 31):
        factor = round(ONE * math.exp(-(2.0 ** (bit - fraction_bits))))
        y = np.where((rest - a) >> bit & 1, high_product(y, factor), y)
    return np.where(a == 0, ONE - 1, y)


def reciprocal_of_one_plus(a: Array) -> Array:
    """1 / (1 + a) for 0 ≤ a < 1, both with 31 fraction bits, by three of Newton's steps."""
    half = (a + ONE) >> 1
    x = RECIPROCAL_START[0] + high_product(half, RECIPROCAL_START[1])
    for _ in range(3):
        x = x + 4 * high_product(x, ONE // 4 - high_product(half, x))
    return np.asarray(np.minimum(2 * x, ONE - 1))
