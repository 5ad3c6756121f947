"""OpenCL devices, through pyopencl."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl

from zeropoint.codegen.opencl import print_program
from zeropoint.compiler.gpu import FIRST_ARRAY, Dispatch, Place
from zeropoint.errors import DeviceError
from zeropoint.lang.gpu import GpuFunction
from zeropoint.quant import Array
from zeropoint.runtime.cache import cached
from zeropoint.target.gpu import GpuTarget

from .device import FORKED, Device, Memory, Replay

cl: Any = pyopencl

#: The built programs that a device keeps loaded.
_PROGRAMS = 256
#: A new buffer costs far more than a kernel. So freed ones are kept for reuse: at most so many,
#: within this share of the device's memory.
_SPARES, _KEPT_SHARE = 32, 1 / 16


def discover() -> list[Device]:
    """Every OpenCL device, the GPUs first."""
    found = []
    for platform in _or_none(cl.get_platforms):
        found += _or_none(platform.get_devices)
    if not found:
        raise DeviceError(
            "no OpenCL device was found; install the OpenCL driver of your GPU's maker, or "
            "PoCL to run on the CPU (pocl-opencl-icd on Debian and Ubuntu)"
        )
    found.sort(key=lambda device: not device.type & cl.device_type.GPU)
    return [OpenClDevice(device, index) for index, device in enumerate(found)]


def _or_none(query: Callable[[], list[Any]]) -> list[Any]:
    """OpenCL reports an empty list as an error."""
    try:
        return query()
    except cl.Error:
        return []


def _describe(device: Any) -> GpuTarget:
    floats, capability = device.single_fp_config, 0
    if "cl_nv_device_attribute_query" in device.extensions:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return GpuTarget(
        cores=device.max_compute_units,
        threads=min(GpuTarget.threads, 1 << device.max_work_group_size.bit_length() - 1),
        capability=capability,
        exact_division=bool(floats & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        subnormals=bool(floats & cl.device_fp_config.DENORM),
    )


class OpenClDevice(Device):
    def __init__(self, device: Any, index: int) -> None:
        self.name, self.model = f"opencl:{index}", device.name.strip()
        self.memory_bytes, self.target = device.global_mem_size, _describe(device)
        self._device = device
        self.queue: Any = None
        self._programs: dict[tuple[str, ...], Any] = {}
        #: The size of each buffer that is free, the oldest first.
        self._spare: dict[Any, int] = {}
        self._process = os.getpid()

    def open(self) -> None:
        with self._reporting():
            self.queue = self.queue or cl.CommandQueue(cl.Context([self._device]))

    @contextmanager
    def _reporting(self, nbytes: int = 0) -> Iterator[None]:
        """Drivers allocate lazily, so any call may find that `nbytes` do not fit."""
        if os.getpid() != self._process:
            raise DeviceError(f"{self.name} was used by this process's parent; {FORKED}")
        try:
            yield
        except cl.MemoryError as error:
            self._spare.clear()
            raise self.out_of_memory(nbytes) from error
        except cl.Error as error:
            raise DeviceError(f"{self.name} ({self.model}) failed: {error}") from error

    def allocate(self, nbytes: int) -> Memory:
        for buffer, size in self._spare.copy().items():
            if size == nbytes and self._spare.pop(buffer, None) is not None:
                return Memory(buffer, nbytes, self._free)
        if nbytes > self._device.max_mem_alloc_size:
            raise self.out_of_memory(nbytes)
        with self._reporting(nbytes):
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
        return Memory(buffer, nbytes, self._free)

    def _free(self, memory: Memory) -> None:
        """The queue is in order, so the buffer's next user comes after its last."""
        self._spare[memory.handle] = memory.nbytes
        room = self.memory_bytes * _KEPT_SHARE
        for age, (buffer, size) in enumerate(reversed(self._spare.copy().items())):
            if age < _SPARES and size <= room:
                room -= size
            else:
                self._spare.pop(buffer, None)

    def write(self, memory: Memory, array: Array, offset: int = 0) -> None:
        with self._reporting(memory.nbytes):
            cl.enqueue_copy(self.queue, memory.handle, array, dst_offset=offset)

    def read(self, memory: Memory, array: Array, offset: int = 0) -> None:
        with self._reporting(memory.nbytes):
            cl.enqueue_copy(self.queue, array, memory.handle, src_offset=offset)

    def copy(self, destination: Memory, source: Memory, nbytes: int) -> None:
        with self._reporting(nbytes):
            cl.enqueue_copy(self.queue, destination.handle, source.handle, byte_count=nbytes)

    def synchronize(self) -> None:
        with self._reporting():
            self.queue.finish()

    def _program(self, functions: dict[str, GpuFunction]) -> Any:
        """One program for all the functions, since each build has a large fixed cost."""
        keys, device, context = tuple(functions), self._device, self.queue.context
        options = ["-cl-std=CL1.2", "-w"]
        if self.target.exact_division:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if not self.target.subnormals:
            options.append("-cl-denorms-are-zero")

        def build() -> bytes:
            named = {f"k{i}": function for i, function in enumerate(functions.values())}
            source = cl.Program(context, print_program(named, self.target))
            return bytes(source.build(options, cache_dir=False).binaries[0])

        program = self._programs.pop(keys, None)
        if program is None:
            driver = f"{device.platform.version} {device.name} {device.driver_version}"
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                binary = cached(f"{keys} {driver} {self.target}", build)
                program = cl.Program(context, [device], [binary]).build(options)
        self._programs[keys] = program
        for oldest in list(self._programs)[:-_PROGRAMS]:
            self._programs.pop(oldest, None)
        return program

    def record(self, dispatches: Sequence[Dispatch]) -> Replay:
        functions = {dispatch.key: dispatch.function for dispatch in dispatches}
        names = {key: f"k{i}" for i, key in enumerate(functions)}
        with self._reporting():
            program = self._program(functions)
            calls = [_Call(cl.Kernel(program, names[d.key]), d) for d in dispatches]

        def replay(slots: Sequence[Memory]) -> None:
            with self._reporting(sum(memory.nbytes for memory in slots)):
                for call in calls:
                    call(self.queue, slots)
                self.queue.flush()

        return replay


class _Call:
    """A kernel object, which remembers its arguments from one run to the next."""

    def __init__(self, kernel: Any, dispatch: Dispatch) -> None:
        threads = dispatch.function.threads
        self._kernel, self._sizes = kernel, ((dispatch.groups * threads,), (threads,))
        #: The parameters that still need a buffer, with its slot.
        self._unbound: list[tuple[int, int]] = []
        position = 0
        for argument in dispatch.arguments:
            if isinstance(argument, Place):
                self._unbound.append((position, argument.slot))
                position, argument = position + 1, np.uint64(argument.offset)
            kernel.set_arg(position, argument.tobytes())
            position += 1

    def __call__(self, queue: Any, slots: Sequence[Memory]) -> None:
        for position, slot in self._unbound:
            self._kernel.set_arg(position, slots[slot].handle)
        self._unbound = [entry for entry in self._unbound if entry[1] >= FIRST_ARRAY]
        cl.enqueue_nd_range_kernel(queue, self._kernel, *self._sizes)
