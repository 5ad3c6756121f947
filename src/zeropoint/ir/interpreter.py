"""Run a graph through its operators' NumPy references."""

from collections.abc import Sequence

import numpy as np

from zeropoint.quant import Array

from .graph import Graph, Tensor


def evaluate(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The graph's outputs, which may share memory with the inputs and the constants."""
    known = {t: Tensor(t.spec, t.name, a) for t, a in zip(graph.inputs, arrays, strict=True)}
    last_reader = {tensor: node for node in graph.nodes for tensor in node.inputs}
    for node in graph.nodes:
        out = node.output
        with np.errstate(all="ignore"):
            result = np.asarray(
                node.op.reference(out.spec, *(known.get(t, t) for t in node.inputs))
            )
        assert (result.shape, result.dtype) == (out.shape, out.dtype), (node, result.dtype)
        known[out] = Tensor(out.spec, out.name, result)
        for tensor in node.inputs:
            if last_reader[tensor] is node and tensor not in graph.outputs:
                known.pop(tensor, None)
    return [known.get(tensor, tensor).values for tensor in graph.outputs]
