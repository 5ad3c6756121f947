"""Turn a subgraph into a network, operator by operator."""

from collections.abc import Sequence

import numpy as np

from zeropoint.errors import InvalidTypeError, InvalidValueError, ModelError, UnsupportedError
from zeropoint.ir import Graph, Node, Op, Tensor, evaluate
from zeropoint.loaders import limits
from zeropoint.loaders.source import Network
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.pool import Pool
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import Shape, Spec

from .file import File, Operator
from .layer import CONVERTERS, Builder, Layer
from .states import States

#: How deeply subgraphs may call each other.
_MAX_DEPTH = 16


def build_network(file: File, index: int, arithmetic: str, shapes: Sequence[Shape]) -> Network:
    states = States()
    network = _Builder(file, arithmetic, states).build(index, shapes)
    if frozen := states.unchanged():
        return _Builder(file, arithmetic, States(frozen)).build(index, shapes)
    return network


class _Builder(Builder):
    """Gathers the nodes of a subgraph, and of those that it calls, in one graph."""

    def __init__(self, file: File, arithmetic: str, states: States) -> None:
        self.file, self.arithmetic, self.states = file, arithmetic, states
        self.graph, self.summed = Graph(), set()
        self._folded_bytes = self._operators = self._depth = 0

    def build(self, index: int, shapes: Sequence[Shape]) -> Network:
        scope = _Scope(self, index)
        subgraph, graph = scope.subgraph, self.graph
        declared = [subgraph.tensors[i] for i in subgraph.inputs]
        pairs = list(zip(declared, shapes, strict=True))
        graph.inputs = [Tensor(x.spec.with_shape(shape), x.name) for x, shape in pairs]
        for role, indices in (("input", subgraph.inputs), ("output", subgraph.outputs)):
            for x in (subgraph.tensors[i] for i in indices):
                if x.stand_in or (x.unsupported and role == "input"):
                    problem = x.unsupported or f"has the type {x.kind}"
                    scope.reasons.append(f"{role} {x.name!r} {problem}")
        self.batch = next((s[0] for x, s in pairs if x.shape[:1] == (1,) != s[:1] and s[1:]), 1)
        resized = any(x.shape != shape for x, shape in pairs)
        graph.outputs = scope.run(graph.inputs, InvalidValueError if resized else ModelError)
        if not graph.outputs:
            raise ModelError("the model has no outputs")
        entries = self.states.entries
        graph.inputs += [entry for entry, _ in entries.values()]
        graph.outputs += [self.states.values[key] for key in entries]
        limits.check_graph(graph)
        named = [(subgraph.tensors[i], value) for i, value in scope.values.items()]
        return Network(
            graph,
            tuple(np.array(first) for _, first in entries.values()),
            {x.name: value for x, value in named if not x.stand_in},
            {subgraph.tensors[i].name: op.name for op in subgraph.operators for i in op.outputs},
        )

    def call(self, index: int, arguments: Sequence[Tensor]) -> list[Tensor]:
        scope = _Scope(self, index)
        if len(arguments) != len(scope.subgraph.inputs):
            raise ModelError(f"subgraph {index} does not take {len(arguments)} inputs")
        limits.check_limit("subgraphs within each other", self._depth, _MAX_DEPTH)
        self.count()
        self._depth += 1
        try:
            return scope.run(arguments, ModelError)
        finally:
            self._depth -= 1

    def count(self) -> None:
        self._operators += 1
        limits.check_limit("operators, with loops unrolled", self._operators, limits.MAX_NODES)

    def adopt(self, nodes: list[Node], names: dict[Tensor, str]) -> dict[Tensor, Tensor]:
        """Move a layer's nodes into the graph under the file's names, folding constants.

        Returns what each node's output has become.
        """
        first_name = next(iter(names.values()), "")
        adopted: dict[Tensor, Tensor] = {}
        for node in nodes:
            inputs = tuple(adopted.get(tensor, tensor) for tensor in node.inputs)
            output = Tensor(node.output.spec, names.get(node.output, first_name))
            limits.check_shape(output.name, output.shape)
            if all(tensor.data is not None for tensor in inputs):
                self.spend(output.spec)
                (data,) = evaluate(Graph([], [output], [Node(node.op, inputs, output)]), [])
                output = Tensor(output.spec, output.name, data)
            else:
                self.graph.nodes.append(Node(node.op, inputs, output))
            if output.dtype.kind == "f" and (_sums(node.op) or self.summed.intersection(inputs)):
                self.summed.add(output)
            adopted[node.output] = output
        return adopted

    def spend(self, spec: Spec) -> None:
        self._folded_bytes += spec.nbytes
        limits.check_limit(
            "bytes of computed constants and states", self._folded_bytes, limits.MAX_FOLDED_BYTES
        )


class _Scope:
    """One pass through a subgraph."""

    def __init__(self, builder: _Builder, index: int) -> None:
        self._builder, self._index = builder, index
        self.subgraph = builder.file.subgraph(index)
        self._declared = self.subgraph.tensors
        #: The present value of each of the file's tensors, in the order of first use.
        self.values: dict[int, Tensor] = {}
        #: One line for each node that cannot run.
        self.reasons: list[str] = []

    def run(self, arguments: Sequence[Tensor], blame: type[Exception]) -> list[Tensor]:
        """The outputs. `blame` is the error for a node that does not fit its inputs."""
        self.values = dict(zip(self.subgraph.inputs, arguments, strict=True))
        for operator in self.subgraph.operators:
            try:
                self._convert(operator)
            except UnsupportedError as error:
                self.reasons += [f"{self._label(operator)}: {reason}" for reason in error.reasons]
                self._skip(operator)
            except (InvalidValueError, InvalidTypeError, ModelError) as error:
                if not self.reasons:
                    raise blame(f"{self._label(operator)}: {error}") from None
                # The shapes after an unsupported node are guesses, so this is only its echo.
                self._skip(operator)
        if self.reasons:
            raise UnsupportedError(*self.reasons)
        return [self._value(index) for index in self.subgraph.outputs]

    def _label(self, operator: Operator) -> str:
        output = "".join(f" {self._declared[i].name!r}" for i in operator.outputs[:1])
        place = f" of subgraph {self._index}" if self._index else ""
        return f"node {operator.index}{place} ({operator.name}{output})"

    def _skip(self, operator: Operator) -> None:
        """Carry on with the outputs that the file declares, to find every unsupported node."""
        for index in operator.outputs:
            self.values[index] = Tensor(self._declared[index].spec, self._declared[index].name)

    def _value(self, index: int) -> Tensor:
        if index not in self.values:
            declared = self._declared[index]
            spec, data = declared.spec, declared.data
            if declared.unsupported:
                raise UnsupportedError(f"tensor {declared.name!r} {declared.unsupported}")
            if declared.variable and not spec.per_channel:
                self._builder.spend(spec)
                value = self._builder.states.read((self._index, index), spec, declared.name)
            elif data is not None or spec.size == 0:
                data = np.empty(spec.shape, spec.dtype) if data is None else data
                value = Tensor(spec, declared.name, data)
            else:
                raise ModelError(f"tensor {declared.name!r} is read before anything writes it")
            self.values[index] = value
        return self.values[index]

    def _convert(self, operator: Operator) -> None:
        self._builder.count()
        if (converter := CONVERTERS.get(operator.name)) is None:
            raise UnsupportedError(_absence(operator.name))
        for declared in (self._declared[i] for i in operator.outputs):
            if declared.unsupported:
                raise UnsupportedError(f"its output {declared.unsupported}")
        for declared in (self._declared[i] for i in operator.inputs + operator.outputs if i >= 0):
            if declared.stand_in and declared.kind != converter.also:
                raise UnsupportedError(f"it is not defined on {declared.kind}")
        inputs = [None if i < 0 else self._value(i) for i in operator.inputs]
        layer = Layer(operator, inputs, self._declared, self._builder)
        results = converter.convert(layer)
        results = [results] if isinstance(results, Tensor) else list(results)
        if len(results) != len(operator.outputs):
            raise ModelError(f"it has {len(operator.outputs)} outputs instead of {len(results)}")
        written = {}
        for index, result in zip(operator.outputs, results, strict=True):
            if index in self.values or index in written:
                raise ModelError(f"tensor {self._declared[index].name!r} already has a value")
            written[index] = layer.relabel(result, self._declared[index].spec)
        stored = dict(layer.stores)
        for position, value in layer.updates.items():
            index = operator.inputs[position]
            written[index] = stored[self._index, index] = value
        names = {tensor: self._declared[index].name for index, tensor in written.items()}
        adopted = self._builder.adopt(layer.graph.nodes, names)
        self.values |= {index: adopted.get(tensor, tensor) for index, tensor in written.items()}
        for key, tensor in stored.items():
            self._builder.states.write(key, adopted.get(tensor, tensor))


def _sums(op: Op) -> bool:
    if isinstance(op, Pool | Reduce):
        return op.kind not in ("min", "max")
    return isinstance(op, Conv | ConvTranspose | MatMul | Softmax)


def _absence(operator: str) -> str:
    if operator in ("'edgetpu-custom-op'", "'ethos-u'"):
        return "this is code for an accelerator; load the file that its compiler was given"
    if operator.startswith("Flex"):
        return "this is an operator of TensorFlow; convert the model without SELECT_TF_OPS"
    return "zeropoint does not have this operator"
