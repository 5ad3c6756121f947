"""Convolutions and matrix products."""

from dataclasses import replace

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.movement import concatenate, pad, reshape, take_slices, transpose
from zeropoint.ops.window import same_padding
from zeropoint.quant import Quantization

from .elementwise import activate
from .exact import compute
from .file import MAX_OPERANDS
from .layer import Layer, converter
from .schema import Options

_HYBRID = "Quantized weights of a float layer are dequantized when loading."


def _weights(layer: Layer, x: Tensor, weights: Tensor) -> Tensor:
    """Weights that suit the input: real values, if that is float."""
    if x.quant is not None or weights.quant is None:
        return weights
    if layer.arithmetic != "default":
        layer.no_rule("a float input with quantized weights")
    if weights.data is not None:
        return constant(weights.real(np.float32), name=weights.name)
    return layer.real(weights)


def _bias(layer: Layer, position: int) -> list[Tensor]:
    bias = layer.optional(position)
    if bias is None or bias.spec.size == 0:
        return []
    if bias.data is not None:
        return [constant(bias.data.reshape(-1), name=bias.name)]
    return [layer.reshape(bias, [-1])]


def _convolve(layer: Layer, x: Tensor, weights: Tensor) -> Tensor:
    if 0 in weights.shape or x.shape[3] % weights.shape[3]:
        layer.invalid(f"weights {weights.shape} do not fit {x.shape[3]} input channels")
    conv = Conv(
        layer.pair("stride"),
        layer.padding(x.shape[1:], weights.shape[1:]),
        layer.pair("dilation"),
        x.shape[3] // weights.shape[3],
    )
    return activate(layer, compute(layer, conv, x, weights, *_bias(layer, 2)))


@converter("CONV_2D", note=f"With groups. {_HYBRID}")
def _conv(layer: Layer) -> Tensor:
    x = layer.image(layer.operand())
    return _convolve(layer, x, _weights(layer, x, layer.image(layer.input(1))))


@converter("DEPTHWISE_CONV_2D", note=_HYBRID)
def _depthwise(layer: Layer) -> Tensor:
    x = layer.image(layer.operand())
    weights = _weights(layer, x, layer.image(layer.input(1)))
    quant = weights.quant
    if weights.shape[0] != 1 or (quant and quant.axis not in (None, 3)):
        layer.invalid(f"weights of {weights.spec} are not those of a depthwise convolution")
    if weights.data is None:
        return _convolve(layer, x, transpose(layer.graph, weights, (3, 1, 2, 0)))
    quant = quant and Quantization(quant.scale, quant.zero_point, 0)
    return _convolve(layer, x, constant(weights.data.swapaxes(0, 3), quant, weights.name))


@converter("CONV_3D", note="float32.")
def _conv_3d(layer: Layer) -> Tensor:
    """The frames under the window become channels of one image."""
    graph, x, weights = layer.graph, layer.operand(), layer.input(1)
    stride, dilation = layer.options["stride_d"], layer.options["dilation_d"]
    if len(x.shape) != 5 or len(weights.shape) != 5 or min(stride, dilation, *weights.shape) < 1:
        layer.invalid(f"weights {weights.shape} and their steps do not fit shape {x.shape}")
    taps, *window, depth, filters = weights.shape
    if x.quant is not None or depth != x.shape[4] or taps > MAX_OPERANDS:
        layer.unsupported(f"it is not defined on {x.spec} with weights {weights.shape}")
    if not layer.options["padding"]:
        ends, _ = same_padding((x.shape[1], 1), (taps, 1), (stride, 1), (dilation, 1))
        x = pad(graph, x, [(0, 0), ends, (0, 0), (0, 0), (0, 0)])
    if (room := x.shape[1] - (taps - 1) * dilation) < 1:
        layer.invalid(f"weights {weights.shape} do not fit shape {x.shape}")
    firsts = range(0, taps * dilation, dilation)
    frames = [take_slices(graph, x, [slice(None), slice(i, i + room, stride)]) for i in firsts]
    images = reshape(graph, concatenate(graph, frames, 4), (-1, *x.shape[2:4], taps * depth))
    weights = transpose(graph, weights, (4, 1, 2, 0, 3))
    y = _convolve(layer, images, reshape(graph, weights, (filters, *window, taps * depth)))
    return reshape(graph, y, (*frames[0].shape[:2], *y.shape[1:]))


@converter("FULLY_CONNECTED", note=_HYBRID)
def _fully_connected(layer: Layer) -> Tensor:
    x, graph = layer.operand(), layer.graph
    weights = _weights(layer, x, layer.input(1))
    if layer.options["weights_format"] or layer.options["quant_spec"]:
        layer.unsupported("its weights are in a special format")
    if len(weights.shape) != 2 or 0 in weights.shape:
        layer.invalid(f"weights must be a matrix, got shape {weights.shape}")
    units, depth = weights.shape
    keep = layer.options["keep_num_dims"]
    if x.spec.size % depth or (keep and x.shape[-1:] != (depth,)):
        layer.invalid(f"weights {weights.shape} do not fit an input of shape {x.shape}")
    rows, rest = x.spec.size // depth, _bias(layer, 2)
    if weights.data is None:
        operands = reshape(graph, x, (rows, depth)), transpose(graph, weights, (1, 0))
        y = compute(layer, MatMul(), *operands, *rest)
    else:
        if weights.quant and weights.quant.axis:
            layer.invalid(f"weights must be quantized along axis 0, got {weights.quant}")
        filters = constant(weights.data[:, None, None], weights.quant, weights.name)
        pixels = reshape(graph, x, (1, 1, rows, depth))
        y = compute(layer, Conv(), pixels, filters, *rest)
    return reshape(graph, activate(layer, y), (*x.shape[:-1], units) if keep else (rows, units))


@converter("TRANSPOSE_CONV")
def _transpose_conv(layer: Layer) -> Tensor:
    x = layer.image(layer.operand(2))
    weights = _weights(layer, x, layer.image(layer.input(1)))
    batch, *size, channels = layer.integers(0, 4)
    batch = layer.batch(2) if batch == 1 else batch
    # A size that was worked out for another image would crop this one, or pad it.
    windows = zip(size, weights.shape[1:3], layer.pair("stride"), strict=True)
    forward = [(n - (taps if layer.options["padding"] else 1)) // s + 1 for n, taps, s in windows]
    stale = x.shape[1:3] not in (tuple(forward), layer.declared_input(2).shape[1:3])
    if stale or (batch, channels) != (x.shape[0], weights.shape[0]):
        layer.invalid(
            f"its output shape {(batch, *size, channels)} does not fit an input of {x.shape}"
        )
    return _spread(layer, x, weights, size, _bias(layer, 3))


@converter("Convolution2DTransposeBias", note="MediaPipe's form of `TRANSPOSE_CONV`.")
def _mediapipe_transpose_conv(layer: Layer) -> Tensor:
    x, weights = layer.image(layer.operand()), layer.image(layer.input(1))
    if len(layer.operator.custom_options) < 12:
        layer.invalid("its options are missing")
    # These are the fields of a C struct, which counts the kinds of padding from 1.
    padding, across, down = layer.operator.custom_options[:12].view("<i4").tolist()
    layer.options = Options(padding=padding - 1, stride_w=across, stride_h=down)
    axes = zip(x.shape[1:3], weights.shape[1:3], (down, across), strict=True)
    size = [
        step * (n - 1) + taps - (padding == 1) * max(taps - (n - 1) % step - 1, 0)
        for n, taps, step in axes
    ]
    return _spread(layer, x, _weights(layer, x, weights), size, _bias(layer, 2))


def _spread(
    layer: Layer, x: Tensor, weights: Tensor, size: list[int], bias: list[Tensor]
) -> Tensor:
    op = ConvTranspose(layer.pair("stride"))
    # The result starts where the padding of the matching forward convolution ends.
    (top, _), (left, _) = layer.padding(size, weights.shape[1:])
    _, height, width, _ = op.infer(x.spec, weights.spec)
    crops = (top, height - top - size[0]), (left, width - left - size[1])
    return activate(layer, compute(layer, replace(op, padding=crops), x, weights, *bias))


@converter("BATCH_MATMUL")
def _batch_matmul(layer: Layer) -> Tensor:
    a = layer.operand()
    operands = [a, _weights(layer, a, layer.input(1))]
    for i, option in enumerate(("adj_x", "adj_y")):
        rank = len(operands[i].shape)
        if rank < 2:
            layer.invalid(f"input {i} must have at least 2 axes, got shape {operands[i].shape}")
        if layer.options[option]:
            operands[i] = transpose(layer.graph, operands[i], (*range(rank - 2), -1, -2))
    return compute(layer, MatMul(), *operands)
