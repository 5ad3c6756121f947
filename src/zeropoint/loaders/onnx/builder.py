"""The graph that ONNX nodes are lowered into."""

from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.errors import ModelError, UnsupportedError
from zeropoint.ir import Graph, Node, Op, Tensor, constant, evaluate
from zeropoint.loaders.limits import MAX_FOLDED_BYTES, check_limit, check_shape
from zeropoint.ops.elementwise import Binary, Cast, Unary
from zeropoint.ops.functions import ON_INTEGERS
from zeropoint.ops.movement import Reshape, Transpose
from zeropoint.quant import Array, Quantization, Spec

REQUANTIZE = Unary("requantize")


@dataclass
class Builder(Graph):
    """A graph that computes constants as their nodes are added, so shape arithmetic folds."""

    opset: int = 0
    #: The names of the current node's outputs. New tensors take the first.
    results: tuple[str, ...] = ("",)
    #: Whether to put off dequantizing constants, so that folding finds the weights' codes.
    defers: bool = False
    #: The nodes put off, and those that depend only on them and on constants, by their output.
    deferred: dict[Tensor, Node] = field(default_factory=dict)
    folded_bytes: int = 0
    #: The results put off that were needed after all, as constants.
    _values: dict[Tensor, Tensor] = field(default_factory=dict)

    def add(
        self,
        op: Op,
        *inputs: Tensor,
        dtype: DTypeLike | None = None,
        quant: Quantization | None = None,
        name: str = "",
    ) -> Tensor:
        output = super().add(op, *inputs, dtype=dtype, quant=quant, name=name or self.results[0])
        check_shape(output.name, output.shape)
        if not all(map(self.is_constant, inputs)):
            return output
        dequantizes = op == REQUANTIZE and output.quant is None
        if self.defers and (dequantizes or any(tensor.data is None for tensor in inputs)):
            self.deferred[output] = self.nodes[-1]
            return output
        return self._compute(self.nodes.pop())

    def _compute(self, node: Node) -> Tensor:
        if isinstance(node.op, Transpose):
            # A view will do: kernels repack weights anyway.
            return replace(node.output, data=node.inputs[0].values.transpose(node.op.axes))
        if not isinstance(node.op, Reshape):
            self.reserve(node.output.spec)
        return replace(node.output, data=evaluate(Graph([], [node.output], [node]), [])[0])

    def reserve(self, spec: Spec) -> None:
        """Count a constant against the limits, before it is made."""
        check_shape(self.results[0], spec.shape)
        self.folded_bytes += spec.nbytes
        check_limit("bytes of constants to compute", self.folded_bytes, MAX_FOLDED_BYTES)

    def is_constant(self, x: Tensor) -> bool:
        return x.data is not None or x in self.deferred

    def value(self, x: Tensor) -> Array:
        """The contents of a tensor for which `is_constant` holds."""
        if x.data is not None:
            return x.data
        waiting = [x]
        while waiting:
            node = self.deferred[waiting[-1]]
            if missing := [t for t in node.inputs if t.data is None and t not in self._values]:
                waiting += missing
            elif waiting.pop() not in self._values:
                inputs = tuple(self._values.get(tensor, tensor) for tensor in node.inputs)
                self._values[node.output] = self._compute(replace(node, inputs=inputs))
        return self._values[x].values

    def unary(self, function: str, x: Tensor, *parameters: float) -> Tensor:
        require(x.dtype.kind == "f" or function in ON_INTEGERS, f"cannot take {x.dtype}")
        return self.add(Unary(function, parameters), x)

    def binary(self, function: str, a: Tensor, b: Tensor | float) -> Tensor:
        if not isinstance(b, Tensor):
            b = constant(np.array(b, a.dtype))
        require(a.dtype == b.dtype, f"the operands differ in type: {a.dtype} and {b.dtype}")
        return self.add(Binary(function), a, b)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """The stored numbers of `x` in another type."""
        if {x.dtype.name, np.dtype(dtype).name} == {"float16", "float64"}:
            x = self.cast(x, np.float32)  # No kernel converts between those two directly.
        return x if x.dtype == dtype else self.add(Cast(), x, dtype=dtype)

    def label(self, x: Tensor, quant: Quantization | None) -> Tensor:
        """The same codes under another quantization, or none.

        In ONNX an integer tensor has no quantization: each reader brings its own. Here it keeps
        the one that it was written with, which nearly every reader then repeats.
        """
        if x.quant == quant:
            return x
        if x.data is not None:
            return constant(x.data, quant, x.name)
        return self.add(Cast(), x, dtype=x.dtype, quant=quant)

    def single(self, x: Tensor) -> Tensor:
        """`x` as float32, for the operators that compute in no other float type."""
        if x.dtype not in (np.float16, np.float32):
            refuse(f"{x.dtype} is not supported here")
        return self.cast(x, np.float32)


def require(condition: object, problem: str) -> None:
    """Check something that holds in every valid file."""
    if not condition:
        raise ModelError(problem)


def refuse(reason: str) -> NoReturn:
    """Give up on a node that is valid, but not supported."""
    raise UnsupportedError(reason)


def from_front(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} does not exist in a tensor of {rank} axes")
    return axis % rank


def distinct_axes(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    counted = tuple(from_front(axis, rank) for axis in axes)
    require(len(set(counted)) == len(counted), f"axes {axes} name an axis twice")
    return counted
