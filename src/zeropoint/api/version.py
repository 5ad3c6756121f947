"""A model compiled for one set of input shapes."""

from dataclasses import replace
from typing import Any

import numpy as np

from zeropoint import quant
from zeropoint.ir import Graph, Tensor
from zeropoint.ops.elementwise import Unary
from zeropoint.quant import CODE_TYPES, Array, Shape
from zeropoint.runtime.executable import Executable
from zeropoint.runtime.gpu.array import DeviceArray

from .devices import Options, to_device


class Version:
    def __init__(
        self,
        executable: Executable,
        initial_states: tuple[Array, ...],
        tensor_shapes: dict[str, Shape],
        options: Options,
        *,
        trusts_values: bool,
    ) -> None:
        """`trusts_values` says that the code holds for particular values of some inputs only."""
        self.executable, self.initial_states = executable, initial_states
        #: The shape of each tensor by its name in the file.
        self.tensor_shapes = tensor_shapes
        #: The shape and type of each output, then of each next state.
        self.results = tuple((spec.shape, spec.dtype) for spec in executable.outputs)
        self.empty = executable.empty
        # The native entry checks shapes and types, but no values.
        self.try_run = Executable.try_run if trusts_values else executable.try_run
        self._options = options
        #: By an output's position, and whether it is on a GPU.
        self._converters: dict[tuple[int, bool], Executable] = {}

    def dequantize(self, outputs: list[Any]) -> list[Array]:
        """Replace each quantized output by its real values."""
        for i, codes in enumerate(outputs):
            spec, on_gpu = self.executable.outputs[i], type(codes) is DeviceArray
            if spec.quant is None:
                continue
            if spec.dtype in CODE_TYPES:
                converter = self._converters.get((i, on_gpu)) or self._converter(i, on_gpu)
                (outputs[i],) = converter(codes)
            else:
                values = quant.dequantize(to_device(codes, "cpu"), spec)
                outputs[i] = to_device(values, codes.device)
        return outputs

    def _converter(self, position: int, on_gpu: bool) -> Executable:
        options, graph = self._options, Graph([Tensor(self.executable.outputs[position])])
        if not on_gpu and options.device != "reference":
            options = replace(options, device="cpu")
        graph.outputs = [graph.add(Unary("requantize"), *graph.inputs, dtype=np.float32)]
        converter = self._converters[position, on_gpu] = options.prepare(graph, specialised=False)
        return converter
