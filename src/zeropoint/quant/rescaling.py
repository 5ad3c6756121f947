"""The rules that turn an exact integer sum into a result."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .fixed_point import ONE, high_product, shift_away
from .rounding import saturate
from .spec import Array, Spec

Rule = Literal["float32", "float64", "double", "short"]


def round_away(values: Array) -> Array:
    """The nearest whole numbers, ties away from zero, in the floats' own type."""
    whole = np.trunc(values)
    return np.asarray(whole + np.copysign(np.abs(values - whole) >= 0.5, values))


def split(multiplier: ArrayLike) -> tuple[Array, Array]:
    """LiteRT's fixed-point form (m, e) of a multiplier m · 2^(e − 31), with 2³⁰ ≤ |m| < 2³¹.

    One that would shift every bit out is zero, and an enormous one stops at 2³⁰.
    """
    fraction, exponent = np.frexp(np.clip(np.asarray(multiplier, np.float64), -(2**29), 2**29))
    mantissa = round_away(fraction * ONE).astype(np.int64)
    carry = mantissa == ONE
    mantissa, exponent = mantissa >> carry, exponent.astype(np.int64) + carry
    kept = exponent >= -31
    return np.asarray(mantissa * kept), np.asarray(exponent * kept)


def round_twice(sums: Array, mantissa: ArrayLike, exponent: ArrayLike) -> Array:
    """Scale by a `split` multiplier: to 31 bits with ties upward, then with ties away from zero.

    The product's operand saturates at the ends of int32.
    """
    left, right = np.maximum(exponent, 0), np.maximum(np.negative(exponent), 0)
    limit = (ONE - 1) >> left
    return shift_away(high_product(np.clip(sums, -limit, limit) << left, mantissa), right)


#: Rule "short" limits the sums, so that int64 holds their products with 15 bits.
SHORT_LIMIT = 2**47


def shorten(multiplier: ArrayLike) -> tuple[Array, Array]:
    """A multiplier as a mantissa of 15 bits, and the positive shift that follows its product."""
    mantissa, exponent = split(multiplier)
    return np.minimum((mantissa + 2**15) >> 16, 2**15 - 1), np.maximum(15 - exponent, 1)


@dataclass(frozen=True, eq=False)
class Rescaling:
    """Multiply integer sums by `multiplier`, round by `rule` and encode as `out`.

    `multiplier` is one number or one per element of the last axis. A float `out` takes the
    float32 product as it is, and a plain integer `out` the sum itself. For codes the rules are

    - `"float32"`: even(float32(sum) · multiplier), the product rounded to float32;
    - `"float64"`: away(sum · multiplier), in float64;
    - `"double"`: the double rounding of `round_twice`;
    - `"short"`: the product with the `shorten`ed multiplier, shifted with ties upward.

    The last three copy LiteRT, and their multiplier is float64.
    """

    multiplier: Array
    out: Spec
    rule: Rule = "float32"

    @classmethod
    def of_product(cls, a: Spec, b: Spec, out: Spec, rule: Rule = "float32") -> "Rescaling":
        """For sums of products of the centred codes of `a` and `b`."""
        if rule != "float32" and out.quant is not None:
            return cls(np.asarray(np.float64(a.scale) * b.scale / out.scale), out, rule)
        with np.errstate(over="ignore", under="ignore"):
            multiplier = np.float32(a.scale) * np.float32(b.scale) / np.float32(out.scale)
        # An infinite multiplier would turn a zero sum into NaN.
        return cls(np.asarray(np.minimum(multiplier, np.finfo(np.float32).max)), out)

    def __call__(self, sums: Array) -> Array:
        if self.out.quant is None and self.out.dtype.kind != "f":
            return sums.astype(self.out.dtype)
        if self.rule == "float64":
            return saturate(round_away(sums * self.multiplier), self.out)
        if self.rule == "double":
            return saturate(round_twice(sums, *split(self.multiplier)), self.out)
        if self.rule == "short":
            mantissa, shift = shorten(self.multiplier)
            product = np.clip(sums, -SHORT_LIMIT, SHORT_LIMIT) * mantissa
            return saturate(((product >> (shift - 1)) + 1) >> 1, self.out)
        with np.errstate(over="ignore", under="ignore"):
            scaled = np.asarray(sums.astype(np.float32) * self.multiplier)
            if self.out.quant is None:
                return scaled.astype(self.out.dtype)
        return saturate(np.rint(scaled), self.out)
