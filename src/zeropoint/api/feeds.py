"""Check what a caller passes to a model against what the file declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Array, Shape, Spec
from zeropoint.runtime.gpu.array import DeviceArray

from .array import QArray
from .devices import as_array


def accept(declared: Sequence[TensorInfo], given: tuple[Any, ...]) -> tuple[Array, ...]:
    """One array of the declared type for each input, from arguments in order or one dict."""
    arrays = [*given]
    if len(given) == 1 and type(given[0]) not in (np.ndarray, QArray):
        arrays = _unpacked(declared, given[0])
    if len(arrays) != len(declared):
        names = [info.name for info in declared]
        raise InvalidValueError(
            f"the model takes {len(names)} input(s), {names}, got {len(arrays)}"
        )
    for i, array in enumerate(arrays):
        if type(array) is not np.ndarray or array.dtype != declared[i].dtype:
            arrays[i] = _typed(declared[i], array)
    return tuple(arrays)


def _unpacked(declared: Sequence[TensorInfo], only: Any) -> list[Any]:
    if type(only) is not dict and not isinstance(only, Mapping):
        return list(only) if _is_list_of_arrays(only) else [only]
    arrays = [only[info.name] for info in declared if info.name in only]
    if not len(arrays) == len(declared) == len(only):
        names = [info.name for info in declared]
        raise InvalidValueError(f"the model's inputs are {names}, got {list(only)}")
    return arrays


def shape_of(info: TensorInfo, given: Any) -> Shape:
    """A shape, or that of an example array. LiteRT gives shapes as arrays too."""
    lists_sizes = isinstance(given, np.ndarray) and given.ndim == 1 != len(info.shape)
    return Spec(given if lists_sizes else getattr(given, "shape", given), bool).shape


def check_shape(info: TensorInfo, shape: Shape, resizable: bool) -> None:
    """Whether other sizes than the declared ones work is for the graph of a `resizable` file."""
    if not (len(shape) == len(info.shape) if resizable else fits(info, shape)):
        hint = "; add the batch axis with `x[None]`" if fits(info, (1, *shape)) else ""
        raise InvalidValueError(f"{mismatch(info, shape)}{hint}")


def fits(info: TensorInfo, shape: Shape) -> bool:
    return len(shape) == len(info.shape) and all(
        declared in (None, size) for declared, size in zip(info.shape, shape, strict=True)
    )


def mismatch(info: TensorInfo, shape: Shape) -> str:
    return f"input {info.name!r} has shape {info.shape} in the model, got {shape}"


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(item, np.ndarray | QArray | DeviceArray) for item in value
    )


def _typed(info: TensorInfo, value: Any) -> Any:
    if isinstance(value, QArray):
        if info.quant is None:
            raise InvalidTypeError(
                f"input {info.name!r} takes plain {info.dtype} values, got a QArray; "
                "pass its `.dequantize()` or its `.codes`"
            )
        if value.codes.dtype != info.dtype or value.quant.key != info.quant.key:
            raise InvalidValueError(
                f"input {info.name!r} takes {info.dtype} codes with {info.quant}, "
                f"got {value.dtype} codes with {value.quant}"
            )
        return value.codes
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"input {info.name!r} is not an array: {error}") from None
    if array.dtype == info.dtype:
        return array
    if isinstance(array, np.ndarray) and (
        array.dtype.newbyteorder("=") == info.dtype
        or (array.dtype == np.float64 and info.dtype == np.float32)
    ):
        return array.astype(info.dtype)
    problem = f"input {info.name!r} takes {info.dtype}, got {array.dtype}"
    if info.quant is not None and array.dtype.kind == "f":
        problem += (
            f"; if these are real values, pass `zp.quantize(x, zp.{info.quant}, np.{info.dtype})`"
        )
    elif array.dtype == np.uint8 and info.dtype == np.int8:
        problem += "; if these are pixels, subtract 128 with `(x ^ 0x80).view(np.int8)`"
    raise InvalidTypeError(problem)
