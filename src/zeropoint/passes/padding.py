"""Let convolutions and pooling do the padding before them, and the cropping after."""

from dataclasses import replace

import numpy as np

from zeropoint.ir import Graph, Node, Tensor, constant
from zeropoint.ops.conv import Conv
from zeropoint.ops.layout import Layout, Strided
from zeropoint.ops.movement import Gather, Pad, move
from zeropoint.ops.pool import Pool
from zeropoint.ops.window import NO_PADDING, Padding, extent
from zeropoint.quant import code_range

from .chains import Chains


def fold_padding(graph: Graph) -> Graph:
    chains = Chains(graph)
    #: The results of constant padding around an NHWC image.
    padded: dict[Tensor, Node] = {}

    def fold(new: Graph, node: Node) -> Tensor | None:
        op, x = node.op, node.inputs[0]
        if isinstance(op, Pad) and _is_irregular(op, x):
            return _as_gathers(new, op, x)
        if isinstance(op, Pad) and x.spec.size and not x.spec.per_channel:
            if not any(map(any, op.widths)):
                return x
            if op.mode == "constant" and len(x.shape) == 4 and not any(op.widths[0] + op.widths[3]):
                padded[node.output] = node
        if isinstance(op, Strided):
            return _cropped(new, op, x, chains)
        if x in padded and (absorbing := _absorbing(node, padded[x])):
            node = Node(absorbing, (padded[x].inputs[0], *node.inputs[1:]), node.output)
        chains.see(node)
        new.nodes.append(node)
        return node.output

    return graph.rewrite(fold)


def _is_irregular(op: Pad, x: Tensor) -> bool:
    """Whether copies will not do: a border repeats the input, or has too many corners."""
    return op.repeats(x.spec) or (op.mode != "constant" and sum(map(any, op.widths)) > 3)


def _as_gathers(graph: Graph, op: Pad, x: Tensor) -> Tensor:
    assert op.mode != "constant"
    for axis, pair in enumerate(op.widths):
        if any(pair):
            x = move(
                graph, Gather(axis), x, constant(np.pad(np.arange(x.shape[axis]), pair, op.mode))
            )
    return x


def _sum(a: Padding, b: Padding) -> Padding:
    rows, columns = ((p[0] + q[0], p[1] + q[1]) for p, q in zip(a, b, strict=True))
    return rows, columns


def _absorbing(node: Node, padding: Node) -> Conv | Pool | None:
    """The node's operator with the padding as its own, if that gives the same bytes."""
    op, pad, spec = node.op, padding.op, padding.output.spec
    assert isinstance(pad, Pad)
    widths, fill = (pad.widths[1], pad.widths[2]), pad.fill(spec)
    if isinstance(op, Conv):
        return replace(op, padding=_sum(op.padding, widths)) if fill == spec.zero_point else None
    if not isinstance(op, Pool) or op.ceil_mode or op.dilation != (1, 1):
        return None
    widths = _sum(op.padding, widths)
    if any(max(pair) >= window for pair, window in zip(widths, op.window, strict=True)):
        return None
    if op.kind == "max":
        lowest = code_range(spec.dtype)[0] if spec.dtype.kind in "iu" else -np.inf
        return replace(op, padding=widths) if fill == lowest else None
    if fill == spec.zero_point and (op.count_include_pad or op.padding == NO_PADDING):
        return replace(op, padding=widths, count_include_pad=True)
    return None


def _cropped(graph: Graph, op: Strided, x: Tensor, chains: Chains) -> Tensor | None:
    """A convolution with less padding, if the crop drops no more results than that adds."""
    chain = chains.behind(x)
    if chain is None or len(op.shape) != 4 or op.shape[::3] != x.shape[::3]:
        return None
    conv, (image, weights, *_) = chain.conv.op, chain.conv.inputs
    assert isinstance(conv, Conv)
    _, height, width, depth = x.shape
    strides = height * width * depth, width * depth, depth, 1
    corner = divmod(op.layout.offset // depth, width)
    start = (corner[0] * width + corner[1]) * depth
    if op.layout != Layout.of(zip(op.shape, strides, strict=True), start):
        return None
    pairs = []
    for i in range(2):
        before = conv.padding[i][0] - corner[i] * conv.stride[i]
        reach = (op.shape[1 + i] - 1) * conv.stride[i] + extent(
            weights.shape[1 + i], conv.dilation[i]
        )
        after = reach - before - image.shape[1 + i]
        if before < 0 or after <= -conv.stride[i] or corner[i] + op.shape[1 + i] > x.shape[1 + i]:
            return None
        pairs.append((before, max(after, 0)))
    return chain.rebuilt(graph, replace(conv, padding=(pairs[0], pairs[1])), *chain.conv.inputs)
