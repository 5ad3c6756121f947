"""A graph made ready to run on some device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zeropoint.compiler.explanation import Explanation, Step
from zeropoint.ir import Graph, evaluate
from zeropoint.quant import Array, Spec


class Executable(ABC):
    """Safe to run from many threads at once."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    steps: Explanation
    #: `try_run(*inputs, *outputs)` is the fast way in. It takes any objects, and either runs
    #: and returns True, or does nothing and returns False: then check them and use `run`.
    try_run: Callable[..., bool] = staticmethod(lambda *arrays: False)
    #: `empty(shape, dtype)` makes an output that `try_run` takes.
    empty: Callable[..., Any] = staticmethod(np.empty)

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fill the outputs. Shapes and types must be right; strides and overlap may be anything."""

    def memory(self) -> dict[int, float]:
        """The bytes that it holds, by the `id` of their owner, since some may be shared."""
        return {id(self): math.inf}

    def __call__(self, *inputs: Array) -> list[Array]:
        outputs = [np.empty(spec.shape, spec.dtype) for spec in self.outputs]
        if not self.try_run(*inputs, *outputs):
            self.run(inputs, outputs)
        return outputs


class ReferenceExecutable(Executable):
    """Runs the operators' NumPy definitions, on the graph exactly as it was given."""

    def __init__(self, graph: Graph) -> None:
        graph.verify()
        self._graph = graph
        self.inputs = tuple(tensor.spec for tensor in graph.inputs)
        self.outputs = tuple(tensor.spec for tensor in graph.outputs)
        self.steps = Explanation(
            Step("reference", (n.op.name,), "The NumPy definition", n.output.name, n.output.spec)
            for n in graph.nodes
        )

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        results = [result.copy() for result in evaluate(self._graph, inputs)]
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
