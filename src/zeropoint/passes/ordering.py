"""Order the nodes so that each can fuse into the step before it.

A step takes in an elementwise node only if that node's other operands are there already. Files
often compute those operands, such as a scale, between the two.
"""

from zeropoint.ir import Graph, Node, Tensor
from zeropoint.ops.elementwise import Elementwise
from zeropoint.ops.movement import Reshape


def order_for_fusion(graph: Graph) -> Graph:
    """Put each node off until just before its only reader, if that could fuse into it."""
    readers, outputs = graph.readers(), set(graph.outputs)
    #: Runs of such nodes, by their last result, in the order in which those were computed.
    runs: dict[Tensor, list[Node]] = {}
    places = {node.output: place for place, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        fusing = isinstance(node.op, Elementwise | Reshape)
        leads = [
            x
            for x in node.inputs
            if fusing and x in runs and x not in outputs and len(readers[x]) == 1
            if x.spec.size == node.output.spec.size
        ]
        run = runs.pop(max(leads, key=places.__getitem__)) if leads else []
        run.append(node)
        runs[node.output] = run
    return Graph(list(graph.inputs), list(graph.outputs), [n for run in runs.values() for n in run])
