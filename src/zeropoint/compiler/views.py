"""Find the nodes that need no kernel, because their output can share their input's memory."""

from dataclasses import dataclass, field

from zeropoint.ir import Graph, Node, Tensor
from zeropoint.ops.movement import Reshape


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
    views = Views()
    edges = {*graph.inputs, *graph.outputs}
    for node in graph.nodes:
        if not isinstance(node.op, Reshape):
            continue
        owner, _ = views.home(node.inputs[0])
        if node.output not in edges:
            views.inside[node.output] = node.inputs[0], 0
        elif owner not in edges and owner.data is None:
            views.inside[owner] = node.output, 0
        else:
            continue
        views.free.add(node)
    return views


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
