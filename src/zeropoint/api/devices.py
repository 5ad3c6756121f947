"""Where and how a graph runs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.compiler.gpu import compile_for_gpu
from zeropoint.errors import DeviceError, InvalidValueError
from zeropoint.ir import Graph
from zeropoint.runtime.cpu import CpuExecutable
from zeropoint.runtime.executable import Executable, ReferenceExecutable
from zeropoint.runtime.gpu import dlpack
from zeropoint.runtime.gpu.array import DeviceArray
from zeropoint.runtime.gpu.device import DRIVERS, devices_of, find_device, is_gpu
from zeropoint.runtime.gpu.executable import GpuExecutable
from zeropoint.target import Target, resolve_target, system

_MAX_THREADS = 1024
_default_threads: int | None = None


def _checked(threads: int | None) -> int | None:
    if threads is None:
        return None
    whole = isinstance(threads, int | np.integer) and not isinstance(threads, bool)
    if not (whole and 1 <= threads <= _MAX_THREADS):
        raise InvalidValueError(f"threads must be from 1 to {_MAX_THREADS}, got {threads!r}")
    return int(threads)


def set_threads(threads: int | None) -> None:
    """Set the threads for direct calls, and the default for `compile` and `load`.

    None restores the default: the cores that this process may use.
    """
    global _default_threads
    _default_threads = _checked(threads)


def as_array(x: Any) -> Any:
    """`np.asarray`, except that an array on a GPU stays there, as a `DeviceArray`."""
    if type(x) is np.ndarray or isinstance(x, DeviceArray):
        return x
    if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == dlpack.CUDA:
        return DeviceArray.from_dlpack(x)
    return np.asarray(x)


def device_of(*arrays: Any) -> str:
    """Where an operator on these arrays runs: on the GPU that holds any of them, else "cpu"."""
    names = sorted({array.device for array in arrays if isinstance(array, DeviceArray)})
    if len(names) > 1:
        raise InvalidValueError(
            f"the arrays are on {' and '.join(names)}; bring them together with .to(...)"
        )
    return names[0] if names else "cpu"


def to_device(array: Any, device: str) -> Any:
    """A plain array on the device: itself if it is there already, and otherwise a copy."""
    array = as_array(array)
    if isinstance(array, DeviceArray):
        return array.to(device)
    return array if device == "cpu" else DeviceArray.from_host(array, find_device(device))


def synchronize(device: str) -> None:
    """Wait for the work queued on a GPU. Only timing needs this: fetching a result waits too."""
    if device != "cpu":
        find_device(device).synchronize()


def describe_gpus() -> list[tuple[str, str]]:
    """The name and model of each GPU; for a driver without any, its name and what is missing."""
    rows = []
    for driver in DRIVERS:
        try:
            rows += [
                (gpu.name, f"{gpu.model}, {gpu.memory_bytes / 2**30:.1f} GiB")
                for gpu in devices_of(driver)
            ]
        except DeviceError as error:
            rows.append((driver, f"unavailable: {error}"))
    return rows


@dataclass(frozen=True)
class Options:
    """The options that `compile` and `load` share."""

    device: str = "cpu"
    target: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if is_gpu(self.device):
            find_device(self.device)
        elif self.device not in ("cpu", "reference"):
            raise InvalidValueError(
                "device must be 'cpu', 'reference', 'cuda' or 'opencl', the last two also with "
                f"':N', got {self.device!r}"
            )
        resolve_target(self.target)
        object.__setattr__(self, "threads", _checked(self.threads))

    def check_arrays(self, arrays: Iterable[Any]) -> None:
        """Refuse arrays on a GPU, unless this is one: fetching them unasked would hide the cost."""
        if not is_gpu(self.device) and (device := device_of(*arrays)) != "cpu":
            raise InvalidValueError(
                f"an array is on {device}, but this was compiled for {self.device!r}; "
                f"fetch the array with .to('cpu'), or compile with device={device!r}"
            )

    def prepare(self, graph: Graph, *, specialised: bool = True) -> Executable:
        if self.device == "reference":
            return ReferenceExecutable(graph)
        if self.device != "cpu":
            gpu = find_device(self.device)
            on_host = functools.partial(
                replace(self, device="cpu").prepare, specialised=specialised
            )
            return GpuExecutable(
                compile_for_gpu(graph, gpu.target, specialised=specialised), gpu, on_host
            )
        target, threads = self.cpu()
        program = compile_for_cpu(graph, target, threads, specialised=specialised)
        return CpuExecutable(program, threads)

    def cpu(self) -> tuple[Target, int]:
        """The target and the number of threads, with the defaults as they are now."""
        threads = self.threads or _default_threads or system.usable_cores()
        return resolve_target(self.target), threads
