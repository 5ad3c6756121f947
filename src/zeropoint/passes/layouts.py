"""Move no element until something needs it, and then by one `Strided`.

Reshapes, transposes and slices only change a tensor's `View`. An operator that works along any
axes then runs in the order in which its inputs lie in memory. So the transposes around the
layers of an NCHW model meet and cancel, and remain only at the graph's edges.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from zeropoint.ir import Graph, Node, Op, Tensor
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Elementwise
from zeropoint.ops.layout import Layout, Strided
from zeropoint.ops.movement import (
    Concat,
    Gather,
    Pad,
    Reshape,
    Slice,
    Transpose,
    reshape,
    transpose,
)
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import Shape

#: A tensor's axes from the outermost in memory to the innermost.
Order = tuple[int, ...]


class View(NamedTuple):
    """A tensor of the old graph, as elements of a tensor of the new one."""

    base: Tensor
    layout: Layout
    #: The order that comes closest to that of the base.
    order: Order
    #: The operators since the base, for `explain()`.
    names: tuple[str, ...] = ()


def defer_movement(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.visit(node)
    return rewriter.new.computing([rewriter.realise(tensor) for tensor in graph.outputs])


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.new = Graph(list(graph.inputs))
        self._wanted = _wanted_orders(graph)
        self._views: dict[Tensor, View] = {}
        self._made: dict[tuple[Tensor, Layout], Tensor] = {}

    def view(self, x: Tensor) -> View:
        return self._views.get(x) or View(x, Layout.dense(x.spec.size), _plain(x))

    def realise(self, x: Tensor, order: Order | None = None) -> Tensor:
        """A tensor of the new graph that holds `x`, transposed to `order`."""
        order = order or _plain(x)
        if x.data is not None or x not in self._views:
            if order == _plain(x):
                return x
            if x.data is not None:
                return transpose(self.new, x, order)
        view = self.view(x)
        layout = view.layout if order == _plain(x) else view.layout.transposed(x.shape, order)
        if layout is None:
            self._views[x] = View(self.realise(x), Layout.dense(x.spec.size), _plain(x))
            return self.realise(x, order)
        shape, result = tuple(x.shape[axis] for axis in order), view.base
        if layout != Layout.dense(result.spec.size):
            if (view.base, layout) not in self._made:
                op = Strided(shape, layout, view.names or ("transpose",))
                self._made[view.base, layout] = self.new.add(op, view.base, name=x.name)
            result = self._made[view.base, layout]
        return self._shaped(result, shape, x.name)

    def _shaped(self, x: Tensor, shape: Shape, name: str = "") -> Tensor:
        return x if x.shape == shape else self.new.add(Reshape(shape), x, name=name)

    def visit(self, node: Node) -> None:
        if _is_ordinary(node) and (self._follow(node) or self._reorder(node) or self._dilate(node)):
            return
        self.new.nodes.append(replace(node, inputs=tuple(map(self.realise, node.inputs))))

    def _follow(self, node: Node) -> bool:
        """Make the result a view, if the node only moves elements in a regular way."""
        op, x, out = node.op, node.inputs[0], node.output
        view = self.view(x)
        layout = view.layout.after(node)
        if layout is None:
            return False
        if isinstance(op, Transpose):
            order = tuple(op.axes.index(axis) for axis in view.order)
        elif len(x.shape) == len(out.shape) and (
            x.shape == out.shape or not isinstance(op, Reshape)
        ):
            order = view.order
        else:
            order = _order_in_memory(layout, out.shape)
        names = view.names if isinstance(op, Reshape) else (*view.names, op.name)
        if layout == Layout.dense(view.base.spec.size):
            names = ()
        self._views[out] = View(view.base, layout, order, tuple(dict.fromkeys(names)))
        return True

    def _reorder(self, node: Node) -> bool:
        """Run the node with its axes in the order that needs the least transposing."""
        operands, out = _operands(node), node.output
        if not operands:
            return False
        order = self._best_order(node, operands)
        if isinstance(node.op, Elementwise) and self._apply_to_bases(node, order):
            return True
        if order == tuple(range(len(order))):
            return False
        inputs = [
            self.realise(self._widened(x, len(order)), order) if x in operands else self.realise(x)
            for x in node.inputs
        ]
        op = _reordered(node.op, order)
        if len(out.shape) < len(order):
            assert isinstance(node.op, Reduce)
            kept = sorted({*order} - {*node.op.reduced(len(order))})
            order = tuple(kept.index(axis) for axis in order if axis in kept)
        result = self.new.add(op, *inputs, dtype=out.dtype, quant=out.quant, name=out.name)
        layout = Layout.dense(out.spec.size).transposed(result.shape, map(order.index, _plain(out)))
        assert layout is not None
        self._views[out] = View(result, layout, order)
        return True

    def _widened(self, x: Tensor, rank: int) -> Tensor:
        """`x` with the leading axes that broadcasting implies."""
        shape = (1,) * (rank - len(x.shape)) + x.shape
        if shape == x.shape:
            return x
        if x.data is not None:
            return Tensor(x.spec.with_shape(shape), x.name, x.data.reshape(shape))
        wide, view = Tensor(x.spec.with_shape(shape), x.name), self.view(x)
        self._views[wide] = view._replace(order=_order_in_memory(view.layout, shape))
        return wide

    def _best_order(self, node: Node, operands: list[Tensor]) -> Order:
        rank = max(len(x.shape) for x in operands)
        variables = [x for x in operands if x.data is None and len(x.shape) == rank]
        wanted = self._wanted.get(node.output) if len(node.output.shape) == rank else None
        orders = [self.view(x).order for x in sorted(variables, key=lambda x: -x.spec.size)]
        if wanted is not None:
            orders.insert(0 if self._moves_first(node) else len(orders), wanted)
        orders = [order for order in dict.fromkeys(orders) if _keeps_result(node.op, order)]

        def moved(order: Order) -> int:
            before = sum(x.spec.size for x in variables if self._needs_transposing(x, order))
            return before + (node.output.spec.size if wanted not in (None, order) else 0)

        if len(orders) == 1:
            return orders[0]
        return min(orders, key=moved, default=tuple(range(rank)))

    def _moves_first(self, node: Node) -> bool:
        """Whether the node is better fused into a movement than into the step before it.

        It is if there is no step before, or if it would leave more bytes to move.
        """
        x = next((x for x in node.inputs if x.data is None), node.inputs[0])
        return self.view(x).base in self.new.inputs or node.output.dtype.itemsize > x.dtype.itemsize

    def _needs_transposing(self, x: Tensor, order: Order) -> bool:
        view = self.view(x)
        layout = view.layout.transposed(x.shape, order)
        if order == view.order or (view.base, layout) in self._made:
            return False
        return layout is None or not layout.contiguous

    def _apply_to_bases(self, node: Node, order: Order) -> bool:
        """Leave a permutation that no order of the axes undoes, such as a channel shuffle."""
        out, variables = node.output, [x for x in node.inputs if x.data is None]
        views = [self.view(x) for x in variables]
        if not views or self._moves_first(node):
            return False
        first = views[0]
        if any(
            x.shape != out.shape
            or view.layout != first.layout
            or view.base.spec.size != x.spec.size
            for x, view in zip(variables, views, strict=True)
        ) or first.layout.transposed(out.shape, order) == Layout.dense(out.spec.size):
            return False
        constants = [x for x in node.inputs if x.data is not None and x.spec.size > 1]
        width = out.shape[-1]
        if constants and not (
            all(x.spec.size == x.shape[-1] for x in constants)
            and first.base.shape[-1] == width
            and _keeps_rows(first.layout, width)
        ):
            return False
        inputs = [
            self._shaped(self.view(x).base, first.base.shape)
            if x.data is None
            else reshape(self.new, x, [-1] if x in constants else [])
            for x in node.inputs
        ]
        result = self.new.add(node.op, *inputs, dtype=out.dtype, quant=out.quant, name=out.name)
        self._views[out] = first._replace(base=result)
        return True

    def _dilate(self, node: Node) -> bool:
        """Convolving the batches of a space-to-batch is a dilated convolution of the whole."""
        op, (x, *filters), out = node.op, node.inputs, node.output
        if not isinstance(op, Conv) or op.stride != (1, 1) or x not in self._views:
            return False
        view, (images, height, width, depth) = self.view(x), x.shape
        axes = view.layout.split(x.shape)
        if axes is None or view.base.spec.size != x.spec.size:
            return False
        across = max(axes[2][0].stride // depth, 1) if axes[2] else 1
        down = max(axes[1][0].stride // (width * across * depth), 1) if axes[1] else 1
        batch = images // (down * across)
        if down * across == 1 or view.layout != _in_batches(x.shape, down, across):
            return False
        (top, bottom), (left, right) = op.padding
        op = replace(
            op,
            padding=((top * down, bottom * down), (left * across, right * across)),
            dilation=(op.dilation[0] * down, op.dilation[1] * across),
        )
        whole = self._shaped(view.base, (batch, height * down, width * across, depth))
        inputs = whole, *map(self.realise, filters)
        result = self.new.add(op, *inputs, dtype=out.dtype, quant=out.quant, name=out.name)
        self._views[out] = View(result, _in_batches(out.shape, down, across), _plain(out))
        return True


def _in_batches(shape: Shape, down: int, across: int) -> Layout:
    """The layout of a space-to-batch that gives this NHWC shape."""
    images, height, width, depth = shape
    row = width * across * depth
    batch = images // (down * across), height * down * row
    return Layout.of(
        [
            (down, row),
            (across, depth),
            batch,
            (height, down * row),
            (width, across * depth),
            (depth, 1),
        ]
    )


def _keeps_rows(layout: Layout, width: int) -> bool:
    """Whether the layout moves whole rows of `width` elements."""
    *outer, (size, stride) = layout.digits
    steps = layout.offset, size, *(digit.stride for digit in outer)
    return stride == 1 and not any(step % width for step in steps)


def _plain(x: Tensor) -> Order:
    return tuple(range(len(x.shape)))


def _is_ordinary(node: Node) -> bool:
    """Empty tensors have no layout, and per-channel scales tie a variable to its axes."""
    variables = [x for x in (*node.inputs, node.output) if x.data is None]
    return all(x.spec.size for x in (*node.inputs, node.output)) and not any(
        x.spec.per_channel for x in (node.inputs[0], *variables, *_operands(node))
    )


def _order_in_memory(layout: Layout, shape: Shape) -> Order:
    """The axes by falling stride. Those of size 1 stay where they are.

    If axes interleave in memory, any order takes a copy, and only the innermost axis matters.
    """
    order, axes = list(range(len(shape))), layout.split(shape)
    if axes is not None and all(digit.stride for digit in layout.digits):
        strides = {axis: [abs(d.stride) for d in axes[axis]] for axis in order if axes[axis]}
        slots, ranked = list(strides), sorted(strides, key=lambda axis: -min(strides[axis]))
        if any(min(strides[outer]) < max(strides[inner]) for outer, inner in pairwise(ranked)):
            ranked = [*sorted(ranked[:-1]), ranked[-1]]
        for slot, axis in zip(slots, ranked, strict=True):
            order[slot] = axis
    return tuple(order)


def _operands(node: Node) -> list[Tensor]:
    """The inputs whose axes may be put in any order, if the operator allows that at all."""
    op = node.op
    if isinstance(op, Gather) and not op.batch_axes and len(node.inputs[1].shape) == 1:
        return [node.inputs[0]]
    return (
        list(node.inputs)
        if isinstance(op, Elementwise | Concat | Pad | Slice | Reduce | Softmax)
        else []
    )


def _keeps_result(op: Op, order: Order) -> bool:
    """Products round, and indices count, in the order of the reduced axes."""
    if not isinstance(op, Reduce) or op.kind not in ("prod", "argmin", "argmax"):
        return True
    places = [order.index(axis) for axis in op.reduced(len(order))]
    return places == sorted(places)


def _reordered(op: Op, order: Order) -> Op:
    """The operator for inputs that are transposed to `order`."""
    if isinstance(op, Concat | Gather | Softmax):
        return replace(op, axis=order.index(op.axis % len(order)))
    if isinstance(op, Pad):
        return replace(op, widths=tuple(op.widths[axis] for axis in order))
    if isinstance(op, Slice):
        return Slice(tuple(op.ranges[axis] for axis in order))
    if isinstance(op, Reduce):
        return replace(op, axes=tuple(sorted(map(order.index, op.reduced(len(order))))))
    return op


def _wanted_orders(graph: Graph) -> dict[Tensor, Order]:
    """The order in which the first reader that minds will want each tensor."""
    wanted = {x: _plain(x) for x in graph.outputs}
    for node in reversed(graph.nodes):
        op, later, operands = node.op, wanted.get(node.output), _operands(node)
        for x in node.inputs:
            if isinstance(op, Transpose) and later is not None:
                wanted[x] = tuple(op.axes[axis] for axis in later)
            elif x not in operands and not isinstance(op, Reshape | Transpose):
                wanted[x] = _plain(x)
            elif x in operands and later is not None and len(later) == len(x.shape):
                wanted[x] = later
    return wanted
