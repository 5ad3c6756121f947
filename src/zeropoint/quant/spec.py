"""The description of an array without its contents."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from zeropoint.errors import InvalidTypeError, InvalidValueError

from .quantization import Quantization

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

CODE_TYPES: tuple[DType, ...] = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))


@functools.cache
def code_range(dtype: DType) -> tuple[int, int]:
    """The lowest and highest value of an integer type."""
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


@dataclass(frozen=True, init=False)
class Spec:
    """Shape, element type and, for quantized arrays, the quantization."""

    shape: Shape
    dtype: DType
    quant: Quantization | None

    def __init__(
        self, shape: Iterable[int], dtype: DTypeLike, quant: Quantization | None = None
    ) -> None:
        try:
            sizes = tuple(map(operator.index, shape))
            element = np.dtype(dtype)
        except TypeError as error:
            raise InvalidTypeError(f"Spec: shape={shape!r}, dtype={dtype!r}: {error}") from None
        if sizes and min(sizes) < 0:
            raise InvalidValueError(f"Spec: shape {sizes} has a negative size")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", element)
        object.__setattr__(self, "quant", None if quant is None else _fit(quant, sizes, element))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def scale(self) -> Any:
        """The scale; 1 for a plain array, whose values stand for themselves."""
        return 1.0 if self.quant is None else self.quant.scale

    @property
    def zero_point(self) -> Any:
        """The code of real zero; 0 for a plain array."""
        return 0 if self.quant is None else self.quant.zero_point

    @property
    def per_channel(self) -> bool:
        return self.quant is not None and self.quant.axis is not None

    def with_shape(self, shape: Iterable[int]) -> "Spec":
        return Spec(shape, self.dtype, self.quant)

    def __str__(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        return text if self.quant is None else f"{text} {self.quant}"


def _fit(quant: Quantization, shape: Shape, dtype: DType) -> Quantization:
    """Check `quant` against the array it describes, and count its axis from the front."""
    if not isinstance(quant, Quantization):
        raise InvalidTypeError(f"quant must be a zp.Quantization, got {quant!r}")
    if dtype.kind not in "iu":
        raise InvalidTypeError(f"quantized codes must be integers, got dtype {dtype}")
    lowest, highest = code_range(dtype)
    zero_points = quant.zero_point
    for zero_point in [zero_points] if quant.axis is None else zero_points.tolist():
        if not lowest <= zero_point <= highest:
            raise InvalidValueError(
                f"zero point {zero_point} lies outside the {dtype} range {lowest} to {highest}"
            )
    if quant.axis is None:
        return quant
    if not -len(shape) <= quant.axis < len(shape) or shape[quant.axis] != len(quant.scale):
        raise InvalidValueError(
            f"{len(quant.scale)} scales along axis {quant.axis} do not fit shape {shape}"
        )
    if quant.axis < 0:
        return Quantization(quant.scale, zero_points, quant.axis + len(shape))
    return quant
