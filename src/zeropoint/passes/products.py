"""Express matrix products and unusual convolutions by the convolutions that kernels do best."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from zeropoint.ir import Graph, Node, Tensor, constant
from zeropoint.ops import movement
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.window import Pair

#: Up to this many filters fill one block of a kernel, so that zero weights among them are free.
_FEW_FILTERS = 64


def lower_products(graph: Graph) -> Graph:
    def lower(new: Graph, node: Node) -> Tensor | None:
        if node.output.spec.per_channel and not isinstance(node.op, Conv):
            return None
        if isinstance(node.op, MatMul):
            return _matmul(new, node, node.op)
        if isinstance(node.op, ConvTranspose):
            return _conv_transpose(new, node, node.op)
        if isinstance(node.op, Conv) and _multiplies_depth(node.op, node.inputs[1]):
            return _conv(new, node.op, node.output, *node.inputs)
        return None

    return graph.rewrite(lower)


def _multiplies_depth(op: Conv, weights: Tensor) -> bool:
    return weights.shape[3] == 1 and 1 < op.groups < weights.shape[0]


def _conv(
    graph: Graph, op: Conv, like: Tensor, x: Tensor, weights: Tensor, *bias: Tensor
) -> Tensor:
    """Append the convolution. With a depth multiplier, each filter gets a copy of its channel."""
    if _multiplies_depth(op, weights):
        filters = weights.shape[0]
        x = graph.add(movement.Gather(3), x, constant(np.arange(filters) * op.groups // filters))
        op = replace(op, groups=filters)
    return graph.add(op, x, weights, *bias, dtype=like.dtype, quant=like.quant, name=like.name)


def _matmul(graph: Graph, node: Node, op: MatMul) -> Tensor | None:
    """A constant matrix is the weights of a 1×1 convolution over the other side's vectors."""
    (a, b, *bias), out = node.inputs, node.output

    def is_weights(matrix: Tensor, other: Tensor) -> bool:
        single = math.prod(matrix.shape[:-2]) == 1 and matrix.spec.size > 0
        return matrix.data is not None and single and not other.spec.per_channel

    def rows(x: Tensor, transposed: bool) -> Tensor:
        """The vectors that are multiplied, as the rows of a matrix or of a batch of them."""
        rank = len(x.shape)
        if transposed and rank > 1:
            return movement.transpose(graph, x, (*range(rank - 2), rank - 1, rank - 2))
        return x

    depth = a.shape[-1]
    if is_weights(b, a):
        x, weights, swapped = a, rows(b, transposed=True), False
    elif is_weights(a, b) and not bias:
        x, weights, swapped = rows(b, transposed=True), a, len(a.shape) > 1 and len(b.shape) > 1
    else:
        return None
    if not x.spec.size:
        return None
    pixels = movement.reshape(graph, x, (1, 1, -1, depth))
    weights = movement.reshape(graph, weights, (-1, 1, 1, depth))
    result = _conv(graph, Conv(rule=op.rule), out, pixels, weights, *bias)
    shape = (*out.shape[:-2], out.shape[-1], out.shape[-2]) if swapped else out.shape
    return rows(movement.reshape(graph, result, shape, out.name), swapped)


class _Phase(NamedTuple):
    """Along one axis of a transposed convolution: the results at one remainder by the stride.

    Result q of the phase is the sum of tap `taps[i]` times input `q + offsets[i]`.
    """

    taps: list[int]
    offsets: list[int]


def _phases(op: ConvTranspose, axis: int, window: int) -> list[_Phase]:
    stride, phases = op.stride[axis], []
    for remainder in range(stride):
        reaches = {
            t: remainder + op.padding[axis][0] - t * op.dilation[axis] for t in range(window)
        }
        taps = [tap for tap in reversed(reaches) if reaches[tap] % stride == 0]
        phases.append(_Phase(taps, [reaches[tap] // stride for tap in taps]))
    return phases


def _shared_window(phases: list[_Phase]) -> range:
    """The evenly spaced input offsets that hold those of all the phases."""
    offsets = [offset for phase in phases for offset in phase.offsets] or [0]
    first = min(offsets)
    return range(first, max(offsets) + 1, math.gcd(*(offset - first for offset in offsets)) or 1)


def _conv_transpose(graph: Graph, node: Node, op: ConvTranspose) -> Tensor:
    """Each phase is an ordinary convolution with some of the taps. Then the phases interleave.

    They are one convolution with that many times the filters where this adds few zero weights.
    """
    (x, weights, *_), out = node.inputs, node.output
    down, across = (_phases(op, axis, weights.shape[1 + axis]) for axis in range(2))
    sizes = -(-out.shape[1] // op.stride[0]), -(-out.shape[2] // op.stride[1])
    count, filters = len(down) * len(across), weights.shape[0]
    taps = count * len(_shared_window(down)) * len(_shared_window(across))
    wastes = taps > weights.shape[1] * weights.shape[2]
    cheap = not wastes or (count * filters <= _FEW_FILTERS and x.quant is not None)
    if op.groups == 1 and cheap:
        joined = _convolve_phases(graph, node, op, down, across, sizes)
        result = movement.depth_to_space(graph, joined, op.stride)
    else:
        parts = [
            _convolve_phases(graph, node, op, [row], [column], sizes)
            for row, column in product(down, across)
        ]
        joined = movement.concatenate(graph, parts, 0)
        result = movement.batch_to_space(graph, joined, op.stride, [(0, 0), (0, 0)])
    return movement.take_slices(graph, result, list(map(slice, out.shape)), out.name)


def _convolve_phases(
    graph: Graph,
    node: Node,
    op: ConvTranspose,
    down: list[_Phase],
    across: list[_Phase],
    sizes: Pair,
) -> Tensor:
    """One convolution that gives `sizes` results of each phase, as consecutive sets of channels."""
    x, weights, *bias = node.inputs
    windows = _shared_window(down), _shared_window(across)
    filters, height, width, depth = weights.shape
    # Taps that a phase lacks come from a row and a column of zeros.
    weights = movement.pad(graph, weights, [(0, 0), (0, 1), (0, 1), (0, 0)])
    rows, columns = (
        np.array(
            [[dict(zip(p.offsets, p.taps, strict=True)).get(o, zero) for o in window] for p in ps]
        )
        for ps, window, zero in zip((down, across), windows, (height, width), strict=True)
    )
    places = rows[:, None, :, None] * (width + 1) + columns[None, :, None, :]
    places = places.reshape(-1, 1, *places.shape[2:])
    # Filter f of phase p is row p · filters + f, and its taps are rows of the flattened weights.
    order = constant(np.tile(np.arange(filters), len(places)))
    weights = movement.move(graph, movement.Gather(0), weights, order)
    weights = movement.reshape(graph, weights, (order.shape[0], -1, depth))
    taps = constant(np.repeat(places, filters, axis=1).reshape(-1, *places.shape[2:]))
    weights = movement.move(graph, movement.Gather(1, batch_axes=1), weights, taps)
    bias = [movement.move(graph, movement.Gather(0), values, order) for values in bias]

    # Padding gives the inputs before the first and after the last. Spare ones are cut off.
    margins = [
        (-window[0], size + window[-1] - x.shape[1 + axis])
        for axis, (window, size) in enumerate(zip(windows, sizes, strict=True))
    ]
    padding = [(max(before, 0), max(after, 0)) for before, after in margins]
    conv = Conv(
        padding=(padding[0], padding[1]),
        dilation=(windows[0].step, windows[1].step),
        groups=op.groups,
        rule=op.rule,
    )
    result = _conv(graph, conv, node.output, x, weights, *bias)
    starts = (max(window[0], 0) for window in windows)
    kept = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    return movement.take_slices(graph, result, [slice(None), *kept])
