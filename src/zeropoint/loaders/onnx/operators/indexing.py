"""Operators that pick, place or accumulate elements by their indices."""

import math
from typing import Literal

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, from_front, refuse, require
from zeropoint.loaders.onnx.lowering import Codes, Ints, lowers
from zeropoint.ops import composed
from zeropoint.ops.logic import Compare, Where
from zeropoint.ops.movement import (
    Gather,
    GatherND,
    concatenate,
    reshape,
    take_slices,
    transpose,
)
from zeropoint.ops.ranking import TopK
from zeropoint.quant import Array, Spec

_CLAMPED = "an index computed at run time that lies outside the axis takes its nearest end"


def _check_indices(indices: Array | None, sizes: int | Ints) -> None:
    """Constant indices must be valid. Those that a run computes are kept inside the tensor."""
    if indices is not None:
        outside = (indices >= sizes) | (indices < np.negative(sizes))
        require(not outside.any(), f"the indices {indices[outside][:3]} lie outside {sizes}")


def _counting(graph: Builder, count: int) -> Array:
    graph.reserve(Spec((count,), np.int64))
    return np.arange(count, dtype=np.int64)


@lowers("Gather", role="light", note=_CLAMPED)
def gather(graph: Builder, x: Codes, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = from_front(axis, len(x.shape))
    _check_indices(indices.data, x.shape[axis])
    return graph.add(Gather(axis), x, indices)


@lowers("GatherND", role="light", note=_CLAMPED)
def gather_nd(graph: Builder, x: Codes, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(batch_dims >= 0, f"batch_dims={batch_dims} must not be negative")
    result = graph.add(GatherND(batch_dims), x, indices)
    _check_indices(indices.data, x.shape[batch_dims:][: indices.shape[-1]])
    return result


@lowers("GatherElements", role="light", note=_CLAMPED)
def gather_elements(graph: Builder, x: Codes, indices: Tensor, *, axis: int = 0) -> Tensor:
    """With `axis` last, all the others are batch axes."""
    rank = len(x.shape)
    axis = from_front(axis, rank)
    require(len(indices.shape) == rank, f"indices {indices.shape} do not match x {x.shape}")
    _check_indices(indices.data, x.shape[axis])
    x = take_slices(
        graph, x, [slice(None if i == axis else n) for i, n in enumerate(indices.shape)]
    )
    order = [*range(axis), *range(axis + 1, rank), axis]
    operands = (transpose(graph, tensor, order) for tensor in (x, indices))
    result = graph.add(Gather(rank - 1, batch_axes=rank - 1), *operands)
    return transpose(graph, result, map(order.index, range(rank)))


@lowers("ScatterND", role="light", note="constant indices")
def scatter_nd(
    graph: Builder, x: Codes, indices: Array, updates: Codes, *, reduction: Literal["none"] = "none"
) -> Tensor:
    """Each slab of the result is picked from the input's and the updates' slabs together."""
    require(indices.ndim and indices.dtype.kind == "i", "the indices must be a list of integers")
    sizes, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    fits = (updates.shape, updates.dtype) == (indices.shape[:-1] + rest, x.dtype)
    require(fits, f"updates {updates.spec} do not fit x {x.spec} and indices {indices.shape}")
    _check_indices(indices, sizes)
    count, written = math.prod(sizes), math.prod(indices.shape[:-1])
    picks = _counting(graph, count).reshape(sizes)
    picks[tuple(indices.reshape(written, len(sizes)).T)] = count + np.arange(written)
    slabs = [
        reshape(graph, x, (count, *rest)),
        reshape(graph, graph.label(updates, x.quant), (written, *rest)),
    ]
    return graph.add(Gather(0), concatenate(graph, slabs, 0), constant(picks))


@lowers("OneHot", role="light")
def one_hot(
    graph: Builder, indices: Tensor, depth: float, values: Tensor, *, axis: int = -1
) -> Tensor:
    axis, count = from_front(axis, len(indices.shape) + 1), int(depth)
    require(count > 0 and values.shape == (2,), "needs a positive depth and two values")
    indices = graph.cast(indices, np.int64)
    indices = reshape(graph, indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    negative = graph.add(Compare("<"), indices, constant(np.int64(0)), dtype=bool)
    indices = graph.add(Where(), graph.binary("add", indices, count), indices, negative)
    classes = _counting(graph, count).reshape(-1, *[1] * (len(indices.shape) - 1 - axis))
    hot = graph.add(Compare("=="), indices, constant(classes), dtype=bool)
    off, on = (take_slices(graph, values, [slice(i, i + 1)]) for i in range(2))
    return graph.add(Where(), on, off, hot)


@lowers("Trilu", role="light")
def trilu(graph: Builder, x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    require(len(x.shape) > 1, f"shape {x.shape} holds no matrix")
    height, width = x.shape[-2:]
    diagonal = constant(_counting(graph, height)[:, None] + min(max(k, -height), width))
    pair = diagonal, constant(_counting(graph, width))
    kept = graph.add(Compare("<="), *(pair if upper else pair[::-1]), dtype=bool)
    return graph.add(Where(), x, constant(np.zeros((), x.dtype)), kept)


@lowers("CumSum", role="light")
def cumulative_sum(
    graph: Builder, x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    return composed.cumulative_sum(
        graph, x, from_front(axis, len(x.shape)), bool(exclusive), bool(reverse)
    )


@lowers("TopK", note="of float32, and of integers that int32 holds")
def top_k(
    graph: Builder, x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    if x.dtype != np.float32 and not np.can_cast(x.dtype, np.int32):
        refuse(f"{x.dtype} is not supported here")
    rank, keys = len(x.shape), x
    axis = from_front(axis, rank)
    if not largest:
        # −1 − x reverses the order of signed and of unsigned integers, with no overflow.
        keys = graph.unary("negative", x)
        keys = keys if x.dtype.kind == "f" else graph.binary("subtract", keys, 1)
    order = [*range(axis), *range(axis + 1, rank), axis]
    places = graph.add(TopK(k), transpose(graph, keys, order), dtype=np.int32)
    places = transpose(graph, places, map(order.index, range(rank)))
    return [gather_elements(graph, x, places, axis=axis), graph.cast(places, np.int64)]
