"""From exact integer sums to results: the kernel side of `quant.Rescaling`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from zeropoint.lang import Arguments, Builder, Value, f32, i32
from zeropoint.quant import Array, DType, Rescaling, Spec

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
        return k.narrow(k.round(steps), self.dtype, self.zero_point)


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
