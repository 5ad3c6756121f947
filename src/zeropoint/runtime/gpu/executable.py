"""Run a program on a GPU, where its constants and its arena stay."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from zeropoint.compiler.gpu import Dispatch, GpuProgram, HostCall
from zeropoint.ir import Graph
from zeropoint.quant import Array, Spec
from zeropoint.runtime.executable import Executable

from .array import DeviceArray
from .device import Device, Memory, Replay


class GpuExecutable(Executable):
    """Takes and fills host and device arrays alike. Only a host output waits for the device."""

    def __init__(
        self, program: GpuProgram, gpu: Device, on_host: Callable[[Graph], Executable]
    ) -> None:
        self.inputs, self.outputs, self.steps = program.inputs, program.outputs, program.steps
        self._gpu, self.empty = gpu, partial(DeviceArray, gpu)
        self._ends = [(spec.shape, spec.dtype) for spec in (*self.inputs, *self.outputs)]
        constants = np.zeros(program.constants.size, np.uint8)
        program.constants.write(constants)
        self._resident = [
            DeviceArray.from_host(constants, gpu).memory,
            gpu.allocate(program.arena_bytes),
        ]
        self._stages: list[Replay] = []
        for is_dispatch, group in groupby(program.calls, lambda call: isinstance(call, Dispatch)):
            calls: list[Any] = list(group)
            if is_dispatch:
                self._stages.append(gpu.record(calls))
            else:
                self._stages += [self._host_stage(call, on_host(call.graph)) for call in calls]
        # Runs share the arena. The queue keeps them apart, once each is queued in one piece.
        self._lock = threading.Lock()

    def _host_stage(self, call: HostCall, executable: Executable) -> Replay:
        gpu = self._gpu

        def stage(slots: Sequence[Memory]) -> None:
            arrays = [np.empty(spec.shape, spec.dtype) for spec in executable.inputs]
            for array, place in zip(arrays, call.inputs, strict=True):
                if array.size:
                    gpu.read(slots[place.slot], array, place.offset)
            (result,) = executable(*arrays)
            gpu.write(slots[call.output.slot], result, call.output.offset)

        return stage

    def try_run(self, *arrays: Any) -> bool:
        """Queue a run, if all inputs and outputs can be used where they lie."""
        if len(arrays) != len(self._ends):
            return False
        for array, end in zip(arrays, self._ends, strict=True):
            if not self._usable(array) or (array.shape, array.dtype) != end:
                return False
        for i in range(len(self.inputs), len(arrays)):
            if any(arrays[i].memory.overlaps(other.memory) for other in arrays[:i]):
                return False
        self._queue(arrays)
        return True

    def __call__(self, *inputs: Any) -> list[Any]:
        """The outputs: on the device if any input is, and otherwise on the host."""
        results = [self._empty(spec) for spec in self.outputs]
        self._queue([*map(self._readable, inputs), *results])
        if any(isinstance(array, DeviceArray) for array in inputs):
            return results
        return [result.to_host() for result in results]

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        sources = [self._readable(array) for array in inputs]
        results: list[DeviceArray] = []
        for output, spec in zip(outputs, self.outputs, strict=True):
            direct = self._usable(output) and not any(
                output.memory.overlaps(other.memory) for other in (*sources, *results)
            )
            results.append(output if direct else self._empty(spec))
        self._queue(sources + results)
        for output, result in zip(outputs, results, strict=True):
            if output is result or not result.size:
                continue
            if not isinstance(output, DeviceArray):
                output[...] = result.to_host()
            elif output.gpu is self._gpu:
                self._gpu.copy(output.memory, result.memory, result.nbytes)
            else:
                output.gpu.write(output.memory, result.to_host())

    def _queue(self, arrays: Sequence[DeviceArray]) -> None:
        slots = self._resident + [array.memory for array in arrays]
        with self._lock:
            for stage in self._stages:
                stage(slots)

    def _empty(self, spec: Spec) -> DeviceArray:
        return DeviceArray(self._gpu, spec.shape, spec.dtype)

    def _usable(self, array: Array | DeviceArray) -> bool:
        return isinstance(array, DeviceArray) and array.gpu is self._gpu and array.memory.aligned

    def _readable(self, array: Array | DeviceArray) -> DeviceArray:
        if not isinstance(array, DeviceArray):
            return DeviceArray.from_host(array, self._gpu)
        if array.gpu is not self._gpu:
            return DeviceArray.from_host(array.to_host(), self._gpu)
        if array.memory.aligned:
            return array
        copy = DeviceArray(self._gpu, array.shape, array.dtype)
        self._gpu.copy(copy.memory, array.memory, array.nbytes)
        return copy
