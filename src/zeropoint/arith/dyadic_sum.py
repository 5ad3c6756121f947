"""Add two tensors of bytes whose ratios of scales are short binary fractions, such as ½.

Nothing rounds in the float rule then, so 16-bit integers give the same sum. It is often an exact
tie, which `pair_sum` cannot send to even.
"""

from dataclasses import dataclass

from zeropoint.lang import Arguments, Builder, Value, i16
from zeropoint.ops.elementwise import Binary
from zeropoint.quant import DType, Spec

from .stage import Stage

#: With weights that add up to this, the sum of centred codes and its rounding fit 16 bits.
_MOST_WEIGHT, _LONGEST_SHIFT = 128, 7


@dataclass(frozen=True)
class DyadicSumStage(Stage):
    weights: tuple[Value, ...]
    #: Takes off the operands' zero points, and adds just under a half.
    bias: Value
    shift: int
    zero_point: Value | int
    dtype: DType

    cost = 22

    @classmethod
    def fit(cls, op: Binary, a: Spec, b: Spec, out: Spec, arguments: Arguments) -> "Stage | None":
        """The stage for this add or subtract, if its ratios are such fractions."""
        ratios = op.signed_ratios(out, a, b)
        for shift in range(1, _LONGEST_SHIFT + 1):
            first, second = weights = [ratio * 2**shift for ratio in ratios]
            if all(map(float.is_integer, weights)) and abs(first) + abs(second) <= _MOST_WEIGHT:
                bias = 2 ** (shift - 1) - 1 - first * a.zero_point - second * b.zero_point
                *numbers, start = (arguments.scalar(int(n), i16) for n in (*weights, bias))
                zero_point = arguments.offset(out.zero_point, i16)
                return cls(tuple(numbers), start, shift, zero_point, out.dtype)
        return None

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        a, b = (x.cast(i16) * weight for x, weight in zip(inputs, self.weights, strict=True))
        sums = a + b + self.bias
        # Only a tie is now one short of the next step, and it goes there from an odd one.
        steps = (sums + ((sums >> self.shift) & 1)) >> self.shift
        return k.narrow(steps + self.zero_point, self.dtype)
