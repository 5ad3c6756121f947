"""Compute at compile time every node whose inputs are all constants."""

from zeropoint.ir import Graph, Node, Tensor, evaluate


def computed(node: Node) -> Tensor:
    """The result of a node whose inputs are all constants."""
    (data,) = evaluate(Graph([], [node.output], [node]), [])
    return Tensor(node.output.spec, node.output.name, data)


def fold_constants(graph: Graph) -> Graph:
    def fold(_: Graph, node: Node) -> Tensor | None:
        return None if any(tensor.data is None for tensor in node.inputs) else computed(node)

    return graph.rewrite(fold)
