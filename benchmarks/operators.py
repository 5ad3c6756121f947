"""Race each operator against LiteRT, ONNX Runtime, PyTorch and OpenCV.

    python benchmarks/operators.py
    python benchmarks/operators.py resize pool --sizes 3KB 30MB --threads 2

Every peer's result is checked before it is timed. An operator meets its target if, compiled, it
is twice as fast as the fastest peer, or takes at most 1.25 times as long as copying its data:
the inputs, or the result where that is larger.
"""

import argparse
import functools
import importlib.metadata
import statistics
import sys
from dataclasses import dataclass

import numpy as np
from operator_peers import (
    Problem,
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
from zeropoint.tools.machine import describe_machine
from zeropoint.tools.timing import duration, race

SHAPES = {
    "3KB": (1, 13, 12, 19),
    "200KB": (1, 56, 56, 64),
    "230KB": (1, 57, 55, 72),
    "900KB": (1, 481, 641, 3),
    "30MB": (1, 1257, 1255, 19),
}
PEERS = {
    "LiteRT": "ai-edge-litert",
    "ONNX Runtime": "onnxruntime",
    "PyTorch": "torch",
    "OpenCV": None,
}
INPUT, OTHER = zp.Quantization(0.05, 131), zp.Quantization(0.07, 120)
#: Peers round in their own ways, LiteRT's bilinear resize the most freely.
STEPS_ALLOWED = 8

functional, quantized = torch.nn.functional, torch.ops.quantized


@dataclass(frozen=True)
class Operator:
    name: str
    #: Takes the inputs, and `out=`.
    function: object
    peers: tuple
    arity: int = 1
    #: The axes that turn the NHWC shape into the inputs'.
    axes: tuple = (0, 1, 2, 3)
    #: The largest input worth the peers' time.
    most_bytes: int = 1 << 25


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


def binary(name, tflite, node, *peers):
    function = functools.partial(getattr(zp, name), quant=zp.Quantization(0.2, 128))
    in_onnx = onnx(lambda w, p, a, b: getattr(w, node)(a, b))
    return Operator(name, function, (tflite, in_onnx, *peers), arity=2)


def weighted_sum(problem, a, b):
    ratios = [x.quant.scale / problem.quant.scale for x in problem.inputs]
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
    return Operator(label, function, tuple(peers), axes=(0, 1, 2, 3) if nhwc else (0, 3, 1, 2))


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
    axes, most = (0, 1, 2, 3) if nhwc else (0, 3, 1, 2), (1 << 25) / max(factor, 1) ** 2
    return Operator(f"resize {mode} ×{factor} {layout}", function, tuple(peers), 1, axes, most)


def in_rows(function, *arguments):
    """An OpenCV function of the image as a matrix with one pixel a row."""
    return opencv(
        lambda p, image: functools.partial(function, image.reshape(-1, image.shape[2]), *arguments)
    )


WIDE, SQUARES = zp.Quantization(1.0, 128), zp.Quantization(8.0, 0)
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
    binary(
        "add",
        litert("ADD", options="Add"),
        "Add",
        pytorch(lambda p, a, b: quantized.add(a, b, *torch_encoding(p))),
        opencv(weighted_sum),
    ),
    binary(
        "multiply",
        litert("MUL", options="Mul"),
        "Mul",
        pytorch(lambda p, a, b: quantized.mul(a, b, *torch_encoding(p))),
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
        most_bytes=1 << 20,
    ),
    Operator(
        "log_softmax over C",
        functools.partial(zp.log_softmax, quant=zp.Quantization(1 / 16, 255)),
        (
            litert("LOG_SOFTMAX"),
            onnx(lambda w, p, x: w.LogSoftmax(x)),
            pytorch(lambda p, x: torch.log_softmax(x, 3), "reals"),
        ),
        most_bytes=1 << 20,
    ),
]


def checked_peers(operator, problem):
    """The calls of the peers that run the problem and get it right, as {(peer, way): call}."""
    calls = {}
    for way, (peer, prepare) in enumerate(operator.peers):
        try:
            call, result = prepare(problem)
            error = np.abs(result.ravel().astype(np.int64) - problem.codes.ravel())
        except Exception as failure:  # Each library has its own types for what it cannot run.
            reason = str(failure).strip().partition("\n")[0][:100]
        else:
            wrong = np.mean(error > (STEPS_ALLOWED if problem.quant else 0))
            reason = f"{wrong:.0%} of its result is wrong" if wrong > 0.05 else None
        if reason is None:
            calls[peer, way] = call
        else:
            print(
                f"{operator.name}, {problem.inputs[0].shape}: no {peer}: {reason}", file=sys.stderr
            )
    return calls


def measure(operator, shape, threads, seconds):
    """The median seconds of each contestant."""
    rng, shape = np.random.default_rng(0), tuple(shape[axis] for axis in operator.axes)
    inputs = [
        zp.QArray(rng.integers(256, size=shape, dtype=np.uint8), quant)
        for quant in (INPUT, OTHER)[: operator.arity]
    ]
    program = zp.compile(lambda *x: operator.function(*x), *inputs, threads=threads)
    problem, out = Problem(inputs, operator.function(*inputs), threads), program(*inputs)
    np.testing.assert_array_equal(getattr(out, "codes", out), problem.codes)

    source = rng.integers(
        256, size=max(len(inputs) * inputs[0].codes.size, problem.codes.nbytes), dtype=np.uint8
    )
    contestants = {
        "copy": functools.partial(np.copyto, np.empty_like(source), source),
        "direct": functools.partial(operator.function, *inputs),
        "compiled": functools.partial(program, *inputs, out=out),
        **checked_peers(operator, problem),
    }
    times = {}
    for name, timing in race(contestants, seconds, rounds=2).items():
        name = name[0] if isinstance(name, tuple) else name
        times[name] = min(timing.median, times.get(name, np.inf))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="only operators whose name holds one of these")
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.02, help="for each contestant")
    options = parser.parse_args()
    zp.set_threads(options.threads)

    versions = (
        f"{peer} {importlib.metadata.version(package) if package else cv2.__version__}"
        for peer, package in PEERS.items()
    )
    print(f"{describe_machine()}, {', '.join(versions)}; {options.threads} thread(s)\n")
    columns = ["copy", "direct", "compiled", *PEERS]
    print(f"| operator | input | {' | '.join(columns)} | speed-up | target |")
    print("|---|---|" + "--:|" * (len(columns) + 1) + "---|")
    ratios, met = [], 0
    for operator in OPERATORS:
        if options.words and not any(word in operator.name for word in options.words):
            continue
        for shape in (SHAPES[size] for size in options.sizes):
            if np.prod(shape) > operator.most_bytes:
                continue
            times = measure(operator, shape, options.threads, options.seconds)
            rivals = [times[peer] for peer in PEERS if peer in times]
            if not rivals:
                continue
            ratios.append(min(rivals) / times["compiled"])
            meets = ratios[-1] >= 2 or times["compiled"] <= 1.25 * times["copy"]
            met += meets
            cells = " | ".join(duration(times[name]) if name in times else "" for name in columns)
            size, verdict = "×".join(map(str, shape[1:])), "met" if meets else "missed"
            print(
                f"| {operator.name} | {size} | {cells} | {ratios[-1]:.1f}× | {verdict} |",
                flush=True,
            )
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean {mean:.1f}×; {met} of {len(ratios)} meet the target.")


if __name__ == "__main__":
    main()
