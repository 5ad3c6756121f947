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


@dataclass(frozen=True)
class Network:
    """A file's graph for one set of input shapes."""

    #: Its inputs are the file's, then the states; its outputs the file's, then the next states.
    graph: Graph
    #: The value of each state before the first call.
    states: tuple[Array, ...] = ()
    #: The graph's tensors under their names in the file, in the file's own layout.
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Source(ABC):
    """A parsed and checked model file."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    @abstractmethod
    def build(self, shapes: Sequence[Shape]) -> Network:
        """The network for inputs of these shapes."""
