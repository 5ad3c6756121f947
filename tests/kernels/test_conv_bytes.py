"""Byte products that pass through 16 bits stay exact, whatever the weights and activations."""

import numpy as np
import pytest

from tests.support import check_kernels, new_input, random_array
from zeropoint.ir import Graph, constant
from zeropoint.kernels.cpu.conv.bins import CAPACITY, deal, fit
from zeropoint.kernels.cpu.conv.byte_pairs import ByteEngine
from zeropoint.ops.conv import Conv
from zeropoint.quant import Quantization, Spec
from zeropoint.target import host_targets

SAME = ((1, 1), (1, 1))
#: Height and width, channels, filters, the window's side, and the operator.
LAYERS = [
    ((7, 7), 96, 40, 1, Conv()),
    ((6, 5), 21, 67, 1, Conv()),
    ((1, 1), 200, 33, 1, Conv()),
    ((8, 8), 8, 4, 1, Conv()),
    ((9, 7), 11, 24, 3, Conv((2, 1), SAME)),
    ((5, 6), 36, 32, 3, Conv(padding=SAME, dilation=(1, 2), groups=2)),
]


@pytest.fixture
def avx2():
    return host_targets().get("avx2") or pytest.skip("needs AVX2")


def trained(rng, shape, deviation):
    return np.clip(rng.standard_normal(shape) * deviation, -128, 127).astype(np.int8)


def layer(size, channels, weights, op, zero_point=0):
    """With int32 results, so that no error is rounded away."""
    graph = Graph()
    x = new_input(graph, (1, *size, channels), np.uint8, Quantization(1, 7))
    w = constant(weights, Quantization(1, zero_point))
    graph.outputs = [graph.add(op, x, w, dtype=np.int32)]
    return graph


@pytest.mark.parametrize("deviation", [15, 45])
def test_trained_weights_take_bytes(avx2, rng, deviation):
    size, channels, filters, side, op = LAYERS[0]
    weights = trained(rng, (filters, side, side, channels), deviation)
    check_kernels(layer(size, channels, weights, op), avx2, rng, kernel="conv_bytes")


def test_large_weights_take_words(avx2, rng):
    weights = rng.choice(np.array([100, 127], np.int8), (32, 1, 1, 64))
    (step,) = check_kernels(layer((6, 6), 64, weights, Conv()), avx2, rng)
    assert step.kernel == "conv_dot"


@pytest.mark.parametrize("unroll", [1, 2])
@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_wrong_forecast_only_costs_time(avx2, rng, monkeypatch, case, unroll):
    """Extra steps take whatever does not fit, even of weights that exceed a byte once centred."""
    forecast = property(lambda engine: 0.1 if engine.unroll == unroll else 1000)
    monkeypatch.setattr(ByteEngine, "_step_cycles", forecast)
    size, channels, filters, side, op = case
    shape = filters, side, side, channels // op.groups
    for zero_point in (0, 120, 255):
        graph = layer(size, channels, random_array(rng, Spec(shape, np.uint8)), op, zero_point)
        arrays = [rng.choice(np.array([0, 255, 255, 255], np.uint8), graph.inputs[0].shape)]
        check_kernels(graph, avx2, rng, arrays=arrays, kernel="conv_bytes", threads=2)


@pytest.mark.parametrize("places", [(0, 1, 4, 5), (0, 2), (13, 15)], ids=str)
def test_lowest_weights_meet_lowest_activations(target, rng, places):
    """NEON adds the products that lie two apart, and twice −128 · −128 would overflow."""
    weights = np.full((8, 1, 1, 16), -127, np.int8)
    weights[..., places] = -128
    graph = layer((3, 3), 16, weights, Conv())
    check_kernels(graph, target, rng, arrays=[np.zeros(graph.inputs[0].shape, np.uint8)])


@pytest.mark.parametrize(("size", "deviation"), [(2, 45), (4, 28)])
def test_dealing_makes_trained_weights_fit(rng, size, deviation):
    weights = trained(rng, (16, 4, 1000), deviation).astype(np.int16)
    dealt = weights.copy()
    order = deal(dealt, size)
    np.testing.assert_array_equal(np.take_along_axis(weights, order[:, None], 0), dealt)
    before, after = ((fit(w, size) != w).any((0, 1)).mean() for w in (weights, dealt))
    assert after < 0.02 < 0.25 < before


@pytest.mark.parametrize("size", [2, 4])
def test_what_fits_stays_within_16_bits(rng, size):
    placed = fit(rng.integers(-255, 256, (16, 3, 500), np.int16), size)
    np.testing.assert_array_equal(placed.astype(np.int8), placed)
    for sign in (1, -1):
        assert (
            255 * (sign * placed).clip(0).reshape(-1, size, 3, 500).sum(1).max() == 255 * CAPACITY
        )
    assert 255 * CAPACITY < 2**15
