"""Tensors, operators, nodes and graphs. Every node has exactly one output."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from zeropoint.errors import InvalidValueError, ModelError
from zeropoint.quant import Array, DType, Quantization, Shape, Spec, dequantize


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph, equal only to itself. Constants carry their `data`."""

    spec: Spec
    name: str = ""
    data: Array | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def quant(self) -> Quantization | None:
        return self.spec.quant

    @property
    def values(self) -> Array:
        """The contents of a tensor that must be a constant."""
        if self.data is None:
            raise ModelError(f"tensor {self.name!r} must be a constant")
        return self.data

    def centred(self) -> Array:
        """The codes less their zero point, as int64."""
        zero_point = 0 if self.quant is None else self.quant.broadcast(len(self.shape))[1]
        return np.asarray(self.values.astype(np.int64) - zero_point)

    def real(self, dtype: DTypeLike = np.float64) -> Array:
        return dequantize(self.values, self.spec, dtype)


def constant(data: ArrayLike, quant: Quantization | None = None, name: str = "") -> Tensor:
    array = np.asarray(data)
    return Tensor(Spec(array.shape, array.dtype, quant), name, array)


class Op(ABC):
    """An operator with its attributes; subclasses are frozen dataclasses.

    Types and quantization belong to the tensors, so an operator reads them from its inputs
    and from `out`.
    """

    #: The inputs, such as weights, that kernels repack and passes should leave as they are.
    packed_inputs: ClassVar[tuple[int, ...]] = ()

    @property
    def reads_codes(self) -> bool:
        """Whether the result depends on the raw codes, and not only on the values they mean."""
        return False

    @property
    def name(self) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def names(self) -> tuple[str, ...]:
        """The operators that this one stands for, as `explain()` lists them."""
        return (self.name,)

    @property
    def technique(self) -> str:
        """How a kernel applies the operator when it is fused, if that is worth telling."""
        return ""

    @abstractmethod
    def infer(self, *inputs: Spec) -> Shape:
        """Validate the inputs and attributes, and return the result's shape."""

    @abstractmethod
    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        """Compute the result in NumPy. This fixes the bytes that every kernel must give."""

    def reject(self, problem: str) -> NoReturn:
        raise InvalidValueError(f"{self.name}: {problem}")


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Tensor, ...]
    output: Tensor

    def __str__(self) -> str:
        return f"{self.op.name} {self.output.name!r}" if self.output.name else self.op.name


@dataclass
class Graph:
    """Nodes in an order in which they can run."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    def add(
        self,
        op: Op,
        *inputs: Tensor,
        dtype: DTypeLike | None = None,
        quant: Quantization | None = None,
        name: str = "",
    ) -> Tensor:
        """Append a node and return its output.

        With neither `dtype` nor `quant`, the output has both from the first input. A `dtype`
        alone makes it a plain array.
        """
        shape = op.infer(*(tensor.spec for tensor in inputs))
        if dtype is None:
            dtype, quant = inputs[0].dtype, quant or inputs[0].quant
        output = Tensor(Spec(shape, dtype, quant), name)
        self.nodes.append(Node(op, inputs, output))
        return output

    def producers(self) -> dict[Tensor, Node]:
        return {node.output: node for node in self.nodes}

    def readers(self) -> defaultdict[Tensor, list[Node]]:
        """The nodes that read each tensor, each once."""
        readers = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                readers[tensor].append(node)
        return readers

    def rewrite(self, rule: Callable[["Graph", Node], Tensor | None]) -> "Graph":
        """A new graph with `rule` applied to each node in order, and dead nodes dropped.

        The rule gets the graph so far and the node, its inputs already replaced. It may add
        nodes and return the tensor that stands for the node's output, or None to keep the node.
        """
        graph = Graph(list(self.inputs))
        replaced: dict[Tensor, Tensor] = {}
        for node in self.nodes:
            if any(tensor in replaced for tensor in node.inputs):
                node = replace(node, inputs=tuple(replaced.get(t, t) for t in node.inputs))
            result = rule(graph, node)
            if result is None:
                graph.nodes.append(node)
            elif result is not node.output:
                replaced[node.output] = result
        return graph.computing(replaced.get(tensor, tensor) for tensor in self.outputs)

    def computing(self, outputs: Iterable[Tensor]) -> "Graph":
        """This graph with other outputs, and only the nodes that they need."""
        outputs = list(outputs)
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                nodes.append(node)
        return Graph(list(self.inputs), outputs, nodes[::-1])

    def verify(self) -> None:
        """Check order and shapes: native code trusts both."""
        known = set(self.inputs)
        for node in self.nodes:
            for tensor in node.inputs:
                if tensor.data is None and tensor not in known:
                    raise ModelError(f"{node} reads {tensor.name!r} before anything writes it")
            shape = node.op.infer(*(tensor.spec for tensor in node.inputs))
            if shape != node.output.shape:
                raise ModelError(f"{node} gives shape {shape}, not {node.output.shape}")
            if node.output in known:
                raise ModelError(f"{node} writes a tensor that already has a value")
            known.add(node.output)
        for tensor in self.outputs:
            if tensor.data is None and tensor not in known:
                raise ModelError(f"nothing writes the output {tensor.name!r}")

    def __str__(self) -> str:
        labels = {tensor: f"in{i}" for i, tensor in enumerate(self.inputs)}
        labels |= {node.output: f"t{i}" for i, node in enumerate(self.nodes)}

        def show(tensors: Iterable[Tensor]) -> str:
            return ", ".join(labels.get(t, f"{t.dtype}{list(t.shape)}") for t in tensors)

        lines = [f"{labels[tensor]}: {tensor.spec}" for tensor in self.inputs]
        for node in self.nodes:
            lines.append(
                f"{labels[node.output]}: {node.output.spec} = {node.op}({show(node.inputs)})"
            )
        return "\n".join([*lines, f"return {show(self.outputs)}"])
