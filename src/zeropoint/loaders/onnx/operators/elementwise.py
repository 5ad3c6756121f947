"""Activations and arithmetic."""

import functools
import math
from typing import Literal

import numpy as np

from zeropoint.ir import Tensor
from zeropoint.loaders.onnx.builder import Builder, refuse
from zeropoint.loaders.onnx.lowering import Codes, lowers
from zeropoint.loaders.onnx.tensors import TYPES, element_type, type_name
from zeropoint.ops.elementwise import Unary
from zeropoint.quant import DType

_FUNCTIONS = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Cos": "cos",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "HardSwish": "hard_swish",
    "Log": "log",
    "Mish": "mish",
    "Neg": "negative",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_OPERATIONS = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
_VARIADIC = {"Sum": "add", "Min": "minimum", "Max": "maximum"}


def _register_function(kind: str, function: str) -> None:
    @lowers(kind, role="light")
    def lower(graph: Builder, x: Tensor) -> Tensor:
        return graph.unary(function, x)


def _register_operation(kind: str, function: str) -> None:
    @lowers(kind, role="light")
    def lower(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
        return graph.binary(function, a, b)


def _register_variadic(kind: str, function: str) -> None:
    @lowers(kind, role="light")
    def lower(graph: Builder, *operands: Tensor) -> Tensor:
        return functools.reduce(functools.partial(graph.binary, function), operands)


for _kind, _function in _FUNCTIONS.items():
    _register_function(_kind, _function)
for _kind, _function in _OPERATIONS.items():
    _register_operation(_kind, _function)
for _kind, _function in _VARIADIC.items():
    _register_variadic(_kind, _function)


@lowers("Mean", role="light")
def mean(graph: Builder, *operands: Tensor) -> Tensor:
    total = functools.reduce(functools.partial(graph.binary, "add"), operands)
    return graph.binary("divide", total, len(operands))


@lowers("Pow", role="light")
def power(graph: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.data is not None and not exponent.shape and exponent.data == 2:
        return graph.unary("square", x)
    common = np.float64 if x.dtype.kind != "f" and exponent.dtype.kind == "f" else x.dtype
    result = graph.binary("power", graph.cast(x, common), graph.cast(exponent, common))
    return graph.cast(result if common == x.dtype else _nudged(graph, result), x.dtype)


def _nudged(graph: Builder, x: Tensor) -> Tensor:
    """A whole power that was computed a little too small must not truncate to the one below."""
    return graph.binary("multiply", x, 1 + 2**-40)


@lowers("PRelu", role="light")
def prelu(graph: Builder, x: Tensor, slope: Tensor) -> Tensor:
    if graph.opset < 7:
        refuse("its broadcasting before opset 7 is not supported")
    return graph.binary("prelu", x, slope)


def _clip(graph: Builder, x: Tensor, lowest: float, highest: float) -> Tensor:
    """The bounds are stored numbers, so for codes they are codes too."""
    bounds = ((bound - x.spec.zero_point) * x.spec.scale for bound in (lowest, highest))
    return graph.add(Unary("clip", tuple(bounds) if x.quant else (lowest, highest)), x)


@lowers("Relu", role="light")
def relu(graph: Builder, x: Codes) -> Tensor:
    return _clip(graph, x, 0, math.inf)


@lowers("Clip", role="light")
def clip(graph: Builder, x: Codes, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    if all(bound is None or graph.is_constant(bound) for bound in (min, max)):
        lowest = -math.inf if min is None else graph.value(min).item()
        return _clip(graph, x, lowest, math.inf if max is None else graph.value(max).item())
    x = graph.label(x, None)
    x = x if min is None else graph.binary("maximum", x, min)
    return x if max is None else graph.binary("minimum", x, max)


@lowers("LeakyRelu", role="light")
def leaky_relu(graph: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return graph.unary("leaky_relu", x, alpha)


@lowers("HardSigmoid", role="light")
def hard_sigmoid(graph: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return graph.unary("hard_sigmoid", x, alpha, beta)


@lowers("Elu", role="light")
def elu(graph: Builder, x: Tensor, *, alpha: float = 1) -> Tensor:
    return graph.unary("elu", x, alpha)


@lowers("Selu", role="light")
def selu(
    graph: Builder,
    x: Tensor,
    *,
    alpha: float = 1.67326319217681885,
    gamma: float = 1.05070102214813232,
) -> Tensor:
    return graph.binary("multiply", graph.unary("elu", x, alpha), gamma)


@lowers("Celu", role="light")
def celu(graph: Builder, x: Tensor, *, alpha: float = 1) -> Tensor:
    below = graph.binary("divide", _clip(graph, x, -math.inf, 0), alpha)
    below = graph.binary("subtract", graph.unary("exp", below), 1)
    return graph.binary("add", relu(graph, x), graph.binary("multiply", below, alpha))


@lowers("Swish", role="light")
def swish(graph: Builder, x: Tensor, *, alpha: float = 1) -> Tensor:
    return graph.unary("swish", x, alpha)


@lowers("Gelu", "com.microsoft.Gelu", role="light")
def gelu(graph: Builder, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return graph.unary("gelu" if approximate == "none" else "gelu_tanh", x)


def _cast(graph: Builder, x: Tensor, dtype: DType) -> Tensor:
    if dtype not in TYPES:
        refuse(f"{type_name(dtype)} is not supported")
    return graph.cast(x, dtype)


@lowers("Cast", role="light")
def cast(graph: Builder, x: Codes, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(graph, x, element_type(to))


@lowers("CastLike", role="light")
def cast_like(
    graph: Builder, x: Codes, like: Codes, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return _cast(graph, x, like.dtype)
