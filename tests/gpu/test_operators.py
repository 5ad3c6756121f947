"""Each graph holds several cases, because OpenCL builds one large program faster than many."""

import os

import numpy as np
import pytest

from tests import spatial_cases
from tests.gpu.support import check
from tests.passes import test_random_movement as random_movement
from tests.support import new_input, random_array, random_quant
from zeropoint.ir import Graph, constant
from zeropoint.ops import movement
from zeropoint.ops.elementwise import Binary, Unary
from zeropoint.ops.exact import ExactBilinear
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import KINDS, Reduce
from zeropoint.ops.resize import Resize
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import Quantization, Spec

#: Signed codes in a model, and unsigned ones in a direct call.
both_ways = pytest.mark.parametrize(("dtype", "specialised"), [(np.int8, True), (np.uint8, False)])


#: Raise this for a wider sweep.
ROUNDS = int(os.environ.get("ZEROPOINT_GPU_ROUNDS", 1))
FAMILIES = {
    "pool": (spatial_cases.pool_case, ["max", "avg", "l2", "indices"]),
    "reduce": (spatial_cases.reduce_case, KINDS),
    "resize": (spatial_cases.resize_case, ["nearest", "bilinear", "area", "cubic"]),
    "softmax": (spatial_cases.softmax_case, [False, False, True]),
}


def case(graph, rng, op, shape, dtype, scale=None, result=None):
    """One more input and output. With a `scale` the result's quantization is another one."""
    quantized = np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize < 4
    x = new_input(graph, shape, dtype, random_quant(rng, dtype, 0.05) if quantized else None)
    quant = random_quant(rng, result or dtype, scale) if scale else None
    graph.outputs.append(graph.add(op, x, dtype=result, quant=quant))


@both_ways
def test_tables_and_clamps(gpu, rng, dtype, specialised):
    graph = Graph()
    case(graph, rng, Unary("hard_swish"), (70_003,), dtype, 0.03)
    case(graph, rng, Unary("clip", (0, np.inf)), (5, 7), dtype)
    case(graph, rng, Unary("tanh"), (33,), np.int16, 2**-15)
    case(graph, rng, Unary("requantize"), (), dtype, result=np.float32)
    case(graph, rng, Unary("requantize"), (1001,), np.float32, 0.03, dtype)
    case(graph, rng, Unary("requantize"), (19,), np.float16, 0.03, dtype)
    kernels = check(graph, gpu, rng, specialised=specialised)
    assert kernels[0] == "lookup_table"
    assert kernels[1] in ("clamp_codes", "copy")


@both_ways
def test_binary_operators_broadcast(gpu, rng, dtype, specialised):
    graph = Graph()
    for function, *shapes in [
        ("add", (999,), (999,)),
        ("multiply", (2, 5, 3, 16), (2, 1, 1, 16)),
        ("subtract", (7, 1), (3, 1, 5)),
        ("divide", (4, 8), (1,)),
    ]:
        a, b = (new_input(graph, shape, dtype, random_quant(rng, dtype)) for shape in shapes)
        graph.outputs.append(graph.add(Binary(function), a, b, quant=random_quant(rng, dtype, 0.2)))
    check(graph, gpu, rng, specialised=specialised)


@both_ways
def test_pooling(gpu, rng, dtype, specialised):
    graph, padded = Graph(), {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 0))}
    case(graph, rng, Pool("max", **padded), (2, 19, 9, 16), dtype)
    case(graph, rng, Pool("max", ceil_mode=True, **padded), (1, 8, 9, 3), dtype, 0.07)
    case(graph, rng, Pool("avg", **padded), (2, 19, 9, 8), dtype)
    case(
        graph,
        rng,
        Pool("avg", True, window=(6, 5), stride=(1, 3), padding=((2, 2), (2, 2))),
        (1, 9, 9, 4),
        dtype,
        0.02,
    )
    case(graph, rng, Pool("l2", dilation=(2, 1), **padded), (1, 9, 7, 2), dtype, 0.05)
    case(graph, rng, PoolIndices(**padded), (1, 7, 6, 4), dtype, result=np.int64)
    case(graph, rng, Pool("avg", **padded), (3, 9, 40, 1), dtype)
    case(graph, rng, Pool("max", **padded), (2, 7, 16, 1), dtype)
    case(graph, rng, Pool("avg", window=(2, 2), stride=(1, 1)), (1, 4, 5, 21), dtype)
    case(graph, rng, Pool("avg", window=(7, 6), stride=(1, 1)), (2, 7, 6, 4), dtype, 0.01)
    kernels = check(graph, gpu, rng, specialised=specialised)
    assert kernels[:3] == ["max_pool", "max_pool_requantizing", "avg_pool"]


@both_ways
def test_reductions(gpu, rng, dtype, specialised):
    graph = Graph()
    case(graph, rng, Reduce("mean", (1, 2)), (3, 7, 7, 48), dtype)
    case(graph, rng, Reduce("sum", (-1,)), (37, 64), dtype, 2.0)
    case(graph, rng, Reduce("mean", (0, 1, 2)), (3, 401, 52), dtype, 0.01)
    case(graph, rng, Reduce("sum_squares", (0, 2)), (5, 3, 7), dtype, 40.0)
    case(graph, rng, Reduce("max", (0,)), (3000, 8), dtype, 0.06)
    case(graph, rng, Reduce("argmax", (1,)), (50, 21), dtype, result=np.int64)
    case(graph, rng, Reduce("argmin", (0,), last_index=True), (20_000,), dtype, result=np.int32)
    case(graph, rng, Reduce("sum", (1,)), (3, 0), dtype)
    case(graph, rng, Reduce("mean", (1, 2)), (2, 41, 37, 3), dtype, 0.001)
    case(graph, rng, Reduce("mean", (1, 2)), (5, 7, 7), dtype)
    check(graph, gpu, rng, specialised=specialised)


@pytest.mark.parametrize("turn", range(ROUNDS))
@pytest.mark.parametrize("specialised", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_cases(gpu, rng, family, specialised, turn):
    make, kinds = FAMILIES[family]
    graph, arrays = Graph(), []
    for kind in kinds:
        drawn = make(rng, kind)
        x = new_input(graph, drawn.x.shape, drawn.x.dtype, drawn.x.quant)
        graph.outputs.append(graph.add(drawn.op, x, dtype=drawn.dtype, quant=drawn.quant))
        arrays.append(drawn.array(rng))
    check(graph, gpu, rng, arrays=arrays, tolerance=1e-3, specialised=specialised)


@both_ways
def test_softmax(gpu, rng, dtype, specialised):
    graph, lowest = Graph(), np.iinfo(dtype).min
    for shape, axis in [((3, 1001), -1), ((2, 21, 12), 1)]:
        x = new_input(graph, shape, dtype, random_quant(rng, dtype, 0.1))
        graph.outputs.append(graph.add(Softmax(axis), x, quant=Quantization(1 / 256, lowest)))
    check(graph, gpu, rng, specialised=specialised)


def test_the_bilinear_resize_of_litert(gpu, rng):
    graph = Graph()
    case(graph, rng, ExactBilinear((13, 9), False, True), (2, 5, 7, 8), np.int8)
    case(graph, rng, ExactBilinear((9, 14), True, False), (1, 4, 5, 3), np.uint8)
    assert check(graph, gpu, rng) == ["bilinear_exact"] * 2


@pytest.mark.parametrize("specialised", [True, False])
def test_random_graphs(gpu, rng, specialised):
    for _ in range(2 * ROUNDS):
        graph = random_movement.random_graph(
            rng, random_movement.MOVES + random_movement.NEIGHBOURS
        )
        check(graph, gpu, rng, specialised=specialised)


def test_a_sum_beyond_int32(gpu, rng):
    graph = Graph()
    x = new_input(graph, (40_000,), np.uint16, Quantization(1.0))
    graph.outputs = [graph.add(Reduce("sum", (0,)), x, dtype=np.float32)]
    check(graph, gpu, rng, arrays=[np.full(x.shape, 65_535, np.uint16)])


def test_floats_with_nan(gpu, rng):
    graph = Graph()
    case(graph, rng, Reduce("max", (1,)), (6, 20), np.float32)
    case(graph, rng, Reduce("argmin", (0,)), (20, 6), np.float16, result=np.int64)
    case(graph, rng, Reduce("mean", (1,)), (6, 20), np.float16)
    case(graph, rng, Pool("max", window=(2, 2), stride=(2, 2)), (1, 6, 6, 4), np.float32)
    case(graph, rng, Pool("avg", window=(2, 2), stride=(2, 2)), (1, 6, 6, 3), np.float32)
    case(graph, rng, Resize((7, 9)), (1, 4, 5, 2), np.float32)
    case(graph, rng, Unary("sigmoid"), (50,), np.float32)
    arrays = [random_array(rng, tensor.spec) for tensor in graph.inputs]
    for array in arrays:
        array.flat[[3, 27]] = np.nan
    case(graph, rng, Reduce("sum", (0,)), (9, 5), np.complex64)
    arrays.append(rng.standard_normal((9, 10), np.float32).view(np.complex64))
    check(graph, gpu, rng, arrays=arrays, tolerance=1e-5)


@both_ways
def test_resize(gpu, rng, dtype, specialised):
    graph = Graph()
    case(graph, rng, Resize((64, 48)), (2, 32, 24, 16), dtype)
    case(graph, rng, Resize((22, 5), "nearest"), (1, 26, 3, 3), dtype, 0.03)
    case(graph, rng, Resize((301, 299), coordinates="align_corners"), (1, 5, 9, 4), dtype)
    case(graph, rng, Resize((9, 12), border=0.3), (3, 4, 5, 1), dtype, 0.04)
    case(graph, rng, Resize((3, 4), "area"), (1, 10, 9, 2), dtype)
    case(graph, rng, Resize((5, 3), coordinates="asymmetric"), (1, 12, 7, 4), dtype)
    case(graph, rng, Resize((3, 2), "area"), (1, 200, 131, 3), np.uint16, result=np.float32)
    case(graph, rng, Resize((2, 2), antialias=True), (1, 83, 70, 4), dtype, result=np.float32)
    kernels = check(graph, gpu, rng, specialised=specialised)
    assert kernels[:4] == ["resize_codes", "resize_nearest", "resize_codes", "resize_rescaling"]


def test_elementwise_nodes_fuse_into_the_step_before(gpu, rng):
    graph = Graph()
    case(graph, rng, Resize((9, 7)), (1, 4, 5, 8), np.int8)
    y = graph.add(Unary("hard_swish"), graph.outputs[0], quant=Quantization(0.04, -5))
    slopes = Spec((8,), np.int8, Quantization(0.01))
    y = graph.add(Binary("prelu"), y, constant(random_array(rng, slopes), slopes.quant))
    graph.outputs = [y]
    assert check(graph, gpu, rng) == ["resize_codes"]


@both_ways
def test_movement(gpu, rng, dtype, specialised):
    graph, quant = Graph(), random_quant(rng, dtype)
    x, y = (new_input(graph, (2, 5, 6, channels), dtype, quant) for channels in (16, 3))
    flags, indices = new_input(graph, (3, 5), np.bool_), new_input(graph, (4, 2), np.int32)
    joined = movement.concatenate(graph, [x, y], 3)
    graph.outputs = [
        movement.transpose(graph, y, (0, 3, 1, 2)),
        movement.transpose(graph, x, (3, 1, 0, 2)),
        movement.transpose(graph, movement.reshape(graph, x, (2, 3, 160)), (0, 2, 1)),
        movement.transpose(graph, flags, (1, 0)),
        movement.take_slices(graph, x, [slice(None), slice(4, 0, -2), slice(1, 5), slice(4, 12)]),
        graph.add(movement.Gather(3), joined, constant(rng.permutation(19))),
        movement.concatenate(graph, [y, y], 1),
        graph.add(movement.Pad(((0, 0), (1, 2), (2, 0), (0, 0)), value=0.1), x),
        graph.add(movement.Pad(((0, 0), (0, 0), (7, 1), (1, 2)), "reflect"), y),
        graph.add(movement.Gather(2), x, indices),
        graph.add(movement.GatherND(), y, indices),
    ]
    arrays = [random_array(rng, tensor.spec) for tensor in (x, y)]
    arrays += [rng.random((3, 5)) < 0.5, rng.integers(-9, 9, (4, 2), np.int32)]
    assert "transpose_blocks" in check(graph, gpu, rng, arrays=arrays, specialised=specialised)
