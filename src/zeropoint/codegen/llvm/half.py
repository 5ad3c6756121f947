"""float16 conversions in integer arithmetic, for CPUs that lack the instructions.

LLVM would call into a C compiler's support library, which a user's machine need not have.
"""

from zeropoint.lang import Builder, Value, f16, f32, f64, i16, i32, u16

#: The exponent biases of float32 and float16 differ by this much, and the mantissas by 13 bits.
_REBIAS = 112 << 23
_HALF_INFINITY, _HALF_NAN, _INFINITY = 0x7C00, 0x7E00, 0x7F800000
_SMALLEST_NORMAL = 0x400


def from_half(k: Builder, value: Value) -> Value:
    bits = value.view(u16).cast(i32)
    size = bits & 0x7FFF
    normal = k.select(size >= _HALF_INFINITY, size << 13 | _INFINITY, (size << 13) + _REBIAS)
    subnormal = (size.cast(f32) * 2.0**-24).view(i32)
    return (k.select(size < _SMALLEST_NORMAL, subnormal, normal) | (bits ^ size) << 16).view(f32)


def to_half(k: Builder, value: Value) -> Value:
    """From float32, ties to even."""
    bits = value.view(i32)
    size = bits & 0x7FFFFFFF
    normal = k.min((size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13, _HALF_INFINITY)
    # From 0.5 up, float32 counts in steps of 2⁻²⁴, as subnormal float16 does from 0.
    subnormal = (size.view(f32) + 0.5).view(i32) - k.constant(0.5, f32).view(i32)
    number = k.select(size < _REBIAS + (_SMALLEST_NORMAL << 13), subnormal, normal)
    result = k.select(size > _INFINITY, _HALF_NAN, number) | bits >> 16 & 0x8000
    return result.cast(i16).view(f16)


def round_to_odd(k: Builder, value: Value) -> Value:
    """From float64 to a float32 that rounds to the same float16, as the nearest one may not."""
    nearest = value.cast(f32)
    back = nearest.cast(f64)
    toward_zero = nearest.view(i32) - (k.math("fabs", back) > k.math("fabs", value)).cast(i32)
    return (toward_zero | back.ne(value).cast(i32)).view(f32)
