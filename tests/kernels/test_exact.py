"""The kernel side of the bit-exact modes, at the ends of what their shortcuts allow."""

import numpy as np
import pytest

from tests.support import check_kernels, new_input
from zeropoint.ir import Graph, constant
from zeropoint.loaders.tflite.exact.pairs import multipliers
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import every_code
from zeropoint.ops.exact import FixedPoint
from zeropoint.ops.ranking import TopK
from zeropoint.quant import Quantization


@pytest.mark.parametrize("zero_point", [-128, 5])
@pytest.mark.parametrize(
    ("rule", "exponents", "bias"),
    [
        ("double", (-8, 3), 40),
        ("double", (-30, -20), 2**29 - 2**15),
        ("double", (-33, -22), 2**31 - 2**15),
        ("float64", (-8, 3), 40),
        ("short", (-8, 3), 40),
    ],
)
def test_a_rule_on_ties_and_on_large_sums(rule, exponents, bias, zero_point, target, rng):
    graph, filters = Graph(), 48
    x = new_input(graph, (1, 16, 16, 1), np.int8, Quantization(1))
    scales = rng.choice([1, 1.5, 1.25, 1.2345], filters) * 2.0 ** rng.integers(*exponents, filters)
    weights = constant(np.ones((filters, 1, 1, 1), np.int8), Quantization(scales, 0, 0))
    biases = constant(rng.integers(-bias, bias, filters, np.int32))
    graph.outputs = [
        graph.add(Conv(rule=rule), x, weights, biases, quant=Quantization(1, zero_point))
    ]
    check_kernels(graph, target, rng, arrays=[every_code(x.dtype).reshape(x.shape)])


@pytest.mark.parametrize("formula", ["add", "subtract"])
def test_sums_of_every_pair_of_bytes(formula, target, rng):
    codes = every_code(np.dtype(np.int8))
    for scales in ([1, 1, 2], *rng.uniform(0.5, 2, (5, 3)).astype(np.float32).tolist()):
        graph, common = Graph(), 2 * max(scales[:2])
        *quants, quant = (Quantization(scale, rng.integers(-128, 128)) for scale in scales)
        a, b = (new_input(graph, (256 * 256,), np.int8, q) for q in quants)
        reals = scales[0] / common, scales[1] / common, common / (2**20 * scales[2])
        op = FixedPoint(formula, (20, *multipliers(*reals)))
        graph.outputs = [graph.add(op, a, b, quant=quant)]
        check_kernels(graph, target, rng, arrays=[codes.repeat(256), np.tile(codes, 256)])


@pytest.mark.parametrize("length", [1, 7, 65, 1000])
def test_top_k_with_ties_infinities_and_nan(length, target, rng):
    graph = Graph()
    x = new_input(graph, (3, length), np.float32)
    graph.outputs = [graph.add(TopK(length), x, dtype=np.int32)]
    values = np.float32([-np.inf, -2.5, -0.0, 0.0, 1e-40, 3, np.inf, np.nan])
    check_kernels(graph, target, rng, arrays=[rng.choice(values, x.shape)])
