"""Arrays that live on a GPU."""

import math
from typing import Any, NoReturn

import numpy as np

from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.quant import Array, DType, Shape

from . import dlpack
from .device import Device, Memory, find_device


class DeviceArray:
    """A contiguous array on a GPU: the codes of a `QArray` there, or a float or index result.

    `to("cpu")` gives a NumPy array. On CUDA, `torch.from_dlpack` and `cupy.from_dlpack` take
    it without a copy.
    """

    __slots__ = ("dtype", "gpu", "memory", "shape")

    def __init__(
        self, gpu: Device, shape: Shape, dtype: DType, memory: Memory | None = None
    ) -> None:
        self.gpu, self.shape, self.dtype = gpu, shape, dtype
        self.memory = gpu.allocate(self.nbytes) if memory is None else memory

    @classmethod
    def from_host(cls, array: Array, gpu: Device) -> "DeviceArray":
        if array.dtype.kind not in "biufc":
            raise InvalidTypeError(f"only numbers can move to {gpu.name}, got {array.dtype}")
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        result = cls(gpu, array.shape, array.dtype)
        if array.size:
            gpu.write(result.memory, array)
        return result

    @classmethod
    def from_dlpack(cls, source: Any) -> "DeviceArray":
        """Share the memory of another library's CUDA array."""
        gpu: Any = find_device(f"cuda:{source.__dlpack_device__()[1]}")
        try:
            imported = dlpack.import_array(source)
        except (BufferError, RuntimeError) as error:
            raise InvalidTypeError(f"cannot share the array on {gpu.name}: {error}") from error
        if not imported.contiguous:
            raise InvalidValueError(
                f"an array on {gpu.name} must be contiguous; pass x.contiguous() from PyTorch "
                "or cupy.ascontiguousarray(x)"
            )
        return cls(gpu, imported.shape, imported.dtype, gpu.adopt(imported))

    @property
    def device(self) -> str:
        return self.gpu.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to(self, device: str) -> "Array | DeviceArray":
        """This array on the device: itself if it is there already, and otherwise a copy."""
        if device == "cpu":
            return self.to_host()
        gpu = find_device(device)
        return self if gpu is self.gpu else DeviceArray.from_host(self.to_host(), gpu)

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        if array.size:
            self.gpu.read(self.memory, array)
        return array

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidTypeError(f"the array is on {self.device}; fetch it with .to('cpu')")

    def __dlpack_device__(self) -> tuple[int, int]:
        driver, _, index = self.device.partition(":")
        return dlpack.CUDA if driver == "cuda" else dlpack.OPENCL, int(index)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        here = self.__dlpack_device__()
        if dl_device is not None and dl_device[0] == dlpack.CPU and copy is not False:
            return self.to_host().__dlpack__(max_version=max_version)
        if here[0] != dlpack.CUDA or tuple(dl_device or here) != here:
            raise BufferError(f"the array on {self.device} must be copied first, with .to(...)")
        gpu: Any = self.gpu
        memory = self.memory
        if copy:
            memory = gpu.allocate(self.nbytes)
            gpu.copy(memory, self.memory, self.nbytes)
        gpu.hand_over(memory, stream)
        return dlpack.export_capsule(
            memory, memory.handle, self.shape, self.dtype, here, max_version
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """It is restored on the host."""
        return np.asarray, (self.to_host(),)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
