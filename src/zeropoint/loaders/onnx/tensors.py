"""The element types of ONNX, and the contents of its tensors."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from zeropoint.errors import ModelError
from zeropoint.loaders.limits import MAX_FILE_BYTES, check_limit, check_shape
from zeropoint.loaders.snapshot import Snapshot
from zeropoint.quant import Array, DType

from .schema import messages

#: Finds a file of external data by its location. A model given as bytes has none.
Folder: TypeAlias = Callable[[str], Snapshot] | None

#: ONNX's names of the types that a graph can hold, with the field that may list their numbers.
_PLAIN = {
    "BOOL": ("bool", "int32_data"),
    "FLOAT16": ("float16", "int32_data"),
    "FLOAT": ("float32", "float_data"),
    "DOUBLE": ("float64", "double_data"),
    **{
        name.upper(): (name, "int32_data") for name in ("int8", "uint8", "int16", "uint16", "int32")
    },
    "UINT32": ("uint32", "uint64_data"),
    "INT64": ("int64", "int64_data"),
    "UINT64": ("uint64", "uint64_data"),
}
_CODES = {
    getattr(messages.TensorProto, name): (np.dtype(dtype), field)
    for name, (dtype, field) in _PLAIN.items()
}
TYPES = frozenset(dtype for dtype, _ in _CODES.values())


def element_type(code: int) -> DType:
    """The NumPy type of an ONNX type number, which need not be among `TYPES`."""
    if code in _CODES:
        return _CODES[code][0]
    from onnx import helper

    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def _contents(proto: messages.TensorProto) -> Array:
    """Only the rare types are worth importing `onnx` for."""
    if proto.data_type not in _CODES or proto.HasField("segment"):
        from onnx import numpy_helper

        return numpy_helper.to_array(proto)
    dtype, field = _CODES[proto.data_type]
    if proto.HasField("raw_data"):
        return np.frombuffer(proto.raw_data, dtype).reshape(proto.dims)
    numbers = np.array(getattr(proto, field), field.removesuffix("_data"))
    if dtype == np.float16:
        numbers = numbers.astype(np.uint16).view(dtype)
    return numbers.astype(dtype).reshape(proto.dims)


def type_name(dtype: DType) -> str:
    return "string" if dtype.kind == "O" else dtype.name


class TensorReader:
    """Reads tensors from a model's own bytes, or from files in its folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._external_bytes = 0

    def read(self, proto: messages.TensorProto) -> Array:
        check_shape(proto.name, proto.dims)
        try:
            dtype = element_type(proto.data_type)
            if proto.data_location == messages.TensorProto.EXTERNAL:
                return self._external(proto, dtype)
            return _contents(proto)
        except (ValueError, TypeError, OverflowError, OSError, RuntimeError) as error:
            raise ModelError(f"cannot read tensor {proto.name!r}: {error}") from error

    def _external(self, proto: messages.TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if self._folder is None:
            raise ModelError(
                f"its external data is in {location!r}, so load the model from its path, "
                "not from bytes"
            )
        file, offset = self._folder(location), int(entries.get("offset", 0))
        available = len(file) - offset
        # Only the length tells the size of the types that share a byte.
        needed = math.prod(proto.dims) * dtype.itemsize if dtype in TYPES else None
        length = int(entries.get("length", available if needed is None else needed))
        if needed not in (None, length):
            raise ModelError(f"its shape takes {needed:,} bytes, but its length is {length:,}")
        if offset < 0 or not 0 <= length <= available:
            raise ModelError(f"{location} does not hold {length:,} bytes at offset {offset:,}")
        self._external_bytes += length
        check_limit("bytes of external data", self._external_bytes, MAX_FILE_BYTES)
        data = file[offset : offset + length]
        if dtype in TYPES:
            return np.frombuffer(data, dtype).reshape(proto.dims)
        inline = messages.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data)
        return _contents(inline)
