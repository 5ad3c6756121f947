"""Run a network so that every tensor of the file reaches memory."""

from collections.abc import Sequence

from zeropoint.loaders.source import Network
from zeropoint.quant import CODE_TYPES, Array

from .array import QArray
from .devices import Options


class Recorder:
    def __init__(self, network: Network, options: Options) -> None:
        self.initial_states = network.states
        self._named, self._inputs = network.tensors, network.graph.inputs
        self._computed = [
            tensor
            for tensor in dict.fromkeys(self._named.values())
            if tensor.data is None and tensor not in self._inputs
        ]
        self._executable = options.prepare(network.graph.computing(self._computed))

    def __call__(self, arrays: Sequence[Array]) -> dict[str, QArray | Array]:
        """The tensors by name, for the inputs and then the states. All are the caller's own."""
        values = dict(zip(self._computed, self._executable(*arrays), strict=True))
        values |= {tensor: x.copy() for tensor, x in zip(self._inputs, arrays, strict=True)}
        tensors: dict[str, QArray | Array] = {}
        for name, tensor in self._named.items():
            if tensor not in values:
                values[tensor] = tensor.values.copy()
            quant = tensor.quant if tensor.dtype in CODE_TYPES else None
            tensors[name] = QArray(values[tensor], quant) if quant else values[tensor]
        return tensors
