"""Functions of one tensor. Each is computed here for every code, and runs as a table.

A rule gives steps from the output's zero point, for centred codes `v`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops import portable
from zeropoint.ops.elementwise import Binary, Cast, Lookup, Unary, every_code
from zeropoint.ops.exact import FixedPoint
from zeropoint.ops.fixed_formulas import ARRAYS, inverse_root, inverse_root_exponent
from zeropoint.quant import Array, Spec, code_range, saturate
from zeropoint.quant.fixed_point import high_product, shift_away
from zeropoint.quant.rescaling import round_away, round_twice, shorten, split

from ..layer import Layer
from . import sigmoids

_F32 = np.float32


def lookup(layer: Layer, x: Tensor, rule: Callable[[Array], Array], name: str) -> Tensor:
    """The layer's output as a table of `x`."""
    steps = rule(every_code(x.dtype).astype(np.int64) - x.spec.zero_point)
    table = saturate(steps, layer.out.with_shape(steps.shape))
    return layer.add(Lookup(table.tobytes(), (name,)), x)


def unary(layer: Layer, op: Unary, x: Tensor) -> Tensor:
    if x.quant is None:
        return _quantize(layer, x)
    if x.spec.per_channel:
        layer.no_rule("per-channel codes")
    return lookup(layer, x, lambda v: np.asarray(_steps(layer, op, x.spec, v)), op.name)


def _quantize(layer: Layer, x: Tensor) -> Tensor:
    """Divide in float32, and round with ties away from zero."""
    graph = layer.graph
    if x.dtype != np.float32:
        layer.no_rule(f"{x.dtype}")
    if x in layer.builder.summed:
        layer.no_rule("the result of a float sum, whose order decides some of the codes")
    steps = graph.add(Binary("divide"), x, constant(_F32(layer.out.scale)))
    steps = graph.add(Unary("clip", (-(2.0**20), 2.0**20)), steps)
    # Doubling is exact, and truncating then leaves whole halves to round.
    halves = graph.add(Cast(), graph.add(Binary("add"), steps, steps), dtype=np.int32)
    return layer.add(FixedPoint("halve"), halves)


def bounds(lowest: float, highest: float, out: Spec) -> Array:
    """The steps at which an activation clips."""
    with np.errstate(all="ignore"):
        steps = np.clip(np.array([lowest, highest], _F32) / _F32(out.scale), -(2**20), 2**20)
    return round_away(steps).astype(np.int64)


def _scaled(v: Array, multiplier: float) -> Array:
    return round_twice(v, *split(multiplier))


def _steps(layer: Layer, op: Unary, x: Spec, v: Array) -> Any:
    function, out, wide = op.function, layer.out, x.dtype.itemsize == 2
    ratio = x.scale / out.scale
    if function == "requantize":
        return _scaled(v, ratio)
    if function == "clip":
        if layer.micro and op.parameters == (0, 6):
            # Micro clips the codes under the input's quantization, and copies them.
            return np.clip(v, *bounds(0, 6, x)) + (x.zero_point - out.zero_point)
        lowest, highest = op.parameters
        return np.clip(_scaled(v, ratio), *bounds(lowest, highest, out))
    if function == "abs":
        return _scaled(np.abs(v), ratio)
    if function == "negative" and not layer.micro and x.dtype.kind == "i":
        # LiteRT negates the codes themselves.
        return (-(v + x.zero_point)).astype(x.dtype).astype(np.int64) - int(out.zero_point)
    if function == "sqrt" and not layer.micro:
        return np.trunc(np.sqrt(v.astype(_F32) * _F32(x.scale)) / _F32(out.scale))
    if function == "leaky_relu":
        return np.where(v < 0, _scaled(v, ratio * op.parameters[0]), _scaled(v, ratio))
    if function == "hard_swish" and not wide:
        return _hard_swish(v, x, out)
    if function == "rsqrt" and not wide:
        root = ARRAYS.scale(1, inverse_root(ARRAYS, v), inverse_root_exponent(ARRAYS, v) + 20)
        mantissa, exponent = split(1 / float(np.sqrt(_F32(x.scale)) * _F32(out.scale)))
        return np.where(v > 0, ARRAYS.scale(root, mantissa, exponent - 20), 2**16 * (v == 0))
    if function in ("sigmoid", "tanh") and wide:
        return _wide_sigmoid(function, v, x)
    if function in ("sigmoid", "tanh") and layer.micro:
        return _micro_sigmoid(function, v, x, out)
    if function in _SAMPLED and not wide and (not layer.micro or function == "elu"):
        real = _SAMPLED[function](v.astype(_F32) * _F32(x.scale))
        return round_away(np.clip(real * (1 / _F32(out.scale)), -(2**20), 2**20))
    # At 16 bits the last bit of a C library's tanh or erf would show, and that varies.
    if function in ("exp", "log", "rsqrt") and not (layer.micro or x.zero_point or out.zero_point):
        return _wide_table(function, v, x, out)
    return layer.no_rule()


def _wide_table(function: str, v: Array, x: Spec, out: Spec) -> Array:
    """Where a function has no value, the table holds an end of the output's range."""
    ends = np.array([-32768, 32767], _F32)
    lowest, highest = ends * _F32(out.scale)

    def sample(t: Array) -> Array:
        y = _SAMPLED[function](t)
        return np.where(np.isinf(y) & (t <= 0), np.where(y < 0, lowest, highest), y)

    return sigmoids.interpolated(sample, ends * _F32(x.scale), 65536 / (highest - lowest), v)


def _in_float32(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A function as an exact C library gives it: the nearest float32."""
    return lambda x: function(x.astype(np.float64)).astype(_F32)


_exp, _tanh = _in_float32(portable.exp), _in_float32(Unary("tanh"))


def _gelu_tanh(x: Array) -> Array:
    inner = _F32(np.sqrt(2 / np.pi)) * (x + _F32(0.044715) * x * x * x)
    return np.asarray(0.5 * x * (1 + _tanh(inner)))


#: The functions that LiteRT samples in float32.
_SAMPLED: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "tanh": _tanh,
    "exp": _exp,
    "log": lambda x: np.where(x > 0, _in_float32(portable.log)(x), -np.inf),
    "rsqrt": lambda x: np.where(x > 0, 1 / np.sqrt(x), np.inf),
    "elu": lambda x: np.where(x < 0, _in_float32(portable.NUMPY.expm1)(x), x),
    "gelu": lambda x: 0.5 * x * _in_float32(lambda t: 1 + portable.erf(t))(x * _F32(0.5**0.5)),
    "gelu_tanh": _gelu_tanh,
}


def _hard_swish(v: Array, x: Spec, out: Spec) -> Array:
    """In 16 bits: the input at the output's scale, times a gate from 0 to 1."""
    fine = _F32(x.scale) / 128
    (to_output, down), (to_gate, up) = (
        (mantissa, 15 - int(shift))
        for mantissa, shift in (shorten(fine / _F32(unit)) for unit in (out.scale, 3 / 32768))
    )
    u = 128 * v
    if up > 0:
        gate = 2 * high_product(np.clip(u << (up - 1), -32768, 32767), to_gate, 15)
    else:
        gate = shift_away(high_product(u, to_gate, 15), -up)
    gate = (np.clip(gate, -32768, 32767) + 32768) >> 1
    gated = np.trunc(gate * high_product(u, to_output, 15) / 2**15).astype(np.int64)
    return shift_away(gated, -down) if down <= 0 else gated << down


def _micro_sigmoid(function: str, v: Array, x: Spec, out: Spec) -> Array:
    """The result has the usual quantization, whatever the file says."""
    mantissa, exponent = split(x.scale * 2**27)
    t = round_twice(v, mantissa, exponent)
    if function == "sigmoid":
        codes = shift_away(sigmoids.series_sigmoid(t, 27, 31), 23) - 128
    else:
        codes = shift_away(sigmoids.series_tanh(t, 27, 31), 24)
    radius = np.floor(15 * 2.0 ** (27 - exponent))
    lowest, highest = code_range(out.dtype)
    codes = np.select([v <= -radius, v >= radius], [lowest, highest], codes)
    return np.asarray(codes - out.zero_point)


def _wide_sigmoid(function: str, v: Array, x: Spec) -> Array:
    multiplier, shift = min(x.scale * 3 * 4096, 2**31), 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    t = (v * int(multiplier) + (1 << shift >> 1)) >> shift
    return sigmoids.table_sigmoid(t) if function == "sigmoid" else sigmoids.table_tanh(t)


def ranks(layer: Layer, x: Tensor) -> Tensor:
    """An operand of a comparison: codes become their real values with 8 fraction bits."""
    if x.quant is None:
        return x
    if x.spec.per_channel:
        layer.no_rule("per-channel codes")
    if x.dtype.itemsize == 2:
        if layer.micro or layer.input(0).quant != layer.input(1).quant:
            layer.no_rule("these 16-bit codes")
        return layer.real(x)
    v = every_code(x.dtype).astype(np.int64) - x.spec.zero_point
    table = _scaled(v << 8, x.spec.scale).astype(np.int32)
    return layer.graph.add(Lookup(table.tobytes(), ("dequantize",)), x, dtype=np.int32)


def joined(layer: Layer, x: Tensor) -> Tensor:
    """An input of a concatenation. LiteRT converts uint8 ones, in float32."""
    out = layer.out
    if x.dtype != np.uint8 or x.quant in (None, out.quant) or x.spec.per_channel:
        return layer.relabel(x, out)
    zero_point = x.spec.zero_point
    with np.errstate(all="ignore"):
        ratio = _F32(x.spec.scale) * (1 / _F32(out.scale))
        return lookup(
            layer,
            x,
            lambda v: round_away((v + zero_point).astype(_F32) * ratio - _F32(zero_point) * ratio),
            "requantize",
        )
