"""Data movement."""

import math
from typing import Literal

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, distinct_axes, from_front, refuse, require
from zeropoint.loaders.onnx.lowering import Codes, Ints, lowers
from zeropoint.ops import blocks, movement
from zeropoint.ops.movement import Broadcast

from .geometry import on_image


@lowers("Identity", role="light")
def identity(graph: Builder, x: Codes) -> Tensor:
    return x


@lowers("Dropout", role="light", note="not in training mode")
def dropout(
    graph: Builder, x: Codes, ratio: Tensor | None = None, training_mode: int = 0, *, seed: int = 0
) -> list[Tensor]:
    if training_mode:
        refuse("training mode is not supported")
    if not any(graph.results[1:]):
        return [x]
    kept = constant(np.ones((), bool if graph.opset >= 10 else x.dtype))
    return [x, graph.add(Broadcast(x.shape), kept)]


@lowers("Reshape", role="light")
def reshape(graph: Builder, x: Codes, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        require(all(shape[len(x.shape) :]), f"{shape} copies an axis that {x.shape} lacks")
        shape = tuple(size or x.shape[axis] for axis, size in enumerate(shape))
    return movement.reshape(graph, x, shape)


@lowers("Flatten", role="light")
def flatten(graph: Builder, x: Codes, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= len(x.shape), f"axis {axis} does not exist in shape {x.shape}")
    return movement.reshape(graph, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze", role="light")
def squeeze(graph: Builder, x: Codes, axes: Ints = ()) -> Tensor:
    axes = distinct_axes(axes, len(x.shape)) or tuple(i for i, n in enumerate(x.shape) if n == 1)
    require(all(x.shape[axis] == 1 for axis in axes), f"axes {axes} of {x.shape} are not all 1")
    return movement.reshape(graph, x, (n for axis, n in enumerate(x.shape) if axis not in axes))


@lowers("Unsqueeze", role="light")
def unsqueeze(graph: Builder, x: Codes, axes: Ints) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(distinct_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return movement.reshape(graph, x, shape)


@lowers("Transpose", role="light")
def transpose(graph: Builder, x: Codes, *, perm: Ints = ()) -> Tensor:
    return movement.transpose(graph, x, perm or reversed(range(len(x.shape))))


@lowers("Concat", role="light")
def concat(graph: Builder, *parts: Codes, axis: int) -> Tensor:
    require(len({part.dtype for part in parts}) == 1, "the inputs differ in type")
    return movement.concatenate(graph, [graph.label(part, parts[0].quant) for part in parts], axis)


@lowers("Split", role="light")
def split(
    graph: Builder, x: Codes, split: Ints = (), *, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    size, count = x.shape[from_front(axis, len(x.shape))], len(graph.results)
    require(num_outputs in (None, count), f"num_outputs={num_outputs}, but it has {count} outputs")
    if not split:
        each = -(-size // count)
        split = tuple(min(each, max(size - i * each, 0)) for i in range(count))
    require(len(split) == count, f"{len(split)} sizes do not match its {count} outputs")
    return movement.split(graph, x, split, axis)


@lowers("Slice", role="light")
def slice_(
    graph: Builder, x: Codes, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()
) -> Tensor:
    axes = distinct_axes(axes or tuple(range(len(starts))), len(x.shape))
    steps = steps or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "the bounds differ in number")
    slices = [slice(None)] * len(x.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Unlike Python, ONNX moves a start before the axis onto its first element either way.
        longest = max(x.shape[axis], 1)
        slices[axis] = slice(max(start, -longest), end, min(max(step, -longest), longest))
    return movement.take_slices(graph, x, slices)


@lowers("Expand", role="light")
def expand(graph: Builder, x: Codes, shape: Ints) -> Tensor:
    return graph.add(Broadcast(np.broadcast_shapes(x.shape, shape)), x)


@lowers("Tile", role="light")
def tile(graph: Builder, x: Codes, repeats: Ints) -> Tensor:
    return movement.tile(graph, x, repeats)


@lowers("Pad", role="light")
def pad(
    graph: Builder,
    x: Codes,
    pads: Ints,
    value: float = 0,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    rank = len(x.shape)
    axes = tuple(range(rank)) if axes is None else distinct_axes(axes, rank)
    require(len(pads) == 2 * len(axes), f"pads must have {2 * len(axes)} values, got {len(pads)}")
    widths = [(0, 0)] * rank
    for i, axis in enumerate(axes):
        before, after, size = pads[i], pads[len(axes) + i], x.shape[axis]
        # A crop of more than the whole axis goes on into the padding at its other end.
        widths[axis] = before + min(size + after, 0), after + min(size + before, 0)
    real = value if x.quant is None else (value - x.quant.zero_point) * x.quant.scale
    return movement.pad(graph, x, widths, mode, real)


@lowers("DepthToSpace", role="light")
def depth_to_space(
    graph: Builder, x: Codes, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    require(len(x.shape) == 4, f"shape {x.shape} must have 4 axes")
    block = blocksize, blocksize
    return on_image(graph, x, lambda x: blocks.depth_to_space(graph, x, block, mode == "CRD"))


@lowers("SpaceToDepth", role="light")
def space_to_depth(
    graph: Builder, x: Codes, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    require(len(x.shape) == 4, f"shape {x.shape} must have 4 axes")
    result = on_image(graph, x, lambda x: blocks.space_to_depth(graph, x, (blocksize, blocksize)))
    if mode == "DCR":
        return result
    grouped = movement.reshape(graph, result, (x.shape[0], -1, x.shape[1], *result.shape[2:]))
    return movement.reshape(
        graph, movement.transpose(graph, grouped, (0, 2, 1, 3, 4)), result.shape
    )
