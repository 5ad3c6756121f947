"""Products, and the elementwise functions of two tensors."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.ir import Tensor, constant
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.elementwise import Binary, Cast, Lookup, every_code
from zeropoint.ops.exact import FixedPoint
from zeropoint.ops.fixed_formulas import ARRAYS, FORMULAS
from zeropoint.ops.matmul import MatMul
from zeropoint.quant import saturate
from zeropoint.quant.rescaling import Rule, split

from ..layer import Layer


def multipliers(*reals: ArrayLike) -> tuple[int, ...]:
    """The mantissa and exponent of each, as the parameters of a `FixedPoint`."""
    return tuple(int(part) for real in reals for part in split(real))


def product(layer: Layer, op: Conv | ConvTranspose | MatMul, *inputs: Tensor) -> Tensor:
    x, _, *bias = inputs
    rule: Rule = "double"
    if layer.operator.name == "FULLY_CONNECTED" and not layer.micro:
        rule = "float64"
    elif x.dtype.itemsize == 2 and not (bias and bias[0].dtype == np.int32):
        rule = "short"
    return layer.add(replace(op, rule=rule), *inputs)


def binary(layer: Layer, op: Binary, a: Tensor, b: Tensor) -> Tensor:
    function, out = op.function, layer.out
    wide = out.dtype.itemsize == 2
    if function in ("minimum", "maximum"):
        return layer.add(op, layer.relabel(a, out), layer.relabel(b, out))
    if wide and any(x.zero_point for x in (a.spec, b.spec, out) if x.dtype == out.dtype):
        layer.no_rule("16-bit codes with a zero point")
    sa, sb, sy = a.spec.scale, b.spec.scale, out.scale
    if function in ("add", "subtract", "squared_difference"):
        common = 2 * max(sa, sb)
        if function == "squared_difference":
            headroom = 0 if wide else 7
            last = common * common / (2 ** (2 * headroom) * sy)
        else:
            if wide and not layer.micro and all(np.frexp(s)[0] == 0.5 for s in (sa, sb, sy)):
                layer.no_rule("16-bit codes whose scales are all powers of two")
            headroom = 15 if wide else 20
            last = common / (2**headroom * sy)
        parameters = headroom, *multipliers(sa / common, sb / common, last)
        return layer.add(FixedPoint(function, parameters), a, b)
    if function == "multiply":
        return layer.add(FixedPoint(function, multipliers(sa * sb / sy)), a, b)
    if function == "prelu" and b.dtype.itemsize == 1:
        return layer.add(FixedPoint(function, multipliers(sa / sy, sa * sb / sy)), a, b)
    if function == "divide" and not wide:
        return _divide(layer, a, b)
    return layer.no_rule()


def _divide(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    """One table of all pairs of bytes. Where the peers fail, on a zero divisor, it saturates."""
    m, graph = ARRAYS, layer.graph
    x = every_code(a.dtype).astype(np.int64)[:, None] - a.spec.zero_point
    y = every_code(b.dtype).astype(np.int64) - b.spec.zero_point
    x, size = np.where(y < 0, -x, x), np.maximum(np.abs(y), 1)
    headroom = 31 - np.frexp(np.where(x < 0, ~x, x))[1]
    quotient = m.times(x << headroom, FORMULAS["reciprocal"](m, size))
    mantissa, exponent = split(a.spec.scale / (b.spec.scale * layer.out.scale))
    scaled = m.times(quotient, mantissa)
    shift = np.clip(m.bit_length(size) + headroom - exponent - 1, 0, 62)
    steps = m.shift_away(scaled, shift)
    if layer.micro:
        # Micro shifts tiny quotients by 32 bits and more, which C leaves open. This is x86's way.
        steps = np.where(shift < 32, steps, (scaled >> shift % 32) + (scaled >= 0))
    table = saturate(np.where(y == 0, x * 256, steps), layer.out.with_shape(steps.shape))

    high, low = (
        graph.add(Cast(), graph.add(Cast(), codes, dtype=np.uint8), dtype=np.uint16)
        for codes in (a, b)
    )
    high = graph.add(Binary("multiply"), high, constant(np.uint16(256)))
    return layer.add(Lookup(table.tobytes(), ("divide",)), graph.add(Binary("add"), high, low))
