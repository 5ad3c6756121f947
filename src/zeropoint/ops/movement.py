"""Operators that move elements without changing them, and graph builders made of them.

The output has the input's type and quantization; a change of either is a node of its own.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, get_args

import numpy as np

from zeropoint.errors import InvalidValueError
from zeropoint.ir import Graph, Op, Tensor
from zeropoint.quant import Array, Quantization, Shape, Spec, quantize

from .elementwise import Unary
from .window import Pair

PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


class Movement(Op):
    """Each element of the result is a copy of one element of an input, of any type."""

    def check_axis(self, axis: int, x: Spec) -> None:
        if not 0 <= axis < len(x.shape):
            self.reject(f"axis={axis} does not exist in shape {x.shape}")


@dataclass(frozen=True)
class Reshape(Movement):
    """The same bytes under another shape."""

    shape: Shape

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if math.prod(self.shape) != x.size or any(size < 0 for size in self.shape):
            self.reject(f"cannot turn shape {x.shape} into {self.shape}")
        return self.shape

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return inputs[0].values.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Movement):
    """Axis `i` of the result is axis `axes[i]` of the input."""

    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if sorted(self.axes) != list(range(len(x.shape))):
            self.reject(f"axes={self.axes} must name each axis of shape {x.shape} once")
        return tuple(x.shape[axis] for axis in self.axes)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        view = inputs[0].values.transpose(self.axes)
        if out.size < 2**20 or out.shape[-1] < 64 or view.strides[-1] <= 64:
            return view.copy()
        # Narrow slabs keep the lines that they read in the cache, even at a stride of 4096.
        result = np.empty(out.shape, out.dtype)
        for start in range(0, out.shape[-1], 8):
            result[..., start : start + 8] = view[..., start : start + 8]
        return result


@dataclass(frozen=True)
class Slice(Movement):
    """The positions `ranges[i]` of every axis `i`. Steps may be negative."""

    ranges: tuple[range, ...]

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if len(self.ranges) != len(x.shape) or any(
            kept and not (0 <= kept[0] < size and 0 <= kept[-1] < size)
            for kept, size in zip(self.ranges, x.shape, strict=True)
        ):
            self.reject(f"{self.ranges} do not lie within shape {x.shape}")
        return tuple(map(len, self.ranges))

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        starts = tuple(slice(kept.start, None, kept.step) for kept in self.ranges)
        tails = np.asarray(inputs[0].values[starts])
        return np.array(tails[tuple(map(slice, out.shape))], order="C")


@dataclass(frozen=True)
class Broadcast(Movement):
    """Repeat along new leading axes and axes of size 1, to give `shape`."""

    shape: Shape

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        sizes = zip(reversed(x.shape), reversed(self.shape), strict=False)
        if len(x.shape) > len(self.shape) or any(old not in (1, new) for old, new in sizes):
            self.reject(f"shape {x.shape} does not broadcast to {self.shape}")
        return self.shape

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return np.broadcast_to(inputs[0].values, self.shape).copy()


@dataclass(frozen=True)
class Concat(Movement):
    """Join inputs of one type and quantization; `concatenate` converts those that differ."""

    axis: int

    @property
    def name(self) -> str:
        return "concatenate"

    def infer(self, *inputs: Spec) -> Shape:
        if not inputs:
            self.reject("needs at least one array")
        first, axis = inputs[0], self.axis
        self.check_axis(axis, first)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in inputs:
            if len(x.shape) <= axis or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
                self.reject(f"shapes {first.shape} and {x.shape} differ outside axis={axis}")
            if (x.dtype, x.quant) != (first.dtype, first.quant):
                self.reject(f"{first} and {x} must have the same type and quantization")
        return *before, sum(x.shape[axis] for x in inputs), *after

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        return np.concatenate([x.values for x in inputs], self.axis)


@dataclass(frozen=True)
class Pad(Movement):
    """Add `widths[i]` = (before, after) elements to every axis `i`, with NumPy's modes.

    `value` is the real value of constant padding, and saturates like any other.
    """

    widths: tuple[Pair, ...]
    mode: PadMode = "constant"
    value: float = 0

    def infer(self, *inputs: Spec) -> Shape:
        (x,) = inputs
        if self.mode not in get_args(PadMode):
            self.reject(f"mode={self.mode!r} must be one of {', '.join(get_args(PadMode))}")
        if len(self.widths) != len(x.shape) or any(min(pair) < 0 for pair in self.widths):
            self.reject(f"widths={self.widths} must be a pair of counts for each axis of {x.shape}")
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, self.widths, strict=True))
        if self.mode != "constant" and x.size == 0 and 0 not in shape:
            self.reject(f"mode={self.mode!r} cannot extend the empty shape {x.shape}")
        return shape

    def repeats(self, x: Spec) -> bool:
        """Whether a border runs through the input more than once."""
        spare = {"reflect": 1, "symmetric": 0, "wrap": 0}.get(self.mode)
        pairs = zip(x.shape, self.widths, strict=True)
        return spare is not None and any(max(pair) > size - spare for size, pair in pairs)

    def fill(self, out: Spec) -> Array:
        """The code or codes of `value`, shaped to broadcast against the result."""
        return quantize(self.value if out.quant is None else np.float64(self.value), out)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        x = inputs[0].values
        if self.mode != "constant" and x.ndim and x.size:
            return np.pad(x, self.widths, self.mode)
        result = np.full(out.shape, self.fill(out))
        starts = (before for before, _ in self.widths)
        result[tuple(slice(i, i + size) for i, size in zip(starts, x.shape, strict=True))] = x
        return result


def positions(indices: Array, size: int | Array) -> Array:
    """The one rule for gather indices, which keeps every read inside the tensor.

    A negative index counts from the end. One still outside the axis takes the nearest end.
    """
    indices = indices.astype(np.int64)
    return np.asarray(np.clip(np.where(indices < 0, indices + size, indices), 0, size - 1))


class Gathering(Movement):
    """Inputs are `x` and plain integer indices, which follow the rule of `positions`.

    The first `batch_axes` axes are common to both: each batch has its own indices.
    """

    batch_axes: int

    packed_inputs = (1,)

    def check_indices(self, x: Spec, indices: Spec, shape: Shape) -> Shape:
        if indices.dtype.kind not in "iu" or indices.dtype == np.uint64:
            self.reject(f"indices must be integers that fit int64, got {indices.dtype}")
        batch = indices.shape[: self.batch_axes]
        if len(batch) != self.batch_axes or x.shape[: self.batch_axes] != batch:
            self.reject(
                f"x {x.shape} and indices {indices.shape} must share {self.batch_axes} batch axes"
            )
        if x.size == 0 and 0 not in shape:
            self.reject(f"cannot take elements from the empty shape {x.shape}")
        return shape


@dataclass(frozen=True)
class Gather(Gathering):
    """Take the indexed positions along `axis`, whose place the indices' own axes take."""

    axis: int
    batch_axes: int = 0

    def infer(self, *inputs: Spec) -> Shape:
        x, indices = inputs
        self.check_axis(self.axis, x)
        if self.batch_axes > self.axis:
            self.reject(f"axis={self.axis} is among the {self.batch_axes} batch axes")
        taken = indices.shape[self.batch_axes :]
        shape = *x.shape[: self.axis], *taken, *x.shape[self.axis + 1 :]
        return self.check_indices(x, indices, shape)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        x, indices = inputs
        result = np.empty(out.shape, out.dtype)
        for batch in np.ndindex(x.shape[: self.batch_axes]) if out.size else ():
            taken = positions(np.asarray(indices.values[batch]), x.shape[self.axis])
            result[batch] = np.take(x.values[batch], taken, self.axis - self.batch_axes)
        return result


@dataclass(frozen=True)
class GatherND(Gathering):
    """The last axis of the indices holds coordinates on the first axes after the batch."""

    batch_axes: int = 0

    @property
    def name(self) -> str:
        return "gather_nd"

    def infer(self, *inputs: Spec) -> Shape:
        x, indices = inputs
        room = len(x.shape) - self.batch_axes
        if len(indices.shape) <= self.batch_axes or not 1 <= indices.shape[-1] <= room:
            self.reject(f"indices {indices.shape} do not hold coordinates in shape {x.shape}")
        shape = *indices.shape[:-1], *x.shape[self.batch_axes + indices.shape[-1] :]
        return self.check_indices(x, indices, shape)

    def reference(self, out: Spec, *inputs: Tensor) -> Array:
        x, indices = inputs
        sizes = np.array(x.shape[self.batch_axes :][: indices.shape[-1]])
        result = np.empty(out.shape, out.dtype)
        for batch in np.ndindex(x.shape[: self.batch_axes]) if out.size else ():
            coordinates = positions(indices.values[batch], sizes)
            result[batch] = x.values[batch][tuple(np.moveaxis(coordinates, -1, 0))]
        return result


def move(graph: Graph, op: Movement, x: Tensor, *others: Tensor, name: str = "") -> Tensor:
    """`graph.add` for a movement, with per-channel scales following their channels."""
    quant = x.quant
    if quant is not None and quant.axis is not None:
        shape = op.infer(x.spec, *(other.spec for other in others))
        axis, channels = _follow_axis(op, x.shape, shape, quant.axis, others)
        quant = Quantization(quant.scale[channels], quant.zero_point[channels], axis)
    return graph.add(op, x, *others, quant=quant, name=name)


def _follow_axis(
    op: Movement, old: Shape, new: Shape, axis: int, others: Sequence[Tensor]
) -> tuple[int, Array]:
    """The result's axis that `axis` becomes, and the old position of each position on it."""
    channels, added = np.arange(old[axis]), len(new) - len(old)
    if isinstance(op, Transpose):
        return op.axes.index(axis), channels
    if isinstance(op, Slice):
        return axis, channels[np.array(op.ranges[axis] or [0])]
    if isinstance(op, Broadcast):
        return axis + added, channels
    if isinstance(op, Reshape):
        # The axis may merge with its neighbours, whose elements then repeat its scales.
        outer, inner = math.prod(old[:axis]), math.prod(old[axis + 1 :])
        for i, size in enumerate(new):
            before, after = math.prod(new[:i]), math.prod(new[i + 1 :])
            if before * after and outer % before == 0 and inner % after == 0:
                return i, np.resize(channels.repeat(inner // after), size)
    if isinstance(op, Gather) and op.axis != axis:
        return axis + (added if axis > op.axis else 0), channels
    if isinstance(op, Gather) and others[0].data is not None and not op.batch_axes and added <= 0:
        return axis, positions(others[0].values, old[axis]).reshape(-1)
    if isinstance(op, Pad | Concat) and old[axis] == new[axis]:
        return axis, channels
    raise InvalidValueError(
        f"{op.name}: the scales along axis {axis} of shape {old} would not lie along one axis of "
        f"the result {new}; requantize first"
    )


def reshape(graph: Graph, x: Tensor, shape: Iterable[int], name: str = "") -> Tensor:
    """One size may be -1, for whatever the others leave."""
    shape = tuple(map(int, shape))
    known = -math.prod(shape)
    if shape.count(-1) == 1 and known > 0 and x.spec.size % known == 0:
        shape = tuple(x.spec.size // known if size == -1 else size for size in shape)
    return move(graph, Reshape(shape), x, name=name)


def transpose(graph: Graph, x: Tensor, axes: Iterable[int], name: str = "") -> Tensor:
    return move(graph, Transpose(tuple(_from_front(axis, x) for axis in axes)), x, name=name)


def take_slices(graph: Graph, x: Tensor, slices: Sequence[slice], name: str = "") -> Tensor:
    """`x[slices]` with Python's meaning; the axes left out are kept whole."""
    ranges = [range(size) for size in x.shape]
    if len(slices) > len(ranges) or any(part.step == 0 for part in slices):
        raise InvalidValueError(f"slice: cannot take {tuple(slices)} of shape {x.shape}")
    for axis, part in enumerate(slices):
        ranges[axis] = ranges[axis][part]
    return move(graph, Slice(tuple(ranges)), x, name=name)


def split(graph: Graph, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    axis = _from_front(axis, x)
    if not 0 <= axis < len(x.shape) or sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise InvalidValueError(f"split: sizes {sizes} do not make up axis {axis} of {x.shape}")
    bounds = pairwise(accumulate(sizes, initial=0))
    return [take_slices(graph, x, [*[slice(None)] * axis, slice(*pair)]) for pair in bounds]


def concatenate(
    graph: Graph, inputs: Sequence[Tensor], axis: int, like: Spec | None = None, name: str = ""
) -> Tensor:
    """The result has the type and quantization of `like`, by default the first input."""
    if not inputs:
        raise InvalidValueError("concatenate: needs at least one array")
    like = like or inputs[0].spec
    converted = [
        x
        if (x.dtype, x.quant) == (like.dtype, like.quant)
        else graph.add(Unary("requantize"), x, dtype=like.dtype, quant=like.quant)
        for x in inputs
    ]
    return move(graph, Concat(_from_front(axis, inputs[0])), *converted, name=name)


def stack(
    graph: Graph, inputs: Sequence[Tensor], axis: int, like: Spec | None = None, name: str = ""
) -> Tensor:
    """Join along a new axis."""
    if inputs and axis < 0:
        axis += len(inputs[0].shape) + 1
    layers = [reshape(graph, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in inputs]
    return concatenate(graph, layers, axis, like, name)


def pad(
    graph: Graph,
    x: Tensor,
    widths: Iterable[Iterable[int]],
    mode: PadMode = "constant",
    value: float = 0,
    name: str = "",
) -> Tensor:
    """`Pad`, where a negative width first crops."""
    pairs = [(int(before), int(after)) for before, after in widths]
    if any(min(pair) < 0 for pair in pairs):
        crops = [slice(max(-before, 0), after if after < 0 else None) for before, after in pairs]
        x = take_slices(graph, x, crops)
    added = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
    return move(graph, Pad(added, mode, value), x, name=name)


def tile(graph: Graph, x: Tensor, repeats: Sequence[int], name: str = "") -> Tensor:
    if len(repeats) != len(x.shape) or min(repeats, default=0) < 0:
        raise InvalidValueError(f"tile: repeats={repeats} must be a count per axis of {x.shape}")
    pairs = list(zip(map(int, repeats), x.shape, strict=True))
    x = reshape(graph, x, (size for _, old in pairs for size in (1, old)))
    x = move(graph, Broadcast(tuple(size for pair in pairs for size in pair)), x)
    return reshape(graph, x, map(math.prod, pairs), name)


def _from_front(axis: int, x: Tensor) -> int:
    """`axis` counted from the front; one that does not exist is left for the error to name."""
    return int(axis + len(x.shape) if -len(x.shape) <= axis < 0 else axis)
