"""What a GPU driver must provide, and how a device is found by its name."""

import contextlib
import functools
import importlib
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from zeropoint.compiler.gpu import Dispatch
from zeropoint.errors import DeviceError, InvalidValueError
from zeropoint.quant import Array
from zeropoint.target.gpu import GpuTarget

#: Each driver with the package that its extra installs.
DRIVERS = {"cuda": "cuda-bindings", "opencl": "pyopencl"}
_NAME = re.compile(rf"({'|'.join(DRIVERS)})(?::([0-9]{{1,4}}))?")

FORKED = "a GPU does not survive a fork, so start processes with the method 'spawn'"
NO_ROOM = "use a smaller batch, release other arrays and models on it, or use device='cpu'"


@dataclass(eq=False)
class Memory:
    """Bytes on a device, which stay allocated for as long as this object lives."""

    #: The driver's own reference to them.
    handle: Any
    nbytes: int
    release: Callable[[Any], None]

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # At exit the driver may be gone before us.
            self.release(self)

    @property
    def aligned(self) -> bool:
        """Whether kernels may use their widest loads and stores from the first byte on."""
        return True

    def overlaps(self, other: "Memory") -> bool:
        return self is other


#: Queues recorded dispatches, given the memory for each of the program's slots.
Replay = Callable[[Sequence[Memory]], None]


class Device(ABC):
    """One GPU with one queue: all that is asked of it happens in order."""

    #: Such as "cuda:0".
    name: str
    #: The maker's name for it.
    model: str
    memory_bytes: int
    target: GpuTarget

    @abstractmethod
    def open(self) -> None:
        """Make the queue, unless it exists. Listing devices does not, since it takes memory."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def write(self, memory: Memory, array: Array, offset: int = 0) -> None:
        """Copy a contiguous, non-empty array in. It may be changed as soon as this returns."""

    @abstractmethod
    def read(self, memory: Memory, array: Array, offset: int = 0) -> None:
        """Wait for the queue, and fill a contiguous, non-empty array."""

    @abstractmethod
    def copy(self, destination: Memory, source: Memory, nbytes: int) -> None: ...

    @abstractmethod
    def record(self, dispatches: Sequence[Dispatch]) -> Replay:
        """Build the dispatches' code. The result serves one thread at a time."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all that was queued has happened."""

    def out_of_memory(self, nbytes: int) -> DeviceError:
        return DeviceError(
            f"{self.name} ({self.model}, {self.memory_bytes / 2**20:,.0f} MiB) has no room for "
            f"{nbytes / 2**20:,.1f} MiB more; {NO_ROOM}"
        )


def is_gpu(name: object) -> bool:
    return isinstance(name, str) and _NAME.fullmatch(name) is not None


_discovery = threading.Lock()


@functools.cache
def _discover(driver: str) -> Sequence[Device]:
    try:
        module = importlib.import_module(f"{__package__}.{driver}")
    except ImportError as error:
        raise DeviceError(
            f"device {driver!r} needs the package {DRIVERS[driver]} ({error}); "
            f"install it with: pip install 'zeropoint[{driver}]'"
        ) from error
    found: Sequence[Device] = module.discover()
    return found


def devices_of(driver: str) -> Sequence[Device]:
    """The driver's devices, at least one; otherwise an error that says what is missing."""
    with _discovery:
        return _discover(driver)


def find_device(name: str) -> Device:
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise InvalidValueError(
            f"device must be 'cpu', 'cuda' or 'opencl', the last two also with ':N', got {name!r}"
        )
    devices, index = devices_of(match[1]), int(match[2] or 0)
    if index >= len(devices):
        known = ", ".join(f"{device.name!r} ({device.model})" for device in devices)
        raise DeviceError(f"there is no device {name!r}; choose from {known}")
    with _discovery:
        devices[index].open()
    return devices[index]
