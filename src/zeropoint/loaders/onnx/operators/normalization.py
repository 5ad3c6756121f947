"""Normalization, composed of reductions and arithmetic."""

from typing import Literal

import numpy as np

from zeropoint.ir import Tensor
from zeropoint.loaders.onnx.builder import Builder, from_front, refuse, require
from zeropoint.loaders.onnx.lowering import lowers
from zeropoint.ops.composed import local_response
from zeropoint.ops.movement import reshape
from zeropoint.ops.reduce import Reduce

from .reductions import reduction


def _per_channel(graph: Builder, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of `x`, as float32 and shaped to broadcast."""
    channels = x.shape[1:2] or (1,)
    require(values.shape == channels, f"{values.shape} values do not fit {channels[0]} channels")
    return reshape(graph, graph.single(values), channels + (1,) * (len(x.shape) - 2))


def _inverse_deviation(graph: Builder, variance: Tensor, epsilon: float) -> Tensor:
    return graph.unary("rsqrt", graph.binary("add", variance, epsilon))


def _inverse_deviation_of(graph: Builder, centred: Tensor, first: int, epsilon: float) -> Tensor:
    """Over the axes from `first` on."""
    op = Reduce("sum_squares", tuple(range(first, len(centred.shape))), keepdims=True)
    variance = graph.binary("divide", graph.add(op, centred), op.count(centred.spec))
    return _inverse_deviation(graph, variance, epsilon)


def _standardise(graph: Builder, x: Tensor, first: int, epsilon: float) -> list[Tensor]:
    """Over the axes from `first` on: the result, the mean and the inverse deviation."""
    mean = graph.add(Reduce("mean", tuple(range(first, len(x.shape))), keepdims=True), x)
    centred = graph.binary("subtract", x, mean)
    factor = _inverse_deviation_of(graph, centred, first, epsilon)
    return [graph.binary("multiply", centred, factor), mean, factor]


def _affine(graph: Builder, x: Tensor, factor: Tensor, offset: Tensor | None) -> Tensor:
    x = graph.binary("multiply", x, graph.single(factor))
    return x if offset is None else graph.binary("add", x, graph.single(offset))


@lowers("BatchNormalization")
def batch_normalization(
    graph: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Tensor:
    scale, bias, mean, variance = (_per_channel(graph, v, x) for v in (scale, bias, mean, variance))
    factor = graph.binary("multiply", scale, _inverse_deviation(graph, variance, epsilon))
    offset = graph.binary("subtract", bias, graph.binary("multiply", mean, factor))
    return graph.cast(_affine(graph, graph.single(x), factor, offset), x.dtype)


@lowers("InstanceNormalization")
def instance_normalization(
    graph: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    factor, offset = (_per_channel(graph, values, x) for values in (scale, bias))
    result, *_ = _standardise(graph, graph.single(x), 2, epsilon)
    return graph.cast(_affine(graph, result, factor, offset), x.dtype)


@lowers("GroupNormalization", note="from opset 21 on")
def group_normalization(
    graph: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    if graph.opset < 21:
        refuse("its scale for each group before opset 21 is not supported")
    factor, offset = (_per_channel(graph, values, x) for values in (scale, bias))
    require(num_groups > 0, f"num_groups={num_groups} must be positive")
    shape = x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]
    result, *_ = _standardise(graph, reshape(graph, graph.single(x), shape), 2, epsilon)
    return graph.cast(_affine(graph, reshape(graph, result, x.shape), factor, offset), x.dtype)


@lowers("RMSNormalization")
def rms_normalization(
    graph: Builder,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    real = graph.single(x)
    factor = _inverse_deviation_of(graph, real, from_front(axis, len(x.shape)), epsilon)
    result = _affine(graph, graph.binary("multiply", real, factor), scale, None)
    return graph.cast(result, scale.dtype)


@lowers("LpNormalization")
def lp_normalization(graph: Builder, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    real = graph.single(x)
    norm = reduction(graph, f"ReduceL{p}", real, (axis,), keepdims=1)
    # Zeros stay zeros.
    norm = graph.unary("clip", norm, float(np.finfo(np.float32).smallest_subnormal), np.inf)
    return graph.cast(graph.binary("divide", real, norm), x.dtype)


@lowers("LayerNormalization")
def layer_normalization(
    graph: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> list[Tensor]:
    first = from_front(axis, len(x.shape))
    result, *statistics = _standardise(graph, graph.single(x), first, epsilon)
    return [graph.cast(_affine(graph, result, scale, bias), x.dtype), *statistics]


@lowers("LRN")
def local_response_normalization(
    graph: Builder,
    x: Tensor,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1,
) -> Tensor:
    require(len(x.shape) > 1, f"shape {x.shape} has no channels")
    require(size > 0, f"size={size} must be positive")
    reach = (size - 1) // 2, size // 2
    result = local_response(graph, graph.single(x), 1, reach, alpha / size, beta, bias)
    return graph.cast(result, x.dtype)
