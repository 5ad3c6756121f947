"""Element types. They are NumPy's, so that tensors and kernels need no translation."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

boolean: DType = np.dtype("bool")
i8: DType = np.dtype("int8")
u8: DType = np.dtype("uint8")
i16: DType = np.dtype("int16")
u16: DType = np.dtype("uint16")
i32: DType = np.dtype("int32")
u32: DType = np.dtype("uint32")
i64: DType = np.dtype("int64")
u64: DType = np.dtype("uint64")
f16: DType = np.dtype("float16")
f32: DType = np.dtype("float32")
f64: DType = np.dtype("float64")


def unsigned(dtype: DType) -> DType:
    """The unsigned integer type of the same width."""
    return np.dtype(f"u{dtype.itemsize}")
