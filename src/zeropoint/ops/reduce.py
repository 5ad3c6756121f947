"""Reductions over any axes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.ir import Op, Tensor
from zeropoint.quant import CODE_TYPES, Array, Rescaling, Shape, Spec, quantize, saturate

Kind = Literal["sum", "mean", "prod", "min", "max", "sum_squares", "argmin", "argmax"]
KINDS = ("sum", "mean", "prod", "min", "max", "sum_squares", "argmin", "argmax")


def same_encoding(x: Spec, out: Spec) -> bool:
    """Whether an element of `x` stands for the same value in `out`."""
    return x.dtype == out.dtype and x.quant == out.quant


def averaging(x: Spec, out: Spec, count: ArrayLike = 1) -> Rescaling:
    """For sums of `count` centred codes: sx / (sy · count), each operation rounded to float32."""
    # Setting the exponent aside keeps the product from overflowing.
    mantissa, exponent = np.frexp(np.float32(out.scale))
    divisor = (mantissa * np.asarray(count, np.float32)).astype(np.float64)
    multiplier = np.minimum(np.ldexp(x.scale / divisor, -exponent), np.finfo(np.float32).max)
    return Rescaling(np.asarray(multiplier, np.float32), out)


def summands(x: Tensor) -> Array:
    """What sums add up: centred codes as int64, or floats as float64."""
    return x.real() if x.dtype.kind == "f" else x.centred()


def recode(elements: Array, x: Spec, out: Spec) -> Array:
    """Elements picked from an array of spec `x`, in the encoding of `out`."""
    if same_encoding(x, out):
        return elements
    return averaging(x, out)(summands(Tensor(x.with_shape(elements.shape), data=elements)))


def check_operand(op: Op, x: Spec, *, integers: bool) -> None:
    """Accept codes with one scale, float16, float32 and, if asked, plain integers."""
    if x.per_channel:
        op.reject(f"x must be quantized per tensor, got {x.quant}")
    if x.quant is not None and x.dtype not in CODE_TYPES:
        op.reject(f"x must have 8- or 16-bit codes, got {x}")
    plain_integer = integers and x.dtype.kind in "iub"
    if x.quant is None and x.dtype not in (np.float16, np.float32) and not plain_integer:
        op.reject(f"x must be quantized, float16 or float32, got plain {x.dtype}")


@dataclass(frozen=True)
class Reduce(Op):
    """One rounding over all of `axes`, which may be negative, unordered or none at all.

    Plain integers are reduced in 64 bits, and the result rounds and saturates as codes do.
    "argmin" and "argmax" count through the reduced axes in C order, and give int64 or int32.
    NaN wins every minimum and maximum, as in NumPy.
    """

    kind: Kind
    axes: tuple[int, ...]
    keepdims: bool = False
    #: Whether "argmin" and "argmax" name the last extreme, and not the first.
    last_index: bool = False

    @property
    def name(self) -> str:
        return self.kind

    def reduced(self, rank: int) -> tuple[int, ...]:
        """The axes, counted from the front and in order."""
        return tuple(sorted(axis % rank for axis in self.axes))

    def count(self, x: Spec) -> int:
        """The elements behind each result."""
        return math.prod(x.shape[axis] for axis in self.axes)

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        rank = len(x.shape)
        if self.kind not in KINDS:
            self.reject(f"the kind of reduction must be one of {KINDS}")
        if self.kind != "sum" or x.dtype != np.complex64:
            check_operand(self, x, integers=True)
        shown = self.axes[0] if len(self.axes) == 1 else self.axes
        if any(not -rank <= axis < rank for axis in self.axes):
            self.reject(f"axis={shown} is out of range for shape {x.shape}")
        axes = self.reduced(rank)
        if len(set(axes)) < len(axes):
            self.reject(f"axis={shown} names an axis twice")
        if self.count(x) == 0 and self.kind not in ("sum", "prod", "sum_squares"):
            self.reject(f"x of shape {x.shape} has no elements along axis={shown}")
        if self.keepdims:
            return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)

    def rescaling(self, out: Spec, x: Spec) -> Rescaling:
        """What turns the sum behind "sum", "mean" or "sum_squares" into the result."""
        if self.kind == "sum_squares":
            return Rescaling.of_product(x, x, out)
        return averaging(x, out, self.count(x) if self.kind == "mean" else 1)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        (x,) = inputs
        axes = self.reduced(len(x.shape))
        rows = np.moveaxis(x.values, axes, range(-len(axes), 0))
        rows = rows.reshape(out.size, self.count(x.spec))
        flat = Tensor(x.spec.with_shape(rows.shape), data=rows)
        return self._reduce_rows(out.with_shape([out.size]), flat, x.spec).reshape(out.shape)

    def _reduce_rows(self, out: Spec, rows: Tensor, x: Spec) -> Array:
        values = rows.values
        if self.kind in ("argmin", "argmax"):
            found = getattr(values[:, ::-1] if self.last_index else values, self.kind)(axis=1)
            return np.asarray(values.shape[1] - 1 - found if self.last_index else found, out.dtype)
        if self.kind in ("min", "max"):
            return recode(getattr(values, self.kind)(axis=1), x, out)
        if x.dtype.kind == "c":
            return np.asarray(values.sum(axis=1, dtype=np.complex128), out.dtype)
        if self.kind == "prod":
            return _encode(_product(rows.real()), out)
        if x.quant is None and x.dtype.kind != "f":
            return self._reduce_integers(out, values.astype(np.int64))
        terms = summands(rows) ** (2 if self.kind == "sum_squares" else 1)
        return self.rescaling(out, x)(terms.sum(axis=1))

    def _reduce_integers(self, out: Spec, rows: Array) -> Array:
        if self.kind == "sum_squares":
            squares = np.pad(rows.astype(np.float64) ** 2, ((0, 0), (1, 0)))
            return _encode(np.add.accumulate(squares, axis=1)[:, -1], out)
        sums = rows.sum(axis=1)
        if self.kind == "sum" and out.dtype == np.int64:
            return np.asarray(sums)
        return _encode(sums / (rows.shape[1] if self.kind == "mean" else 1), out)


#: The largest float64 that converts to int64.
LARGEST_INTEGER = 2.0**63 - 1024


def _encode(values: Array, out: Spec) -> Array:
    """float64 values in `out`. Plain integers round and saturate too."""
    if out.quant is None and out.dtype.kind != "f":
        return saturate(np.clip(np.rint(values), -LARGEST_INTEGER, LARGEST_INTEGER), out)
    return quantize(values, out)


def _product(rows: Array) -> Array:
    """Multiply from left to right in float64, as if its exponent had no limit on the way."""
    mantissas, exponents = np.frexp(rows)
    product, exponent = np.ones(len(rows)), exponents.sum(axis=1, dtype=np.int64)
    for start in range(0, rows.shape[1], 1000):
        factors = np.column_stack([product, mantissas[:, start : start + 1000]])
        product, carry = np.frexp(np.multiply.accumulate(factors, axis=1)[:, -1])
        exponent += carry
    return np.asarray(np.ldexp(product, np.clip(exponent, -1000, 1000).astype(np.int32)))
