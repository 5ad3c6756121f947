"""The operators that ONNX Runtime's quantizer writes.

Each means a float operator between DequantizeLinear and QuantizeLinear, and is lowered as that.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, refuse, require
from zeropoint.loaders.onnx.lowering import Codes, Ints, Parameter, lowers
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.movement import Broadcast, concatenate, reshape, transpose

from .elementwise import leaky_relu
from .logic import where
from .products import code_type, matrices
from .quantization import dequantize_linear, labelled, quantization, quantize_linear
from .reductions import reduction, softmax
from .spatial import PoolAttributes, average_pool, global_average_pool


def _encode(
    graph: Builder, real: Tensor, like: Tensor, scale: Tensor, zero_point: Tensor | None
) -> Tensor:
    """Quantize a result. Without a zero point it has the type of `like`."""
    return quantize_linear(graph, real, scale, zero_point or constant(np.zeros((), like.dtype)))


def _register_operation(kind: str, function: str) -> None:
    @lowers(f"com.microsoft.{kind}")
    def lower(
        graph: Builder,
        a: Codes,
        a_scale: Parameter,
        a_zero_point: Parameter | None,
        b: Codes,
        b_scale: Parameter,
        b_zero_point: Parameter | None,
        y_scale: Parameter,
        y_zero_point: Parameter | None,
    ) -> Tensor:
        left = dequantize_linear(graph, a, a_scale, a_zero_point)
        right = dequantize_linear(graph, b, b_scale, b_zero_point)
        return _encode(graph, graph.binary(function, left, right), a, y_scale, y_zero_point)


_register_operation("QLinearAdd", "add")
_register_operation("QLinearMul", "multiply")


def _between_codes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A one-input float lowering, with the inputs that quantize its operand and its result."""

    def lower(
        graph: Builder,
        x: Codes,
        x_scale: Parameter,
        x_zero_point: Parameter | None,
        y_scale: Parameter,
        y_zero_point: Parameter | None,
        **attributes: Any,
    ) -> Tensor:
        real = function(graph, dequantize_linear(graph, x, x_scale, x_zero_point), **attributes)
        return _encode(graph, real, x, y_scale, y_zero_point)

    *inputs, _ = inspect.signature(lower).parameters.values()
    _, _, *attributes = inspect.signature(function).parameters.values()
    lower.__signature__ = inspect.Signature([*inputs, *attributes])  # type: ignore[attr-defined]
    return lower


def _in_layout(
    graph: Builder, x: Tensor, channels_last: int, pool: Callable[[Tensor], Tensor]
) -> Tensor:
    if not channels_last:
        return pool(x)
    rank = len(x.shape)
    result = pool(transpose(graph, x, (0, rank - 1, *range(1, rank - 1))))
    return transpose(graph, result, (0, *range(2, rank), 1))


@lowers("com.microsoft.QLinearSigmoid")
@_between_codes
def sigmoid(graph: Builder, x: Tensor) -> Tensor:
    return graph.unary("sigmoid", x)


lowers("com.microsoft.QLinearLeakyRelu")(_between_codes(leaky_relu))


@lowers("com.microsoft.QLinearSoftmax")
@_between_codes
def qlinear_softmax(graph: Builder, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return softmax(graph, x, axis, opset)


@lowers("com.microsoft.QLinearReduceMean")
@_between_codes
def reduce_mean(graph: Builder, x: Tensor, *, axes: Ints, keepdims: int) -> Tensor:
    return reduction(graph, "ReduceMean", x, axes, keepdims)


@lowers("com.microsoft.QLinearGlobalAveragePool")
@_between_codes
def qlinear_global_average_pool(graph: Builder, x: Tensor, *, channels_last: int = 0) -> Tensor:
    return _in_layout(graph, x, channels_last, lambda x: global_average_pool(graph, x))


@lowers("com.microsoft.QLinearAveragePool")
@_between_codes
def qlinear_average_pool(
    graph: Builder,
    x: Tensor,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **attributes: Unpack[PoolAttributes],
) -> Tensor:
    def pool(x: Tensor) -> Tensor:
        return average_pool(graph, x, count_include_pad=count_include_pad, **attributes)

    return _in_layout(graph, x, channels_last, pool)


@lowers("com.microsoft.QLinearConcat")
def qlinear_concat(
    graph: Builder, y_scale: Parameter, y_zero_point: Parameter, *triples: Codes, axis: int
) -> Tensor:
    require(len(triples) % 3 == 0, "each input needs a scale and a zero point")
    parts = [dequantize_linear(graph, *triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return quantize_linear(graph, concatenate(graph, parts, axis), y_scale, y_zero_point)


@lowers("com.microsoft.QLinearWhere")
def qlinear_where(
    graph: Builder,
    condition: Tensor,
    a: Codes,
    a_scale: Parameter,
    a_zero_point: Parameter,
    b: Codes,
    b_scale: Parameter,
    b_zero_point: Parameter,
    y_scale: Parameter,
    y_zero_point: Parameter,
) -> Tensor:
    left = dequantize_linear(graph, a, a_scale, a_zero_point)
    right = dequantize_linear(graph, b, b_scale, b_zero_point)
    return quantize_linear(graph, where(graph, condition, left, right), y_scale, y_zero_point)


@lowers("com.microsoft.QGemm", note="a positive alpha; C has one value per column")
def qgemm(
    graph: Builder,
    a: Codes,
    a_scale: Parameter,
    a_zero_point: Parameter,
    b: Codes,
    b_scale: Parameter,
    b_zero_point: Parameter,
    c: Parameter | None = None,
    y_scale: Parameter | None = None,
    y_zero_point: Parameter | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if alpha <= 0:
        refuse(f"alpha={alpha} is not supported")
    a, b = matrices(graph, a, b, transA, transB)
    a_scale = graph.binary("multiply", a_scale, alpha)
    operands = [
        labelled(graph, a, a_scale, a_zero_point),
        labelled(graph, b, b_scale, b_zero_point, axis=1),
    ]
    if c is not None:
        if math.prod(c.shape[:-1]) != 1:
            refuse(f"C of shape {c.shape} is not supported, only one value per column")
        operands.append(
            graph.add(Broadcast(b.shape[1:]), reshape(graph, graph.label(c, None), [-1]))
        )
    if y_scale is None:
        return graph.add(MatMul(), *operands, dtype=np.float32)
    quant = quantization(graph, y_scale, y_zero_point)
    return graph.add(MatMul(), *operands, dtype=code_type(y_zero_point or a), quant=quant)
