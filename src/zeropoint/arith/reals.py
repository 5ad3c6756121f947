"""Stages that work on real values: decode the inputs, apply a formula, encode the result."""

import math
from dataclasses import dataclass

import numpy as np

from zeropoint.lang import Arguments, Builder, Value, f32, f64, i32, i64
from zeropoint.ops.elementwise import Binary, Unary, working_type
from zeropoint.ops.functions import BINARY, TRANSCENDENTAL, UNARY
from zeropoint.quant import DType, Spec, code_range

from .maths import QuickMaths, VectorMaths
from .stage import Abilities, Stage

#: Steps beyond this saturate every 8- and 16-bit type.
_LIMIT = 2.0**20


def dequantize(codes: Value, scale: Value, zero_point: Value | int) -> Value:
    if isinstance(zero_point, Value):
        exact = i32 if codes.dtype.itemsize < 4 else i64
        codes = codes.cast(exact) - zero_point.cast(exact)
    return codes.cast(scale.dtype) * scale


def encode(k: Builder, steps: Value, dtype: DType, zero_point: Value | int) -> Value:
    """Codes from real numbers of steps. NaN counts as 0."""
    steps = k.select(steps.eq(steps), steps, 0)
    if dtype.itemsize < 4:
        steps = k.clamp(steps, -_LIMIT, _LIMIT)
        # In float64, adding 1.5·2⁵² leaves the nearest integer in the lowest bits.
        rounded = (
            k.round(steps) if steps.dtype == f32 else (steps + 1.5 * 2**52).view(i64).cast(i32)
        )
        return k.narrow(rounded + zero_point, dtype)
    whole = VectorMaths(k, steps.dtype).rint(steps).cast(f64)
    offset = zero_point.cast(f64) if isinstance(zero_point, Value) else zero_point
    return k.clamp(whole + offset, *code_range(dtype)).cast(dtype)


@dataclass(frozen=True)
class Decoder:
    """Turns one operand into real values."""

    #: None for a plain tensor.
    scale: Value | None
    zero_point: Value | int

    @classmethod
    def of(cls, spec: Spec, real: DType, arguments: Arguments) -> "Decoder":
        if spec.quant is None:
            return cls(None, 0)
        return cls(arguments.scalar(spec.scale, real), arguments.offset(spec.zero_point, i32))

    def __call__(self, x: Value, real: DType) -> Value:
        return x.cast(real) if self.scale is None else dequantize(x, self.scale, self.zero_point)


@dataclass(frozen=True)
class Quantizer:
    """Turns real values into codes."""

    scale: Value
    zero_point: Value | int

    def __call__(self, k: Builder, x: Value, dtype: DType) -> Value:
        return encode(k, x / self.scale, dtype, self.zero_point)


@dataclass(frozen=True)
class QuantizerByReciprocal:
    """`Quantizer` for float32, without its slow division.

    With r the rounded reciprocal of s, and q = x·r, the fused x − q·s is the remainder, and
    adding remainder·r to q gives the correctly rounded x/s (Markstein's correction). That holds
    away from underflow and overflow, so an extreme scale is first brought near 1.
    """

    #: The power of two by which x and the scale are multiplied, if they need it.
    boost: Value | None
    limit: Value
    reciprocal: Value
    negated_scale: Value
    zero_point: Value | int

    @classmethod
    def of(cls, out: Spec, arguments: Arguments) -> "QuantizerByReciprocal":
        exponent = math.frexp(out.scale)[1]
        plain = arguments.specialised and abs(exponent) < 60
        boost = 1.0 if plain else 2.0 ** min(max(-exponent, -100), 100)
        scale = np.float32(out.scale * boost)
        return cls(
            None if plain else arguments.scalar(boost, f32),
            arguments.scalar(scale * _LIMIT, f32),
            arguments.scalar(1 / scale, f32),
            arguments.scalar(-scale, f32),
            arguments.offset(out.zero_point, i32),
        )

    def __call__(self, k: Builder, x: Value, dtype: DType) -> Value:
        x = x if self.boost is None else x * self.boost
        bounded = k.clamp(x, -self.limit, self.limit)
        estimate = bounded * self.reciprocal
        remainder = k.math("fma", estimate, self.negated_scale, bounded)
        steps = k.select(x.eq(x), k.math("fma", remainder, self.reciprocal, estimate), 0)
        return k.narrow(k.round(steps), dtype, self.zero_point)


@dataclass(frozen=True)
class FormulaStage(Stage):
    function: str
    parameters: tuple[Value, ...]
    decoders: tuple[Decoder, ...]
    #: The type of the function's arguments and result, and the one in which it is evaluated.
    real: DType
    precise: DType
    fma: bool
    quantizer: Quantizer | QuantizerByReciprocal | None
    dtype: DType

    @classmethod
    def of(
        cls, op: Unary | Binary, inputs: list[Spec], out: Spec, arguments: Arguments
    ) -> "FormulaStage":
        real, fma = working_type(*inputs, out), Abilities.of(arguments).fma
        quantizer: Quantizer | QuantizerByReciprocal | None = None
        if out.quant is not None and fma and real == f32 and out.dtype.itemsize < 4:
            quantizer = QuantizerByReciprocal.of(out, arguments)
        elif out.quant is not None:
            scale = arguments.scalar(out.scale, real)
            quantizer = Quantizer(scale, arguments.offset(out.zero_point, i32))
        # Codes must be those of the reference. A power would magnify the error of its logarithm.
        exact = op.function in TRANSCENDENTAL and (out.quant is not None or op.function == "power")
        parameters = op.parameters_as(real) if isinstance(op, Unary) else ()
        return cls(
            op.function,
            tuple(arguments.scalar(number, real) for number in parameters),
            tuple(Decoder.of(spec, real, arguments) for spec in inputs),
            real,
            f64 if exact else real,
            fma,
            quantizer,
            out.dtype,
        )

    @property
    def cost(self) -> int:
        slow = self.function in TRANSCENDENTAL
        return (120 if slow else 12) * self.precise.itemsize // 4 + (30 if self.quantizer else 0)

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        reals = [decode(x, self.real) for decode, x in zip(self.decoders, inputs, strict=True)]
        maths = QuickMaths(k, self.fma) if self.precise == f32 else VectorMaths(k, self.precise)
        formula = UNARY[self.function] if len(inputs) == 1 else BINARY[self.function]
        result: Value = formula(maths, *(x.cast(self.precise) for x in (*reals, *self.parameters)))
        result = result.cast(self.real)
        return self.quantizer(k, result, self.dtype) if self.quantizer else result.cast(self.dtype)


@dataclass(frozen=True)
class DequantizeStage(Stage):
    cost = 16

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        return dequantize(*inputs)


@dataclass(frozen=True)
class QuantizeStage(Stage):
    dtype: DType

    cost = 90

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        x, scales, zero_points = inputs
        return encode(k, x / scales, self.dtype, zero_points)
