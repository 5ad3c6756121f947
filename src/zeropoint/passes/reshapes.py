"""Merge reshapes in a row, and drop those that change nothing."""

from dataclasses import replace

from zeropoint.ir import Graph, Node, Tensor
from zeropoint.ops.movement import Reshape


def merge_reshapes(graph: Graph) -> Graph:
    origins: dict[Tensor, Tensor] = {}

    def merge(new: Graph, node: Node) -> Tensor | None:
        if not isinstance(node.op, Reshape):
            return None
        origin = origins.get(node.inputs[0], node.inputs[0])
        if origin.spec == node.output.spec:
            return origin
        origins[node.output] = origin
        new.nodes.append(replace(node, inputs=(origin,)))
        return node.output

    return graph.rewrite(merge)
