"""Quantized arrays."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

import zeropoint as zp
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.quant import CODE_TYPES, DType, Quantization, Shape, Spec

from .devices import as_array, device_of, to_device


class InvalidIndexError(InvalidValueError, IndexError):
    """An index does not fit the array."""


class Operable:
    """What a `QArray` shares with its stand-in during tracing: shorthands for the operators."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    def copy(self) -> Any:
        return zp.reshape(self, self.shape)

    def dequantize(self) -> Any:
        """The real values, as float32."""
        return zp.dequantize(self)

    def reshape(self, *shape: Any) -> Any:
        return zp.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return zp.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, index: Any) -> Any:
        return zp.api.operators.movement.index(self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("an array of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __add__(self, other: Any) -> Any:
        return zp.add(self, other)

    def __radd__(self, other: Any) -> Any:
        return zp.add(other, self)

    def __sub__(self, other: Any) -> Any:
        return zp.subtract(self, other)

    def __rsub__(self, other: Any) -> Any:
        return zp.subtract(other, self)

    def __mul__(self, other: Any) -> Any:
        return zp.multiply(self, other)

    def __rmul__(self, other: Any) -> Any:
        return zp.multiply(other, self)

    def __truediv__(self, other: Any) -> Any:
        if not isinstance(other, int | float | np.integer | np.floating) or other == 0:
            raise InvalidTypeError(f"divide: b must be a number other than 0, got {other!r:.80}")
        return zp.multiply(self, 1 / float(other))

    def __matmul__(self, other: Any) -> Any:
        return zp.matmul(self, other)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy comes here for `array + x` too."""
        name = ufunc.__name__
        if name in ("add", "subtract", "multiply") and method == "__call__" and not options:
            return getattr(zp, name)(*inputs)
        raise InvalidTypeError(
            f"np.{name} cannot take a QArray or its stand-in; use zeropoint's operators, or "
            "zp.apply(x, fn) to run a NumPy function of one array as a table"
        )

    def __neg__(self) -> Any:
        return zp.negative(self)

    def __abs__(self) -> Any:
        return zp.abs(self)


class QArray(Operable):
    """Integer codes with the quantization that gives them their meaning. It copies nothing."""

    __slots__ = ("codes", "quant")

    #: A NumPy array, or a `DeviceArray` on a GPU.
    codes: Any
    quant: Quantization

    def __init__(self, codes: Any, quant: Quantization) -> None:
        codes = as_array(codes)
        if codes.dtype not in CODE_TYPES:
            raise InvalidTypeError(
                f"QArray: codes must be int8, uint8, int16 or uint16, got {codes.dtype}; "
                "zp.quantize makes codes from real values"
            )
        if not isinstance(quant, Quantization):
            raise InvalidTypeError(f"QArray: quant must be a zp.Quantization, got {quant!r}")
        try:
            self.codes, self.quant = codes, Spec(codes.shape, codes.dtype, quant).quant or quant
        except InvalidValueError as error:
            raise InvalidValueError(f"QArray: quant={quant}: {error}") from None

    @property
    def shape(self) -> Shape:
        shape: Shape = self.codes.shape
        return shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self.codes.dtype
        return dtype

    @property
    def device(self) -> str:
        return device_of(self.codes)

    def to(self, device: str) -> "QArray":
        """The array on "cpu", "cuda" or "opencl". Codes that are there already are not copied."""
        return QArray(to_device(self.codes, device), self.quant)

    def __float__(self) -> float:
        if self.size != 1:
            raise InvalidTypeError(f"an array of shape {self.shape} is not one number")
        return float(to_device(zp.dequantize(self, np.float64), "cpu").item())

    def __bool__(self) -> bool:
        return bool(float(self))

    @property
    def _has_views(self) -> bool:
        return self.quant.axis is None and isinstance(self.codes, np.ndarray)

    def reshape(self, *shape: Any) -> Any:
        """As in NumPy, a view of the codes where that is possible."""
        if self._has_views:
            try:
                return QArray(self.codes.reshape(*shape), self.quant)
            except (TypeError, ValueError):
                pass  # The operator explains what is wrong.
        return super().reshape(*shape)

    def __getitem__(self, index: Any) -> Any:
        """As in NumPy. Slices are views, unless the array is per-channel or on a GPU."""
        if not self._has_views:
            return super().__getitem__(index)
        try:
            return QArray(self.codes[index], self.quant)
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidIndexError(f"index: {index!r} on shape {self.shape}: {error}") from None

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidTypeError("a QArray is not a plain array; take its .codes or .dequantize() it")

    def __dlpack__(self, **options: Any) -> Any:
        """Share the codes. DLPack has no place for the quantization."""
        return self.codes.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.codes.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        """An array on a GPU is restored on the host."""
        return QArray, (to_device(self.codes, "cpu"), self.quant)

    def __repr__(self) -> str:
        if not isinstance(self.codes, np.ndarray):
            return f"QArray({self.codes!r}, {self.quant})"
        codes = np.array2string(self.codes, separator=", ", prefix="QArray(")
        return f"QArray({codes}, shape={self.shape}, dtype={self.dtype}, quant={self.quant})"
