"""Fixed-point functions of int32 vectors: the kernel side of `quant.fixed_point`."""

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.lang import Builder, Value, i32, i64, u32
from zeropoint.quant import Array
from zeropoint.quant.fixed_point import ONE, RECIPROCAL_START


def high_product(k: Builder, a: Value, b: Value | int) -> Value:
    return k.high_product(a, k.value(b, i32, a.lanes))


def has_room(bound: ArrayLike, exponent: ArrayLike) -> bool:
    """Whether `round_twice` takes operands up to `bound`, with a multiplier of this exponent."""
    fits = np.multiply(bound, 2.0 ** np.maximum(exponent, 0)) < 2**29
    return bool(np.all(fits & np.greater(exponent, -31)))


def shifts_of(exponent: ArrayLike) -> tuple[Array, Array, Array, Array]:
    """What `round_twice` takes after the mantissa: left, right, and the two `ties`."""
    left, right = np.maximum(exponent, 0), np.maximum(np.negative(exponent), 0)
    half = (right > 0) << right
    return left + 2, right + 1, half + 1, np.maximum(half - 1, 1)


def round_twice(
    k: Builder, a: Value, mantissa: Value, left: Value, right: Value, *ties: Value
) -> Value:
    """`quant.rescaling.round_twice` with one shift for both roundings.

    The upper word of 4a · m is the product with one fraction bit. Adding 1 rounds that bit away,
    and adding 2ⁿ rounds the shift by n that follows; 2 less sends a negative tie downward.
    `ties` are these sums for either sign, or the first alone if negative results do not matter.
    """
    wide = k.value(mantissa, i32, a.lanes).cast(i64)
    upper = ((a << left).cast(i64) * wide >> 32).cast(i32)
    return (upper + (k.select(a < 0, ties[1], ties[0]) if ties[1:] else ties[0])) >> right


def shift_away(k: Builder, a: Value, bits: Value | int, half: Value | None = None) -> Value:
    """a / 2^bits, ties away from zero, for 0 ≤ bits ≤ 31. `half` is 2^bits / 2, if at hand."""
    count = k.value(bits, i32).view(u32)
    step = (1 << count) >> 1 if half is None else half.view(u32)
    # The magnitude has a bit to spare when it is unsigned.
    magnitude = ((k.max(a, -a).view(u32) + step) >> count).view(i32)
    return k.select(a < 0, -magnitude, magnitude)


def shift_left(k: Builder, a: Value, bits: Value | int) -> Value:
    """a · 2^bits for 0 ≤ bits ≤ 31, with `a` first limited so that the result fits."""
    limit = (ONE - 1) >> k.value(bits, i32)
    return k.clamp(a, -limit, limit) << bits


def reciprocal_of_one_plus(k: Builder, a: Value) -> Value:
    """1 / (1 + a) for 0 ≤ a < 1, both with 31 fraction bits."""
    half = (a >> 1) + ONE // 2
    x = RECIPROCAL_START[0] + high_product(k, half, RECIPROCAL_START[1])
    for _ in range(3):
        x = x + 4 * high_product(k, x, ONE // 4 - high_product(k, half, x))
    return k.select(x < ONE // 2, x + x, ONE - 1)
