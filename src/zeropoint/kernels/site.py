"""What a candidate sees of the graph, and how it asks for memory."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.ir import Node, Op, Tensor
from zeropoint.lang import Arguments, Pointer, round_up, u8
from zeropoint.quant import DType, Spec

O = TypeVar("O", bound=Op, covariant=True)  # noqa: E741

ALIGNMENT = 64
#: Bytes that may be read on either side of a padded array, unless a kernel asks for more.
MARGIN = 256


def _stored(dtype: DType) -> DType:
    """A boolean is one bit in a register, but the byte 0 or 1 in memory."""
    return u8 if dtype.kind == "b" else dtype


@dataclass(frozen=True)
class Scratch:
    """An offset into the memory that each thread has to itself during one call of a kernel."""

    offset: int


@dataclass
class Site(Arguments, Generic[O]):
    """One node to be computed, with the elementwise nodes fused after it.

    An unbound pointer's handle says where it points: a `Tensor`, an array or a `Scratch`.
    """

    node: Node
    target: Any
    specialised: bool
    #: The tensors that live in the caller's arrays.
    exposed: frozenset[Tensor] = frozenset()
    #: Each of these nodes reads the result of the one before.
    fused: tuple[Node, ...] = ()
    #: Why the step is slower than its kind, for `explain()`.
    caveats: set[str] = field(default_factory=set)
    scratch_bytes: int = 0
    margin: int = MARGIN
    temporaries: list[Tensor] = field(default_factory=list)

    @property
    def op(self) -> O:
        op: Any = self.node.op
        return op  # type: ignore[no-any-return]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.node.inputs

    @property
    def output(self) -> Tensor:
        """The node's own output, which reaches memory only if nothing is fused."""
        return self.node.output

    @property
    def result(self) -> Tensor:
        """The tensor that the step writes."""
        return self.fused[-1].output if self.fused else self.output

    def read(self, tensor: Tensor, margin: int = MARGIN) -> Pointer:
        """The tensor's elements. If the pointer is padded, `margin` bytes around are readable."""
        self.margin = max(self.margin, margin)
        padded = tensor not in self.exposed
        return Pointer(None, tensor, _stored(tensor.dtype), padded, tensor.data is not None)

    def write(self, tensor: Tensor) -> Pointer:
        """The tensor's elements. Nothing outside them may be written."""
        return Pointer(None, tensor, _stored(tensor.dtype))

    def constant(self, array: ArrayLike) -> Pointer:
        contents = np.asarray(array)
        return Pointer(None, contents, _stored(contents.dtype), padded=True, constant=True)

    def scratch(self, count: int, dtype: DType) -> Pointer:
        """Aligned memory of the calling thread's own, with arbitrary contents."""
        place = Scratch(self.scratch_bytes)
        self.scratch_bytes += round_up(count * dtype.itemsize, ALIGNMENT)
        return Pointer(None, place, _stored(dtype), padded=True)

    def temporary(self, spec: Spec) -> Tensor:
        """A tensor that passes values between the launches of this step."""
        self.temporaries.append(Tensor(spec))
        return self.temporaries[-1]
