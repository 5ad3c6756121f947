"""Elementwise nodes as stages: functions from vectors to a vector."""

from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Node
from zeropoint.lang import Arguments, Builder, Pointer, Value, f16, f64, i32, u8
from zeropoint.ops.elementwise import (
    Binary,
    Cast,
    Clamp,
    Dequantize,
    Lookup,
    Quantize,
    Unary,
    is_codes,
    is_flip,
    is_integer,
)
from zeropoint.ops.exact import FixedPoint
from zeropoint.ops.functions import ON_INTEGERS
from zeropoint.ops.logic import Logic
from zeropoint.quant import DType, Spec, code_range

from .dyadic_sum import DyadicSumStage
from .exact import fixed_point_stage
from .integers import CastStage, IntegerStage
from .lines import LinesStage
from .logic import TruthStage, logic_stage
from .pair_sum import USUAL_EXCEPTIONS, Fit, PairSumStage, find_fit
from .reals import DequantizeStage, FormulaStage, QuantizeStage
from .scaled import RequantizeStage, ScaledStage
from .stage import Abilities, Stage

__all__ = ["Stage", "has_stage", "make_stage"]

#: A direct call on fewer elements gains too little to search for an integer sum.
_WORTH_FITTING = 2**14


@dataclass(frozen=True)
class ClampStage(Stage):
    """A bound that is the end of the type's range is None."""

    lowest: Value | None
    highest: Value | None

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        codes = inputs[0] if self.lowest is None else k.max(inputs[0], self.lowest)
        return codes if self.highest is None else k.min(codes, self.highest)


@dataclass(frozen=True)
class FlipStage(Stage):
    """Between int8 and uint8 codes of the same values."""

    dtype: DType

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        return (inputs[0].view(u8) ^ 128).view(self.dtype)


@dataclass(frozen=True)
class LookupStage(Stage):
    table: Pointer

    @property
    def cost(self) -> int:
        return 6 * self.table.dtype.itemsize**2

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        return k.lookup(self.table, inputs[0])


@dataclass(frozen=True)
class EitherStage(Stage):
    """Two ways to one result in the same code, for when the choice depends on the scales."""

    takes_first: Value
    first: Stage
    second: Stage
    dtype: DType

    cost = 30

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        result = k.var(k.value(0, self.dtype, inputs[0].lanes))
        with k.when(self.takes_first.ne(0)):
            result.set(self.first(k, *inputs))
        with k.when(self.takes_first.eq(0)):
            result.set(self.second(k, *inputs))
        return result.get()


def has_stage(node: Node) -> bool:
    """Whether `make_stage` can express the node."""
    op, out, inputs = node.op, node.output.spec, [tensor.spec for tensor in node.inputs]
    types = {spec.dtype for spec in (*inputs, out)}
    if any(dtype.kind not in "biuf" for dtype in types) or {f16, f64} <= types:
        return False
    if isinstance(op, Clamp | Lookup | Cast | Logic | Dequantize | FixedPoint):
        return True
    if out.quant is not None and out.dtype.itemsize > 4:
        return False
    if not isinstance(op, Unary | Binary) or any(spec.per_channel for spec in (*inputs, out)):
        return isinstance(op, Quantize)
    if is_integer(out):
        same = all(is_integer(spec) and spec.dtype == out.dtype for spec in inputs)
        return same and (isinstance(op, Binary) or op.function in ON_INTEGERS)
    if isinstance(op, Unary) and is_codes(inputs[0]) and is_codes(out):
        # Any other function between codes has become a table.
        return op.function == "requantize" and is_flip(inputs[0], out)
    return True


def make_stage(node: Node, arguments: Arguments) -> Stage:
    op, out, inputs = node.op, node.output.spec, [tensor.spec for tensor in node.inputs]
    if isinstance(op, Clamp):
        lowest, highest = (
            None if arguments.specialised and bound == end else arguments.scalar(bound, out.dtype)
            for bound, end in zip((op.lowest, op.highest), code_range(out.dtype), strict=True)
        )
        return ClampStage(lowest, highest)
    if isinstance(op, Lookup):
        return _lookup(op, inputs[0], out, arguments)
    if isinstance(op, FixedPoint):
        return fixed_point_stage(node, arguments)
    if isinstance(op, Cast):
        return TruthStage() if out.dtype == bool else CastStage(out.dtype)
    if isinstance(op, Logic):
        return logic_stage(op)
    if isinstance(op, Dequantize):
        return DequantizeStage()
    if isinstance(op, Quantize):
        return QuantizeStage(out.dtype)
    assert isinstance(op, Unary | Binary)
    if is_integer(out):
        numbers = op.parameters_as(out.dtype) if isinstance(op, Unary) else ()
        return IntegerStage(op.function, tuple(arguments.scalar(n, out.dtype) for n in numbers))
    if isinstance(op, Unary) and is_flip(inputs[0], out):
        return FlipStage(out.dtype)
    if isinstance(op, Binary) and op.is_scaled(out, *inputs):
        return _scaled(op, inputs[0], inputs[1], out, arguments)
    return FormulaStage.of(op, inputs, out, arguments)


def _lookup(op: Lookup, x: Spec, out: Spec, arguments: Arguments) -> Stage:
    bytewise = all(is_codes(spec) and spec.dtype.itemsize == 1 for spec in (x, out))
    if bytewise and arguments.specialised and not Abilities.of(arguments).quick_lookup:
        for kind in (LinesStage, RequantizeStage):
            if (arithmetic := kind.fit(op.table, x, out, arguments)) is not None:
                return arithmetic
    return LookupStage(arguments.constant(np.frombuffer(op.table, out.dtype)))


def _scaled(op: Binary, a: Spec, b: Spec, out: Spec, arguments: Arguments) -> Stage:
    kinds = {(spec.dtype, spec.quant) for spec in (a, b, out)}
    if op.function in ("minimum", "maximum") and len(kinds) == 1:
        return IntegerStage(op.function)
    by_floats = ScaledStage.of(op, a, b, out, arguments)
    if op.function not in ("add", "subtract") or any(dtype.itemsize > 1 for dtype, _ in kinds):
        return by_floats
    if Abilities.of(arguments).vector_bytes < 16:
        return by_floats
    fit = find_fit(op, a, b, out) if arguments.specialised or out.size >= _WORTH_FITTING else None
    if arguments.specialised and fit:
        return PairSumStage.of(fit, a, b, out, arguments)
    if arguments.specialised:
        return DyadicSumStage.fit(op, a, b, out, arguments) or by_floats
    fit = fit if fit and len(fit.exceptions) <= USUAL_EXCEPTIONS else None
    by_integers = PairSumStage.of(fit or Fit(), a, b, out, arguments)
    return EitherStage(arguments.scalar(fit is not None, i32), by_integers, by_floats, out.dtype)
