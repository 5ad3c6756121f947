import numpy as np
import pytest

from tests.kernels.test_conv import SAME, conv_graph
from tests.support import check_kernels, new_input, random_quant
from zeropoint.ir import Graph, constant
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Binary
from zeropoint.quant import Quantization, code_range


@pytest.fixture(autouse=True)
def where_winograd_pays(target):
    if target.tiles or "dotprod" in target.features:
        pytest.skip("products of bytes are at least four times as fast as those of words")


def kernels(steps):
    return [step.kernel for step in steps]


@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [
        ((1, 24, 24, 64), 64, SAME),
        ((2, 19, 23, 49), 61, SAME),
        ((1, 50, 18, 67), 48, ((0, 0), (0, 0))),
        ((3, 14, 29, 64), 32, ((3, 0), (2, 4))),
        ((1, 122, 4, 96), 30, SAME),
    ],
    ids=str,
)
def test_tiles_cover_any_result(target, rng, shape, filters, padding):
    options = {"dtype": rng.choice(["int8", "uint8"]), "rectified": rng.random() < 0.5}
    graph = conv_graph(rng, shape, filters, (3, 3), Conv(padding=padding), **options)
    check_kernels(graph, target, rng, kernel="conv_winograd", threads=3)


def test_a_residual_block_runs_in_bands(target, rng):
    graph = Graph()
    y = x = new_input(graph, (1, 61, 20, 64), np.uint8, random_quant(rng, np.uint8))
    for _ in range(2):
        w = constant(rng.integers(20, 220, (64, 3, 3, 64), np.uint8), Quantization(0.001, 120))
        y = graph.add(Conv(padding=SAME), y, w, quant=Quantization(x.spec.scale * 2, 100))
    graph.outputs = [graph.add(Binary("add"), y, x)]
    assert kernels(check_kernels(graph, target, rng, threads=2)).count("conv_winograd") == 2


def sums_graph(dtype, weights, zero_point=0):
    graph = Graph()
    x = new_input(graph, (1, 24, 24, weights.shape[3]), dtype, Quantization(1))
    w = constant(weights, Quantization(1, zero_point))
    graph.outputs = [graph.add(Conv(padding=SAME), x, w, dtype=np.int32)]
    return graph


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_extreme_codes_fit_the_transforms(target, rng, dtype):
    weights = rng.choice(np.int8([-128, 127]), (32, 3, 3, 1)).repeat(96, 3)
    weights[:2] = np.int8([-128, 127]).reshape(2, 1, 1, 1)
    codes = rng.choice(np.array(code_range(np.dtype(dtype)), dtype), (1, 24, 24, 1)).repeat(96, 3)
    check_kernels(sums_graph(dtype, weights), target, rng, arrays=[codes], kernel="conv_winograd")


@pytest.mark.parametrize(
    ("weights", "zero_point"),
    [(np.full((32, 3, 3, 128), 127, np.int8), 0), (np.full((32, 3, 3, 48), 255, np.uint8), 0)],
    ids=["sums beyond 26 bits", "transforms beyond 16 bits"],
)
def test_weights_that_could_overflow_take_another_kernel(target, rng, weights, zero_point):
    graph = sums_graph(np.uint8, weights, zero_point)
    codes = np.full(graph.inputs[0].shape, 255, np.uint8)
    assert "conv_winograd" not in kernels(check_kernels(graph, target, rng, arrays=[codes]))
