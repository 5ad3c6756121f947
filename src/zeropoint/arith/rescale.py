"""From exact integer sums to results: the kernel side of `quant.Rescaling`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from zeropoint.lang import Arguments, Builder, Value, f32, f64, i32, i64, u32, u64
from zeropoint.quant import Array, DType, Rescaling, Spec
from zeropoint.quant.rescaling import SHORT_LIMIT, shorten, split

from .fixed_point import has_room, round_twice, shift_away, shift_left, shifts_of

#: Steps beyond this saturate every code type, and stay exact through `Builder.round`.
_LIMIT = 2.0**22


@dataclass(frozen=True)
class Encoder:
    """Turns float32 steps from the zero point into codes. A float result stays as it is."""

    dtype: DType
    zero_point: Value | int
    #: Whether the steps are known to stay below 2³¹, so that the packs alone can saturate.
    bounded: bool

    @classmethod
    def of(cls, out: Spec, arguments: Arguments, bound: float = np.inf) -> "Encoder":
        """`bound` limits the magnitude of the steps, where that is known."""
        zero_point = arguments.offset(out.zero_point, i32) if out.quant is not None else 0
        return cls(out.dtype, zero_point, bool(arguments.specialised and bound < 2**30))

    def __call__(self, k: Builder, steps: Value) -> Value:
        """The steps must not be NaN."""
        if self.dtype.kind == "f":
            return steps.cast(self.dtype)
        if not self.bounded:
            steps = k.clamp(steps, -_LIMIT, _LIMIT)
        return self.whole(k, k.round(steps))

    def whole(self, k: Builder, steps: Value) -> Value:
        """The codes for int32 steps."""
        if self.dtype == i32 and isinstance(self.zero_point, int):
            return steps + self.zero_point
        return k.narrow(steps, self.dtype, self.zero_point)


class Rescaler(ABC):
    """The code of one rule. Its numbers are apart, in `Factors`, for a kernel to lay out."""

    @abstractmethod
    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        """The results for int32 or int64 sums, given each factor at the sums' lanes."""


@dataclass(frozen=True)
class Factors:
    """A rescaling, prepared for a kernel."""

    rescaler: Rescaler
    #: Arrays of 4-byte numbers in the multiplier's shape.
    arrays: tuple[Array, ...]
    #: What the kernel must add to every sum first, best as part of a bias.
    offset: int = 0


@dataclass(frozen=True)
class Unscaled(Rescaler):
    dtype: DType

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        return sums.cast(self.dtype)


@dataclass(frozen=True)
class ByFloat(Rescaler):
    encode: Encoder

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        return self.encode(k, sums.cast(f32) * factors[0])


#: The bits of the float32 2²³, whose mantissa counts in ones.
_TWO_23 = 0x4B000000


@dataclass(frozen=True)
class ByFloatRectified(Rescaler):
    """`ByFloat` less the conversion, for results that are clamped at real zero.

    A sum a with `_TWO_23` added reads as the float 2²³ + a, for 0 ≤ a < 2²³. Since 2²³·M is
    exact, one fused (2²³ + a)·M − 2²³·M rounds a·M once, as the rule demands. A negative sum
    gives some negative number and a larger one some larger number; both are clamped alike.
    """

    encode: Encoder

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        return self.encode(k, k.math("fma", sums.view(f32), *factors))


@dataclass(frozen=True)
class ByDouble(Rescaler):
    """Rule "float64". The factors are the halves of the multiplier's bits."""

    encode: Encoder

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        low, high = (half.cast(u64) for half in factors)
        product = k.clamp(sums.cast(f64) * (high << 32 | low).view(f64), -_LIMIT, _LIMIT)
        # Doubling is exact, and truncating then leaves whole halves to round.
        halves = (product + product).cast(i32)
        return self.encode.whole(k, (halves + 1 + (halves >> 31)) >> 1)


@dataclass(frozen=True)
class RoundingTwice(Rescaler):
    """Rule "double". The factors are the mantissa, the right shift and its half step.

    A left shift follows as a fourth, unless none is needed.
    """

    encode: Encoder
    #: Whether all results below zero end up alike, so that their ties do not matter.
    rectified: bool

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        mantissa, right, half, *left = factors
        if sums.dtype != i32:
            sums = k.clamp(sums, 1 - 2**31, 2**31 - 1).cast(i32)
        high = k.high_product(shift_left(k, sums, left[0]) if left else sums, mantissa)
        steps = (high + half) >> right if self.rectified else shift_away(k, high, right, half)
        return self.encode.whole(k, steps)


@dataclass(frozen=True)
class RoundingTwiceInOne(Rescaler):
    """Rule "double" for sums with bits to spare. The factors are those of `round_twice`."""

    encode: Encoder

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        return self.encode.whole(k, round_twice(k, sums.cast(i32), *factors))


@dataclass(frozen=True)
class ByShort(Rescaler):
    """Rule "short". The factors are the mantissa, and the shift less one."""

    encode: Encoder

    def __call__(self, k: Builder, sums: Value, factors: list[Value]) -> Value:
        mantissa, shift = (factor.cast(i64) for factor in factors)
        wide = k.clamp(sums, -SHORT_LIMIT, SHORT_LIMIT) if sums.dtype == i64 else sums.cast(i64)
        halves = k.clamp(wide * mantissa >> shift, -int(_LIMIT), int(_LIMIT)).cast(i32)
        return self.encode.whole(k, (halves + 1) >> 1)


def _prepare_exact(
    rescaling: Rescaling, arguments: Arguments, bound: Array | float, rectified: bool
) -> Factors:
    """The rules that copy LiteRT."""
    encode, multiplier = Encoder.of(rescaling.out, arguments), rescaling.multiplier
    if rescaling.rule == "float64":
        bits = multiplier.astype(f64).view(u64)
        return Factors(ByDouble(encode), (bits.astype(u32), np.asarray(bits >> 32, u32)))
    if rescaling.rule == "short":
        mantissa, shift = shorten(multiplier)
        return Factors(ByShort(encode), (np.asarray(mantissa, i32), np.asarray(shift - 1, i32)))
    mantissa, exponent = split(multiplier)
    left, right = np.maximum(exponent, 0), np.maximum(-exponent, 0)
    # Arm rounds the product in one instruction, which leaves less to gain.
    native = rectified and not left.any() and getattr(arguments.target, "arch", "") == "aarch64"
    if arguments.specialised and has_room(bound, exponent) and not native:
        numbers = (mantissa, *shifts_of(exponent))[: 4 if rectified else 5]
        return Factors(RoundingTwiceInOne(encode), tuple(np.asarray(a, i32) for a in numbers))
    arrays = [mantissa, right, (1 << right) >> 1]
    if left.any() or not arguments.specialised:
        arrays.append(left)
    rectified = rectified and arguments.specialised and bool(np.all(bound * 2.0**left < 2**30))
    return Factors(RoundingTwice(encode, rectified), tuple(np.asarray(a, i32) for a in arrays))


def prepare(
    rescaling: Rescaling,
    arguments: Arguments,
    bound: Array | float = np.inf,
    *,
    rectified: bool = False,
) -> Factors:
    """Choose the cheapest exact code for a rescaling.

    `bound` limits the sums' magnitude. `rectified` says that the sums are int32, that all
    results below real zero end up alike, and that the kernel honours `Factors.offset` on a
    target with a fused multiply-add.
    """
    out, multiplier = rescaling.out, rescaling.multiplier
    if out.quant is None and out.dtype.kind != "f":
        return Factors(Unscaled(out.dtype), ())
    if rescaling.rule != "float32":
        return _prepare_exact(rescaling, arguments, bound, rectified)
    wide = multiplier.astype(np.float64)
    if rectified and arguments.specialised and np.all((bound < 2**27) & (wide < 64)):
        largest = (np.asarray(bound).astype(np.int32) + _TWO_23).view(np.float32) * wide
        saturated = wide * 2**23 >= 2 ** (8 * out.dtype.itemsize)
        if np.all((bound < 2**23) | saturated):
            rescaler = ByFloatRectified(Encoder.of(out, arguments, largest.max()))
            return Factors(rescaler, (multiplier, multiplier * np.float32(-(2**23))), _TWO_23)
    with np.errstate(invalid="ignore"):
        encode = Encoder.of(out, arguments, np.max(bound * wide))
    return Factors(ByFloat(encode), (multiplier,))
