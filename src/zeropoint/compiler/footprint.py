"""Which part of each input a part of a step's result depends on."""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeAlias

from zeropoint.ir import Node, Tensor
from zeropoint.kernels.site import Site
from zeropoint.lang import ceil_div
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Elementwise
from zeropoint.ops.layout import Shuffle, layout_of
from zeropoint.ops.movement import Concat, Gather, Pad, Reshape
from zeropoint.ops.pool import Windowed
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.resize import Resize
from zeropoint.ops.softmax import Softmax
from zeropoint.ops.window import NO_PADDING, extent

#: A start and a stop.
Interval: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Footprint:
    """Result and input consist of equally many `slabs`, and each slab needs only its own.

    Under a sliding window the slabs are images, and a row needs only the rows around it.
    """

    tensor: Tensor
    slabs: int
    result_rows: int = 1
    rows: int = 1
    stride: int = 1
    top: int = 0
    extent: int = 1

    def needs(self, part: Interval, whole: int) -> Interval:
        """The input's bytes for a `part` of a result that is cut into `whole` equal units."""
        total = self.slabs * self.result_rows
        first_slab, first = divmod(part[0] * total // whole, self.result_rows)
        last_slab, last = divmod(ceil_div(part[1] * total, whole) - 1, self.result_rows)
        start = min(max(first * self.stride - self.top, 0), self.rows - 1)
        stop = min(max(last * self.stride - self.top + self.extent, 1), self.rows)
        row_bytes = self.tensor.spec.nbytes // (self.slabs * self.rows)
        return (first_slab * self.rows + start) * row_bytes, (
            last_slab * self.rows + stop
        ) * row_bytes


def footprints(site: Site[Any]) -> list[Footprint]:
    """One for each run-time tensor that the step reads."""
    nodes = site.node, *site.fused
    inner = {node.output for node in nodes}
    return [
        _footprint(node, tensor)
        for node in nodes
        for tensor in node.inputs
        if tensor.data is None and tensor not in inner and tensor.spec.size
    ]


def _footprint(node: Node, tensor: Tensor) -> Footprint:
    op, shape = node.op, node.output.shape

    if isinstance(op, Conv | Windowed) and tensor not in node.inputs[1:]:
        window = node.inputs[1].shape[1:3] if isinstance(op, Conv) else op.window
        if window == op.stride == (1, 1) and op.padding == NO_PADDING:
            return Footprint(tensor, math.prod(shape[:3]))
        rows = shape[1], tensor.shape[1], op.stride[0], op.padding[0][0]
        return Footprint(tensor, shape[0], *rows, extent(window[0], op.dilation[0]))
    if not isinstance(op, Reshape) and (layout := layout_of(node)) is not None:
        result_rows, source_rows, first = layout.leading_rows(tensor.spec.size)
        return Footprint(tensor, 1, result_rows, source_rows, top=-first)
    return Footprint(tensor, math.prod(shape[: _independent_axes(node, tensor)]))


def _independent_axes(node: Node, tensor: Tensor) -> int:
    """How many of the result's leading axes pass through the operator untouched."""
    op, shape, rank = node.op, node.output.shape, len(tensor.shape)

    def leading(*flags: bool) -> int:
        return len(list(takewhile(bool, flags)))

    match op:
        case Elementwise():
            padded = (1,) * (len(shape) - rank) + tensor.shape
            return leading(*(a == b for a, b in zip(padded, shape, strict=True)))
        case Reshape():
            return len(shape)
        case Reduce():
            return min((axis % rank for axis in op.axes), default=rank)
        case Softmax() | Concat():
            return op.axis % rank
        case Gather() if node.inputs[1].data is not None:
            return op.axis % rank
        case Shuffle():
            return rank - 1
        case Pad():
            return leading(*(width == (0, 0) for width in op.widths))
        case Resize():
            return 1
    return 0
