"""Stages for integers that stand for themselves, and for plain conversions."""

from dataclasses import dataclass

from zeropoint.lang import Builder, Value, f16, f32, f64, unsigned
from zeropoint.ops.functions import BINARY, UNARY
from zeropoint.quant import DType, code_range

from .maths import VectorMaths
from .stage import Stage


@dataclass(frozen=True)
class IntegerStage(Stage):
    """A function of plain integers, or one that codes of equal quantization can take as such."""

    function: str
    parameters: tuple[Value, ...] = ()

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        if self.function in ("divide", "floor_divide"):
            return _divide(k, *inputs, floor=self.function == "floor_divide")
        if self.function == "power":
            return _power(k, *inputs)
        if self.function in ("minimum", "maximum"):
            return k.binary(self.function[:3], *inputs)
        formula = UNARY[self.function] if len(inputs) == 1 else BINARY[self.function]
        result: Value = formula(VectorMaths(k, inputs[0].dtype), *inputs, *self.parameters)
        return result


def _divide(k: Builder, a: Value, b: Value, *, floor: bool) -> Value:
    """Hardware traps on a divisor of 0, and on -1 when the result overflows."""
    signed = a.dtype.kind == "i"
    special = b.eq(0) | b.eq(-1) if signed else b.eq(0)
    divisor = k.select(special, 1, b)
    if a.dtype.itemsize < 8:
        # Only floats have a vector division. Theirs is exact enough to truncate.
        real = f32 if a.dtype.itemsize < 4 else f64
        quotient = (a.cast(real) / divisor.cast(real)).cast(a.dtype)
    else:
        quotient = a // divisor
    if floor and signed:
        rounded_up = (quotient * divisor).ne(a) & ((a ^ divisor) < 0)
        quotient = k.select(rounded_up, quotient - 1, quotient)
    return k.select(special, a * b, quotient)


def _power(k: Builder, base: Value, exponent: Value) -> Value:
    """By repeated squaring. A negative power truncates to 0, except that of ±1."""
    result, square = k.var(k.value(1, base.dtype, base.lanes)), k.var(base)
    bits = k.var(exponent.view(unsigned(exponent.dtype)))
    with k.loop(8 * base.dtype.itemsize):
        result.set(k.select((bits.get() & 1).ne(0), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return k.select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result.get())


@dataclass(frozen=True)
class CastStage(Stage):
    dtype: DType

    cost = 8

    def __call__(self, k: Builder, *inputs: Value) -> Value:
        (x,) = inputs
        if f16 in (x.dtype, self.dtype):
            x = x.cast(f32)
        if x.dtype.kind != "f" or self.dtype.kind == "f":
            return x.cast(self.dtype)
        lowest, highest = code_range(self.dtype)
        beyond = float(highest + 1)
        inside = k.select(x < beyond, k.max(x, float(lowest)), 0)
        return k.select(x >= beyond, highest, inside.cast(self.dtype))
