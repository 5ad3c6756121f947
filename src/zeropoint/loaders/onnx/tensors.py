"""The element types of ONNX, and the contents of its tensors."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from zeropoint.errors import ModelError
from zeropoint.loaders.limits import MAX_FILE_BYTES, check_limit, check_shape
from zeropoint.loaders.snapshot import Snapshot
from zeropoint.quant import Array, DType

#: Finds a file of external data by its location. A model given as bytes has none.
Folder: TypeAlias = Callable[[str], Snapshot] | None

#: The types that a graph can hold.
TYPES = frozenset(
    np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
)


def element_type(code: int) -> DType:
    """The NumPy type of an ONNX type number, which need not be among `TYPES`."""
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def type_name(dtype: DType) -> str:
    return "string" if dtype.kind == "O" else dtype.name


class TensorReader:
    """Reads tensors from a model's own bytes, or from files in its folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._external_bytes = 0

    def read(self, proto: TensorProto) -> Array:
        check_shape(proto.name, proto.dims)
        try:
            dtype = element_type(proto.data_type)
            if proto.data_location == TensorProto.EXTERNAL:
                return self._external(proto, dtype)
            return numpy_helper.to_array(proto)
        except (ValueError, TypeError, OverflowError, OSError, RuntimeError) as error:
            raise ModelError(f"cannot read tensor {proto.name!r}: {error}") from error

    def _external(self, proto: TensorProto, dtype: DType) -> Array:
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
        inline = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data)
        return numpy_helper.to_array(inline)
