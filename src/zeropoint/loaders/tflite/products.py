"""Convolutions and matrix products."""

from dataclasses import replace

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.elementwise import Unary
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.movement import reshape, transpose
from zeropoint.quant import Quantization

from .elementwise import activate
from .exact import compute
from .layer import Layer, converter

_HYBRID = "Quantized weights of a float layer are dequantized when loading."


def _weights(layer: Layer, x: Tensor, weights: Tensor) -> Tensor:
    """Weights that suit the input: real values, if that is float."""
    if x.quant is not None or weights.quant is None:
        return weights
    if layer.arithmetic != "default":
        layer.no_rule("a float input with quantized weights")
    if weights.data is not None:
        return constant(weights.real(np.float32), name=weights.name)
    return layer.graph.add(Unary("requantize"), weights, dtype=np.float32)


def _bias(layer: Layer, position: int) -> list[Tensor]:
    bias = layer.optional(position)
    if bias is None or bias.spec.size == 0:
        return []
    if bias.data is not None:
        return [constant(bias.data.reshape(-1), name=bias.name)]
    return [reshape(layer.graph, bias, [-1])]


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
    if (batch, channels) != (x.shape[0], weights.shape[0]):
        layer.invalid(
            f"its output shape {(batch, *size, channels)} does not fit an input of {x.shape}"
        )
    op = ConvTranspose(layer.pair("stride"))
    # The result starts where the padding of the matching forward convolution ends.
    (top, _), (left, _) = layer.padding(size, weights.shape[1:])
    _, height, width, _ = op.infer(x.spec, weights.spec)
    crops = (top, height - top - size[0]), (left, width - left - size[1])
    return activate(layer, compute(layer, replace(op, padding=crops), x, weights, *_bias(layer, 3)))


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
