"""The operators that ONNX Runtime's optimizer writes, which older quantizers ran first.

Each is lowered as the nodes that it replaced.
"""

from typing import Literal

import numpy as np

from zeropoint.ir import Tensor
from zeropoint.loaders.onnx.builder import Builder
from zeropoint.loaders.onnx.lowering import Codes, Parameter, lowers
from zeropoint.ops.movement import transpose

from .normalization import layer_normalization
from .products import matmul, matmul_integer
from .quantization import dynamic_quantize_linear


def _biased(graph: Builder, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else graph.binary("add", x, bias)


@lowers("com.microsoft.BiasGelu")
def bias_gelu(graph: Builder, x: Tensor, bias: Tensor) -> Tensor:
    return graph.unary("gelu", _biased(graph, x, bias))


@lowers("com.microsoft.FastGelu")
def fast_gelu(graph: Builder, x: Tensor, bias: Tensor | None) -> Tensor:
    return graph.unary("gelu_tanh", _biased(graph, x, bias))


@lowers("com.microsoft.QuickGelu")
def quick_gelu(graph: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return graph.unary("swish", x, alpha)


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    graph: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _biased(graph, graph.binary("add", x, skip), bias)
    return [*layer_normalization(graph, total, gamma, beta, epsilon=epsilon), total]


@lowers("com.microsoft.FusedMatMul")
def fused_matmul(
    graph: Builder,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: Literal[0] = 0,
    transBatchB: Literal[0] = 0,
) -> Tensor:
    a, b = (
        transpose(graph, x, (*range(len(x.shape) - 2), -1, -2)) if flip and len(x.shape) > 1 else x
        for x, flip in ((a, transA), (b, transB))
    )
    return graph.binary("multiply", matmul(graph, a, b), alpha)


@lowers("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    graph: Builder,
    a: Codes,
    b: Codes,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Parameter | None,
    b_zero_point: Parameter | None,
    bias: Tensor | None,
) -> Tensor:
    sums = graph.cast(matmul_integer(graph, a, b, a_zero_point, b_zero_point), np.float32)
    real = graph.binary("multiply", sums, graph.single(graph.binary("multiply", a_scale, b_scale)))
    return _biased(graph, graph.cast(real, a_scale.dtype), bias)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    graph: Builder,
    a: Tensor,
    b: Codes,
    b_scale: Tensor,
    b_zero_point: Parameter | None,
    bias: Tensor | None,
) -> Tensor:
    codes, scale, zero_point = dynamic_quantize_linear(graph, a)
    return matmul_integer_to_float(graph, codes, b, scale, b_scale, zero_point, b_zero_point, bias)
