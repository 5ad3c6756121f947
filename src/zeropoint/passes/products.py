"""Express matrix products and unusual convolutions by the convolutions that kernels do best."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from zeropoint.ir import Graph, Node, Op, Tensor, constant
from zeropoint.ops import blocks, movement
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.elementwise import Binary, Cast, Unary
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.window import Pair, extent
from zeropoint.quant import Quantization, Rescaling, Spec

from .constants import computed

#: Up to this many filters fill one block of a kernel, so that zero weights among them are free.
_FEW_FILTERS = 64
#: The most convolutions that a transposed one becomes.
_FEW_PHASES = 16


@dataclass
class _Folding(Graph):
    """Adds nodes to another graph, but computes at once those whose inputs are constants."""

    def add(self, op: Op, *inputs: Tensor, **result: Any) -> Tensor:
        output = super().add(op, *inputs, **result)
        return computed(self.nodes.pop()) if _are_constant(*inputs) else output


def lower_products(graph: Graph) -> Graph:
    def lower(new: Graph, node: Node) -> Tensor | None:
        new = _Folding(nodes=new.nodes)
        if node.output.spec.per_channel and not isinstance(node.op, Conv):
            return None
        if isinstance(node.op, MatMul) and node.output.spec.size:
            lowering = _matmul_by_rows if node.inputs[0].spec.per_channel else _matmul
            return lowering(new, node.op, node.output, *node.inputs)
        if isinstance(node.op, ConvTranspose):
            return _conv_transpose(new, node, node.op)
        if isinstance(node.op, Conv) and (
            _multiplies_depth(node.op, node.inputs[1]) or not _are_constant(*node.inputs[1:])
        ):
            return _conv(new, node.op, node.output, *node.inputs)
        return None

    return graph.rewrite(lower)


def _are_constant(*tensors: Tensor) -> bool:
    return all(tensor.data is not None for tensor in tensors)


def _multiplies_depth(op: Conv, weights: Tensor) -> bool:
    return weights.shape[3] == 1 and 1 < op.groups < weights.shape[0]


def _conv(
    graph: Graph, op: Conv, like: Tensor, x: Tensor, weights: Tensor, *bias: Tensor
) -> Tensor:
    """Append the convolution. With a depth multiplier, each filter gets a copy of its channel."""
    if not _are_constant(weights, *bias):
        return _by_windows(graph, op, like, x, weights, *bias)
    if _multiplies_depth(op, weights):
        filters = weights.shape[0]
        x = graph.add(movement.Gather(3), x, constant(np.arange(filters) * op.groups // filters))
        op = replace(op, groups=filters)
    return graph.add(op, x, weights, *bias, dtype=like.dtype, quant=like.quant, name=like.name)


def _matmul(graph: Graph, op: MatMul, like: Tensor, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
    """A constant matrix is the weights of a 1×1 convolution over the other side's vectors."""
    if not a.shape[-1]:
        # One product of zeros stands in for none.
        a = movement.pad(graph, a, [*[(0, 0)] * (len(a.shape) - 1), (0, 1)])
        inner = max(len(b.shape) - 2, 0)
        b = movement.pad(graph, b, [(0, axis == inner) for axis in range(len(b.shape))])

    def is_weights(matrix: Tensor) -> bool:
        return _are_constant(matrix, *bias) and math.prod(matrix.shape[:-2]) == 1

    def swapped(x: Tensor) -> Tensor:
        axes = list(range(len(x.shape)))
        return movement.transpose(graph, x, axes[:-2] + axes[-2:][::-1])

    def convolved(vectors: Tensor, weights: Tensor) -> Tensor:
        pixels = movement.reshape(graph, vectors, (1, 1, -1, a.shape[-1]))
        weights = movement.reshape(graph, weights, (-1, 1, 1, a.shape[-1]))
        return _conv(graph, Conv(rule=op.rule), like, pixels, weights, *bias)

    shape = op.infer(a.spec, b.spec)
    if is_weights(b):
        return movement.reshape(graph, convolved(a, swapped(b)), shape, like.name)
    if is_weights(a) and not bias and not b.spec.per_channel:
        result = convolved(swapped(b), a)
        if min(len(a.shape), len(b.shape)) == 1:
            return movement.reshape(graph, result, shape, like.name)
        return swapped(movement.reshape(graph, result, (*shape[:-2], shape[-1], shape[-2])))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def for_each_batch(x: Tensor) -> Tensor:
        """Kernels take one matrix for all the batches, or one for each."""
        if math.prod(x.shape[:-2]) in (1, math.prod(batch)):
            return x
        return movement.move(graph, movement.Broadcast((*batch, *x.shape[-2:])), x)

    inputs = for_each_batch(a), for_each_batch(b), *bias
    return graph.add(op, *inputs, dtype=like.dtype, quant=like.quant, name=like.name)


def _by_windows(
    graph: Graph, op: Conv, like: Tensor, x: Tensor, weights: Tensor, *bias: Tensor
) -> Tensor:
    """A convolution with run-time filters: a matrix of its windows times each group's filters."""
    filters, height, width, depth = weights.shape
    shape = op.infer(x.spec, weights.spec)
    x = movement.pad(graph, x, [(0, 0), *op.padding, (0, 0)])
    for axis, window in ((1, width), (0, height)):
        starts = np.arange(shape[1 + axis])[:, None] * op.stride[axis]
        places = constant(starts + np.arange(window) * op.dilation[axis])
        x = graph.add(movement.Gather(1 + axis), x, places)
    x = movement.reshape(graph, x, (*x.shape[:5], op.groups, depth))
    x = movement.transpose(graph, x, (5, 0, 1, 3, 2, 4, 6))
    x = movement.reshape(graph, x, (op.groups, math.prod(shape[:3]), height * width * depth))
    # Scales and biases lie along the columns of one matrix, so groups that have them go singly.
    calls = op.groups if bias or weights.spec.per_channel else 1
    parts = (
        movement.split(graph, t, [t.shape[0] // calls] * calls, 0) for t in (x, weights, *bias)
    )
    results = []
    for windows, rows, *offsets in zip(*parts, strict=True):
        rows = movement.reshape(graph, rows, (-1, filters // op.groups, x.shape[2]))
        operands = windows, movement.transpose(graph, rows, (0, 2, 1)), *offsets
        results.append(graph.add(MatMul(op.rule), *operands, dtype=like.dtype, quant=like.quant))
    joined = movement.transpose(graph, movement.concatenate(graph, results, 0), (1, 0, 2))
    return movement.reshape(graph, joined, shape, like.name)


def _matmul_by_rows(
    graph: Graph, op: MatMul, like: Tensor, a: Tensor, b: Tensor, *bias: Tensor
) -> Tensor:
    """Sum the raw codes of `a`, then apply each row's zero point and scale elementwise."""
    unit, exact = Quantization(1.0), Tensor(Spec((), np.int64))
    along_rows = (-1, 1) if len(b.shape) > 1 else (-1,)
    codes = graph.add(Cast(), a, dtype=a.dtype, quant=unit)
    sums = _matmul(graph, op, exact, codes, b, *bias)
    if a.spec.zero_point.any():
        ones = constant(np.ones((1, a.shape[-1]), a.dtype), unit)
        zero_points = constant(a.spec.zero_point.reshape(along_rows))
        excess = graph.add(Binary("multiply"), _matmul(graph, op, exact, ones, b), zero_points)
        sums = graph.add(Binary("subtract"), sums, excess)
    if like.quant is None and like.dtype.kind != "f":
        return graph.add(Cast(), sums, dtype=like.dtype, name=like.name)
    rows = (Spec((), a.dtype, Quantization(scale)) for scale in a.spec.scale)
    multipliers = np.array(
        [Rescaling.of_product(row, b.spec, like.spec).multiplier for row in rows]
    )
    factors = constant(multipliers.reshape(len(multipliers), *along_rows[:-1]))
    steps = graph.add(Binary("multiply"), graph.add(Cast(), sums, dtype=np.float32), factors)
    if like.quant is None:
        return graph.add(Cast(), steps, dtype=like.dtype, name=like.name)
    whole_steps = Quantization(1.0, like.quant.zero_point)
    codes = graph.add(Unary("requantize"), steps, dtype=like.dtype, quant=whole_steps)
    return graph.add(Cast(), codes, dtype=like.dtype, quant=like.quant, name=like.name)


class _Phase(NamedTuple):
    """Along one axis of a transposed convolution: the results at one remainder by the stride.

    Result q of the phase is the sum of tap `taps[i]` times input `q + offsets[i]`.
    """

    taps: list[int]
    offsets: list[int]


def _phases(op: ConvTranspose, axis: int, window: int) -> list[_Phase]:
    phases = [_Phase([], []) for _ in range(op.stride[axis])]
    for tap in reversed(range(window)):
        ahead, remainder = divmod(tap * op.dilation[axis] - op.padding[axis][0], len(phases))
        phases[remainder].taps.append(tap)
        phases[remainder].offsets.append(-ahead)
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
    count, (filters, height, width, _) = math.prod(op.stride), weights.shape
    if count > max(_FEW_PHASES, height * width):
        return _among_zeros(graph, node, op)
    down, across = _phases(op, 0, height), _phases(op, 1, width)
    sizes = -(-out.shape[1] // op.stride[0]), -(-out.shape[2] // op.stride[1])
    growth = count * len(_shared_window(down)) * len(_shared_window(across)) / (height * width)
    cheap = growth <= 1 or (count * filters <= _FEW_FILTERS and x.quant is not None)
    if growth <= _FEW_PHASES and (count > _FEW_PHASES or (op.groups == 1 and cheap)):
        joined = _convolve_phases(graph, node, op, down, across, sizes)
        pixels = joined.shape[:3]
        grouped = movement.reshape(graph, joined, (*pixels, op.groups, count, filters // op.groups))
        grouped = movement.transpose(graph, grouped, (0, 1, 2, 4, 3, 5))
        joined = movement.reshape(graph, grouped, joined.shape)
    elif count > _FEW_PHASES:
        return _among_zeros(graph, node, op)
    else:
        parts = [
            _convolve_phases(graph, node, op, [row], [column], sizes)
            for row, column in product(down, across)
        ]
        joined = movement.concatenate(graph, parts, 3)
    result = blocks.depth_to_space(graph, joined, op.stride)
    return movement.take_slices(graph, result, list(map(slice, out.shape)), out.name)


def _among_zeros(graph: Graph, node: Node, op: ConvTranspose) -> Tensor:
    """Spread the input out, and convolve it with the mirrored weights. This suits any stride."""
    (x, weights, *bias), out = node.inputs, node.output
    for axis in (1, 2):
        size, stride = x.shape[axis], op.stride[axis - 1]
        reach = extent(weights.shape[axis], op.dilation[axis - 1]) - 1
        spread = np.arange(out.shape[axis] + reach) + op.padding[axis - 1][0] - reach
        places, between = np.divmod(spread, stride)
        places[(between > 0) | (places < 0) | (places > size)] = size
        x = movement.pad(graph, x, [(0, i == axis) for i in range(4)])
        x = graph.add(movement.Gather(axis), x, constant(places))
    mirrored = movement.take_slices(graph, weights, [slice(None), *[slice(None, None, -1)] * 2])
    conv = Conv(dilation=op.dilation, groups=op.groups, rule=op.rule)
    return _conv(graph, conv, out, x, mirrored, *bias)


def _convolve_phases(
    graph: Graph,
    node: Node,
    op: ConvTranspose,
    down: list[_Phase],
    across: list[_Phase],
    sizes: Pair,
) -> Tensor:
    """One convolution that gives `sizes` results of each phase, by group, phase and filter."""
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
    count = len(down) * len(across)
    weights = movement.reshape(graph, weights, (filters, -1, depth))
    weights = movement.move(graph, movement.Gather(1), weights, constant(places))
    weights = movement.reshape(graph, weights, (filters * count, *places.shape[2:], depth))
    order = np.arange(filters * count).reshape(op.groups, -1, count).transpose(0, 2, 1).ravel()
    weights = movement.move(graph, movement.Gather(0), weights, constant(order))
    bias = [movement.move(graph, movement.Gather(0), b, constant(order // count)) for b in bias]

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
