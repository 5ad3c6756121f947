"""The kernel side of `ops.exact`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.ir import Node
from zeropoint.lang import Arguments, Builder, Value, i32, i64
from zeropoint.ops.elementwise import Binary
from zeropoint.ops.exact import POSITION_BITS, FixedPoint
from zeropoint.ops.fixed_formulas import FORMULAS, Arrays, Integers
from zeropoint.quant import Spec, code_range

from . import fixed_point
from .pair_sum import PairSumStage, find_fit
from .rescale import Encoder
from .stage import Stage


class VectorIntegers(Integers):
    def __init__(self, k: Builder, scalings: Iterable[tuple[Value, ...]] = ()) -> None:
        """`scalings` has the `shifts_of` each call of `scale` in turn, if all have room."""
        self.k, self._scalings = k, iter(scalings)

    def scale(self, a: Any, mantissa: Any, exponent: Any) -> Any:
        if (shifts := next(self._scalings, None)) is None:
            return super().scale(a, mantissa, exponent)
        return fixed_point.round_twice(self.k, a, mantissa, *shifts)

    def where(self, condition: Any, a: Any, b: Any) -> Value:
        return self.k.select(condition, self.k.value(a, i32), b)

    def times(self, a: Any, b: Any) -> Value:
        return fixed_point.high_product(self.k, a, b)

    def shift_away(self, a: Any, bits: Any) -> Value:
        return fixed_point.shift_away(self.k, a, bits)

    def reciprocal_of_one_plus(self, a: Any) -> Value:
        return fixed_point.reciprocal_of_one_plus(self.k, a)

    def max(self, a: Any, b: Any) -> Value:
        return self.k.binary("max", a, b)

    def min(self, a: Any, b: Any) -> Value:
        return self.k.binary("min", a, b)


class _Rehearsal(Arrays):
    """Notes the exponents of a formula's multipliers, and whether their operands leave room."""

    def __init__(self) -> None:
        self.exponents: list[int] = []
        self.roomy = True

    def scale(self, a: Any, mantissa: Any, exponent: Any) -> Any:
        self.exponents.append(exponent)
        self.roomy &= fixed_point.has_room(np.abs(a), exponent)
        return super().scale(a, mantissa, exponent)


def _roomy_exponents(op: FixedPoint, inputs: list[Spec]) -> list[int]:
    """Formulas of codes scale only sums and products, which are largest at the codes' ends."""
    if any(x.dtype.itemsize > 2 for x in inputs):
        return []
    ends = np.meshgrid(*(np.subtract(code_range(x.dtype), x.zero_point) for x in inputs))
    rehearsal = _Rehearsal()
    FORMULAS[op.formula](rehearsal, *ends, *op.parameters)
    return rehearsal.exponents if rehearsal.roomy else []


@dataclass(frozen=True)
class FixedPointStage(Stage):
    formula: str
    zero_points: tuple[Value | int, ...]
    parameters: tuple[Value, ...]
    scalings: tuple[tuple[Value, ...], ...]
    encode: Encoder

    @property
    def cost(self) -> int:
        return 40 * len(self.scalings) or 80 * len(self.zero_points)

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        centred = (x.cast(i32) - zero for x, zero in zip(inputs, self.zero_points, strict=True))
        integers = VectorIntegers(k, self.scalings)
        return self.encode.whole(k, FORMULAS[self.formula](integers, *centred, *self.parameters))


def fixed_point_stage(node: Node, arguments: Arguments) -> Stage:
    op, inputs, out = node.op, [tensor.spec for tensor in node.inputs], node.output.spec
    assert isinstance(op, FixedPoint)
    bytewise = all(spec.dtype.itemsize == 1 for spec in (*inputs, out))
    if op.formula in ("add", "subtract") and bytewise and arguments.specialised:
        a, b = inputs
        if fit := find_fit(Binary(op.formula), a, b, out, op):
            return PairSumStage.of(fit, a, b, out, arguments)

    def scalars(numbers: Iterable[Any]) -> tuple[Value, ...]:
        return tuple(arguments.scalar(number, i32) for number in numbers)

    return FixedPointStage(
        op.formula,
        tuple(arguments.offset(x.zero_point, i32) for x in inputs),
        scalars(op.parameters),
        tuple(scalars(fixed_point.shifts_of(e)) for e in _roomy_exponents(op, inputs)),
        Encoder.of(out, arguments),
    )


def mix_corners(corners: list[tuple[Value, Value, Value]]) -> Value:
    """One result of `ExactBilinear`, from each corner's codes and its two weights."""
    codes, weight = corners[0][0].dtype, corners[0][1].dtype
    if weight.kind == "f":
        terms = [q.cast(i32).cast(weight) * a * b for q, a, b in corners]
        return (sum(terms[1:], terms[0]) + 0.5).cast(i32).cast(codes)
    wide = i32 if codes.itemsize == 1 else i64
    terms = [q.cast(wide) * (a * b).cast(wide) for q, a, b in corners]
    total = sum(terms[1:], terms[0])
    # Taking one from a negative total sends its ties downward.
    half, sign = 1 << (2 * POSITION_BITS - 1), total >> (8 * wide.itemsize - 1)
    return ((total + sign + half) >> (2 * POSITION_BITS)).cast(codes)
