"""Convolutions and matrix products."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, refuse, require
from zeropoint.loaders.onnx.lowering import Codes, Ints, Parameter, lowers
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.movement import Gather, move, pad, reshape, transpose
from zeropoint.ops.window import Pair, extent
from zeropoint.quant import CODE_TYPES, Array, Quantization, Shape, Spec

from .geometry import Slide, WindowAttributes, channels_last, on_image, per_axis, planar, slides
from .quantization import check_zero_point, labelled, quantization

_ONE = constant(np.float32(1))


class ConvAttributes(WindowAttributes, total=False):
    group: int
    kernel_shape: Ints


def _slides(x: Tensor, weights: Tensor, attributes: ConvAttributes) -> list[Slide]:
    window = weights.shape[2:]
    stated = attributes.get("kernel_shape", window)
    require(stated == window, f"kernel_shape {stated} does not match weights {weights.shape}")
    return slides(x.shape[2:], window, attributes)


def _convolve(
    graph: Builder,
    x: Tensor,
    weights: Tensor,
    *bias: Tensor,
    attributes: ConvAttributes,
    dtype: DTypeLike = np.float32,
    quant: Quantization | None = None,
) -> Tensor:
    axes = _slides(x, weights, attributes)
    geometry = planar(axes)
    del geometry["window"]
    op = Conv(**geometry, groups=attributes.get("group", 1))
    sources = []
    for size, axis in zip(x.shape[2:], axes[:-2], strict=False):
        count = (size + sum(axis.padding) - extent(axis.window, axis.dilation)) // axis.stride + 1
        results, taps = _grid(graph, count, axis.window)
        sources.append(results * axis.stride + taps * axis.dilation - axis.padding[0])
    return _on_planes(graph, op, x, weights, bias, sources, dtype, quant)


def _grid(graph: Builder, results: int, taps: int) -> tuple[Array, Array]:
    require(results > 0, "the weights do not fit the padded input")
    graph.reserve(Spec((results, taps), np.int64))
    return np.arange(results)[:, None], np.arange(taps)


def _on_planes(
    graph: Builder,
    op: Conv | ConvTranspose,
    x: Tensor,
    weights: Tensor,
    bias: Sequence[Tensor],
    sources: list[Array],
    dtype: DTypeLike = np.float32,
    quant: Quantization | None = None,
) -> Tensor:
    """Apply `op` to the last two spatial axes.

    Along each earlier one, `sources[i][result, tap]` is the input's position, or lies outside
    for a zero. Its results become images of their own, and its taps more channels.
    """
    if not sources:
        operands = channels_last(graph, weights), *bias
        return on_image(graph, x, lambda x: graph.add(op, x, *operands, dtype=dtype, quant=quant))
    (batch, channels, size, *rest), (places, *later) = x.shape, sources
    count, taps = places.shape
    x = pad(graph, x, [(0, axis == 2) for axis in range(len(x.shape))])
    x = move(graph, Gather(2), x, constant(np.where((places >= 0) & (places < size), places, size)))
    x = transpose(graph, x, (0, 2, 1, *range(3, len(x.shape))))
    x = reshape(graph, x, (batch * count, channels * taps, *rest))
    weights = reshape(graph, weights, (weights.shape[0], -1, *weights.shape[3:]))
    result = _on_planes(graph, op, x, weights, bias, later, dtype, quant)
    result = reshape(graph, result, (batch, count, *result.shape[1:]))
    return transpose(graph, result, (0, 2, 1, *range(3, len(result.shape))))


def _singles(graph: Builder, *operands: Tensor | None) -> list[Tensor]:
    return [graph.single(operand) for operand in operands if operand is not None]


@lowers("Conv")
def conv(
    graph: Builder,
    x: Tensor,
    weights: Parameter,
    bias: Parameter | None = None,
    **attributes: Unpack[ConvAttributes],
) -> Tensor:
    operands = _singles(graph, x, weights, bias)
    return graph.cast(_convolve(graph, *operands, attributes=attributes), x.dtype)


@lowers("QLinearConv")
def qlinear_conv(
    graph: Builder,
    x: Codes,
    x_scale: Parameter,
    x_zero_point: Parameter,
    weights: Parameter,
    w_scale: Parameter,
    w_zero_point: Parameter,
    y_scale: Parameter,
    y_zero_point: Parameter,
    bias: Parameter | None = None,
    **attributes: Unpack[ConvAttributes],
) -> Tensor:
    return _convolve(
        graph,
        labelled(graph, x, x_scale, x_zero_point),
        labelled(graph, weights, w_scale, w_zero_point, axis=0),
        *([] if bias is None else [graph.label(bias, None)]),
        attributes=attributes,
        dtype=code_type(y_zero_point),
        quant=quantization(graph, y_scale, y_zero_point),
    )


def code_type(zero_point: Tensor) -> DTypeLike:
    require(zero_point.dtype in CODE_TYPES, f"cannot quantize to {zero_point.dtype}")
    return zero_point.dtype


@lowers("ConvInteger")
def conv_integer(
    graph: Builder,
    x: Codes,
    weights: Parameter,
    x_zero_point: Parameter | None = None,
    w_zero_point: Parameter | None = None,
    **attributes: Unpack[ConvAttributes],
) -> Tensor:
    require(x_zero_point is None or x_zero_point.spec.size == 1, "x must have one zero point")
    axes, least_sizes = _slides(x, weights, attributes), x.shape[2:]
    if x_zero_point is not None and not graph.is_constant(x_zero_point):
        # Once the padding is part of the input, every window takes the same correction.
        x = _pad_with(graph, x, [(0, 0), (0, 0), *(axis.padding for axis in axes)], x_zero_point)
        attributes["auto_pad"] = "VALID"
        least_sizes = tuple(extent(axis.window, axis.dilation) for axis in axes)
    return _integer_product(
        graph,
        functools.partial(_convolve, graph, attributes=attributes, dtype=np.int32),
        _Factor(x, x_zero_point, 0, (1, x.shape[1], *least_sizes), ()),
        _Factor(weights, w_zero_point, 0, weights.shape, (-1, *[1] * (len(x.shape) - 2))),
    )


def _pad_with(graph: Builder, x: Tensor, widths: list[Pair], code: Tensor) -> Tensor:
    """Pad with a run-time code. Both sums wrap, and each fuses into the step before it."""
    require(min(map(min, widths)) >= 0, "pads must not be negative")
    if not any(map(any, widths)):
        return x
    code = reshape(graph, graph.label(code, None), ())
    padded = pad(graph, graph.binary("subtract", graph.label(x, None), code), widths)
    return graph.binary("add", padded, code)


class _Factor(NamedTuple):
    """An operand of an integer product."""

    codes: Tensor
    zero_point: Tensor | None
    #: The axis along which the zero point may vary.
    axis: int
    #: The smallest shape that can stand in for the codes, if all are equal.
    least_shape: Shape
    #: The shape in which a vector of zero points broadcasts against the product.
    vector_shape: Shape


def _integer_product(
    graph: Builder, multiply: Callable[[Tensor, Tensor], Tensor], a: _Factor, b: _Factor
) -> Tensor:
    """The product of two operands less their zero points, in int32.

    A zero point z that is known only at run time, as after DynamicQuantizeLinear, stays out of
    the product, by (a - z)·b = a·b - z·(1·b). With constant weights, 1·b is a constant.
    """

    def terms(factor: _Factor) -> list[tuple[Tensor, Tensor | None]]:
        """Codes, each with the int32 coefficient that they have in the operand."""
        codes, zero_point = factor.codes, factor.zero_point
        check_zero_point(codes.dtype, zero_point)
        if zero_point is None or (graph.is_constant(zero_point) and len(zero_point.shape) < 2):
            return [(labelled(graph, codes, _ONE, zero_point, factor.axis), None)]
        coefficient = graph.unary("negative", graph.cast(graph.label(zero_point, None), np.int32))
        if len(zero_point.shape) < 2:
            coefficient = reshape(graph, coefficient, factor.vector_shape)
        graph.reserve(Spec(factor.least_shape, codes.dtype))
        ones = constant(np.ones(factor.least_shape, codes.dtype), Quantization(1))
        return [(ones, coefficient), (graph.label(codes, Quantization(1)), None)]

    # The corrections are computed first, so that adding them fuses into the product proper.
    products = []
    for (left, first), (right, second) in itertools.product(terms(a), terms(b)):
        product = multiply(left, right)
        for coefficient in filter(None, (first, second)):
            product = graph.binary("multiply", product, coefficient)
        products.append(product)
    return functools.reduce(functools.partial(graph.binary, "add"), reversed(products))


@lowers("ConvTranspose")
def conv_transpose(
    graph: Builder,
    x: Tensor,
    weights: Parameter,
    bias: Parameter | None = None,
    *,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **attributes: Unpack[ConvAttributes],
) -> Tensor:
    dtype, sizes = x.dtype, x.shape[2:]
    x, weights, *biases = _singles(graph, x, weights, bias)
    axes = _slides(x, weights, attributes)
    extra = per_axis("output_padding", output_padding, len(sizes), 0)
    auto_pad = attributes.get("auto_pad", "NOTSET")
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = tuple(size * axis.stride for size, axis in zip(sizes, axes, strict=True))
    if output_shape:
        wanted = per_axis("output_shape", output_shape[-len(sizes) :], len(sizes), 0)
        for i, axis in enumerate(axes):
            full = (sizes[i] - 1) * axis.stride + extent(axis.window, axis.dilation) + extra[i]
            # A result larger than the full one grows at its end.
            crop = full - wanted[i]
            before = max(crop // 2 if auto_pad == "SAME_UPPER" else crop - crop // 2, 0)
            axes[i] = axis._replace(padding=(before, crop - before))

    # From [groups · depth, filters of a group, *window] to [filters, depth, *window].
    groups = attributes.get("group", 1)
    channels, filters, *window = weights.shape
    require(groups > 0 and channels % groups == 0, f"group={groups} does not divide {channels}")
    weights = reshape(graph, weights, (groups, channels // groups, filters, math.prod(window)))
    weights = transpose(graph, weights, (0, 2, 1, 3))
    weights = reshape(graph, weights, (groups * filters, channels // groups, *window))
    sources = []
    for size, axis, more in zip(sizes, axes[:-2], extra, strict=False):
        full = (size - 1) * axis.stride + extent(axis.window, axis.dilation) + more
        results, taps = _grid(graph, full - sum(axis.padding), axis.window)
        places, between = np.divmod(results + axis.padding[0] - taps * axis.dilation, axis.stride)
        sources.append(np.where(between, -1, places))
    geometry = planar(axes)
    del geometry["window"]
    op = ConvTranspose(**geometry, groups=groups, output_padding=((0, *extra)[-2], extra[-1]))
    return graph.cast(_on_planes(graph, op, x, weights, biases, sources), dtype)


@lowers("MatMul", note="floats only")
def matmul(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
    return graph.cast(graph.add(MatMul(), *_singles(graph, a, b)), a.dtype)


def matrices(graph: Builder, a: Tensor, b: Tensor, flip_a: int, flip_b: int) -> list[Tensor]:
    """The operands of a Gemm, transposed as its attributes ask."""
    require(len(b.shape) == 2, f"B must be a matrix, got shape {b.shape}")
    if flip_a and len(a.shape) > 1:
        a = transpose(graph, a, (*range(len(a.shape) - 2), -1, -2))
    return [a, transpose(graph, b, (1, 0)) if flip_b else b]


@lowers("Gemm", note="floats only")
def gemm(
    graph: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else graph.binary("multiply", x, factor)

    operands = matrices(graph, graph.single(a), graph.single(b), transA, transB)
    result = scaled(graph.add(MatMul(), *operands), alpha)
    if c is not None and beta != 0:
        result = graph.binary("add", result, scaled(graph.single(c), beta))
    return graph.cast(result, a.dtype)


@lowers("QLinearMatMul", note="scales per tensor, row or column, the same for every batch")
def qlinear_matmul(
    graph: Builder,
    a: Codes,
    a_scale: Parameter,
    a_zero_point: Parameter,
    b: Codes,
    b_scale: Parameter,
    b_zero_point: Parameter,
    y_scale: Parameter,
    y_zero_point: Parameter,
) -> Tensor:
    if any(math.prod(scale.shape[:-2]) > 1 for scale in (a_scale, b_scale)):
        refuse("scales that differ between batches are not supported")
    return graph.add(
        MatMul(),
        labelled(graph, a, a_scale, a_zero_point, axis=-2),
        labelled(graph, b, b_scale, b_zero_point, axis=-1),
        dtype=code_type(y_zero_point),
        quant=quantization(graph, y_scale, y_zero_point),
    )


@lowers("MatMulInteger")
def matmul_integer(
    graph: Builder,
    a: Codes,
    b: Codes,
    a_zero_point: Parameter | None = None,
    b_zero_point: Parameter | None = None,
) -> Tensor:
    require(a.shape and b.shape, "the operands must have at least one axis")
    rows, columns = len(a.shape) > 1, len(b.shape) > 1
    depth = a.shape[-1]
    return _integer_product(
        graph,
        functools.partial(graph.add, MatMul(), dtype=np.int32),
        _Factor(a, a_zero_point, -2, (1,) * rows + (depth,), (-1,) * rows + (1,) * rows * columns),
        _Factor(b, b_zero_point, -1, (depth,) + (1,) * columns, (-1,) * columns),
    )
