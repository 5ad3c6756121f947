"""The benchmark's operators that have constant weights."""

import functools

import numpy as np
from operator_cases import INPUT, Operator, quantized
from operator_peers import encodings, litert, onnx, pytorch, torch, torch_encoding

import zeropoint as zp

FILTERS, RESULT = 48, zp.Quantization(0.19, 128)


@functools.cache
def weights(*shape):
    """Seven bits, which no peer's products saturate, at a scale that keeps results in range."""
    codes = np.random.default_rng(1).integers(-63, 64, shape, np.int8)
    return zp.QArray(codes, zp.Quantization(0.05 / np.sqrt(np.prod(shape[1:]))))


def in_litert(constant):
    """For `litert`: the QArray that `constant` makes for the input."""

    def write(w, problem):
        array = constant(problem.inputs[0])
        return w.constant(array.codes, array.quant)

    return write


def in_onnx(w, constant):
    return w.DequantizeLinear(constant.codes, np.float32(constant.quant.scale), np.int8(0))


def in_torch(constant):
    codes = torch.from_numpy(constant.codes)
    return torch._make_per_tensor_quantized_tensor(codes, constant.quant.scale, 0)


def conv2d(window):
    def filters(x):
        return weights(FILTERS, window, window, x.shape[3])

    def no_bias(w, problem):
        scale = INPUT.scale * filters(problem.inputs[0]).quant.scale
        return w.constant(np.zeros(FILTERS, np.int32), zp.Quantization(scale))

    def channels_last(w, problem, x):
        oihw, numbers = filters(problem.inputs[0]).transpose(0, 3, 1, 2), encodings(problem)
        stored = oihw.codes, np.float32(oihw.quant.scale), np.int8(0)
        operands = x, *numbers[:2], *stored, *numbers[2:]
        return w.QLinearConv(*operands, channels_last=1, domain="com.microsoft")

    @functools.cache
    def packed(channels):
        oihw = in_torch(weights(FILTERS, window, window, channels).transpose(0, 3, 1, 2))
        return quantized.conv2d_prepack(oihw, None, [1, 1], [0, 0], [1, 1], 1)

    fields = dict.fromkeys(("strideH", "strideW", "padding"), 1)
    peers = (
        litert("CONV_2D", in_litert(filters), no_bias, options="Conv2D", **fields),
        onnx(channels_last, "codes"),
        pytorch(
            lambda p, x: quantized.conv2d(x, packed(x.shape[1]), *torch_encoding(p)),
            channels_first=True,
        ),
    )
    return Operator(
        f"conv2d {window}×{window} to {FILTERS}",
        lambda x, **out: zp.conv2d(x, filters(x), quant=RESULT, **out),
        peers,
        most_bytes=1 << 20,
    )


def matmul():
    def rows(x):
        return weights(FILTERS, x.shape[3])

    columns = functools.cache(lambda channels: weights(FILTERS, channels).transpose())
    packed = functools.cache(lambda n: quantized.linear_prepack(in_torch(weights(FILTERS, n))))
    peers = (
        litert("FULLY_CONNECTED", in_litert(rows), options="FullyConnected", keepNumDims=True),
        onnx(lambda w, p, x: w.MatMul(x, in_onnx(w, columns(p.inputs[0].shape[3])))),
        pytorch(lambda p, x: quantized.linear(x, packed(x.shape[3]), *torch_encoding(p))),
    )
    return Operator(
        f"matmul to {FILTERS}",
        lambda x, **out: zp.matmul(x, columns(x.shape[3]), quant=RESULT, **out),
        peers,
        most_bytes=1 << 20,
    )


def prelu():
    @functools.cache
    def by_channel(channels):
        return zp.QArray(weights(channels).codes, zp.Quantization(0.00731))

    reals = functools.cache(lambda channels: torch.from_numpy(by_channel(channels).dequantize()))
    peers = (
        litert("PRELU", in_litert(lambda x: by_channel(x.shape[3]))),
        onnx(lambda w, p, x: w.PRelu(x, in_onnx(w, by_channel(p.inputs[0].shape[3])))),
        pytorch(lambda p, x: torch.prelu(x, reals(x.shape[1])), "reals", channels_first=True),
    )
    quant = zp.Quantization(0.0371, 80)
    return Operator(
        "prelu", lambda x, **out: zp.prelu(x, by_channel(x.shape[3]), quant=quant, **out), peers
    )


PRODUCTS = [prelu(), conv2d(1), conv2d(3), matmul()]
