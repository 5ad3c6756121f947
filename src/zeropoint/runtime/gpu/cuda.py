"""NVIDIA GPUs, through the driver alone.

All work goes to the default stream of the primary context, which PyTorch and CuPy use too unless
told otherwise. So arrays usually pass between them and us with no waiting at all.
"""

import collections
import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from zeropoint.codegen.llvm.nvptx import ENTRY, OVERLAPPING_LAUNCHES, compile_to_ptx
from zeropoint.compiler.gpu import Dispatch, Place
from zeropoint.errors import DeviceError
from zeropoint.lang.gpu import WIDEST
from zeropoint.quant import Array
from zeropoint.runtime.cache import cached
from zeropoint.target.gpu import GpuTarget

from . import dlpack
from .device import FORKED, NO_ROOM, Device, Memory, Replay

_STREAM = cu.CUstream(dlpack.DEFAULT_STREAM)
_Attribute = cu.CUdevice_attribute
#: The share of the card's memory that stays with us for reuse after it is freed.
_KEPT_SHARE = 1 / 16
_ADVICE = {
    cu.CUresult.CUDA_ERROR_NOT_INITIALIZED: f"; {FORKED}",
    cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY: f"; {NO_ROOM}",
    cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION: "; update NVIDIA's driver",
}


def _check(returned: tuple[Any, ...]) -> Any:
    """The first result of a driver call, if it has one."""
    if returned[0]:
        _, meaning = cu.cuGetErrorString(returned[0])
        problem = f"CUDA reports {returned[0].name}: {(meaning or b'').decode()}"
        raise DeviceError(problem + _ADVICE.get(returned[0], ""))
    return returned[1] if len(returned) > 1 else None


def discover() -> list[Device]:
    try:
        _check(cu.cuInit(0))
        count = _check(cu.cuDeviceGetCount())
    except RuntimeError as error:  # The bindings raise this when the driver's library is missing.
        cause = str(error).partition("\n")[0]
        raise DeviceError(
            f"CUDA cannot start ({cause}). It needs an NVIDIA GPU and its driver: check that "
            "`nvidia-smi` lists the GPU and that CUDA_VISIBLE_DEVICES does not hide it"
        ) from error
    return [CudaDevice(index) for index in range(count)]


@dataclass(eq=False)
class CudaMemory(Memory):
    """The handle is the address."""

    #: Whether work on another stream than ours may be using it.
    lent: bool = False

    @property
    def aligned(self) -> bool:
        return bool(self.handle % WIDEST == 0)

    def overlaps(self, other: Memory) -> bool:
        return bool(-self.nbytes < self.handle - other.handle < other.nbytes)


class _Current:
    """Makes a context the calling thread's for a `with` block, and then restores its own."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        _check(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def release(self, owner: object, destroy: Callable[[Any], object], handle: Any) -> None:
        """Destroy the handle when its owner is gone, after the work that may still use it."""

        def finish() -> None:
            with contextlib.suppress(DeviceError), self:
                cu.cuStreamSynchronize(_STREAM)
                destroy(handle)

        weakref.finalize(owner, finish).atexit = False


class _Kernel:
    """Loaded code, which stays loaded for as long as this object lives."""

    def __init__(self, ptx: bytes, current: _Current) -> None:
        module = _check(cu.cuModuleLoadData(ptx + b"\0"))
        current.release(self, cu.cuModuleUnload, module)
        self.function = _check(cu.cuModuleGetFunction(module, ENTRY.encode()))


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self._device = _check(cu.cuDeviceGet(index))
        self.name = f"cuda:{index}"
        self.model = _check(cu.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode()
        self.memory_bytes = _check(cu.cuDeviceTotalMem(self._device))
        capability = 10 * self._attribute(
            _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        ) + self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.target = GpuTarget(
            cores=self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            capability=capability,
            tensor_cores=capability >= 80,
        )
        self._pool: Any = None
        self._loaded: weakref.WeakValueDictionary[str, _Kernel] = weakref.WeakValueDictionary()
        #: Keeps the latest kernels loaded after their programs are gone.
        self._recent: collections.deque[_Kernel] = collections.deque(maxlen=512)
        #: Other libraries' arrays, each with the event after which we no longer use it.
        self._borrowed: collections.deque[tuple[Any, object]] = collections.deque()

    def _attribute(self, attribute: Any) -> int:
        return int(_check(cu.cuDeviceGetAttribute(attribute, self._device)))

    def open(self) -> None:
        if self._pool is not None:
            return
        self.current = _Current(_check(cu.cuDevicePrimaryCtxRetain(self._device)))
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = int(self._device)
        with self.current:
            pool = _check(cu.cuMemPoolCreate(properties))
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            kept = cu.cuuint64_t(int(self.memory_bytes * _KEPT_SHARE))
            _check(cu.cuMemPoolSetAttribute(pool, threshold, kept))
        self._pool = pool

    # Memory.

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self.memory_bytes:
            raise self.out_of_memory(nbytes)
        with self.current:
            returned = cu.cuMemAllocFromPoolAsync(max(nbytes, 1), self._pool, _STREAM)
        if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise self.out_of_memory(nbytes)
        return CudaMemory(int(_check(returned)), nbytes, self._free)

    def _free(self, memory: CudaMemory) -> None:
        with self.current:
            if memory.lent:
                cu.cuCtxSynchronize()
            cu.cuMemFreeAsync(memory.handle, _STREAM)

    def adopt(self, imported: dlpack.Imported) -> Memory:
        """Another library's memory, which returns to it only after our queued work is done."""

        def give_back(memory: CudaMemory) -> None:
            with self.current:
                if memory.lent:
                    cu.cuCtxSynchronize()
                self._borrowed.append((self._event(), imported))
                self._return_borrowed()

        return CudaMemory(imported.address, imported.nbytes, give_back)

    def _event(self) -> Any:
        """An event that happens after all work queued so far."""
        event = _check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _check(cu.cuEventRecord(event, _STREAM))
        return event

    def _return_borrowed(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                oldest = self._borrowed.popleft()
                if cu.cuEventQuery(oldest[0])[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                    self._borrowed.appendleft(oldest)
                    return
                cu.cuEventDestroy(oldest[0])

    def hand_over(self, memory: CudaMemory, stream: int | None) -> None:
        """Make a DLPack consumer's stream wait for the work queued so far."""
        if stream in (None, 0, dlpack.DEFAULT_STREAM):
            return
        memory.lent = True
        if stream != dlpack.NO_STREAM:
            with self.current:
                event = self._event()
                _check(cu.cuStreamWaitEvent(cu.CUstream(stream), event, 0))
                _check(cu.cuEventDestroy(event))

    def write(self, memory: Memory, array: Array, offset: int = 0) -> None:
        with self.current:
            _check(cu.cuMemcpyHtoD(memory.handle + offset, array.ctypes.data, array.nbytes))

    def read(self, memory: Memory, array: Array, offset: int = 0) -> None:
        with self.current:
            _check(cu.cuMemcpyDtoH(array.ctypes.data, memory.handle + offset, array.nbytes))
            self._return_borrowed()

    def copy(self, destination: Memory, source: Memory, nbytes: int) -> None:
        with self.current:
            _check(cu.cuMemcpyDtoDAsync(destination.handle, source.handle, nbytes, _STREAM))

    def synchronize(self) -> None:
        with self.current:
            _check(cu.cuStreamSynchronize(_STREAM))
            self._return_borrowed()

    # Code.

    def _kernel(self, dispatch: Dispatch) -> _Kernel:
        kernel = self._loaded.get(dispatch.key)
        if kernel is None:
            ptx = cached(
                f"{dispatch.key} {self.target}",
                lambda: compile_to_ptx(dispatch.function, self.target).encode(),
            )
            kernel = self._loaded[dispatch.key] = _Kernel(ptx, self.current)
            self._recent.append(kernel)
        return kernel

    def record(self, dispatches: Sequence[Dispatch]) -> Replay:
        with self.current:
            calls = [_Call(self._kernel(dispatch), dispatch) for dispatch in dispatches]
        if len(calls) > 1:
            return _Graph(self, calls)
        return functools.partial(self._launch, calls[0])

    def _launch(self, call: "_Call", slots: Sequence[Memory]) -> None:
        call.point_at(slots)
        with self.current:
            call.launch(_STREAM)


class _Call:
    """A kernel with its arguments, laid out as the driver reads them."""

    def __init__(self, kernel: _Kernel, dispatch: Dispatch) -> None:
        self._kernel = kernel
        self._places = [(i, a) for i, a in enumerate(dispatch.arguments) if isinstance(a, Place)]
        self.slots = {place.slot for _, place in self._places}
        self._words = (ctypes.c_uint64 * len(dispatch.arguments))(
            *(
                0 if isinstance(argument, Place) else int.from_bytes(argument.tobytes(), "little")
                for argument in dispatch.arguments
            )
        )
        self._table = ctypes.addressof(self._words) + 8 * np.arange(
            len(self._words), dtype=np.uint64
        )
        self._arguments = self._table.ctypes.data
        self._config, self._node = cu.CUlaunchConfig(), cu.CUDA_KERNEL_NODE_PARAMS()
        for shape in (self._config, self._node):
            shape.gridDimX, shape.gridDimY, shape.gridDimZ = dispatch.groups, 1, 1
            shape.blockDimX, shape.blockDimY, shape.blockDimZ = dispatch.function.threads, 1, 1
        self._node.func, self._node.kernelParams = kernel.function, self._arguments

    def overlap_previous(self) -> None:
        """Start before the previous kernel ends. The code itself waits for that one's results."""
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        self._config.attrs, self._config.numAttrs = [attribute], 1

    def point_at(self, slots: Sequence[Memory]) -> None:
        for position, (slot, offset) in self._places:
            self._words[position] = slots[slot].handle + offset

    def launch(self, stream: Any) -> None:
        self._config.hStream = stream
        _check(cu.cuLaunchKernelEx(self._config, self._kernel.function, self._arguments, 0))

    def update(self, graph: Any, node: Any) -> None:
        _check(cu.cuGraphExecKernelNodeSetParams(graph, node, self._node))


class _Graph:
    """Calls as one CUDA graph. When an array moves, only the nodes that use it are updated."""

    def __init__(self, device: CudaDevice, calls: Sequence[_Call]) -> None:
        self._current, self._calls = device.current, calls
        self._addresses: list[int] = []
        self._nodes: list[Any] = []
        self._graph: Any = None
        if device.target.capability >= OVERLAPPING_LAUNCHES:
            for call in calls[1:]:
                call.overlap_previous()

    def _capture(self, slots: Sequence[Memory]) -> None:
        stream = _check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _check(cu.cuStreamBeginCapture(stream, mode))
        try:
            self._nodes = []
            for call in self._calls:
                call.point_at(slots)
                call.launch(stream)
                _, _, _, _, latest, *_ = cu.cuStreamGetCaptureInfo(stream)
                self._nodes.append(cu.CUgraphNode(int(latest[0])))
        finally:
            ended = cu.cuStreamEndCapture(stream)
            cu.cuStreamDestroy(stream)
        template = _check(ended)
        self._current.release(self, cu.cuGraphDestroy, template)
        self._graph = _check(cu.cuGraphInstantiate(template, 0))
        self._current.release(self, cu.cuGraphExecDestroy, self._graph)

    def __call__(self, slots: Sequence[Memory]) -> None:
        addresses = [memory.handle for memory in slots]
        with self._current:
            if self._graph is None:
                self._capture(slots)
            elif addresses != self._addresses:
                moved = {i for i, address in enumerate(addresses) if address != self._addresses[i]}
                for call, node in zip(self._calls, self._nodes, strict=True):
                    if not moved.isdisjoint(call.slots):
                        call.point_at(slots)
                        call.update(self._graph, node)
            self._addresses = addresses
            _check(cu.cuGraphLaunch(self._graph, _STREAM))
