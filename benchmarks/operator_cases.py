"""The operators of the benchmark, each with the ways in which the peers compute it."""

import functools
from dataclasses import dataclass

import numpy as np
from operator_peers import (
    cv2,
    encodings,
    litert,
    onnx,
    opencv,
    pytorch,
    result_size,
    torch,
    torch_encoding,
)

import zeropoint as zp

#: The operands' quantizations. Round scales put many sums on a tie, which is our slower case.
INPUT, OTHER = zp.Quantization(0.05, 131), zp.Quantization(0.07, 120)

functional, quantized = torch.nn.functional, torch.ops.quantized


@dataclass(frozen=True)
class Operator:
    name: str
    #: Takes the inputs, and `out=`.
    function: object
    peers: tuple
    #: Makes the list of inputs from two NHWC arrays of codes.
    inputs: object = lambda a, b: [a]
    #: The largest input worth the peers' time.
    most_bytes: int = 1 << 25


def both(a, b):
    return [a, b]


def laid_out(layout):
    return lambda a, b: [a if layout == "NHWC" else a.transpose(0, 3, 1, 2)]


def table(problem, image):
    """Any one-input function, as OpenCV's table lookup."""
    entries = np.zeros(256, np.uint8)
    entries[image] = problem.codes[0]
    flat = image.reshape(len(image), -1)
    return functools.partial(cv2.LUT, flat, entries, np.empty_like(flat))


def activation(name, tflite, node, in_torch, on="quantized", **options):
    function = functools.partial(getattr(zp, name), **options)
    peers = tflite, onnx(lambda w, p, x: getattr(w, node)(x)), pytorch(in_torch, on), opencv(table)
    return Operator(name, function, peers)


def binary(name, tflite, node, *peers, label=None, scale=0.2, inputs=both):
    function = functools.partial(getattr(zp, name), quant=zp.Quantization(scale, 128))
    in_onnx = [onnx(lambda w, p, a, b: getattr(w, node)(a, b))] if node else []
    return Operator(label or name, function, (tflite, *in_onnx, *peers), inputs)


def alike(a, b):
    return [a, zp.QArray(b.codes, a.quant)]


def extreme(name, node, in_opencv):
    """On equal quantizations, which LiteRT demands. Every peer then works on the bare codes."""

    def on_images(problem, *images):
        a, b = (image.reshape(len(image), -1) for image in images)
        return functools.partial(in_opencv, a, b, np.empty_like(a))

    peers = (
        litert(name.upper()),
        onnx(lambda w, p, a, b: getattr(w, node)(a, b), "codes"),
        pytorch(lambda p, a, b: getattr(torch, name)(a, b), "codes"),
        opencv(on_images),
    )
    return Operator(name, functools.partial(getattr(zp, name), quant=INPUT), peers, alike)


def weighted_sum(problem, a, b, signs=(1, 1)):
    scales = [sign * x.quant.scale for sign, x in zip(signs, problem.inputs, strict=True)]
    ratios = [scale / problem.quant.scale for scale in scales]
    centres = sum(r * x.quant.zero_point for r, x in zip(ratios, problem.inputs, strict=True))
    offset = problem.quant.zero_point - centres
    a, b = (image.reshape(len(image), -1) for image in (a, b))
    return functools.partial(cv2.addWeighted, a, ratios[0], b, ratios[1], offset, np.empty_like(a))


def pool(kind, window, stride, layout="NHWC"):
    name, nhwc = f"{kind}_pool2d", layout == "NHWC"
    attributes = {"kernel_shape": [window] * 2, "strides": [stride] * 2}

    def in_onnx(w, problem, x):
        if kind == "max":
            return (w.NhwcMaxPool if nhwc else w.MaxPool)(x, **attributes)
        return w.QLinearAveragePool(x, *encodings(problem), channels_last=int(nhwc), **attributes)

    peers = [
        onnx(in_onnx, "codes"),
        pytorch(lambda p, x: getattr(functional, name)(x, window, stride), channels_first=nhwc),
    ]
    if nhwc:
        fields = {
            "filterHeight": window,
            "filterWidth": window,
            "strideH": stride,
            "strideW": stride,
        }
        builtin = {"max": "MAX_POOL_2D", "avg": "AVERAGE_POOL_2D"}[kind]
        peers.append(litert(builtin, options="Pool2D", padding=1, **fields))
    function = functools.partial(getattr(zp, name), window=window, stride=stride, layout=layout)
    label = f"{name} {window}×{window}/{stride} {layout}"
    return Operator(label, function, tuple(peers), laid_out(layout))


def reduction(name, axis, builtin, node, in_torch, *more, **options):
    peers = (
        litert(builtin, list(axis), options="Reducer"),
        onnx(lambda w, p, x: getattr(w, node)(x, np.array(axis), keepdims=0)),
        in_torch,
        *more,
    )
    label = f"{name} over {''.join('NHWC'[i] for i in axis)}"
    return Operator(label, functools.partial(getattr(zp, name), axis=axis, **options), peers)


def resize(mode, factor, layout="NHWC"):
    nhwc = layout == "NHWC"

    def size(shape):
        return tuple(max(int(n * factor), 1) for n in (shape[1:3] if nhwc else shape[2:]))

    def function(x, **out):
        return zp.resize(x, size(x.shape), mode, layout=layout, **out)

    def in_onnx(w, problem, x):
        options = {"mode": mode.removeprefix("bi"), "nearest_mode": "round_prefer_ceil"}
        return w.Resize(x, None, None, np.array(problem.codes.shape), **options)

    def in_torch(problem, x):
        return functional.interpolate(x, size(problem.inputs[0].shape), mode=torch_mode)

    def in_opencv(problem, image):
        result = np.empty_like(problem.codes[0])
        return functools.partial(cv2.resize, image, result.shape[1::-1], result, 0, 0, flag)

    torch_mode = "nearest-exact" if mode == "nearest" else mode
    flag = {
        "nearest": cv2.INTER_NEAREST_EXACT,
        "bilinear": cv2.INTER_LINEAR,
        "area": cv2.INTER_AREA,
    }[mode]
    peers = [opencv(in_opencv)] if nhwc else []
    if mode == "area":
        peers.append(pytorch(in_torch, "reals", nhwc))
    else:
        peers += [
            onnx(in_onnx, "codes"),
            pytorch(in_torch, "codes", nhwc),
            pytorch(in_torch, "quantized", nhwc),
        ]
    if mode != "area" and nhwc:
        name, options = {
            "nearest": ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
            "bilinear": ("RESIZE_BILINEAR", "ResizeBilinear"),
        }[mode]
        peers.append(litert(name, result_size, options=options, halfPixelCenters=True))
    label, most = f"resize {mode} ×{factor} {layout}", (1 << 25) / max(factor, 1) ** 2
    return Operator(label, function, tuple(peers), laid_out(layout), most)


def in_rows(function, *arguments):
    """An OpenCV function of the image as a matrix with one pixel a row."""
    return opencv(
        lambda p, image: functools.partial(function, image.reshape(-1, image.shape[2]), *arguments)
    )


WIDE, SQUARES = zp.Quantization(1.0, 128), zp.Quantization(8.0, 0)
ADDING = (
    litert("ADD", options="Add"),
    "Add",
    pytorch(lambda p, a, b: quantized.add(a, b, *torch_encoding(p))),
    opencv(weighted_sum),
)
MULTIPLYING = (
    litert("MUL", options="Mul"),
    "Mul",
    pytorch(lambda p, a, b: quantized.mul(a, b, *torch_encoding(p))),
)
BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]
OPERATORS = [
    activation("relu", litert("RELU"), "Relu", lambda p, x: torch.relu(x)),
    activation(
        "hard_swish",
        litert("HARD_SWISH"),
        "HardSwish",
        lambda p, x: quantized.hardswish(x, *torch_encoding(p)),
    ),
    activation("sigmoid", litert("LOGISTIC"), "Sigmoid", lambda p, x: torch.sigmoid(x)),
    activation("tanh", litert("TANH"), "Tanh", lambda p, x: torch.tanh(x)),
    activation(
        "gelu", litert("GELU", options="Gelu"), "Gelu", lambda p, x: functional.gelu(x), "reals"
    ),
    activation("requantize", litert("QUANTIZE"), "Identity", lambda p, x: x, "reals", quant=OTHER),
    activation(
        "leaky_relu",
        litert("LEAKY_RELU", options="LeakyRelu", alpha=0.01),
        "LeakyRelu",
        lambda p, x: quantized.leaky_relu(x, 0.01, False, *torch_encoding(p)),
    ),
    Operator(
        "quantize",
        lambda x, **out: zp.quantize(x, OTHER, np.uint8, **out),
        (
            litert("QUANTIZE"),
            onnx(
                lambda w, p, x: w.QuantizeLinear(
                    x, np.float32(OTHER.scale), np.uint8(OTHER.zero_point)
                ),
                "codes",
            ),
            pytorch(
                lambda p, x: torch.quantize_per_tensor(x, *torch_encoding(p), torch.quint8), "codes"
            ),
        ),
        lambda a, b: [a.dequantize()],
        1 << 23,
    ),
    Operator(
        "dequantize",
        zp.dequantize,
        (litert("DEQUANTIZE"), onnx(lambda w, p, x: x), pytorch(lambda p, x: x.dequantize())),
        most_bytes=1 << 23,
    ),
    binary("add", *ADDING, scale=0.1937),
    binary("add", *ADDING, label="add at round scales"),
    binary(
        "subtract",
        litert("SUB", options="Sub"),
        "Sub",
        opencv(functools.partial(weighted_sum, signs=(1, -1))),
        scale=0.1937,
    ),
    extreme("minimum", "Min", cv2.min),
    extreme("maximum", "Max", cv2.max),
    binary("multiply", *MULTIPLYING),
    binary(
        "multiply", *MULTIPLYING, label="multiply by channel", inputs=lambda a, b: [a, b[:, :1, :1]]
    ),
    binary(
        "squared_difference",
        litert("SQUARED_DIFFERENCE"),
        None,
        pytorch(lambda p, a, b: (a - b).square(), "reals"),
    ),
    pool("max", 3, 2),
    pool("max", 2, 2),
    pool("max", 3, 2, "NCHW"),
    pool("avg", 3, 2),
    pool("avg", 3, 1),
    pool("avg", 2, 2, "NCHW"),
    reduction(
        "mean",
        (1, 2),
        "MEAN",
        "ReduceMean",
        pytorch(lambda p, x: functional.adaptive_avg_pool2d(x, 1), channels_first=True),
        onnx(
            lambda w, p, x: w.QLinearGlobalAveragePool(x, *encodings(p), channels_last=1), "codes"
        ),
        in_rows(cv2.reduce, 0, cv2.REDUCE_AVG),
    ),
    reduction("sum", (3,), "SUM", "ReduceSum", pytorch(lambda p, x: x.sum(3), "reals"), quant=WIDE),
    reduction("mean", (2,), "MEAN", "ReduceMean", pytorch(lambda p, x: x.mean(2))),
    reduction(
        "max",
        (1, 2),
        "REDUCE_MAX",
        "ReduceMax",
        pytorch(lambda p, x: x.amax((1, 2)), "codes"),
        in_rows(cv2.reduce, 0, cv2.REDUCE_MAX),
    ),
    reduction(
        "min",
        (3,),
        "REDUCE_MIN",
        "ReduceMin",
        pytorch(lambda p, x: x.amin(3), "codes"),
        in_rows(cv2.reduce, 1, cv2.REDUCE_MIN),
    ),
    reduction(
        "prod",
        (3,),
        "REDUCE_PROD",
        "ReduceProd",
        pytorch(lambda p, x: x.prod(3), "reals"),
        quant=WIDE,
    ),
    Operator(
        "sum_squares over C",
        functools.partial(zp.sum_squares, axis=3, quant=SQUARES),
        (
            onnx(lambda w, p, x: w.ReduceSumSquare(x, np.array([3]), keepdims=0)),
            pytorch(lambda p, x: (x * x).sum(3), "reals"),
        ),
    ),
    Operator(
        "argmax over C",
        functools.partial(zp.argmax, axis=3),
        (
            litert("ARG_MAX", 3, options="ArgMax", outputType=4),
            onnx(lambda w, p, x: w.ArgMax(x, axis=3, keepdims=0), "codes"),
            pytorch(lambda p, x: x.argmax(3), "codes"),
            in_rows(cv2.reduceArgMax, 1),
        ),
    ),
    resize("bilinear", 2),
    resize("bilinear", 0.47),
    resize("bilinear", 1.7, "NCHW"),
    resize("nearest", 2),
    resize("area", 0.25),
    Operator(
        "softmax over C",
        zp.softmax,
        (
            litert("SOFTMAX", options="Softmax", beta=1.0),
            onnx(lambda w, p, x: w.Softmax(x)),
            pytorch(lambda p, x: torch.softmax(x, 3), "reals"),
        ),
    ),
    Operator(
        "log_softmax over C",
        functools.partial(zp.log_softmax, quant=zp.Quantization(1 / 16, 255)),
        (
            litert("LOG_SOFTMAX"),
            onnx(lambda w, p, x: w.LogSoftmax(x)),
            pytorch(lambda p, x: torch.log_softmax(x, 3), "reals"),
        ),
    ),
    Operator(
        "concatenate along C",
        lambda a, b, **out: zp.concatenate([a, b], 3, **out),
        (
            litert("CONCATENATION", options="Concatenation", axis=3),
            onnx(lambda w, p, a, b: w.Concat(a, b, axis=3), "codes"),
            pytorch(lambda p, a, b: torch.cat([a, b], 3), "codes"),
        ),
        alike,
    ),
    Operator(
        "pad H and W",
        functools.partial(zp.pad, pad_width=BORDER),
        (
            litert("PAD", BORDER),
            onnx(
                lambda w, p, x: w.Pad(x, np.ravel(BORDER, "F"), np.uint8(INPUT.zero_point)), "codes"
            ),
            pytorch(
                lambda p, x: functional.pad(x, (0, 0, 1, 1, 1, 1), value=INPUT.zero_point), "codes"
            ),
        ),
    ),
    Operator(
        "transpose to NCHW",
        functools.partial(zp.transpose, axes=(0, 3, 1, 2)),
        (
            litert("TRANSPOSE", [0, 3, 1, 2]),
            onnx(lambda w, p, x: w.Transpose(x, perm=[0, 3, 1, 2]), "codes"),
            pytorch(lambda p, x: x.permute(0, 3, 1, 2).contiguous(), "codes"),
            in_rows(cv2.transpose),
        ),
    ),
]
