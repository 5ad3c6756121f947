"""Pooling, reductions, resizing and softmax."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.ir import Tensor, constant
from zeropoint.ops import portable
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Binary, Cast, Lookup, Unary, every_code
from zeropoint.ops.exact import ExactBilinear, FixedPoint
from zeropoint.ops.movement import Gather, reshape, split, transpose
from zeropoint.ops.pool import Pool
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.resize import Resize
from zeropoint.ops.softmax import SUM_SHIFT, Softmax
from zeropoint.quant import Array, Quantization, code_range
from zeropoint.quant.fixed_point import shift_away
from zeropoint.quant.rescaling import round_away, round_twice, shorten

from ..layer import Layer
from .pairs import multipliers
from .sigmoids import interpolated

#: A multiplier this much too large turns every tie of an average away from zero, even after
#: float32's roundings, and moves no other average of this many bytes past a tie.
_NUDGE, _NUDGED_WINDOW = 2.0**-21, 2048
#: A product is a chain of nodes, one link for each factor.
_MAX_FACTORS = 1024


def _raw(layer: Layer, x: Tensor) -> Tensor:
    """The codes as the values that they would stand for at scale 1 and zero point 0."""
    return layer.graph.add(Cast(), x, dtype=x.dtype, quant=Quantization(1))


def _integer(layer: Layer, formula: str, *inputs: Tensor) -> Tensor:
    return layer.graph.add(FixedPoint(formula), *inputs, dtype=np.int32)


def pool(layer: Layer, op: Pool, x: Tensor) -> Tensor:
    graph, taps = layer.graph, math.prod(op.window)
    if op.kind == "max":
        return graph.add(op, x)
    if op.kind != "avg" or taps << 8 * x.dtype.itemsize > 2**31:
        layer.no_rule()
    raw = _raw(layer, x)
    if x.dtype.itemsize == 1 and taps <= _NUDGED_WINDOW:
        return layer.add(Cast(), graph.add(op, raw, quant=Quantization(1 - _NUDGE)))
    if op.window == x.shape[1:3] and not any(map(any, op.padding)):
        sums = graph.add(Reduce("sum", (1, 2), keepdims=True), raw, dtype=np.int32)
    else:
        ones = np.broadcast_to(np.int8(1), (x.shape[3], *op.window, 1))
        adder = Conv(op.stride, op.padding, groups=x.shape[3])
        sums = graph.add(adder, raw, constant(ones, Quantization(1)), dtype=np.int32)
    counts = np.outer(op.counts(x.spec, 0), op.counts(x.spec, 1))[..., None].astype(np.int32)
    halves = graph.add(Binary("multiply"), graph.add(Unary("sign"), sums), constant(counts // 2))
    sums = graph.add(Binary("add"), sums, halves)
    return layer.add(Cast(), graph.add(Binary("divide"), sums, constant(counts)))


def reduce(layer: Layer, op: Reduce, x: Tensor) -> Tensor:
    graph, count = layer.graph, op.count(x.spec)
    if op.kind in ("min", "max"):
        return graph.add(op, x)
    if op.kind == "prod":
        return _product(layer, op, x)
    mantissa, exponent = multipliers(x.spec.scale / layer.out.scale)
    if op.kind == "mean":
        shift = min(count.bit_length() - 1, 32, 31 + exponent)
        mantissa, exponent = (mantissa << shift) // count, exponent - shift
    sums = graph.add(replace(op, kind="sum"), x, dtype=np.int32)
    return layer.add(FixedPoint("scale", (mantissa, exponent)), sums)


def _product(layer: Layer, op: Reduce, x: Tensor) -> Tensor:
    """Every factor is followed by the count's root of the whole multiplier."""
    graph, count = layer.graph, op.count(x.spec)
    if layer.micro or not 0 < count <= _MAX_FACTORS:
        layer.no_rule(f"{count} factors")
    root = portable.exp(portable.log(np.float64(layer.out.scale)) / count)
    mantissa, shift = map(int, shorten(x.spec.scale / root))

    def scaled(value: Tensor) -> Tensor:
        steps = ("multiply", mantissa), ("add", 1 << (shift - 1)), ("floor_divide", 1 << shift)
        for function, number in steps:
            value = graph.add(Binary(function), value, constant(np.int64(number)))
        return value

    axes = op.reduced(len(x.shape))
    order = *axes, *(axis for axis in range(len(x.shape)) if axis not in axes)
    shape = op.infer(x.spec)
    rows = reshape(graph, transpose(graph, x, order), (count, math.prod(shape)))
    rows = graph.add(Cast(), _integer(layer, "saturate", rows), dtype=np.int64)
    total, *factors = split(graph, rows, [1] * count, 0)
    for factor in factors:
        total = scaled(graph.add(Binary("multiply"), total, factor))
    steps = graph.add(Cast(), scaled(total), dtype=np.int32)
    return reshape(graph, layer.add(FixedPoint("saturate"), steps), shape)


def resize(layer: Layer, op: Resize, x: Tensor) -> Tensor:
    corners, centres = (op.coordinates == name for name in ("align_corners", "half_pixel"))
    if op.mode == "bilinear":
        return layer.add(ExactBilinear(op.size, corners, centres), x)
    for axis in (2, 1):
        size, outputs = x.shape[axis], op.size[axis - 1]
        spanned = corners and outputs > 1
        step = np.float32(size - spanned) / np.float32(outputs - spanned)
        positions = (np.arange(outputs, dtype=np.float32) + np.float32(centres / 2)) * step
        indices = np.minimum(round_away(positions) if corners else positions, size - 1)
        x = layer.graph.add(Gather(axis), x, constant(indices.astype(np.int32)))
    return x


def l2_normalization(layer: Layer, x: Tensor) -> Tensor:
    """The result has the usual quantization, whatever the file says."""
    graph, unsigned = layer.graph, x.dtype == np.uint8
    if x.dtype.itemsize > 1 or (unsigned and layer.micro):
        layer.no_rule()
    squares = graph.add(Reduce("sum_squares", (-1,), keepdims=True), x, dtype=np.int32)
    root = _integer(layer, "inverse_root", squares)
    normalize = FixedPoint("normalize", (7, 0) if unsigned else (0, 7))
    return graph.add(normalize, x, squares, root, quant=Quantization(1 / 128, 128 * unsigned))


def softmax(layer: Layer, op: Softmax, x: Tensor) -> Tensor:
    """The result has the usual quantization, whatever the file says."""
    graph, dtype = layer.graph, layer.out.dtype
    lowest, highest = code_range(dtype)
    if x.quant is None or not (x.dtype == dtype or (x.dtype.itemsize == 1 and dtype == np.int16)):
        layer.no_rule(f"{x.dtype} to {dtype}")
    # The ordinary kernel sums longer rows more finely than the peers do.
    if dtype.itemsize == 1 and not op.log and x.shape[-1] < 2**SUM_SHIFT:
        return graph.add(op, x, quant=Quantization(1 / 256, lowest))

    largest = graph.add(Reduce("max", (-1,), keepdims=True), x)
    distances = graph.add(FixedPoint("difference"), largest, x, dtype=f"u{x.dtype.itemsize}")

    def by_distance(table: Array) -> Tensor:
        return graph.add(Lookup(table.astype(np.int32).tobytes()), distances, dtype=np.int32)

    def total_of(terms: Tensor) -> Tensor:
        return graph.add(Reduce("sum", (-1,), keepdims=True), terms)

    if x.dtype.itemsize == 2:
        if op.log:
            layer.no_rule()
        real = np.float32 if layer.micro else np.float64
        terms = by_distance(_wide_terms(x.spec.scale * op.beta, real))
        total = total_of(terms)
        inverses = interpolated(
            lambda t: 1 / (1 + t), np.array([0, 1], real), 32768, _every_int16()
        )
        inverse = graph.add(
            Lookup(inverses.astype(np.int16).tobytes()),
            graph.add(FixedPoint("leading_bits"), total, dtype=np.int16),
        )
        share = graph.add(FixedPoint("share"), terms, total, inverse, dtype=np.int16)
        return layer.add(Cast(), share)
    exponentials = op.exponentials(x.spec).astype(np.int64)
    total = total_of(by_distance(shift_away(exponentials, SUM_SHIFT)))
    if op.log:
        if dtype != x.dtype:
            layer.no_rule(f"{x.dtype} to {dtype}")
        operands = by_distance(_exponents(x.spec.scale)), _integer(layer, "log_of_sum", total)
        quant = Quantization(1 / 16, highest)
        return graph.add(FixedPoint("log_probability"), *operands, dtype=dtype, quant=quant)
    operands = by_distance(exponentials), _integer(layer, "reciprocal", total)
    bits = 8 * dtype.itemsize
    probability, quant = FixedPoint("probability", (bits,)), Quantization(2.0**-bits, lowest)
    return graph.add(probability, *operands, total, dtype=dtype, quant=quant)


def _every_int16() -> Array:
    return every_code(np.dtype(np.int16)).astype(np.int64)


def _exponents(scale: float) -> Array:
    """Minus each distance, with 26 fraction bits. One out of range gives the lowest code."""
    mantissa, exponent = multipliers(scale * 2**26)
    distances, floor = np.arange(256), -(2**30 + 2**24)
    scaled = np.maximum(round_twice(-distances, mantissa, exponent), floor)
    return np.where(distances <= 31 * 2.0 ** (26 - exponent), scaled, floor)


def _wide_terms(scale: float, real: DTypeLike) -> Array:
    """exp(−scale · distance) with 15 fraction bits, from a table of the range −10 to 0."""
    positions = round_twice(-np.arange(65536), *multipliers(scale / (10 / 65535)))
    codes = np.clip(positions + 32767, -32768, 32767)
    ends = np.array([-10, 0], real)
    return interpolated(lambda t: portable.exp(np.float64(t)).astype(real), ends, 32768, codes)
