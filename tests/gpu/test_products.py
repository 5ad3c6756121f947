import numpy as np
import pytest

from tests.gpu.support import check
from tests.support import new_input, random_array, random_quant
from zeropoint.ir import Graph, constant
from zeropoint.kernels.gpu import conv, depthwise
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.elementwise import Binary, Unary
from zeropoint.ops.matmul import MatMul
from zeropoint.quant import Quantization, Spec

SAME = ((1, 1), (1, 1))


def layer(rng, shape, filters, window, op, dtype=np.uint8, weights=np.int8, rectified=False):
    """int8 weights are symmetric, and others have a zero point for each filter."""
    graph = Graph()
    x = new_input(graph, shape, dtype, random_quant(rng, dtype, 0.02))
    zero_points = 0 if weights == np.int8 else rng.integers(0, 256, filters)
    spec = Spec(
        (filters, *window, shape[3] // op.groups),
        weights,
        Quantization(rng.uniform(0.005, 0.02, filters), zero_points, 0),
    )
    inputs = (
        constant(random_array(rng, spec), spec.quant),
        constant(rng.integers(-9999, 9999, filters, np.int32)),
    )
    scale = 0.04 * np.sqrt(spec.size / filters)
    quant = (
        Quantization(scale, np.iinfo(dtype).min) if rectified else random_quant(rng, dtype, scale)
    )
    graph.outputs = [graph.add(op, x, *inputs, quant=quant)]
    return graph


DENSE = {
    "thin": ((1, 9, 7, 16), 96, (1, 1), Conv(), np.uint8, np.int8, True),
    "ragged": ((2, 5, 3, 58), 37, (1, 1), Conv(), np.int8, np.int8),
    "deep": ((1, 1, 3, 1000), 24, (1, 1), Conv(), np.uint8, np.uint8),
    "stem": ((2, 13, 11, 3), 32, (3, 3), Conv((2, 2), ((0, 1), (1, 1))), np.int8, np.uint8),
    "wide stem": ((1, 20, 18, 3), 64, (7, 7), Conv((2, 2), ((3, 3), (3, 3))), np.uint8, np.int8),
    "3x3": ((3, 14, 9, 64), 128, (3, 3), Conv(padding=SAME), np.uint8, np.int8, True),
    "strided": ((2, 7, 8, 24), 8, (1, 1), Conv((2, 2)), np.int8, np.int8),
    "grouped": ((1, 8, 8, 12), 18, (2, 3), Conv((1, 2), SAME, (2, 2), 3), np.uint8, np.uint8),
}


@pytest.mark.parametrize("case", DENSE)
def test_dense_convolution(gpu, rng, case):
    kernels = check(layer(rng, *DENSE[case]), gpu, rng, specialised=case not in ("stem", "ragged"))
    assert kernels == ["conv_tensor_cores" if gpu.target.tensor_cores else "conv_dot4"]


@pytest.mark.parametrize("tiling", [(1, 2, 4), (2, 2, 1, 4, False, 2), (1, 1, 2, 2, False)])
def test_any_tiling_gives_the_same_bytes(gpu, rng, monkeypatch, tiling):
    monkeypatch.setattr(conv, "choose_tiling", lambda *_: conv.Tiling(*tiling))
    for kernel in ["conv_dot4", *["conv_tensor_cores"] * gpu.target.tensor_cores]:
        graph = layer(rng, (2, 7, 5, 40), 44, (3, 3), Conv(padding=SAME), np.int8, np.uint8)
        assert check(graph, gpu, rng, kernel=kernel) == [kernel]


@pytest.mark.parametrize(
    ("channels", "window", "op", "weights", "tile"),
    [
        (16, (3, 3), Conv(padding=SAME), np.int8, (2, 4, 4)),
        (8, (3, 3), Conv((2, 2), ((0, 1), (0, 1))), np.uint8, (1, 4, 4)),
        (6, (5, 5), Conv(padding=((2, 2), (2, 2))), np.int8, (2, 2, 2)),
        (17, (2, 3), Conv((1, 2), SAME, (3, 2)), np.uint8, None),
    ],
)
def test_depthwise(gpu, rng, monkeypatch, channels, window, op, weights, tile):
    if tile:
        monkeypatch.setattr(depthwise, "choose_tile", lambda site: tile)
    op = Conv(op.stride, op.padding, op.dilation, channels)
    graph = layer(rng, (2, 11, 9, channels), channels, window, op, np.int8, weights)
    assert check(graph, gpu, rng, specialised=tile is not None) == ["depthwise_dot4"]


def test_a_residual_and_a_table_fuse_into_the_convolution(gpu, rng):
    graph = layer(rng, (1, 6, 7, 24), 24, (1, 1), Conv())
    y = graph.add(Binary("add"), *graph.outputs, *graph.inputs, quant=Quantization(0.2, 120))
    graph.outputs = [graph.add(Unary("hard_swish"), y, quant=Quantization(0.1, 9))]
    assert len(check(graph, gpu, rng)) == 1


def test_16_bit_codes_and_floats(gpu, rng):
    graph = layer(rng, (1, 6, 5, 8), 12, (3, 3), Conv(padding=SAME, groups=2), np.int16)
    x = new_input(graph, (1, 5, 5, 3), np.float32)
    weights = constant(rng.standard_normal((5, 2, 2, 3), np.float32))
    graph.outputs.append(graph.add(Conv((2, 1), SAME), x, weights))
    assert check(graph, gpu, rng, tolerance=1e-4) == ["conv_wide"] * 2


@pytest.mark.parametrize("specialised", [True, False])
def test_matmul_of_run_time_operands(gpu, rng, specialised):
    graph = Graph()
    shapes = [((2, 1, 37, 72), (3, 72, 20)), ((7,), (7, 5)), ((3, 6), (6,))]
    for (left, right), dtype in zip(shapes, (np.uint8, np.int8, np.int16), strict=True):
        a, b = (new_input(graph, s, dtype, random_quant(rng, dtype)) for s in (left, right))
        graph.outputs.append(graph.add(MatMul(), a, b, quant=random_quant(rng, dtype, 4)))
    a = new_input(graph, (5, 8), np.uint8, Quantization(rng.uniform(0.1, 1, 5), range(5), 0))
    b = new_input(graph, (8, 4), np.int8, Quantization(rng.uniform(0.1, 1, 4), range(4), 1))
    graph.outputs.append(graph.add(MatMul(), a, b, new_input(graph, (4,), np.int32), dtype="f4"))
    kernels = check(graph, gpu, rng, specialised=specialised)
    bytewise = "matmul_tensor_cores" if gpu.target.tensor_cores else "matmul_dot4"
    assert [name for name in kernels if "matmul" in name][:3] == [bytewise, bytewise, "matmul_wide"]


def test_transposed_convolution(gpu, rng):
    check(layer(rng, (1, 5, 6, 8), 4, (3, 3), ConvTranspose((2, 2), SAME)), gpu, rng)
