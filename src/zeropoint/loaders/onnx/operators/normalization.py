"""Normalization, composed of reductions and arithmetic."""

from typing import Literal

from zeropoint.ir import Tensor
from zeropoint.loaders.onnx.builder import Builder, from_front, require
from zeropoint.loaders.onnx.lowering import lowers
from zeropoint.ops.movement import reshape
from zeropoint.ops.pool import Pool
from zeropoint.ops.reduce import Reduce

from .geometry import on_axis


def _per_channel(graph: Builder, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of `x`, as float32 and shaped to broadcast."""
    channels = x.shape[1:2] or (1,)
    require(values.shape == channels, f"{values.shape} values do not fit {channels[0]} channels")
    return reshape(graph, graph.single(values), channels + (1,) * (len(x.shape) - 2))


def _mean(graph: Builder, x: Tensor, axes: range) -> Tensor:
    return graph.add(Reduce("mean", tuple(axes), keepdims=True), x)


def _inverse_deviation(graph: Builder, variance: Tensor, epsilon: float) -> Tensor:
    return graph.unary("rsqrt", graph.binary("add", variance, epsilon))


def _standardise(graph: Builder, x: Tensor, first: int, epsilon: float) -> list[Tensor]:
    """Over the axes from `first` on: the result, the mean and the inverse deviation."""
    axes = range(first, len(x.shape))
    mean = _mean(graph, x, axes)
    centred = graph.binary("subtract", x, mean)
    factor = _inverse_deviation(graph, _mean(graph, graph.unary("square", centred), axes), epsilon)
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
    real = graph.single(x)
    padding = (0, 0), ((size - 1) // 2, size // 2)
    op = Pool("avg", count_include_pad=True, window=(1, size), stride=(1, 1), padding=padding)
    energy = on_axis(graph, graph.unary("square", real), 1, lambda x: graph.add(op, x))
    factor = graph.binary("power", graph.unary("linear", energy, alpha, bias), -beta)
    return graph.cast(graph.binary("multiply", real, factor), x.dtype)
