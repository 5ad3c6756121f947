"""Find the convolution behind a tensor, so that a pass can change what it computes."""

from typing import NamedTuple

from zeropoint.ir import Graph, Node, Tensor
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Elementwise


class Chain(NamedTuple):
    """A convolution and the functions applied to its result, which nothing else reads."""

    conv: Node
    functions: tuple[Node, ...]

    def rebuilt(self, graph: Graph, op: Conv, *inputs: Tensor) -> Tensor:
        """Append the chain with another convolution at its start."""
        old = self.conv.output
        value = graph.add(op, *inputs, dtype=old.dtype, quant=old.quant, name=old.name)
        for node in self.functions:
            operands = (value if x.data is None else x for x in node.inputs)
            old = node.output
            value = graph.add(node.op, *operands, dtype=old.dtype, quant=old.quant, name=old.name)
        return value


class Chains:
    """Follows a `Graph.rewrite`, whose rule must show it every node with `see`."""

    def __init__(self, graph: Graph) -> None:
        readers = graph.readers()
        self._private = {x for x, nodes in readers.items() if len(nodes) == 1} - {*graph.outputs}
        self._chains: dict[Tensor, Chain] = {}

    def see(self, node: Node) -> None:
        out, variables = node.output, {x for x in node.inputs if x.data is None}
        if out not in self._private or out.spec.per_channel or len(variables) != 1:
            return
        if isinstance(node.op, Conv) and node.inputs[0] in variables:
            self._chains[out] = Chain(node, ())
        elif isinstance(node.op, Elementwise) and (chain := self._chains.get(variables.pop())):
            scalars = all(x.data is None or x.spec.size == 1 for x in node.inputs)
            if scalars and out.shape == chain.conv.output.shape:
                self._chains[out] = Chain(chain.conv, (*chain.functions, node))

    def behind(self, x: Tensor) -> Chain | None:
        """The chain that gives `x`, if `x` has only one reader."""
        return self._chains.get(x)
