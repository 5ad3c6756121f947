"""Fixed-point functions of int32 vectors: the kernel side of `quant.fixed_point`."""

from zeropoint.lang import Builder, Value, i32, i64, u32
from zeropoint.quant.fixed_point import ONE, RECIPROCAL_START


def high_product(k: Builder, a: Value, b: Value | int) -> Value:
    b = k.value(b, i32, a.lanes)
    if a.lanes % 2:
        return ((a.cast(i64) * b.cast(i64) + 2**30) >> 31).cast(i32)
    x, y = a.view(i64), b.view(i64)
    low = (((x << 32) >> 32) * ((y << 32) >> 32) + 2**30) >> 31
    high = ((x >> 32) * (y >> 32) + 2**30) << 1
    both = k.concat([low.view(i32), high.view(i32)])
    return both.shuffle(i + a.lanes * (i % 2) for i in range(a.lanes))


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
