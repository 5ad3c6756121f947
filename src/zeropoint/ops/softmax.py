"""Softmax and its logarithm. For codes, no step depends on the platform or on an order."""

import math
from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Quantization, Rescaling, Shape, Spec, code_range, quantize
from zeropoint.quant import fixed_point as fixed

from .reduce import averaging, check_operand

#: The fixed-point rule drops this many bits of each term, so that int32 holds the sum.
SUM_SHIFT = 12
#: The other rule adds its terms as integers with this many fraction bits.
SUM_BITS = 36

_LN2 = 0.6931471805599453
#: The Taylor series of 2ᶠ, highest power first.
EXP2_SERIES = tuple(np.float32(math.prod([_LN2] * n) / math.factorial(n)) for n in range(6, -1, -1))
#: ln m = u · P(u²) with u = (m - 1) / (m + 1), highest power first.
LOG_SERIES = tuple(np.float32(2 / n) for n in range(13, 0, -2))
LN2 = np.float32(_LN2)
#: Powers of two up to this exponent count as zero.
LOWEST_POWER = -125.0


def _polynomial(series: tuple[np.float32, ...], x: Array) -> Array:
    total = x * series[0] + series[1]
    for coefficient in series[2:]:
        total = total * x + coefficient
    return np.asarray(total)


def exp2(t: Array) -> Array:
    """2ᵗ for float32 t ≤ 0, in float32 additions and multiplications."""
    limited = np.maximum(t, np.float32(LOWEST_POWER))
    whole = np.rint(limited)
    powers = np.ldexp(_polynomial(EXP2_SERIES, limited - whole), whole.astype(np.int32))
    return np.where(t <= LOWEST_POWER, np.float32(0), powers)


def log(x: Array) -> Array:
    """The natural logarithm of float32 x ≥ 1, in basic float32 operations."""
    half, exponent = np.frexp(x)
    u = (2 * half - 1) / (2 * half + 1)
    return np.asarray((exponent - 1).astype(np.float32) * LN2 + u * _polynomial(LOG_SERIES, u * u))


@dataclass(frozen=True)
class Softmax(Op):
    """exp(beta · x) over its sum along `axis`, or the logarithm of that.

    Bytes to bytes at scale 1/256 from the lowest code follow LiteRT's fixed-point rule. All
    other codes go through `exp2` and `log` here, with an exact sum.
    """

    axis: int = -1
    beta: float = 1.0
    log: bool = False

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        check_operand(self, x, integers=False)
        if not -len(x.shape) <= self.axis < len(x.shape):
            self.reject(f"axis={self.axis} is out of range for shape {x.shape}")
        if not 0 <= self.beta < math.inf:
            self.reject(f"beta={self.beta} must be finite and not negative")
        if x.quant is not None and x.shape[self.axis] >= 2 ** (63 - SUM_BITS):
            self.reject(f"axis={self.axis} of shape {x.shape} is too long for an exact sum")
        return x.shape

    def is_fixed_point(self, out: Spec, x: Spec) -> bool:
        return (
            not self.log
            and x.dtype.itemsize == out.dtype.itemsize == 1
            and out.quant == Quantization(1 / 256, code_range(out.dtype)[0])
            and x.shape[self.axis] < 2**SUM_SHIFT
        )

    def exponentials(self, x: Spec) -> Array:
        """The fixed-point rule's terms with 31 fraction bits, by distance below the maximum."""
        mantissa, exponent = math.frexp(min(self.beta * x.scale * 2**26, fixed.ONE - 1))
        multiplier = math.floor(mantissa * fixed.ONE + 0.5)
        if multiplier == fixed.ONE:
            multiplier, exponent = multiplier // 2, exponent + 1
        if exponent < 0:
            multiplier, exponent = multiplier >> -exponent, 0
        distance = np.arange(256)
        counts = distance <= 31 * 2**26 >> exponent
        argument = fixed.high_product(-(distance * counts) << exponent, multiplier)
        return np.asarray(fixed.exp_of_negative(argument, 26) * counts, np.int32)

    def slopes(self, x: Spec) -> tuple[np.float32, np.float32]:
        """What one step of the input adds to the natural and to the binary logarithm of a term."""
        slope = min(self.beta * x.scale, 2.0**100)
        return np.float32(slope), np.float32(slope / _LN2)

    def rescaling(self, out: Spec) -> Rescaling:
        """From the real float32 result to `out`."""
        return averaging(Spec((), np.float32), out)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        if out.size == 0:
            return np.empty(out.shape, out.dtype)
        values = x.real() if x.quant is None else x.centred()
        below = values - values.max(self.axis, keepdims=True)
        if x.quant is None:
            terms = np.exp(below * self.beta)
            total = terms.sum(self.axis, keepdims=True)
            return quantize(below * self.beta - np.log(total) if self.log else terms / total, out)
        if self.is_fixed_point(out, x.spec):
            return self._fixed_point(out, self.exponentials(x.spec)[-below].astype(np.int64))
        natural, binary = (below.astype(np.float32) * slope for slope in self.slopes(x.spec))
        terms = exp2(binary)
        exact = np.rint(terms * 2.0**SUM_BITS).astype(np.int64).sum(self.axis, keepdims=True)
        total = exact.astype(np.float32) * np.float32(2.0**-SUM_BITS)
        return self.rescaling(out)(natural - log(total) if self.log else terms * (1 / total))

    def _fixed_point(self, out: Spec, terms: Array) -> Array:
        total = fixed.shift_away(terms, SUM_SHIFT).sum(self.axis, keepdims=True)
        length = np.frexp(total)[1].astype(np.int64)
        reciprocal = fixed.reciprocal_of_one_plus((total << (32 - length)) - fixed.ONE)
        steps = fixed.shift_away(fixed.high_product(reciprocal, terms), length + 3)
        return np.asarray(np.minimum(steps, 255) + out.zero_point, out.dtype)
