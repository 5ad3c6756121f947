"""Add two tensors of bytes with one dot product of 16-bit pairs, in half the instructions.

The reference is even(v₁·r₁ + v₂·r₂) in float32. Here it is (q₁·R₁ + q₂·R₂ + bias) >> n, with R
near r·2ⁿ. A 16-bit multiplier is too coarse, so each R is a product: a factor that still keeps
the code within 16 bits, times a multiplier. The two rules can differ only on the few pairs of
codes that land next to a tie, and a search looks for numbers that agree on all of those. It
succeeds for most scales; the others keep the float rule.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.lang import Arguments, Builder, Value, i8, i16, i32, u8, u16, u32
from zeropoint.ops.elementwise import Binary
from zeropoint.quant import Array, DType, Spec, code_range

from .stage import Abilities, Stage

_MAX_FACTOR, _MAX_MULTIPLIER = 127, 32767
#: Pairs whose sum is closer than this to a tie are checked one by one.
_NEAR = 2.0**-9
#: The closest approximations of each ratio that the search tries.
_TRIES = 10


class _Fit(NamedTuple):
    factors: tuple[int, int]
    multipliers: tuple[int, int]
    bias: int
    shift: int


def _approximations(target: float) -> tuple[Array, Array]:
    """The factors and multipliers whose products are closest to the target, and distinct."""
    factors = np.arange(1, _MAX_FACTOR + 1)
    multipliers = np.clip(np.rint(target / factors), -_MAX_MULTIPLIER, _MAX_MULTIPLIER).astype(int)
    products, distinct = np.unique(factors * multipliers, return_index=True)
    best = distinct[np.argsort(np.abs(products - target), kind="stable")[:_TRIES]]
    return factors[best], multipliers[best]


@functools.lru_cache(maxsize=256)
def _fit(ratios: tuple[float, float], zero_points: tuple[int, int], steps: range) -> _Fit | None:
    """For unsigned codes. The shifted sum counts the reference's steps, within `steps`."""
    if not 2**-6 < max(map(abs, ratios)) < 16:
        return None
    v1, v2 = (np.arange(256, dtype=np.float32) - zero_point for zero_point in zero_points)
    sums = ((v1 * np.float32(ratios[0]))[:, None] + v2 * np.float32(ratios[1])).ravel()
    rounded = np.rint(sums)
    near = np.flatnonzero(np.abs(sums - rounded) > 0.5 - _NEAR)
    near = near[(sums[near] > steps.start) & (sums[near] < steps[-1])]
    q1, q2 = np.divmod(near, 256)
    v1, v2, wanted = q1 - zero_points[0], q2 - zero_points[1], rounded[near].astype(int)

    # No sum may leave int32, and no product the reach of a factor times a multiplier.
    largest = max(float(np.abs(sums[[0, 255, -256, -1]]).max()) + 257, 512 * max(map(abs, ratios)))
    finest = math.floor(31 - math.log2(largest))
    for shift in (finest, finest - 1):
        one = 1 << shift
        (f1, m1), (f2, m2) = (_approximations(ratio * one) for ratio in ratios)
        r1, r2 = (f1 * m1)[:, None], (f2 * m2)[None, :]
        # What the near pairs ask of the rounding constant, and what keeps all others right.
        rest = wanted * one - r1[..., None] * v1 - r2[..., None] * v2
        drift = 255 * (np.abs(r1 - ratios[0] * one) + np.abs(r2 - ratios[1] * one))
        room = np.floor(one * (_NEAR - largest * 2.0**-22) - drift).astype(int) - 2
        least = np.maximum(rest.max(-1, initial=0), one // 2 - room)
        most = np.minimum(rest.min(-1, initial=one) + one - 1, one // 2 + room)
        for i, j in np.argwhere(least <= most)[:1].tolist():
            bias = least[i, j] - r1[i, 0] * zero_points[0] - r2[0, j] * zero_points[1]
            return _Fit((int(f1[i]), int(f2[j])), (int(m1[i]), int(m2[j])), int(bias), shift)
    return None


def _pair(numbers: tuple[int, int]) -> int:
    """Two int16 as one word."""
    return numbers[0] % 2**16 + (numbers[1] << 16)


def _half(word: Value, i: int) -> Value:
    return (word >> 16 * i).cast(i16)


@dataclass(frozen=True)
class PairSumStage(Stage):
    #: Two int16 each, one per operand.
    factors: Value
    multipliers: Value
    bias: Value
    shift: int
    vector_bytes: int
    dtype: DType

    cost = 18

    @classmethod
    def fit(cls, op: Binary, a: Spec, b: Spec, out: Spec, arguments: Arguments) -> "Stage | None":
        """The stage that gives exactly the bytes of this add or subtract, if one is found."""
        lowest, highest = code_range(out.dtype)
        sign = 1 if op.function == "add" else -1
        fit = _fit(
            (float(op.ratio(out, a)), sign * float(op.ratio(out, b))),
            (a.zero_point - code_range(a.dtype)[0], b.zero_point - code_range(b.dtype)[0]),
            range(lowest - out.zero_point, highest - out.zero_point + 1),
        )
        if fit is None:
            return None
        # The fit is for unsigned codes, and the kernel reads both operands in the type of `a`.
        weights = sum(f * m for f, m in zip(fit.factors, fit.multipliers, strict=True))
        bias = fit.bias - code_range(a.dtype)[0] * weights + (out.zero_point << fit.shift)
        words = (arguments.scalar(n % 2**32, u32) for n in (*map(_pair, fit[:2]), bias))
        return cls(*words, fit.shift, Abilities.of(arguments).vector_bytes, out.dtype)

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        a, b = inputs
        b = b if b.dtype == a.dtype else (b.view(u8) ^ 128).view(a.dtype)
        if self.vector_bytes >= 32 and a.lanes % self.vector_bytes == 0:
            registers = zip(a.split(self.vector_bytes), b.split(self.vector_bytes), strict=True)
            return k.concat([self._by_dot_products(k, *pair) for pair in registers])
        sums = self.bias.view(i32)
        for i, codes in enumerate((a, b)):
            factor, multiplier = (_half(word, i) for word in (self.factors, self.multipliers))
            sums += (codes.cast(i16) * factor).cast(i32) * multiplier.cast(i32).repeat(a.lanes)
        return k.narrow(sums >> self.shift, self.dtype)

    def _by_dot_products(self, k: Builder, a: Value, b: Value) -> Value:
        """One register. No shuffle here crosses a boundary of 16 bytes, as the cheapest cannot."""
        lanes = a.lanes
        # Words hold (a₀, a₁, b₀, b₁). Factors beside zeros pick and widen (a₀, b₀) or (a₁, b₁).
        zipped = np.arange(lanes).reshape(2, -1, 2, 4).transpose(2, 1, 3, 0)
        both = k.concat([a.view(u16), b.view(u16)])
        bias, multipliers, factors = (
            word.repeat(lanes // 4) for word in (self.bias, self.multipliers, self.factors)
        )
        sums = []
        for half in zipped:
            codes = both.shuffle(half.ravel()).view(a.dtype)
            for picking in (factors, factors << 8):
                operands = (codes, picking.view(i8)) if a.dtype == u8 else (picking.view(u8), codes)
                raised = k.dot(k.value(0, i16, lanes // 2), *operands)
                sums.append(k.dot(bias.view(i32), raised, multipliers.view(i16)))
        results = k.narrow(k.concat(sums) >> self.shift, self.dtype)
        return results.shuffle(np.arange(lanes).reshape(2, 2, -1, 4).transpose(2, 0, 3, 1).ravel())
