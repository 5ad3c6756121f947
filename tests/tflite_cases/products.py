"""Products, pooling, reductions, resizing and softmax."""

import numpy as np

from tests.support import random_array
from zeropoint.quant import Quantization, Spec, code_range

from .case import case, every_code


def product_operands(c, shape, weight_shape, axis=0, per_channel=True):
    """Input, weights, bias and the output's quantization."""
    scale, filters = c.scale(), weight_shape[axis]
    x = c.input(shape, c.quant(scale))
    if c.real:
        weights, bias = (random_array(c.rng, Spec(s, c.dtype)) for s in (weight_shape, [filters]))
        return x, c.constant(weights), c.constant(bias), None
    weight_scale = 2.0 ** c.rng.uniform(-9, -6)
    depth = np.prod(weight_shape) // filters
    out = c.quant(scale * weight_scale / c.ratio(1 / 8 / depth**0.5))
    weights = c.rng.integers(-7, 8, weight_shape)
    if c.dtype == np.uint8:
        quant = c.quant(weight_scale)
        weights = (weights + quant.zero_point).astype(np.uint8)
    else:
        channels = filters if per_channel and c.pick(False, True) else 1
        quant = Quantization([weight_scale * c.ratio() for _ in range(channels)], 0, axis)
        weights = weights.astype(np.int8)
    bias = c.rng.integers(-500, 500, filters).astype(np.int64 if c.wide else np.int32)
    bias = c.constant(bias, Quantization(scale * quant.scale, 0, 0))
    if c.variant == "with weights at run time":
        return x, c.input(weights.shape, quant, weights.dtype, weights), bias, out
    if c.variant == "with 4-bit weights":
        return x, c.writer.nibbles(weights, quant), bias, out
    return x, c.constant(weights, quant), bias, out


def window(c):
    return {"padding": c.size(0, 1), "strideH": c.size(1, 3), "strideW": c.size(1, 3)}


def with_weights(*names):
    return case(
        *(
            f"{name} {how}"
            for name in names
            for how in ("with weights at run time", "with 4-bit weights")
        )
    )


@case("CONV_2D", "CONV_2D in groups", "DEPTHWISE_CONV_2D")
@with_weights("CONV_2D", "DEPTHWISE_CONV_2D")
def _(c, name):
    depth, taps = c.size(1, 9), (c.size(1, 3), c.size(1, 3))
    fields = window(c) | c.activation()
    fields |= {"dilationHFactor": c.size(1, 2), "dilationWFactor": c.size(1, 2)}
    if name == "CONV_2D":
        groups = c.size(2, 3) if c.variant == "in groups" else 1
        weights = (groups * c.size(1, 20), *taps, depth)
        *inputs, out = product_operands(c, (2, 11, 12, depth * groups), weights)
        c.add(name, inputs, out, "Conv2D", **fields)
    else:
        copies = c.size(1, 3)
        *inputs, out = product_operands(c, (2, 11, 12, depth), (1, *taps, depth * copies), 3)
        c.add(name, inputs, out, "DepthwiseConv2D", depthMultiplier=copies, **fields)


@case("FULLY_CONNECTED")
@with_weights("FULLY_CONNECTED")
def _(c, name):
    depth = c.size(1, 70)
    x, weights, bias, out = product_operands(c, (3, 9, depth), (c.size(20, 70), depth))
    fields = c.activation() | {"keepNumDims": c.pick(False, True)}
    c.add(name, [x, weights, c.pick(bias, bias, -1)], out, "FullyConnected", **fields)


@case("TRANSPOSE_CONV")
def _(c, name):
    fields, taps, filters = window(c), (c.size(1, 4), c.size(1, 4)), c.size(1, 9)
    sizes, strides = (c.size(9, 14), c.size(9, 14)), (fields["strideH"], fields["strideW"])
    height, width = (
        (size - (tap if fields["padding"] else 1)) // stride + 1
        for size, tap, stride in zip(sizes, taps, strides, strict=True)
    )
    x, weights, bias, out = product_operands(c, (2, height, width, 5), (filters, *taps, 5))
    inputs = [c.constant([2, *sizes, filters]), weights, x, bias]
    c.add(name, inputs[: c.size(3, 4)], out, "TransposeConv", **fields, **c.activation())


@case("BATCH_MATMUL")
def _(c, name):
    scales, depth = (c.scale(), c.scale()), c.size(1, 20)
    adjoint = c.pick(False, True), c.pick(False, True)
    shapes = [
        (*batch, *((9, depth) if i == 0 else (depth, 21))[:: -1 if adjoint[i] else 1])
        for i, batch in enumerate(c.pick(((2, 3), (2, 3)), ((2, 1), (3,)), ((4,), ())))
    ]
    inputs = [c.input(shape, c.quant(s)) for shape, s in zip(shapes, scales, strict=True)]
    if not c.real:
        c.arrays[1] = (c.arrays[1] % 8).astype(c.dtype)
        c.writer.graph.tensors[inputs[1]].quantization.zeroPoint = [0 if c.wide else 3]
    out = c.quant(scales[0] * scales[1] / c.ratio(1 / 8 / depth**0.5))
    c.add(name, inputs, out, "BatchMatMul", adjX=adjoint[0], adjY=adjoint[1])


@case(
    "AVERAGE_POOL_2D", "AVERAGE_POOL_2D whole", "AVERAGE_POOL_2D large", "MAX_POOL_2D", "L2_POOL_2D"
)
def _(c, name):
    quant, fields = c.quant(c.scale()), window(c)
    shape, taps = (2, 11, 12, 19), (c.size(1, 4), c.size(1, 4))
    if c.variant == "whole":
        taps = c.pick((2, 2), (7, 7), (32, 64), (48, 50))
        shape, fields["padding"] = (2, *taps, 40), 1
    elif c.variant == "large":
        shape, taps, fields["strideH"], fields["strideW"] = (1, 60, 70, 3), (46, 50), 9, 11
    fields |= {"filterHeight": taps[0], "filterWidth": taps[1]} | c.activation()
    c.add(name, [c.input(shape, quant)], quant, "Pool2D", **fields)


@case("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
def _(c, name):
    shape = (2, 2, 3, 4) if name == "REDUCE_PROD" else (3, c.size(2, 8), c.size(2, 8), 40)
    axes = c.pick([1, 2], [1, 2], [2, 1], [-1], [0, 2], [1], [1, -3])
    count = int(np.prod([shape[axis] for axis in {axis % 4 for axis in axes}]))
    quant = c.quant(scale := c.scale())
    out = c.pick(quant, c.quant(scale / c.ratio(count**-0.5 if name == "SUM" else 1)))
    if name == "REDUCE_PROD":
        out = c.quant((scale * 64 * 256**c.wide) ** count / 32 / 256**c.wide)
    elif name in ("REDUCE_MAX", "REDUCE_MIN"):
        out = quant
    inputs = [c.input(shape, quant), c.constant(axes)]
    c.add(name, inputs, out, "Reducer", keepDims=c.pick(False, True))


@case(*(f"{name} of integers" for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_PROD")))
def _(c, name):
    x = c.input((3, 4, 20), None, values=c.rng.integers(-99, 99, (3, 4, 20)))
    c.add(name, [x, c.constant([c.size(0, 1)])], None, "Reducer")


@case("Convolution2DTransposeBias")
def _(c, name):
    taps, padding = c.pick((2, 1), (4, 1), (3, 2))
    *inputs, _ = product_operands(c, (1, 6, 8, 5), (3, taps, taps, 5))
    c.add(name, inputs, None).customOptions = list(np.int32([padding, 2, 2]).tobytes())


@case("ARG_MAX", "ARG_MIN")
def _(c, name):
    inputs = [c.input((3, 20, 40), c.quant(c.scale())), c.constant([c.size(-3, 2)])]
    c.add(name, inputs, None, name.title().replace("_", ""), np.int32, outputType=2)


@case("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RESIZE_NEAREST_NEIGHBOR to any size")
def _(c, name):
    quant, mode = c.quant(c.scale()), c.size(0, 2)
    x = c.input((2, c.size(1, 26), c.size(1, 26), c.pick(1, 3, 21)), quant)
    size = [c.size(1, 40), c.size(1, 40)]
    if name == "RESIZE_NEAREST_NEIGHBOR" and not c.variant:
        # Here positions are exact in float32 too.
        size = [2 ** c.size(0, 5) + (mode == 1) for _ in range(2)]
    inputs = [x, c.constant(size)]
    options = name.title().replace("_", "")
    c.add(name, inputs, quant, options, alignCorners=mode == 1, halfPixelCenters=mode == 2)


@case("SOFTMAX", "SOFTMAX to int16", "SOFTMAX of long rows", "LOG_SOFTMAX")
def _(c, name):
    if c.variant == "of long rows":
        # The peers fail unless few of the values are large.
        values = random_array(c.rng, Spec((3, 5000), c.dtype))
        values[:, 100:] = values[:, 100:] // 2
        x = c.input(values.shape, c.quant(c.scale(-3, -2)), values=values)
    else:
        x = c.input((40, c.pick(1, 2, 10, 300)), c.quant(c.scale(-6, -2)))
    lowest, highest = (0, 0) if c.real else code_range(c.dtype)
    if name == "LOG_SOFTMAX":
        c.add(name, [x], c.quant(1 / 16 / 128**c.wide, highest))
    elif c.variant == "to int16":
        c.add(name, [x], Quantization(2**-16, -32768), "Softmax", np.int16, beta=1.0)
    else:
        quant = c.quant(2**-15) if c.wide else c.quant(2**-8, lowest)
        c.add(name, [x], quant, "Softmax", beta=c.pick(1.0, 0.7))


@case("L2_NORMALIZATION")
def _(c, name):
    x = c.input((200, c.pick(1, 2, 7, 300)), c.quant(c.scale()))
    c.add(name, [x], c.quant(2**-7 / 256**c.wide, 128 * (c.dtype == np.uint8)), "L2Norm")


@case("CONCATENATION")
def _(c, name):
    out = c.quant(scale := c.scale())
    quants = [c.quant(scale * c.ratio()) if c.dtype == np.uint8 else out for _ in range(2)]
    inputs = [every_code(c, quant) for quant in (*quants, out)]
    c.add(name, inputs, out, "Concatenation", axis=c.size(-4, 3))


@case("CONV_3D")
def _(c, name):
    taps = [c.size(1, 3) for _ in range(3)]
    weights, bias = (random_array(c.rng, Spec(shape, c.dtype)) for shape in ((*taps, 3, 5), [5]))
    fields = window(c) | c.activation() | {"strideD": c.size(1, 2)}
    fields |= {f"dilation{axis}Factor": c.size(1, 2) for axis in "DHW"}
    inputs = [c.input((2, 6, 7, 8, 3), None), c.constant(weights), c.constant(bias)]
    c.add(name, inputs, None, "Conv3D", **fields)


@case("LOCAL_RESPONSE_NORMALIZATION")
def _(c, name):
    fields = {"radius": c.pick(0, 2, 30), "bias": 2.0, "alpha": 0.1, "beta": 0.75}
    c.add(name, [c.input((2, 3, 4, 19), None)], None, "LocalResponseNormalization", **fields)


@case("TOPK_V2")
def _(c, name):
    quant, length = c.quant(c.scale()), c.pick(1, 9, 70, 1000)
    inputs = [c.input((2, 3, length), quant), c.constant(c.size(1, length))]
    c.writer.add(name, inputs, [c.output(quant), c.output(None, np.int32)])


@case("CUMSUM")
def _(c, name):
    x = c.input((1, 9, 32), None, values=c.rng.integers(-99, 99, (1, 9, 32)))
    fields = {"exclusive": c.pick(False, True), "reverse": c.pick(False, True)}
    c.add(name, [x, c.constant(c.size(-3, 2))], None, "Cumsum", **fields)


@case("RFFT2D", "REAL", "IMAG", "COMPLEX_ABS")
def _(c, name):
    """The magnitudes of a short-time transform, or one of its parts."""
    writer, length = c.writer, c.pick(8, 64, 512)
    x = c.input((3, 1, c.pick(length, length - 3, length + 5)), None)
    spectrum, flat = (writer.tensor((), np.complex64) for _ in range(2))
    writer.add("RFFT2D", [x, c.constant([1, length])], [spectrum])
    if c.pick(False, True):
        writer.add("SQUEEZE", [spectrum], [flat], "Squeeze", squeezeDims=[-2])
    else:
        writer.add("RESHAPE", [spectrum, c.constant([3, -1])], [flat])
    c.add("COMPLEX_ABS" if name == "RFFT2D" else name, [flat], None)
