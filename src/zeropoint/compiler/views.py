"""Find the nodes that need no kernel, because their output can share their input's memory."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

from zeropoint.ir import Graph, Node, Tensor
from zeropoint.ops.elementwise import Cast, Clamp
from zeropoint.ops.layout import layout_of
from zeropoint.ops.movement import Concat, Reshape
from zeropoint.quant import code_range


@dataclass
class Views:
    #: The nodes that sharing makes free.
    free: set[Node] = field(default_factory=set)
    #: For a tensor that lives inside another one: that tensor, and the offset in bytes.
    inside: dict[Tensor, tuple[Tensor, int]] = field(default_factory=dict)

    def home(self, tensor: Tensor) -> tuple[Tensor, int]:
        """The tensor that owns this one's memory, and the offset into it."""
        total = 0
        while tensor in self.inside:
            tensor, offset = self.inside[tensor]
            total += offset
        return tensor, total


def find_views(graph: Graph) -> Views:
    """Contiguous parts live inside their source, and the inputs of a join inside its result."""
    views = Views()
    edges = {*graph.inputs, *graph.outputs}

    def movable(x: Tensor) -> Tensor | None:
        """The owner of the memory that `x` fills, if that memory can be anywhere."""
        owner, _ = views.home(x)
        fixed = owner in edges or owner.data is not None
        return None if fixed or owner.spec.nbytes != x.spec.nbytes else owner

    for node in graph.nodes:
        out = node.output
        layout = layout_of(node)
        is_part = _keeps_bytes(node) or (layout is not None and layout.contiguous)
        if is_part and out not in edges:
            start = 0 if layout is None else layout.offset * out.dtype.itemsize
            views.inside[out] = node.inputs[0], start
            views.free.add(node)
        elif (is_part and node.inputs[0].spec.size == out.spec.size) or _joins_whole(node):
            parts = node.inputs[:1] if is_part else node.inputs
            owners = [owner for x in parts if (owner := movable(x))]
            if len(set(owners)) == len(parts):
                starts = accumulate((x.spec.nbytes for x in parts), initial=0)
                views.inside |= {x: (out, start) for x, start in zip(owners, starts, strict=False)}
                views.free.add(node)
    return views


def _keeps_bytes(node: Node) -> bool:
    """Whether the node only gives its input another shape or another quantization."""
    op, dtype = node.op, node.output.dtype
    if isinstance(op, Clamp):
        return (op.lowest, op.highest) == code_range(dtype)
    return isinstance(op, Reshape) or (isinstance(op, Cast) and node.inputs[0].dtype == dtype)


def _joins_whole(node: Node) -> bool:
    """Whether the node's result is its inputs' bytes, one input after another."""
    return isinstance(node.op, Concat) and math.prod(node.output.shape[: node.op.axis]) == 1


def separate_outputs(graph: Graph) -> Graph:
    """Give every output a node of its own that writes it, since each is an array of its own."""
    result = Graph(list(graph.inputs), [], list(graph.nodes))
    unclaimed = {node.output for node in graph.nodes}
    for tensor in graph.outputs:
        if tensor in unclaimed:
            unclaimed.remove(tensor)
            result.outputs.append(tensor)
        else:
            result.outputs.append(result.add(Reshape(tensor.shape), tensor, name=tensor.name))
    return result
