"""Give per-channel scales and zero points to elementwise nodes as tensors that broadcast."""

import numpy as np

from zeropoint.ir import Graph, Node, Tensor, constant
from zeropoint.ops.elementwise import Binary, Dequantize, Quantize, Unary, working_type
from zeropoint.quant import DType, Spec


def expose_channels(graph: Graph) -> Graph:
    def expose(new: Graph, node: Node) -> Tensor | None:
        specs = [tensor.spec for tensor in (*node.inputs, node.output)]
        if not isinstance(node.op, Unary | Binary) or not any(s.per_channel for s in specs):
            return None
        real, out = working_type(*specs), node.output

        def decoded(x: Tensor) -> Tensor:
            if x.spec.per_channel and x.data is not None:
                return constant(x.real(real))
            if x.spec.per_channel:
                return new.add(Dequantize(), x, *_parameters(x.spec, real), dtype=real)
            return x

        inputs = tuple(map(decoded, node.inputs))
        if node.op == Unary("requantize") and inputs[0].spec == out.spec:
            return inputs[0]
        if not out.spec.per_channel:
            new.nodes.append(Node(node.op, inputs, out))
            return out
        values = inputs[0]
        if node.op != Unary("requantize") or values.dtype != real:
            values = new.add(node.op, *inputs, dtype=real)
        new.nodes.append(Node(Quantize(), (values, *_parameters(out.spec, real)), out))
        return out

    return graph.rewrite(expose)


def _parameters(spec: Spec, real: DType) -> tuple[Tensor, Tensor]:
    assert spec.quant is not None
    scales, zero_points = spec.quant.broadcast(len(spec.shape))
    return constant(scales.astype(real)), constant(zero_points.astype(np.int32))
