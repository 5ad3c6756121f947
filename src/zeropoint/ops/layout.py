"""The two normal forms of static data movement, which passes produce and kernels consume.

Any chain of reshapes, transposes, slices and broadcasts is one `Strided`. Any chain of joins,
selections and zero padding along the last axis is one `Shuffle`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zeropoint.ir import Node, Tensor
from zeropoint.quant import Array, Shape, Spec

from .movement import Broadcast, Concat, Gather, Movement, Pad, Reshape, Slice, Transpose, positions

#: The pick that stands for real zero.
ZERO = -1
#: A `Shuffle` is unrolled into code, so one row of it should take no more loads than this.
ROW_LOADS = 64
#: The longest axis whose places are worth listing, to look for a regular pattern in them.
_MOST_PLACES = 1 << 20


class Digit(NamedTuple):
    """Counts to `size`, and each step moves `stride` elements in the source."""

    size: int
    stride: int


@dataclass(frozen=True)
class Layout:
    """Where the elements of a result lie in a flat source, whatever the result's shape.

    Write an element's flat index as a number with these digits, the most significant first. It
    lies at `offset` plus the sum of each digit times its stride. `Layout.of` gives the shortest
    form, so layouts that mean the same are equal.
    """

    digits: tuple[Digit, ...]
    offset: int = 0

    @classmethod
    def of(cls, digits: Iterable[tuple[int, int]], offset: int = 0) -> "Layout":
        merged: list[Digit] = []
        for size, stride in digits:
            if size == 1:
                continue
            if merged and merged[-1].stride == size * stride:
                size *= merged.pop().size
            merged.append(Digit(size, stride))
        return cls(tuple(merged), offset)

    @classmethod
    def dense(cls, size: int) -> "Layout":
        return cls.of([(size, 1)])

    @classmethod
    def fitting(cls, places: Array) -> "Layout | None":
        """The layout with these `places`, if they are regular enough to have one."""
        digits: list[Digit] = []
        while len(places) > 1:
            steps = np.diff(places)
            size = int(np.append(steps != steps[0], True).argmax()) + 1
            if len(places) % size or (np.diff(places.reshape(-1, size)) != steps[0]).any():
                return None
            digits.insert(0, Digit(size, int(steps[0])))
            places = places[::size]
        return cls.of(digits, int(places[0]))

    @property
    def contiguous(self) -> bool:
        return all(digit.stride == 1 for digit in self.digits) and len(self.digits) <= 1

    @property
    def size(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    def fits(self, source_size: int) -> bool:
        spans = [(size - 1) * stride for size, stride in self.digits]
        lowest = self.offset + sum(span for span in spans if span < 0)
        return lowest >= 0 and self.offset + sum(span for span in spans if span > 0) < source_size

    def within_rows(self, rows: int, source_size: int) -> "Layout | None":
        """The layout of one row, if each of `rows` rows comes from the same row of the source."""
        axes, width = self.split((rows, self.size // rows)), source_size // rows
        if axes is None or source_size % rows or Layout.of(axes[0]) != Layout.of([(rows, width)]):
            return None
        row = Layout.of(axes[1], self.offset)
        return row if row.fits(width) else None

    def leading_rows(self, source_size: int) -> tuple[int, int, int]:
        """Equal parts of the result that come from consecutive equal parts of the source.

        Gives the number of parts in the result and in the source, and the first that is used.
        """
        (count, stride), *rest = self.digits or (Digit(1, 0),)
        if (
            stride <= 0
            or source_size % stride
            or not Layout.of(rest, self.offset % stride).fits(stride)
        ):
            return 1, 1, 0
        return count, source_size // stride, self.offset // stride

    def places(self) -> Array:
        """Each element's index in the source."""
        places = np.array([self.offset])
        for size, stride in self.digits:
            places = (places[:, None] + np.arange(size) * stride).reshape(-1)
        return places

    def split(self, shape: Shape) -> list[list[Digit]] | None:
        """The digits of each axis, unless an axis begins in the middle of an indivisible one."""
        digits, axes = list(self.digits), []
        for wanted in reversed(shape):
            axis: list[Digit] = []
            while wanted > 1:
                size, stride = digits.pop()
                taken = min(size, wanted)
                if size % taken or wanted % taken:
                    return None
                if taken < size:
                    digits.append(Digit(size // taken, stride * taken))
                axis.insert(0, Digit(taken, stride))
                wanted //= taken
            axes.append(axis)
        return axes[::-1]

    def transposed(self, shape: Shape, order: Iterable[int]) -> "Layout | None":
        axes = self.split(shape)
        if axes is None:
            return None
        return Layout.of((digit for axis in order for digit in axes[axis]), self.offset)

    def after(self, node: Node) -> "Layout | None":
        """The layout of the node's result, if it has one, given this one for its first input."""
        op, shape = node.op, node.inputs[0].shape
        if 0 in shape or 0 in node.output.shape:
            return None
        if isinstance(op, Reshape):
            return self
        if isinstance(op, Transpose):
            return self.transposed(shape, op.axes)
        if isinstance(op, Strided):
            return op.layout if self == Layout.dense(math.prod(shape)) else None
        if isinstance(op, Slice):
            return self._selected(shape, dict(enumerate(op.ranges)))
        if isinstance(op, Gather) and node.inputs[1].data is not None and not op.batch_axes:
            taken = positions(node.inputs[1].values, shape[op.axis]).reshape(-1)
            return self._selected(shape, {op.axis: taken})
        if isinstance(op, Broadcast):
            axes = self.split((1,) * (len(op.shape) - len(shape)) + shape)
            if axes is not None:
                grown = (axis or [Digit(n, 0)] for axis, n in zip(axes, op.shape, strict=True))
                return Layout.of((digit for axis in grown for digit in axis), self.offset)
        return None

    def _selected(self, shape: Shape, selections: dict[int, range | Array]) -> "Layout | None":
        axes, offset = self.split(shape), self.offset
        if axes is None:
            return None
        for axis, kept in selections.items():
            if isinstance(kept, range) and kept == range(shape[axis]):
                continue
            if isinstance(kept, range) and len(axes[axis]) == 1:
                stride = axes[axis][0].stride
                part: Layout | None = Layout.of([(len(kept), stride * kept.step)], stride * kept[0])
            elif shape[axis] > _MOST_PLACES:
                return None
            else:
                part = Layout.fitting(Layout.of(axes[axis]).places()[np.asarray(kept)])
            if part is None:
                return None
            axes[axis], offset = list(part.digits), offset + part.offset
        return Layout.of((digit for axis in axes for digit in axis), offset)


@dataclass(frozen=True)
class Strided(Movement):
    """The elements that `layout` names, as an array of `shape`."""

    shape: Shape
    layout: Layout
    #: The operators that this one replaces.
    origins: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.origins

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if not self.layout.fits(x.size) or self.layout.size != math.prod(self.shape):
            self.reject(f"{self.layout} does not take shape {self.shape} from {x.shape}")
        return self.shape

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        flat = np.ascontiguousarray(inputs[0].values).reshape(-1)[self.layout.offset :]
        sizes = [size for size, _ in self.layout.digits]
        strides = [stride * flat.itemsize for _, stride in self.layout.digits]
        return as_strided(flat, sizes, strides).copy().reshape(self.shape)


@dataclass(frozen=True, repr=False)
class Shuffle(Movement):
    """Join the inputs along their last axis, and take the positions `picks` of that axis."""

    picks: tuple[int, ...]

    def infer(self, *inputs: Spec) -> Shape:
        *leading, width = Concat(len(inputs[0].shape) - 1).infer(*inputs)
        if self.picks and not ZERO <= min(self.picks) <= max(self.picks) < width:
            self.reject(f"picks must lie within the {width} channels")
        return *leading, len(self.picks)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        zero = np.full((*out.shape[:-1], 1), out.zero_point, out.dtype)
        return np.concatenate([*(x.values for x in inputs), zero], -1).take(self.picks, -1)

    def __repr__(self) -> str:
        return "Shuffle()"


def layout_of(node: Node) -> Layout | None:
    """Where the node's result lies in its first input, if the node is a `Strided` or like one."""
    if not isinstance(node.op, Movement):
        return None
    return Layout.dense(node.inputs[0].spec.size).after(node)


class Picks(NamedTuple):
    """A node as a `Shuffle`: every row of its result takes the same picks from its sources."""

    #: Each divides into `rows` rows, whatever its shape.
    sources: tuple[Tensor, ...]
    rows: int
    picks: Array

    def located(self) -> tuple[Array, Array]:
        """Each pick's source and its place in that source's row. Zero is one more source."""
        starts = np.cumsum([0, *(x.spec.size // self.rows for x in self.sources)])
        picks = np.where(self.picks == ZERO, starts[-1], self.picks)
        which = np.searchsorted(starts, picks, "right") - 1
        return which, picks - starts[which]

    def loads(self, lanes: int) -> int:
        """About how many loads of `lanes` elements it takes to put one row together."""
        which, places = self.located()
        registers = np.arange(len(which)) // lanes
        return len(
            set(zip(*(a.tolist() for a in (registers, which, places // lanes)), strict=True))
        )


def picks_of(node: Node, widest: int) -> Picks | None:
    """The node as a `Shuffle`, if it is like one and its rows have at most `widest` elements."""
    op, x, out = node.op, node.inputs[0], node.output
    if not isinstance(op, Movement) or isinstance(op, Reshape) or not x.spec.size * out.spec.size:
        return None
    if not out.shape or out.shape[-1] > widest or out.spec.per_channel or x.spec.per_channel:
        return None
    last, rows = len(out.shape) - 1, out.spec.size // out.shape[-1]
    if isinstance(op, Shuffle):
        return Picks(node.inputs, rows, np.array(op.picks))
    if isinstance(op, Concat):
        return Picks(node.inputs, rows, np.arange(out.shape[-1])) if op.axis == last else None
    if isinstance(op, Pad):
        if out.shape[:-1] != x.shape[:-1] or (op.mode == "constant" and op.value != 0):
            return None
        channels = np.arange(x.shape[-1])
        if op.mode == "constant":
            return Picks((x,), rows, np.pad(channels, op.widths[-1], constant_values=ZERO))
        return Picks((x,), rows, np.pad(channels, op.widths[-1], op.mode))
    if isinstance(op, Gather) and op.axis == len(x.shape) - 1 == last and not op.batch_axes:
        indices = node.inputs[1].data
        return None if indices is None else Picks((x,), rows, positions(indices, x.shape[-1]))
    layout = layout_of(node)
    row = layout and layout.within_rows(rows, x.spec.size)
    return None if row is None else Picks((x,), rows, row.places())
