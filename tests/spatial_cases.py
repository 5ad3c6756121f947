"""Seeded random pooling, reduction, resize and softmax nodes, for references and kernels alike."""

from typing import NamedTuple

import numpy as np

from tests.support import new_input, random_array, random_quant
from zeropoint.ir import Graph, Op
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.resize import COORDINATES, ROUNDINGS, Resize
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import Quantization, Spec, code_range

#: Bytes matter most, so they come up most.
TYPES = ["int8", "uint8"] * 3 + ["int16", "uint16", "float32", "float16"]
CHANNELS = [1, 1, 2, 3, 3, 4, 8, 15, 16, 19, 21, 33, 64, 72, 130]
LENGTHS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 21, 31, 33, 63, 64, 65, 129, 300]


class Case(NamedTuple):
    op: Op
    x: Spec
    dtype: np.dtype
    quant: Quantization | None

    def graph(self):
        graph = Graph()
        x = new_input(graph, self.x.shape, self.x.dtype, self.x.quant)
        graph.outputs = [graph.add(self.op, x, dtype=self.dtype, quant=self.quant)]
        return graph

    def array(self, rng):
        values = random_array(rng, self.x)
        if isinstance(self.op, Reduce) and self.op.kind == "prod" and self.x.dtype.kind == "f":
            return (np.sign(values) * np.exp(values / 100)).astype(values.dtype)
        return values


def one_of(rng, options):
    return options[rng.integers(len(options))]


def chance(rng, probability=0.5):
    return bool(rng.random() < probability)


def _input(rng, shape, types=TYPES):
    dtype = np.dtype(one_of(rng, types))
    quantized = dtype.kind != "f" and dtype.itemsize < 4
    return Spec(shape, dtype, random_quant(rng, dtype) if quantized else None)


def _case(rng, op, x, gain=1.0):
    """The input's own encoding, another one, or float32. `gain` is how much the values grow."""
    draw = rng.random()
    if x.quant is None or draw < 0.4:
        return Case(op, x, x.dtype, x.quant)
    if draw < 0.5:
        return Case(op, x, np.dtype("float32"), None)
    dtype = x.dtype if draw < 0.85 else np.dtype(one_of(rng, TYPES[4:8]))
    scale = x.scale * gain * 256.0 ** (x.dtype.itemsize - dtype.itemsize) * 2 ** rng.uniform(-2, 2)
    return Case(op, x, dtype, random_quant(rng, dtype, scale))


def pool_case(rng, kind):
    window = tuple(one_of(rng, [1, 2, 2, 3, 3, 3, 5, 7, 12]) for _ in range(2))
    dilation = tuple(one_of(rng, [1, 1, 1, 2]) for _ in range(2))
    geometry = {
        "window": window,
        "stride": tuple(one_of(rng, [1, 2, 2, 3, k]) for k in window),
        "padding": tuple(tuple(int(p) for p in rng.integers(k, size=2)) for k in window),
        "dilation": dilation,
        "ceil_mode": chance(rng),
    }
    height, width = (
        k * d + one_of(rng, LENGTHS[:n]) for k, d, n in zip(window, dilation, (7, 17), strict=True)
    )
    x = _input(rng, (one_of(rng, [1, 2]), height, width, one_of(rng, CHANNELS)))
    if kind == "indices":
        return Case(PoolIndices(**geometry), x, np.dtype("int64"), None)
    return _case(rng, Pool(kind, kind != "max" and chance(rng), **geometry), x)


def _shape(rng, rank):
    while True:
        shape = tuple(one_of(rng, LENGTHS) for _ in range(rank))
        if np.prod(shape) < 60_000:
            return shape


def reduce_case(rng, kind):
    rank = one_of(rng, [1, 2, 2, 2, 3, 3, 4, 5])
    axes = tuple(int(axis) - rank * chance(rng) for axis in rng.permutation(rank) if chance(rng))
    op = Reduce(kind, axes or (-1,), chance(rng), kind.startswith("arg") and chance(rng))
    x = _input(rng, _shape(rng, rank), [*TYPES, "int32"])
    if kind.startswith("arg"):
        return Case(op, x, np.dtype(one_of(rng, ["int64", "int32"])), None)
    if kind == "prod" and x.quant is not None:
        # Real values near 1, or every product would be zero or saturate.
        middle = (sum(code_range(x.dtype)) + 1) // 2
        x = Spec(x.shape, x.dtype, Quantization(4.3 / 256**x.dtype.itemsize, middle + 1))
    gains = {"sum": op.count(x) ** 0.8, "sum_squares": op.count(x) * x.scale * 16**x.dtype.itemsize}
    return _case(rng, op, x, gains.get(kind, 1.0))


def resize_case(rng, mode, onnx=False):
    """`onnx` adds the attributes that only its files use."""
    shape = one_of(rng, [1, 2]), one_of(rng, LENGTHS[:10]), one_of(rng, LENGTHS[:16])
    x = _input(rng, (*shape, one_of(rng, CHANNELS)))
    factor = one_of(rng, [2, 3, None, None, None])
    size = tuple(n * factor if factor else one_of(rng, LENGTHS[:16]) for n in shape[1:])
    options = {"border": one_of(rng, [None, None, 0.0, 0.37])}
    if onnx:
        options |= {
            "rounding": one_of(rng, ROUNDINGS),
            "region": ((0.1, 0.8), (-0.2, 1.1)),
            "exclude_outside": chance(rng),
            "antialias": chance(rng),
        }
    coordinates = one_of(rng, COORDINATES if onnx else COORDINATES[:3])
    return _case(rng, Resize(size, mode, coordinates, **options), x)


#: Resizes of several runs of taps. A float32 result shows every bit of the sums.
LONG_RESIZES = [
    Case(op, Spec(shape, dtype, Quantization(0.05, 3)), np.dtype("float32"), None)
    for op, shape, dtype in [
        (Resize((3, 2), "area"), (2, 1001, 131, 3), np.uint16),
        (Resize((2, 70), "area"), (1, 2001, 141, 3), np.uint8),
        (Resize((5, 3), antialias=True, border=0.5), (1, 83, 200, 17), np.int8),
    ]
]


def softmax_case(rng, log):
    rank = one_of(rng, [1, 2, 2, 3])
    axis = -1 if chance(rng) else int(rng.integers(rank))
    op, x = Softmax(axis, one_of(rng, [1.0, 1.0, 0.3]), log), _input(rng, _shape(rng, rank))
    if x.quant is None:
        return Case(op, x, x.dtype, None)
    levels, (lowest, highest) = 256**x.dtype.itemsize, code_range(x.dtype)
    x = Spec(x.shape, x.dtype, random_quant(rng, x.dtype, 2 ** rng.uniform(1, 6) / levels))
    if chance(rng, 0.2):
        return Case(op, x, np.dtype("float32"), None)
    if log:
        return Case(op, x, x.dtype, Quantization(16 / levels, highest))
    return Case(op, x, x.dtype, Quantization(one_of(rng, [1, 1, 0.3]) / levels, lowest))
