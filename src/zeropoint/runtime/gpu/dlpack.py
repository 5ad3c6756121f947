"""DLPack for CUDA memory, by way of NumPy.

NumPy already writes and reads DLPack capsules, with the C destructors that they need. So device
memory poses as a NumPy array, whose elements nobody touches, and only the capsule's device field
is rewritten on the way in or out.
"""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from zeropoint.quant import Array, DType, Shape

#: DLPack's device types.
CPU, CUDA, OPENCL = 1, 2, 4
#: The number by which DLPack names CUDA's default stream, and the one for "do not order".
DEFAULT_STREAM, NO_STREAM = 1, -1

#: The offset of the device field in each kind of capsule.
_DEVICE_FIELD = {b"dltensor": 8, b"dltensor_versioned": 40}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(capsule: object, device: tuple[int, int]) -> object:
    name = _capsule_name(capsule)
    field = _capsule_pointer(capsule, name) + _DEVICE_FIELD[name]
    (ctypes.c_int32 * 2).from_address(field)[:] = list(device)
    return capsule


def export_capsule(
    owner: object,
    address: int,
    shape: Shape,
    dtype: DType,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
) -> object:
    """A capsule for the contiguous array at `address`, which keeps `owner` alive."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}
    posing = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    options: dict[str, Any] = {} if max_version is None else {"max_version": max_version}
    return _relabelled(posing.__dlpack__(**options), device)


@dataclass(frozen=True)
class Imported:
    """Another library's array, which stays alive for as long as this object does."""

    address: int
    shape: Shape
    dtype: DType
    nbytes: int
    contiguous: bool
    #: Wrapped, so that no traceback or debugger prints its elements.
    keeps: object


def import_array(source: Any) -> Imported:
    """Take an array whose producer makes its pending work precede the default stream's."""
    capsule = _relabelled(source.__dlpack__(stream=DEFAULT_STREAM), (CPU, 0))
    offer: Any = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (CPU, 0))
    posing: Array = np.from_dlpack(offer)
    return Imported(
        posing.ctypes.data,
        posing.shape,
        posing.dtype,
        posing.nbytes,
        posing.flags.c_contiguous,
        lambda: posing,
    )
