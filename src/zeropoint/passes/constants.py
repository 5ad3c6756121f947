"""Compute at compile time every node whose inputs are all constants."""

from zeropoint.ir import Graph, Node, Tensor, evaluate


def fold_constants(graph: Graph) -> Graph:
    def fold(_: Graph, node: Node) -> Tensor | None:
        if any(tensor.data is None for tensor in node.inputs):
            return None
        (data,) = evaluate(Graph([], [node.output], [node]), [])
        return Tensor(node.output.spec, node.output.name, data)

    return graph.rewrite(fold)
