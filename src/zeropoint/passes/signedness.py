"""Store the tensors around convolutions in the 8-bit type that the device multiplies best.

int8 and uint8 codes 128 apart, with zero points 128 apart, mean the same values. So an operator
that is defined on values gives the same result in either, and only the graph's edges convert.
"""

import numpy as np

from zeropoint.ir import Graph, Node, Tensor
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Unary
from zeropoint.quant import DType, Quantization, Spec


def prefer_signedness(graph: Graph, preferred: DType) -> Graph:
    # Converting the input and the output costs two passes, which a single layer does not repay.
    if sum(isinstance(node.op, Conv) for node in graph.nodes) < 2:
        return graph
    other, shift = (np.int8, 128) if preferred == np.uint8 else (np.uint8, -128)
    new = Graph(list(graph.inputs))
    #: The twin of each tensor in the preferred type, and the originals that have no value yet.
    twins: dict[Tensor, Tensor] = {}
    pending: set[Tensor] = set()

    def twin_spec(tensor: Tensor) -> Spec | None:
        quant = tensor.quant
        if quant is None or tensor.dtype != other or quant.axis is not None:
            return None
        return Spec(tensor.shape, preferred, Quantization(quant.scale, quant.zero_point + shift))

    def twin(tensor: Tensor) -> Tensor:
        spec = twin_spec(tensor)
        if spec is not None and tensor not in twins:
            if tensor.data is None:
                twins[tensor] = Tensor(spec, tensor.name)
                new.nodes.append(Node(Unary("requantize"), (tensor,), twins[tensor]))
            else:
                codes = np.asarray(tensor.data.view(np.uint8) ^ np.uint8(128)).view(preferred)
                twins[tensor] = Tensor(spec, tensor.name, codes)
        return twins.get(tensor, tensor)

    def original(tensor: Tensor) -> Tensor:
        if tensor in pending:
            pending.remove(tensor)
            new.nodes.append(Node(Unary("requantize"), (twins[tensor],), tensor))
        return tensor

    for node in graph.nodes:
        if node.op.reads_codes or any(t.spec.per_channel for t in (*node.inputs[:1], node.output)):
            new.nodes.append(Node(node.op, tuple(map(original, node.inputs)), node.output))
            continue
        kept = node.op.packed_inputs
        inputs = tuple(original(t) if i in kept else twin(t) for i, t in enumerate(node.inputs))
        output, spec = node.output, twin_spec(node.output)
        if spec is not None:
            pending.add(output)
            output = twins[node.output] = Tensor(spec, output.name)
        new.nodes.append(Node(node.op, inputs, output))
    return new.computing(map(original, graph.outputs))
