"""Operators whose every result element depends only on the input elements at its place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from zeropoint.ir import Op, Tensor
from zeropoint.quant import Array, Rescaling, Shape, Spec, quantize, saturate


class Elementwise(Op):
    """Inputs broadcast as in NumPy. These operators fuse into the step before them."""

    def infer(self, *inputs: Spec) -> Shape:
        shapes = [spec.shape for spec in inputs]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            self.reject(f"shapes {' and '.join(map(str, shapes))} do not broadcast")


#: One-input functions of real values; further arguments are `Unary.parameters`.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    "requantize": lambda x: x,
    "clip": lambda x, lowest, highest: np.minimum(np.maximum(x, lowest), highest),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, alpha * x),
}


@dataclass(frozen=True)
class Unary(Elementwise):
    """A function of real values, between any quantized or float types.

    `"requantize"` is the identity, so it also quantizes and dequantizes.
    """

    function: str
    parameters: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return self.function

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        precision = np.float64 if x.quant is not None and out.quant is not None else np.float32
        return quantize(FUNCTIONS[self.function](x.real(precision), *self.parameters), out)


@dataclass(frozen=True)
class Binary(Elementwise):
    """`"add"`, `"subtract"` or `"multiply"` of two quantized tensors."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        a, b = inputs
        if self.function == "multiply":
            return Rescaling.of_product(a.spec, b.spec, out)(a.centred() * b.centred())
        left, right = (
            t.centred().astype(np.float32) * (np.float32(t.spec.scale) / np.float32(out.scale))
            for t in inputs
        )
        return saturate(np.rint(left + right if self.function == "add" else left - right), out)


@dataclass(frozen=True)
class Clamp(Elementwise):
    """Limit the codes to a range."""

    lowest: int
    highest: int

    reads_codes = True

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return np.asarray(np.clip(inputs[0].values, self.lowest, self.highest))


@dataclass(frozen=True)
class Lookup(Elementwise):
    """Replace each code by the table's entry at its bit pattern, read as unsigned."""

    #: The entries in the output's type.
    table: bytes

    reads_codes = True

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        codes = inputs[0].values
        return np.asarray(np.frombuffer(self.table, out.dtype)[codes.view(f"u{codes.itemsize}")])

    def __repr__(self) -> str:
        return "Lookup()"
