"""The stage of `ops.exact.FixedPoint`."""

from dataclasses import dataclass
from typing import Any

from zeropoint.ir import Node
from zeropoint.lang import Arguments, Builder, Value, i32
from zeropoint.ops.exact import FixedPoint
from zeropoint.ops.fixed_formulas import FORMULAS, Integers

from . import fixed_point
from .rescale import Encoder
from .stage import Stage


class VectorIntegers(Integers):
    def __init__(self, k: Builder) -> None:
        self.k = k

    def where(self, condition: Any, a: Any, b: Any) -> Value:
        return self.k.select(condition, self.k.value(a, i32), b)

    def times(self, a: Any, b: Any) -> Value:
        return self.k.high_product(a, self.k.value(b, i32, a.lanes))

    def shift_away(self, a: Any, bits: Any) -> Value:
        return fixed_point.shift_away(self.k, a, bits)

    def reciprocal_of_one_plus(self, a: Any) -> Value:
        return fixed_point.reciprocal_of_one_plus(self.k, a)

    def max(self, a: Any, b: Any) -> Value:
        return self.k.binary("max", a, b)

    def min(self, a: Any, b: Any) -> Value:
        return self.k.binary("min", a, b)


@dataclass(frozen=True)
class FixedPointStage(Stage):
    formula: str
    zero_points: tuple[Value | int, ...]
    parameters: tuple[Value, ...]
    encode: Encoder

    @classmethod
    def of(cls, node: Node, arguments: Arguments) -> "FixedPointStage":
        assert isinstance(node.op, FixedPoint)
        return cls(
            node.op.formula,
            tuple(arguments.offset(tensor.spec.zero_point, i32) for tensor in node.inputs),
            tuple(arguments.scalar(number, i32) for number in node.op.parameters),
            Encoder.of(node.output.spec, arguments),
        )

    @property
    def cost(self) -> int:
        return 80 * len(self.zero_points)

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        centred = (x.cast(i32) - zero for x, zero in zip(inputs, self.zero_points, strict=True))
        steps: Value = FORMULAS[self.formula](VectorIntegers(k), *centred, *self.parameters)
        return self.encode.whole(k, steps)
