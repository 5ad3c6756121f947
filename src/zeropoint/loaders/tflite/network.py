"""Turn a subgraph into a network, operator by operator."""

from collections.abc import Sequence

import numpy as np

from zeropoint.errors import InvalidTypeError, InvalidValueError, ModelError, UnsupportedError
from zeropoint.ir import Graph, Node, Tensor, evaluate
from zeropoint.loaders import limits
from zeropoint.loaders.source import Network
from zeropoint.quant import Array, Shape, Spec

from .file import Operator, Subgraph
from .layer import CONVERTERS, Layer


class NetworkBuilder:
    def __init__(self, subgraph: Subgraph, arithmetic: str) -> None:
        self._subgraph = subgraph
        self._declared = subgraph.tensors
        self._arithmetic = arithmetic
        self._folded_bytes = 0
        self._graph = Graph()
        #: The present value of each of the file's tensors, in the order of first use.
        self._values: dict[int, Tensor] = {}
        #: The initial value of each tensor that lives on between calls.
        self._states: dict[int, Array] = {}
        #: One line for each node that cannot run.
        self._reasons: list[str] = []

    def build(self, shapes: Sequence[Shape]) -> Network:
        subgraph = self._subgraph
        for index, shape in zip(subgraph.inputs, shapes, strict=True):
            declared = self._declared[index]
            if declared.unsupported:
                self._reasons.append(f"input {declared.name!r} {declared.unsupported}")
            self._values[index] = Tensor(declared.spec.with_shape(shape), declared.name)
            self._graph.inputs.append(self._values[index])
        resized = any(self._values[i].shape != self._declared[i].shape for i in subgraph.inputs)
        for operator in subgraph.operators:
            try:
                self._convert(operator)
            except UnsupportedError as error:
                self._reasons.append(f"{self._label(operator)}: {error}")
                self._skip(operator)
            except (InvalidValueError, InvalidTypeError, ModelError) as error:
                if not self._reasons:
                    kind = InvalidValueError if resized else ModelError
                    raise kind(f"{self._label(operator)}: {error}") from None
                # The shapes after an unsupported node are guesses, so this is only its echo.
                self._skip(operator)
        if self._reasons:
            raise UnsupportedError(*self._reasons)
        if not subgraph.outputs:
            raise ModelError("the model has no outputs")
        self._graph.outputs = [self._value(i) for i in (*subgraph.outputs, *self._states)]
        limits.check_graph(self._graph)
        named = {self._declared[index].name: value for index, value in self._values.items()}
        return Network(self._graph, tuple(self._states.values()), named)

    def _label(self, operator: Operator) -> str:
        output = "".join(f" {self._declared[i].name!r}" for i in operator.outputs[:1])
        return f"node {operator.index} ({operator.name}{output})"

    def _skip(self, operator: Operator) -> None:
        """Carry on with the outputs that the file declares, to find every unsupported node."""
        for index in operator.outputs:
            self._values[index] = Tensor(self._declared[index].spec, self._declared[index].name)

    def _value(self, index: int) -> Tensor:
        if index not in self._values:
            declared = self._declared[index]
            spec, data = declared.spec, declared.data
            if declared.unsupported:
                raise UnsupportedError(f"tensor {declared.name!r} {declared.unsupported}")
            if declared.variable and not spec.per_channel:
                self._spend(spec)
                self._states[index] = np.full(spec.shape, spec.zero_point, spec.dtype)
                self._values[index] = Tensor(spec, declared.name)
                self._graph.inputs.append(self._values[index])
            elif data is not None or spec.size == 0:
                data = np.empty(spec.shape, spec.dtype) if data is None else data
                self._values[index] = Tensor(spec, declared.name, data)
            else:
                raise ModelError(f"tensor {declared.name!r} is read before anything writes it")
        return self._values[index]

    def _convert(self, operator: Operator) -> None:
        if operator.name not in CONVERTERS:
            raise UnsupportedError("zeropoint does not have this operator")
        for declared in (self._declared[i] for i in operator.outputs):
            if declared.unsupported or declared.spec.per_channel:
                problem = declared.unsupported or "is quantized per channel"
                raise UnsupportedError(f"its output {problem}")
        inputs = [None if i < 0 else self._value(i) for i in operator.inputs]
        layer = Layer(operator, inputs, self._declared, self._arithmetic)
        results = CONVERTERS[operator.name].convert(layer)
        results = [results] if isinstance(results, Tensor) else list(results)
        if len(results) != len(operator.outputs):
            raise ModelError(f"it has {len(operator.outputs)} outputs instead of {len(results)}")
        written = {}
        for index, result in zip(operator.outputs, results, strict=True):
            if index in self._values or index in written:
                raise ModelError(f"tensor {self._declared[index].name!r} already has a value")
            written[index] = layer.relabel(result, self._declared[index].spec)
        written |= {operator.inputs[i]: value for i, value in layer.updates.items()}
        self._adopt(layer.graph.nodes, written)

    def _adopt(self, nodes: list[Node], written: dict[int, Tensor]) -> None:
        """Move a layer's nodes into the graph under the file's names, folding constants."""
        names = {tensor: self._declared[index].name for index, tensor in written.items()}
        first_name = next(iter(names.values()), "")
        adopted: dict[Tensor, Tensor] = {}
        for node in nodes:
            inputs = tuple(adopted.get(tensor, tensor) for tensor in node.inputs)
            output = Tensor(node.output.spec, names.get(node.output, first_name))
            limits.check_shape(output.name, output.shape)
            if all(tensor.data is not None for tensor in inputs):
                self._spend(output.spec)
                (data,) = evaluate(Graph([], [output], [Node(node.op, inputs, output)]), [])
                output = Tensor(output.spec, output.name, data)
            else:
                self._graph.nodes.append(Node(node.op, inputs, output))
            adopted[node.output] = output
        self._values |= {index: adopted.get(tensor, tensor) for index, tensor in written.items()}

    def _spend(self, spec: Spec) -> None:
        self._folded_bytes += spec.nbytes
        limits.check_limit(
            "bytes of computed constants and states", self._folded_bytes, limits.MAX_FOLDED_BYTES
        )
