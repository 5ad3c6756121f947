"""Record operator calls in a graph, by handing them stand-ins for arrays."""

import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ir import Graph, Op, Tensor
from zeropoint.quant import DType, Quantization, Shape, Spec

from .array import Operable, QArray
from .devices import as_array, to_device

#: A `QArray` or a plain array; within a function that is being compiled, a `Traced`.
Operand: TypeAlias = Any
#: No machine can address this many bytes, and the kernels' offsets would soon overflow.
_TOO_LARGE = 2**56


class Encoding(NamedTuple):
    """How a result stores its values."""

    dtype: DType
    quant: Quantization | None = None


def as_operand(name: str, x: Any) -> Operand:
    """A `QArray`, a `Traced`, or a plain array of numbers in the machine's byte order."""
    if isinstance(x, Operable):
        return x
    try:
        array = as_array(x)
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"{name} must be an array, got {x!r:.80}: {error}") from None
    if array.dtype.kind not in "biufc":
        raise InvalidTypeError(f"{name} must be an array of numbers, got {x!r:.80}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def stored(x: Operand) -> Any:
    """The plain array that holds an operand's elements."""
    return x.codes if isinstance(x, QArray) else x


def spec_of(x: Operand) -> Spec:
    return Spec(x.shape, x.dtype, getattr(x, "quant", None))


def unpack(returned: Any) -> list[Any]:
    """The members of a tuple, list or dict, or else the one thing."""
    if isinstance(returned, dict):
        return list(returned.values())
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def fingerprint(graph: Graph) -> list[Hashable]:
    """Equal for graphs that differ only in their inputs' shapes. It keeps no constant alive."""
    numbers = {t: i for i, t in enumerate([*graph.inputs, *(n.output for n in graph.nodes)])}

    def name(tensor: Tensor) -> Hashable:
        if tensor.data is None:
            return numbers[tensor]
        return tensor.spec, hashlib.sha256(tensor.data.tobytes()).digest()

    nodes = [(n.op, n.output.dtype, n.output.quant, *map(name, n.inputs)) for n in graph.nodes]
    return [*nodes, *map(name, graph.outputs)]


class Trace:
    """A graph in the making."""

    def __init__(self) -> None:
        self.graph = Graph()
        #: In a direct call, the array behind each input; and those whose values were needed.
        self.arrays: dict[Tensor, Operand] = {}
        self.frozen: set[Tensor] = set()

    def input(self, spec: Spec) -> "Traced":
        self.graph.inputs.append(Tensor(spec, f"input{len(self.graph.inputs)}"))
        return Traced(self, self.graph.inputs[-1])

    def adopt(self, x: Operand) -> "Traced":
        """A stand-in as it is, or an array as a constant with the values that it has now."""
        if not isinstance(x, Traced):
            return Traced(self, Tensor(spec_of(x), data=np.array(to_device(stored(x), "cpu"))))
        if x.trace is not self:
            raise InvalidValueError(f"{x!r} belongs to another compiled function; pass it in")
        return x

    def finish(self, returned: Any) -> Graph:
        """The graph of what a function gave: an array, or a tuple, list or dict of them."""
        results = unpack(returned)
        if not results or not all(isinstance(x, Operable | np.ndarray) for x in results):
            raise InvalidTypeError(
                "the function must return an array, or a tuple, list or dict of arrays, "
                f"got {returned!r:.200}"
            )
        graph = self.graph.computing(self.adopt(as_operand("a result", x)).tensor for x in results)
        graph.inputs = [tensor for tensor in graph.inputs if tensor not in self.frozen]
        return graph


class Traced(Operable):
    """Stands for an array while a function is compiled. It has a shape and a type, no values."""

    __slots__ = ("tensor", "trace")

    def __init__(self, trace: Trace, tensor: Tensor) -> None:
        if tensor.dtype.kind not in "biufc" or tensor.dtype.itemsize > 8:
            raise InvalidTypeError(f"elements must be numbers of up to 8 bytes, got {tensor.spec}")
        if tensor.spec.nbytes >= _TOO_LARGE:
            raise InvalidValueError(f"an array of {tensor.spec} is too large for any memory")
        self.trace, self.tensor = trace, tensor

    @property
    def spec(self) -> Spec:
        return self.tensor.spec

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def quant(self) -> Quantization | None:
        return self.tensor.quant

    def then(self, op: Op, *others: "Traced", to: Encoding) -> "Traced":
        """The result of an operator on this and the others."""
        inputs = (x.tensor for x in (self, *others))
        return Traced(self.trace, self.trace.graph.add(op, *inputs, dtype=to.dtype, quant=to.quant))

    def through(self, build: Any, *arguments: Any) -> "Traced":
        """The result of `build(graph, tensor, *arguments)`."""
        return Traced(self.trace, build(self.trace.graph, self.tensor, *arguments))

    def frozen(self) -> "Traced":
        """Turn into a constant, if the values are known now. A direct call then depends on them."""
        if self.tensor in self.trace.arrays:
            self.trace.frozen.add(self.tensor)
            self.tensor = self.trace.adopt(self.trace.arrays[self.tensor]).tensor
        return self

    def _has_no_values(self, *arguments: object, **options: object) -> NoReturn:
        raise InvalidTypeError(
            f"the values of {self!r} are unknown while a function is compiled, so only "
            "zeropoint's operators can take it; zp.apply runs any NumPy function as a table"
        )

    __array__ = __bool__ = _has_no_values
    codes = property(_has_no_values)

    def __repr__(self) -> str:
        return f"<traced {self.spec}>"
