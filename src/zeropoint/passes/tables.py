"""Turn one-input functions of codes into a table, a clamp or nothing at all."""

import numpy as np

from zeropoint.ir import Graph, Node, Tensor, evaluate
from zeropoint.lang import unsigned
from zeropoint.ops.elementwise import Clamp, Lookup, Unary
from zeropoint.quant import Array, code_range


def make_tables(graph: Graph, specialised: bool) -> Graph:
    readers = graph.readers()
    #: For each result of a table: the tensor it is a function of, and its value at every code.
    tables: dict[Tensor, tuple[Tensor, Array]] = {}

    def tabulate(new: Graph, node: Node) -> Tensor | None:
        x, out = node.inputs[0], node.output
        if not isinstance(node.op, Unary) or x.quant is None or x.dtype.itemsize > 2:
            return None
        if x.spec.per_channel or out.spec.per_channel:
            return None
        private = len(readers[x]) == 1 and x not in graph.outputs
        source, codes = tables[x] if x in tables and private else (x, _every_code(x))
        before = Tensor(x.spec.with_shape(codes.shape))
        after = Tensor(out.spec.with_shape(codes.shape))
        (table,) = evaluate(Graph([before], [after], [Node(node.op, (before,), after)]), [codes])
        tables[out] = source, table
        every = _every_code(source)
        lowest, highest = table.min(), table.max()
        if source.spec == out.spec and np.array_equal(table, np.clip(every, lowest, highest)):
            if specialised and (lowest, highest) == code_range(out.dtype):
                return source
            new.nodes.append(Node(Clamp(int(lowest), int(highest)), (source,), out))
        elif (
            source.spec.scale == out.spec.scale
            and np.array_equal(table.view(np.uint8), every.view(np.uint8) ^ 128)
            and source.dtype != out.dtype
            and out.spec.zero_point - source.spec.zero_point in (128, -128)
        ):
            new.nodes.append(Node(Unary("requantize"), (source,), out))
        else:
            new.nodes.append(Node(Lookup(table.tobytes()), (source,), out))
        return out

    return graph.rewrite(tabulate)


def _every_code(x: Tensor) -> Array:
    return np.arange(256**x.dtype.itemsize).astype(unsigned(x.dtype)).view(x.dtype)
