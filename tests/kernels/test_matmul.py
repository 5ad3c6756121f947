"""Matrix products and convolutions of run-time operands, and transposed convolution."""

import numpy as np
import pytest

from tests.support import check_kernels, new_input, random_array, random_quant
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.ir import Graph, constant
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.elementwise import Binary
from zeropoint.ops.matmul import MatMul
from zeropoint.quant import Quantization, Spec
from zeropoint.target import resolve_target

CASES = {
    "attention": ((2, 3, 37, 32), (2, 3, 32, 37), "uint8", "uint8", "uint8"),
    "ragged": ((5, 67), (67, 130), "int8", "int8", "int8"),
    "shared left": ((7, 9), (3, 9, 16), "int8", "uint8", "int32"),
    "shared right": ((3, 7, 2), (1, 2, 5), "uint8", "int8", "float32"),
    "broadcast": ((2, 1, 3, 5), (3, 5, 4), "int8", "int8", "uint8"),
    "vectors": ((131,), (131,), "uint8", "int8", "int32"),
    "vector left": ((6,), (2, 6, 3), "int16", "int8", "int16"),
    "words": ((9, 21), (21, 10), "int16", "uint16", "int16"),
    "several bands": ((70, 4099), (4099, 3), "uint8", "int8", "int32"),
    "beyond int32": ((1, 40_000), (40_000, 2), "uint8", "uint8", "float32"),
    "floats": ((2, 13, 19), (2, 19, 70), "float32", "float32", "float32"),
    "no depth": ((2, 0), (0, 3), "float32", "float32", "float32"),
}


def operand(graph, rng, shape, dtype):
    return new_input(graph, shape, dtype, None if dtype == "float32" else random_quant(rng, dtype))


def result_type(rng, dtype, a, b):
    """Codes get a scale at which few saturate."""
    if dtype in ("int32", "float32"):
        return {"dtype": dtype}
    steps = 256 ** (a.dtype.itemsize + b.dtype.itemsize - np.dtype(dtype).itemsize)
    scale = a.spec.scale * np.max(b.spec.scale) * steps * a.shape[-1] / 2
    return {"dtype": dtype, "quant": random_quant(rng, dtype, scale)}


@pytest.mark.parametrize("case", CASES)
def test_products_equal_the_reference(case, target, rng):
    left, right, *types = CASES[case]
    graph = Graph()
    a, b = operand(graph, rng, left, types[0]), operand(graph, rng, right, types[1])
    graph.outputs = [graph.add(MatMul(), a, b, **result_type(rng, types[2], a, b))]
    tolerance = 1e-4 if a.quant is None else None
    check_kernels(graph, target, rng, kernel="matmul_dot", tolerance=tolerance, threads=2)


@pytest.mark.parametrize("specialised", [True, False])
@pytest.mark.parametrize("rule", ["float32", "double"])
def test_columns_have_their_own_scale_zero_point_and_bias(rule, specialised, target, rng):
    graph = Graph()
    a = operand(graph, rng, (2, 11, 23), "int8")
    quant = Quantization(2 ** rng.uniform(-8, -7, 70), rng.integers(0, 256, 70), axis=-1)
    b, bias = new_input(graph, (2, 23, 70), np.uint8, quant), new_input(graph, (70,), np.int32)
    y = graph.add(MatMul(rule), a, b, bias, **result_type(rng, "int8", a, b))
    graph.outputs = [graph.add(Binary("add"), y, operand(graph, rng, y.shape, "int8"))]
    arrays = [random_array(rng, x.spec) for x in graph.inputs]
    arrays[2][5:] >>= 14
    steps = check_kernels(graph, target, rng, arrays=arrays, specialised=specialised)
    assert [step.nodes for step in steps] == [("matmul", "add")]


def test_direct_calls_of_any_size_share_their_code(target, rng):
    def kernels(rows, depth, columns):
        graph = Graph()
        a, b = (operand(graph, rng, s, "int8") for s in ((rows, depth), (depth, columns)))
        graph.outputs = [graph.add(MatMul(), a, b, **result_type(rng, "int8", a, b))]
        check_kernels(graph, target, rng, specialised=False)
        return compile_for_cpu(graph, target, 1, specialised=False).kernels.keys()

    assert kernels(1, 1, 1) == kernels(40, 66, 129) == kernels(7, 3, 64)


@pytest.mark.parametrize(
    ("op", "weights", "biased"),
    [
        (Conv((2, 1), ((1, 2), (0, 1)), (1, 2)), (5, 3, 2, 6), True),
        (Conv(groups=6), (6, 3, 3, 1), False),
        (Conv(groups=2), (4, 1, 1, 3), True),
        (ConvTranspose((2, 2), ((1, 0), (0, 1))), (3, 3, 3, 6), True),
    ],
)
def test_filters_may_be_run_time_values(op, weights, biased, rng):
    graph = Graph()
    x, filters = operand(graph, rng, (2, 7, 8, 6), "uint8"), operand(graph, rng, weights, "int8")
    bias = [constant(rng.integers(-9999, 9999, weights[0], np.int32))] * biased
    graph.outputs = [graph.add(op, x, filters, *bias, **result_type(rng, "uint8", x, filters))]
    check_kernels(graph, resolve_target(), rng, kernel="matmul_dot")


@pytest.mark.parametrize(
    ("op", "weights"),
    [
        (ConvTranspose((2, 2)), (16, 2, 2, 8)),
        (ConvTranspose((2, 2), ((1, 1), (1, 1)), output_padding=(1, 1)), (40, 3, 3, 8)),
        (ConvTranspose((2, 2), ((1, 1), (1, 1)), groups=8), (8, 4, 4, 1)),
        (ConvTranspose((3, 1), ((0, 4), (-1, 2)), (2, 3), groups=2), (6, 2, 3, 4)),
        (ConvTranspose((4, 3)), (3, 2, 1, 8)),
        (ConvTranspose((5, 5), ((2, 3), (2, 3)), groups=4), (8, 10, 10, 2)),
        (ConvTranspose((40, 3), ((1, 0), (-2, 1)), (1, 2), output_padding=(2, 0)), (3, 2, 3, 8)),
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_transposed_convolutions_equal_the_reference(op, weights, dtype, rng):
    graph = Graph()
    x = operand(graph, rng, (2, 5, 6, 8), dtype)
    quant = x.quant and Quantization(2 ** rng.uniform(-8, -7, weights[0]), axis=0)
    filters = constant(random_array(rng, Spec(weights, dtype)), quant)
    bias = constant(rng.integers(-99, 99, weights[0]).astype(np.int32 if quant else dtype))
    graph.outputs = [graph.add(op, x, filters, bias, **result_type(rng, dtype, x, filters))]
    check_kernels(graph, resolve_target(), rng, tolerance=1e-4)
