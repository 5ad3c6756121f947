"""What every file format provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from zeropoint.ir import Graph, Tensor
from zeropoint.quant import Array, DType, Quantization, Shape


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the file declares it. A free dimension is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: DType
    quant: Quantization | None

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join('?' if n is None else str(n) for n in self.shape)}]"


@dataclass(frozen=True)
class Network:
    """A file's graph for one set of input shapes."""

    #: Its inputs are the file's, then the states; its outputs the file's, then the next states.
    graph: Graph
    #: The value of each state before the first call.
    states: tuple[Array, ...] = ()
    #: The graph's tensors under their names in the file, in the file's own layout.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: The file's name for the operator that writes each of them, as far as the loader tells.
    operators: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Signature:
    """A named way into a file, with its own names for the inputs and outputs."""

    source: "Source"
    #: The signature's names, each with its position in `source.inputs` or `source.outputs`.
    inputs: dict[str, int]
    outputs: dict[str, int]


class Source(ABC):
    """A parsed and checked model file."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    #: Whether `build` may be asked for other sizes than those that the inputs declare.
    resizable: bool = False
    #: Positions of the inputs whose values shape the graph, such as scales or weights.
    fixed_inputs: tuple[int, ...] = ()

    @property
    def default_shapes(self) -> tuple[Shape, ...]:
        """The input shapes to assume until a call brings its own."""
        return tuple(
            tuple(1 if size is None else size for size in info.shape) for info in self.inputs
        )

    @property
    def signatures(self) -> dict[str, Signature]:
        return {}

    @abstractmethod
    def build(self, shapes: Sequence[Shape], values: Sequence[Array] = ()) -> Network:
        """The network for inputs of these shapes, with one of `values` for each fixed input."""
