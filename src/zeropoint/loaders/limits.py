"""The most that a model file may ask for.

Files are untrusted, and a few bytes can describe an enormous computation. Each limit lies far
above real models, and is checked on sizes alone, before anything of that size is allocated.
"""

import math
from collections.abc import Sequence

from zeropoint.errors import ModelError
from zeropoint.ir import Graph, Node
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.pool import Windowed

#: Neither format can address more within one file. It bounds ONNX's external data too.
MAX_FILE_BYTES = 2**31
#: The operators in a file, and also its tensors.
MAX_NODES = 100_000
#: The inputs and outputs of all the operators together.
MAX_OPERANDS = 1_000_000
#: The axes of a tensor.
MAX_RANK = 32
#: The elements of a tensor.
MAX_ELEMENTS = 2**31 - 1
#: The elements around one image that a sliding window reaches, which kernels may copy.
MAX_BORDER_ELEMENTS = 2**28
#: The inputs and results that are alive at one time during a run.
MAX_ARENA_BYTES = 2**33
#: The constants that loading computes, beyond the size of those that the file holds.
MAX_FOLDED_BYTES = 2**30


def check_limit(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise ModelError(f"the model has {amount:,} {what}; the limit is {limit:,}")


def check_shape(name: str, shape: Sequence[int]) -> None:
    check_limit(f"axes in tensor {name!r}", len(shape), MAX_RANK)
    if min(shape, default=0) < 0:
        raise ModelError(f"tensor {name!r} has a negative size in its shape {tuple(shape)}")
    # An empty axis must not hide the size of the others, which results may take over.
    elements = math.prod(max(size, 1) for size in shape)
    check_limit(f"elements in tensor {name!r}", elements, MAX_ELEMENTS)


def _check_border(node: Node) -> None:
    """Padding, strides and dilations can be enormous between a small input and a small result."""
    op = node.op
    if not isinstance(op, Conv | ConvTranspose | Windowed):
        return
    _, *sizes, channels = node.inputs[0].shape
    window = op.window if isinstance(op, Windowed) else node.inputs[1].shape[1:3]
    spans = (
        sizes[i] + sum(map(abs, op.padding[i])) + op.stride[i] + window[i] * op.dilation[i]
        for i in range(2)
    )
    border = (math.prod(spans) - math.prod(sizes)) * channels
    check_limit(f"elements around the input of {node}", border, MAX_BORDER_ELEMENTS)


def check_graph(graph: Graph) -> None:
    """Check every tensor's shape, and the memory that a run needs."""
    for tensor in (*graph.inputs, *(node.output for node in graph.nodes)):
        check_shape(tensor.name, tensor.shape)
    for node in graph.nodes:
        _check_border(node)
    edges = {*graph.inputs, *graph.outputs}
    # Going backwards, a tensor comes alive at its last reader and dies at its producer.
    alive, total = set(edges), sum(tensor.spec.nbytes for tensor in edges)
    peak = total
    for node in reversed(graph.nodes):
        for tensor in (node.output, *node.inputs):
            if tensor.data is None and tensor not in alive:
                alive.add(tensor)
                total += tensor.spec.nbytes
        peak = max(peak, total)
        if node.output not in edges:
            total -= node.output.spec.nbytes
    check_limit("bytes of tensors in use at once", peak, MAX_ARENA_BYTES)
