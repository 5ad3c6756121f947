"""Operators whose every result element depends only on the input elements at its place."""

import math
from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import (
    CODE_TYPES,
    Array,
    DType,
    Rescaling,
    Shape,
    Spec,
    code_range,
    quantize,
    saturate,
)

from .functions import BINARY, ON_INTEGERS, TRANSCENDENTAL, UNARY
from .portable import NUMPY


def is_codes(spec: Spec) -> bool:
    """Whether the tensor holds 8- or 16-bit codes with one scale and zero point."""
    return spec.quant is not None and spec.quant.axis is None and spec.dtype in CODE_TYPES


def is_integer(spec: Spec) -> bool:
    """Whether the tensor holds integers that stand for themselves."""
    return spec.quant is None and spec.dtype.kind in "iu"


def working_type(*specs: Spec) -> DType:
    """The float type in which real values of these tensors are computed."""
    return np.dtype("float64" if any(spec.dtype == np.float64 for spec in specs) else "float32")


class Elementwise(Op):
    """Inputs broadcast as in NumPy. These operators fuse into the step before them."""

    def infer(self, *inputs: Spec) -> Shape:
        shapes = [spec.shape for spec in inputs]
        try:
            return shapes[0] if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            self.reject(f"shapes {' and '.join(map(str, shapes))} do not broadcast")

    def check_operands(self, inputs: tuple[Spec, ...], count: int) -> None:
        if len(inputs) != count:
            self.reject(f"takes {count} inputs, got {len(inputs)}")
        for spec in inputs:
            if spec.dtype.kind not in "iuf":
                self.reject(f"takes codes, integers or floats, got {spec.dtype}")


_ALIASES: dict[object, str] = {("clip", (0, math.inf)): "relu", ("clip", (0, 6)): "relu6"}


@dataclass(frozen=True)
class Unary(Elementwise):
    """A function in `functions.UNARY` of real values, between any quantized or float types.

    `"requantize"` is the identity, so it also quantizes and dequantizes. Between per-tensor
    codes the function is evaluated in float64, since it becomes a table. Otherwise its argument
    and its result are float32. A quantized result takes NaN as real zero.
    """

    function: str
    parameters: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return _ALIASES.get((self.function, self.parameters), self.function)

    def infer(self, *inputs: Spec) -> Shape:
        self.check_operands(inputs, 1)
        if self.function not in UNARY:
            self.reject("there is no such function")
        formula = UNARY[self.function].__code__
        names = formula.co_varnames[2 : formula.co_argcount]
        if len(names) != len(self.parameters):
            self.reject(f"takes the parameters {names}, got {self.parameters}")
        for name, value in zip(names, self.parameters, strict=True):
            if math.isnan(value):
                self.reject(f"{name} must be a number, got {value}")
        return inputs[0].shape

    def parameters_as(self, dtype: DType) -> Array:
        """The parameters in the type in which the function is evaluated."""
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return np.array(self.parameters, np.float64).astype(dtype)
        lowest, highest = code_range(dtype)
        return np.array([int(min(max(p, lowest), highest)) for p in self.parameters], dtype)

    def __call__(self, x: Array) -> Array:
        """The function of real values, in their own type."""
        parameters = self.parameters_as(x.dtype)
        wide = np.float64 if self.function in TRANSCENDENTAL else x.dtype
        with np.errstate(all="ignore"):
            result = UNARY[self.function](NUMPY, x.astype(wide), *parameters.astype(wide))
            return np.asarray(result).astype(x.dtype)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        if is_integer(out):
            if self.function not in ON_INTEGERS or x.spec != out:
                self.reject(f"cannot take {x.spec} to plain {out.dtype}")
            return self(x.values)
        tabulated = is_codes(x.spec) and is_codes(out)
        return quantize(self(x.real(np.float64 if tabulated else working_type(x.spec, out))), out)


#: The functions that work on centred codes directly, and scale only once.
_SCALED = frozenset(
    {"add", "subtract", "multiply", "minimum", "maximum", "squared_difference", "prelu"}
)


@dataclass(frozen=True)
class Binary(Elementwise):
    """A function in `functions.BINARY` of two tensors, each quantized or float.

    Where `is_scaled` holds, centred codes are multiplied by float32 ratios of the scales.
    Otherwise the operands are dequantized to float32, and the result is quantized.

    Two plain integer tensors of one type give that type, which wraps. Their `"divide"`
    truncates, and a division by zero gives 0.
    """

    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *inputs: Spec) -> Shape:
        self.check_operands(inputs, 2)
        if self.function not in BINARY:
            self.reject("there is no such function")
        return super().infer(*inputs)

    def is_scaled(self, out: Spec, a: Spec, b: Spec) -> bool:
        return self.function in _SCALED and all(map(is_codes, (a, b, out)))

    def ratio(self, out: Spec, operand: Spec) -> np.float32:
        """What one step of an operand counts for; never so large that a code overflows."""
        squares = self.function == "squared_difference"
        unit = np.sqrt(np.float32(out.scale)) if squares else np.float32(out.scale)
        with np.errstate(over="ignore", under="ignore"):
            return min(np.float32(operand.scale) / unit, np.float32(2.0**100))

    def signed_ratios(self, out: Spec, a: Spec, b: Spec) -> tuple[float, float]:
        """Each operand's `ratio`, that of a subtrahend negated."""
        sign = -1 if self.function == "subtract" else 1
        return float(self.ratio(out, a)), sign * float(self.ratio(out, b))

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        a, b = inputs
        if is_integer(out):
            if not all(is_integer(t.spec) and t.dtype == out.dtype for t in inputs):
                self.reject(f"cannot take {a.spec} and {b.spec} to plain {out.dtype}")
            return np.asarray(self._on_integers(a.values, b.values))
        if self.is_scaled(out, a.spec, b.spec):
            return self._on_codes(out, a, b)
        real = working_type(a.spec, b.spec, out)
        wide = np.float64 if self.function in TRANSCENDENTAL else real
        result = BINARY[self.function](NUMPY, *(t.real(real).astype(wide) for t in inputs))
        return quantize(np.asarray(result).astype(real), out)

    def _on_codes(self, out: Spec, a: Tensor, b: Tensor) -> Array:
        left, right = (t.centred().astype(np.float32) * self.ratio(out, t.spec) for t in (a, b))
        if self.function not in ("multiply", "prelu"):
            return saturate(np.rint(BINARY[self.function](NUMPY, left, right)), out)
        product = Rescaling.of_product(a.spec, b.spec, out)(np.asarray(a.centred() * b.centred()))
        if self.function == "multiply":
            return product
        return np.where(a.centred() > 0, saturate(np.rint(left), out), product)

    def _on_integers(self, a: Array, b: Array) -> Array:
        if self.function == "floor_divide":
            return a // b
        if self.function == "divide":
            return np.asarray((a - np.fmod(a, b)) // b)
        if self.function == "power":
            # A negative power truncates to 0, except that of ±1.
            inverse = np.where(np.abs(a) == 1, a ** (b & 1), 0)
            return np.where(b < 0, inverse, a ** np.maximum(b, 0))
        return np.asarray(BINARY[self.function](NUMPY, a, b))


@dataclass(frozen=True)
class Cast(Elementwise):
    """Convert the stored numbers to the output's type, whatever their quantization.

    Integers wrap. Floats become integers by truncating and saturating, and NaN becomes 0.
    """

    reads_codes = True

    def infer(self, *inputs: Spec) -> Shape:
        if len(inputs) != 1 or inputs[0].dtype.kind not in "biuf":
            self.reject(f"takes one tensor of real numbers, got {', '.join(map(str, inputs))}")
        return inputs[0].shape

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        x = inputs[0].values
        if x.dtype.kind != "f" or out.dtype.kind not in "iu":
            return x.astype(out.dtype)
        lowest, highest = code_range(out.dtype)
        x = np.nan_to_num(x.astype(np.float64))
        too_high = x >= float(highest + 1)
        inside = np.where(too_high, 0, np.maximum(x, lowest)).astype(out.dtype)
        return np.where(too_high, out.dtype.type(highest), inside)


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """Per-channel codes to real values, the scales and zero points being inputs 1 and 2."""

    reads_codes = True

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        codes, scales, zero_points = (tensor.values for tensor in inputs)
        return np.asarray((codes - zero_points.astype(np.int64)).astype(out.dtype) * scales)


@dataclass(frozen=True)
class Quantize(Elementwise):
    """Real values to per-channel codes. Inputs 1 and 2 repeat the output's quantization."""

    reads_codes = True

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return quantize(inputs[0].values, out)


class Tabulated(Elementwise):
    """A function of the raw codes that stands for one or more operators."""

    reads_codes = True
    origins: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.origins or (self.name,)


@dataclass(frozen=True)
class Clamp(Tabulated):
    """Limit the codes to a range."""

    lowest: int
    highest: int
    origins: tuple[str, ...] = ()

    @property
    def technique(self) -> str:
        return "a clamp on the codes"

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return np.asarray(np.clip(inputs[0].values, self.lowest, self.highest))


@dataclass(frozen=True)
class Lookup(Tabulated):
    """Replace each code by the table's entry at its bit pattern, read as unsigned."""

    #: The entries in the output's type.
    table: bytes
    origins: tuple[str, ...] = ()

    @property
    def technique(self) -> str:
        return "one table"

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        codes = inputs[0].values
        return np.asarray(np.frombuffer(self.table, out.dtype)[codes.view(f"u{codes.itemsize}")])

    def __repr__(self) -> str:
        return f"Lookup({', '.join(self.origins)})"


def every_code(dtype: DType) -> Array:
    """All values of an 8- or 16-bit type, in the order of a `Lookup`'s entries."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def is_flip(x: Spec, out: Spec) -> bool:
    """Whether the two are int8 and uint8 codes that mean the same values, 128 apart."""
    return (
        is_codes(x)
        and is_codes(out)
        and {x.dtype.char, out.dtype.char} == {"b", "B"}
        and x.scale == out.scale
        and out.zero_point - x.zero_point == (128 if out.dtype.kind == "u" else -128)
    )
