"""Activations, arithmetic and conversions."""

import math
from functools import reduce

import numpy as np

from zeropoint.ir import Tensor
from zeropoint.ops.elementwise import Binary, Cast, Unary, is_codes
from zeropoint.ops.functions import ON_INTEGERS
from zeropoint.quant import code_range

from .exact import compute, tables
from .layer import Layer, converter, describe, is_index

_CLIPS = {
    "RELU": (0.0, math.inf),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
}

_UNARY = {
    "ABS": Unary("abs"),
    "CEIL": Unary("ceil"),
    "COS": Unary("cos"),
    "ELU": Unary("elu", (1.0,)),
    "EXP": Unary("exp"),
    "FLOOR": Unary("floor"),
    "HARD_SWISH": Unary("hard_swish"),
    "LOG": Unary("log"),
    "LOGISTIC": Unary("sigmoid"),
    "NEG": Unary("negative"),
    "ROUND": Unary("round"),
    "RSQRT": Unary("rsqrt"),
    "SIGN": Unary("sign"),
    "SIN": Unary("sin"),
    "SQRT": Unary("sqrt"),
    "SQUARE": Unary("square"),
    "TANH": Unary("tanh"),
} | {name: Unary("clip", bounds) for name, bounds in _CLIPS.items()}
#: The fused activations, by their code in an operator's options.
FUSED = {1: _UNARY["RELU"], 2: _UNARY["RELU_N1_TO_1"], 3: _UNARY["RELU6"]}

_BINARY = {
    "ADD": "add",
    "DIV": "divide",
    "FLOOR_DIV": "floor_divide",
    "MAXIMUM": "maximum",
    "MINIMUM": "minimum",
    "MUL": "multiply",
    "POW": "power",
    "PRELU": "prelu",
    "SQUARED_DIFFERENCE": "squared_difference",
    "SUB": "subtract",
}


def activate(layer: Layer, y: Tensor) -> Tensor:
    """Apply the layer's fused activation."""
    code = layer.options["activation"]
    if code == 0:
        return y
    if code not in FUSED:
        layer.unsupported(f"its fused activation {code} is none of ReLU, ReLU6 and ReLU1")
    lowest, highest = FUSED[code].parameters
    y = layer.relabel(y, layer.out)
    if y.quant is not None:
        if layer.exact:
            lowest, highest = (tables.bounds(lowest, highest, y.spec) * y.quant.scale).tolist()
        # Converters mostly choose the range so that saturating is all the activation does.
        first, last = (end - y.quant.zero_point for end in code_range(y.dtype))
        if lowest / y.quant.scale < first + 0.25 and highest / y.quant.scale > last - 0.25:
            return y
    return layer.graph.add(Unary("clip", (lowest, highest)), y)


def _apply(layer: Layer, op: Unary) -> Tensor:
    return compute(layer, op, layer.operand(integers=op.function in ON_INTEGERS))


@converter(*_UNARY)
def _unary(layer: Layer) -> Tensor:
    return _apply(layer, _UNARY[layer.operator.name])


@converter("LEAKY_RELU")
def _leaky_relu(layer: Layer) -> Tensor:
    return _apply(layer, Unary("leaky_relu", (layer.options["alpha"],)))


@converter("GELU")
def _gelu(layer: Layer) -> Tensor:
    return _apply(layer, Unary("gelu_tanh" if layer.options["approximate"] else "gelu"))


@converter("QUANTIZE", "DEQUANTIZE")
def _requantize(layer: Layer) -> Tensor:
    x, out = layer.input(), layer.out
    wanted = is_codes(out) if layer.operator.name == "QUANTIZE" else out.dtype == np.float32
    if not wanted or (x.quant is None and x.dtype.kind != "f"):
        layer.unsupported(f"it takes {describe(x.spec)} to {describe(out)}")
    return compute(layer, Unary("requantize"), x)


@converter("CAST")
def _cast(layer: Layer) -> Tensor:
    return layer.add(Cast(), layer.input())


@converter(*_BINARY)
def _binary(layer: Layer) -> Tensor:
    a, b = layer.operand(integers=True), layer.input(1)
    # The slopes of 16-bit codes are bytes.
    if not (layer.operator.name == "PRELU" and a.quant and is_codes(b.spec)):
        b = layer.operand(1, integers=True)
    return activate(layer, compute(layer, Binary(_BINARY[layer.operator.name]), a, b))


@converter("ADD_N", note="float32 and int32.")
def _add_n(layer: Layer) -> Tensor:
    if layer.out.quant is not None:
        layer.unsupported(f"it is not defined on {describe(layer.out)}")
    terms = [layer.operand(i, integers=True) for i in range(len(layer.inputs()))]
    return reduce(lambda a, b: layer.add(Binary("add"), a, b), terms)


@converter("FLOOR_MOD", note="int32 and int64.")
def _floor_mod(layer: Layer) -> Tensor:
    a, b = (layer.operand(i, integers=True) for i in range(2))
    if not is_index(a.spec):
        layer.unsupported(f"it is not defined on {describe(a.spec)}")
    whole = layer.add(Binary("multiply"), layer.add(Binary("floor_divide"), a, b), b)
    return layer.add(Binary("subtract"), a, whole)
