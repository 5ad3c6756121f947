"""Add two tensors of bytes with one dot product of 16-bit pairs, in half the instructions.

The reference is even(v₁·r₁ + v₂·r₂) in float32. Here it is (q₁·R₁ + q₂·R₂ + bias) >> n, with R
near r·2ⁿ. A 16-bit multiplier is too coarse, so each R is a product: a factor that still keeps
the code within 16 bits, times a multiplier. The two rules can differ only on the few pairs of
codes that land next to a tie. A search looks for numbers that agree on those, and the kernel
looks out for the odd pair that is left. Where the search fails, the float rule stays.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from zeropoint.lang import Arguments, Builder, Value, i8, i16, i32, u8, u16, u32
from zeropoint.ops.elementwise import Binary
from zeropoint.quant import Array, DType, Spec, code_range

from .stage import Abilities, Stage

_MAX_FACTOR, _MAX_MULTIPLIER = 127, 32767
#: Pairs whose sum is closer than this to a tie are checked one by one.
_NEAR = 2.0**-10
#: The closest approximations of each ratio that the search tries.
_TRIES = 3
#: Each exception costs three instructions. Code for any scales always pays for the smaller number.
_MAX_EXCEPTIONS, USUAL_EXCEPTIONS = 5, 2
#: Another rounding of the sum of two centred codes, which only differs next to a tie.
Rule: TypeAlias = Callable[[Array, Array], Array]


class Fit(NamedTuple):
    """For unsigned codes. The shifted sum counts steps from the result's zero point."""

    factors: tuple[int, int] = (0, 0)
    multipliers: tuple[int, int] = (0, 0)
    bias: int = 0
    shift: int = 0
    #: (q₁, q₂, steps) for each pair on which the sum is wrong.
    exceptions: tuple[tuple[int, int, int], ...] = ()


def _approximations(target: float) -> tuple[Array, Array]:
    """The factors and multipliers whose products are closest to the target, and distinct."""
    factors = np.arange(1, _MAX_FACTOR + 1)
    multipliers = np.clip(np.rint(target / factors), -_MAX_MULTIPLIER, _MAX_MULTIPLIER).astype(int)
    products, distinct = np.unique(factors * multipliers, return_index=True)
    best = distinct[np.argsort(np.abs(products - target), kind="stable")[:_TRIES]]
    return factors[best], multipliers[best]


def _near_ties(terms: list[Array], steps: range) -> tuple[Array, Array, Array]:
    """The pairs of codes that land next to a tie within `steps`, and the reference's results."""
    reach = int(_NEAR * 2**16) + 2
    left, right = ((term % 1 * 2**16).astype(int).astype(np.uint16) for term in terms)
    near = np.add.outer(left + np.uint16(2**15 + reach), right) <= 2 * reach
    q1, q2 = np.divmod(np.flatnonzero(near), 256)
    sums = terms[0][q1] + terms[1][q2]
    inside = (sums > steps[0]) & (sums < steps[-1])
    return q1[inside], q2[inside], np.rint(sums[inside]).astype(int)


@functools.lru_cache(maxsize=256)
def _fit(
    ratios: tuple[float, float], zero_points: tuple[int, int], steps: range, rule: Rule | None
) -> Fit | None:
    if not 2**-6 < max(map(abs, ratios)) < 8:
        return None
    centred = [np.arange(256, dtype=np.float32) - zero_point for zero_point in zero_points]
    terms = [v * np.float32(ratio) for v, ratio in zip(centred, ratios, strict=True)]
    q1, q2, wanted = _near_ties(terms, steps)
    if len(wanted) > 2000:
        return None  # Round ratios give ties all over, which no one constant decides.
    if rule is not None:
        wanted = rule(q1 - zero_points[0], q2 - zero_points[1])

    # No sum may leave int32, and no product the reach of a factor times a multiplier.
    largest = sum(float(np.abs(term).max()) for term in terms)
    finest = math.floor(31 - math.log2(max(largest + 257, 520 * max(map(abs, ratios)))))
    fits = []
    for shift in (finest, finest - 1):
        one = 1 << shift
        (f1, m1), (f2, m2) = (_approximations(ratio * one) for ratio in ratios)
        r1, r2 = (f1 * m1)[:, None, None], (f2 * m2)[None, :, None]
        # A pair is right if the rounding constant lies in [least, least + one).
        least = wanted * one - r1 * (q1 - zero_points[0]) - r2 * (q2 - zero_points[1])
        # Any constant this close to one half is right for all other pairs.
        drift = 255 * (np.abs(r1 - ratios[0] * one) + np.abs(r2 - ratios[1] * one))
        room = np.floor(one * (_NEAR - largest * 2.0**-23) - drift).astype(int) - 2
        highest_bounds = np.sort(least)[..., -1 - _MAX_EXCEPTIONS :]
        constants = np.concatenate([highest_bounds, np.full_like(room, one // 2)], axis=-1)
        constants = np.clip(constants, one // 2 - room, one // 2 + room)
        wrong = (constants[..., None] - least[:, :, None]) >> shift != 0
        counts = np.where(room < 0, np.inf, wrong.sum(axis=-1))
        i, j, n = np.unravel_index(counts.argmin(), counts.shape)
        if counts[i, j, n] <= _MAX_EXCEPTIONS:
            bias = constants[i, j, n] - r1.flat[i] * zero_points[0] - r2.flat[j] * zero_points[1]
            exceptions = np.column_stack([q1, q2, wanted])[wrong[i, j, n]].tolist()
            numbers = (int(f1[i]), int(f2[j])), (int(m1[i]), int(m2[j])), int(bias)
            fits.append(Fit(*numbers, shift, tuple(map(tuple, exceptions))))
    return min(fits, key=lambda fit: len(fit.exceptions), default=None)


def find_fit(op: Binary, a: Spec, b: Spec, out: Spec, rule: Rule | None = None) -> Fit | None:
    """Numbers that give exactly the bytes of this add or subtract, if the search finds any."""
    lowest, highest = code_range(out.dtype)
    return _fit(
        op.signed_ratios(out, a, b),
        (a.zero_point - code_range(a.dtype)[0], b.zero_point - code_range(b.dtype)[0]),
        range(lowest - out.zero_point, highest - out.zero_point + 1),
        rule,
    )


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
    shift: Value
    #: Codes of the two operands and of their result.
    exceptions: tuple[tuple[Value, ...], ...]
    vector_bytes: int
    dtype: DType

    cost = 18

    @classmethod
    def of(cls, fit: Fit, a: Spec, b: Spec, out: Spec, arguments: Arguments) -> "PairSumStage":
        # The fit is for unsigned codes, and the kernel reads both operands in the type of `a`.
        weights = sum(f * m for f, m in zip(fit.factors, fit.multipliers, strict=True))
        bias = fit.bias - code_range(a.dtype)[0] * weights + (out.zero_point << fit.shift)
        factors, multipliers, offset = (
            arguments.scalar(n % 2**32, u32) for n in (*map(_pair, fit[:2]), bias)
        )
        shift, vector_bytes = arguments.scalar(fit.shift, i32), Abilities.of(arguments).vector_bytes
        # Unspecialised code always checks the most exceptions; 0 + 0 = 0 fills the spare ones.
        origins = code_range(a.dtype)[0], code_range(b.dtype)[0], out.zero_point
        zeros = a.zero_point - origins[0], b.zero_point - origins[1], 0
        spare = 0 if arguments.specialised else USUAL_EXCEPTIONS - len(fit.exceptions)
        exceptions = tuple(
            tuple(
                arguments.scalar(number + origin, spec.dtype)
                for number, origin, spec in zip(exception, origins, (a, b, out), strict=True)
            )
            for exception in (*fit.exceptions, *[zeros] * spare)
        )
        return cls(factors, multipliers, offset, shift, exceptions, vector_bytes, out.dtype)

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        a, b = inputs
        result = self._sum(k, a, b)
        for left, right, code in self.exceptions:
            result = k.select(a.eq(left) & b.eq(right), code, result)
        return result

    def _sum(self, k: Builder, a: Value, b: Value) -> Value:
        b = b if b.dtype == a.dtype else (b.view(u8) ^ 128).view(a.dtype)
        if self.vector_bytes >= 32 and a.lanes % self.vector_bytes == 0:
            registers = zip(a.split(self.vector_bytes), b.split(self.vector_bytes), strict=True)
            return k.concat([self._by_dot_products(k, *pair) for pair in registers])
        sums = self.bias.view(i32)
        for i, codes in enumerate((a, b)):
            # Widening both sides here lets each product be one instruction that widens.
            factor = _half(self.factors, i).cast(codes.dtype).repeat(a.lanes)
            multiplier = _half(self.multipliers, i).repeat(a.lanes)
            sums += (codes.cast(i16) * factor.cast(i16)).cast(i32) * multiplier.cast(i32)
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
