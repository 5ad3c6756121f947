from itertools import product

import numpy as np
import pytest

from tests.support import check_kernels, new_input, random_array, random_quant
from zeropoint.ir import Graph, Tensor, constant, evaluate
from zeropoint.kernels.filters import choose_dot
from zeropoint.kernels.site import Site
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Binary, Unary
from zeropoint.quant import Quantization, Spec, code_range

SAME = ((1, 1), (1, 1))


def add_conv(graph, rng, x, filters, window, op, *, weights="symmetric", rectified=False, **out):
    """A convolution with random weights, scaled so that its results fill the code range."""
    shape = (filters, *window, x.shape[3] // op.groups)
    scales = 2 ** rng.uniform(-8, -7, filters)
    dtype, quant = {
        "symmetric": (np.int8, Quantization(scales, 0, axis=0)),
        "uint8": (np.uint8, Quantization(scales[0], rng.integers(0, 256))),
        "zero_points": (np.int8, Quantization(scales, rng.integers(-128, 128, filters), axis=0)),
        "int16": (np.int16, Quantization(scales / 256, 0, axis=0)),
    }[weights]
    w = constant(random_array(rng, Spec(shape, dtype)), quant)
    bias = constant(rng.integers(-20_000, 20_000, filters, np.int32))
    if not out:
        lowest, highest = code_range(x.dtype)
        zero_point = lowest if rectified else rng.integers(lowest // 2, highest // 2)
        out = {"quant": Quantization(x.spec.scale * np.prod(shape[1:]) ** 0.5, zero_point)}
    return graph.add(op, x, w, bias, **out)


def conv_graph(rng, shape, filters, window, op, dtype=np.uint8, inner=False, **options):
    """With `inner`, the convolution reads a tensor in the arena instead of the caller's array."""
    graph = Graph()
    x = new_input(graph, shape, dtype, random_quant(rng, dtype))
    if inner:
        x = graph.add(Unary("requantize"), x, quant=random_quant(rng, dtype, x.spec.scale * 1.01))
    graph.outputs = [add_conv(graph, rng, x, filters, window, op, **options)]
    return graph


GENERAL = [
    ((1, 7, 9, 16), 96, (1, 1), Conv()),
    ((1, 8, 8, 8), 8, (1, 1), Conv()),
    ((2, 5, 7, 67), 33, (1, 1), Conv()),
    ((1, 30, 31, 144), 24, (1, 1), Conv()),
    ((1, 1, 1, 130), 1001, (1, 1), Conv()),
    ((1, 7, 7, 320), 200, (1, 1), Conv()),
    ((1, 9, 9, 5), 17, (1, 1), Conv((2, 2))),
    ((1, 4, 4, 5), 3, (1, 1), Conv(padding=SAME)),
    ((1, 32, 32, 3), 16, (3, 3), Conv((2, 2), ((0, 1), (0, 1)))),
    ((2, 45, 41, 3), 32, (7, 7), Conv((2, 2), ((3, 3), (3, 3)))),
    ((1, 14, 14, 40), 48, (3, 3), Conv(padding=SAME)),
    ((1, 49, 10, 1), 64, (10, 4), Conv((2, 2), ((4, 5), (1, 1)))),
    ((1, 11, 12, 6), 5, (3, 2), Conv((3, 2), ((4, 0), (5, 7)), (2, 3))),
    ((2, 6, 7, 12), 18, (3, 3), Conv(padding=SAME, groups=3)),
    ((1, 5, 5, 8), 140, (1, 1), Conv(groups=2)),
    ((1, 5, 6, 4), 8, (2, 3), Conv(groups=4)),
]
DEPTHWISE = [
    ((1, 7, 7, 128), (3, 3), (1, 1), SAME, (1, 1)),
    ((2, 9, 20, 32), (3, 3), (1, 1), SAME, (1, 1)),
    ((1, 12, 13, 144), (3, 3), (1, 1), SAME, (1, 1)),
    ((1, 9, 37, 16), (3, 3), (1, 1), SAME, (1, 1)),
    ((2, 7, 50, 8), (3, 3), (1, 1), ((2, 2), (3, 1)), (1, 2)),
    ((1, 6, 41, 4), (3, 5), (1, 1), ((0, 0), (0, 0)), (1, 1)),
    ((1, 10, 35, 3), (3, 3), (1, 1), SAME, (1, 1)),
    ((1, 13, 22, 8), (3, 3), (2, 2), ((0, 1), (0, 1)), (1, 1)),
    ((1, 12, 13, 24), (3, 3), (2, 2), SAME, (1, 1)),
    ((1, 9, 9, 96), (3, 3), (2, 2), SAME, (1, 1)),
    ((1, 8, 9, 72), (5, 5), (1, 1), ((2, 2), (2, 2)), (1, 1)),
    ((1, 11, 9, 65), (5, 5), (2, 2), ((1, 2), (2, 2)), (1, 1)),
    ((2, 11, 11, 64), (3, 3), (1, 1), ((2, 2), (2, 2)), (2, 2)),
    ((1, 9, 14, 17), (2, 4), (3, 1), ((3, 0), (7, 5)), (2, 3)),
    ((1, 1, 1, 33), (1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1)),
]


def variant(rng):
    """Types and placement vary from case to case, rather than multiply the cases."""
    return {
        "dtype": rng.choice(["int8", "uint8"]),
        "weights": rng.choice(["symmetric", "symmetric", "uint8", "zero_points"]),
        "rectified": rng.random() < 0.5,
        "inner": rng.random() < 0.6,
    }


@pytest.mark.parametrize("case", GENERAL, ids=str)
def test_convolution(target, rng, case):
    for specialised in (True, False):
        graph = conv_graph(rng, *case, **variant(rng))
        check_kernels(graph, target, rng, threads=3, specialised=specialised)


@pytest.mark.parametrize("case", DEPTHWISE, ids=str)
def test_depthwise(target, rng, case):
    shape, window, *attributes = case
    op = Conv(*attributes, groups=shape[3])
    graph = conv_graph(rng, shape, shape[3], window, op, **variant(rng))
    specialised = rng.random() < 0.7
    check_kernels(graph, target, rng, kernel="depthwise_dot", threads=3, specialised=specialised)


def test_weights_beyond_the_cache_meet_a_batch_in_parts(target, rng):
    graph = conv_graph(rng, (3, 2, 2, 256), 400, (3, 3), Conv(padding=SAME), weights="uint8")
    check_kernels(graph, target, rng, threads=2)


@pytest.mark.parametrize("zero_point", [0, 128, 7])
@pytest.mark.parametrize(
    "case",
    [
        ((2, 7, 7, 20), 32, (3, 3), Conv(padding=SAME)),
        ((1, 6, 14, 16), 24, (5, 3), Conv((2, 2), ((7, 6), (1, 1)))),
        ((2, 21, 50, 3), 16, (3, 3), Conv((2, 2), ((1, 1), (0, 1)), (2, 1))),
    ],
    ids=["skipped rows", "windows of nothing but padding", "stacked rows"],
)
def test_padding_stands_for_real_zero(target, rng, case, zero_point):
    graph = Graph()
    x = new_input(graph, case[0], np.uint8, Quantization(0.1, zero_point))
    graph.outputs = [add_conv(graph, rng, x, *case[1:])]
    check_kernels(graph, target, rng, threads=2)


@pytest.mark.parametrize("groups", [1, 10])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("int16", {}),
        ("uint16", {"weights": "uint8"}),
        ("int16", {"weights": "int16"}),
        ("int8", {"weights": "zero_points", "dtype": np.int32}),
        ("uint8", {"dtype": np.float32}),
    ],
    ids=str,
)
def test_wide_types(target, rng, groups, dtype, options):
    graph = Graph()
    x = new_input(graph, (1, 5, 6, 10), dtype, random_quant(rng, dtype))
    op = Conv(padding=SAME, groups=groups)
    graph.outputs = [add_conv(graph, rng, x, 10, (3, 3), op, **options)]
    check_kernels(graph, target, rng)


@pytest.mark.parametrize("groups", [1, 12])
def test_float32(target, rng, groups):
    graph = Graph()
    x = new_input(graph, (1, 9, 8, 12), np.float32)
    w, bias = (constant(random_array(rng, Spec(s, "f"))) for s in ((12, 3, 3, 12 // groups), (12,)))
    graph.outputs = [graph.add(Conv((2, 1), SAME, groups=groups), x, w, bias)]
    check_kernels(graph, target, rng, tolerance=1e-3)


@pytest.mark.parametrize("zero_point", [0, 9])
@pytest.mark.parametrize(
    ("bias", "scale"),
    [
        (2**31 - 1, 1e-8),
        (2**31 - 9, 5e-8),
        (2**34 + 77, 1e-8),
        (-(2**31), 1e-8),
        (2**24, 1e-5),
        (2**40, 1e-10),
        (0, 1e30),
        (2**23, 1e-3),
    ],
)
def test_extreme_biases_and_scales(target, rng, zero_point, bias, scale):
    graph = Graph()
    x = new_input(graph, (1, 4, 8, 64), np.uint8, Quantization(1, 3))
    w = constant(random_array(rng, Spec((2, 1, 1, 64), "int8")), Quantization([scale, 1e-3], 0, 0))
    biases = constant(np.array([bias, 5], np.int64))
    graph.outputs = [graph.add(Conv(), x, w, biases, quant=Quantization(1, zero_point))]
    check_kernels(graph, target, rng)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_at_the_end_of_int32_rounds_once_and_keeps_byte_products(target, rng, sign):
    """Sums cross the end of int32, and a step between two codes, in ones."""
    graph = Graph()
    x = new_input(graph, (1, 16, 16, 1), np.uint8, Quantization(1))
    scale = np.nextafter(np.float32(100.5 / 2**31), np.float32(1))
    w = constant(np.full((64, 1, 1, 1), sign, np.int8), Quantization(scale))
    bias = constant(sign * (2**31 - 1 - 7 * np.arange(64, dtype=np.int64)))
    graph.outputs = [graph.add(Conv(), x, w, bias, quant=Quantization(1, 128))]
    arrays = [np.arange(256, dtype=np.uint8).reshape(x.shape)]
    assert np.ptp(evaluate(graph, arrays)[0]) == 1
    assert choose_dot(Site(graph.nodes[0], target, True)) == target.dot
    check_kernels(graph, target, rng, arrays=arrays)


def test_extreme_codes_do_not_saturate_on_the_way(target, rng):
    for code, weight in product((-128, 127), repeat=2):
        graph = Graph()
        x = new_input(graph, (1, 3, 3, 64), np.int8, Quantization(1))
        w = constant(np.full((1, 3, 3, 64), weight, np.int8), Quantization(1))
        graph.outputs = [graph.add(Conv(), x, w, dtype=np.int32)]
        arrays = [np.full(x.shape, code, np.int8)]
        assert evaluate(graph, arrays)[0].item() == 576 * code * weight
        check_kernels(graph, target, rng, arrays=arrays)


@pytest.mark.parametrize("channels", [16, 24, 80])
def test_a_residual_block_fuses(target, rng, channels):
    graph = Graph()
    x = new_input(graph, (1, 10, 12, channels), np.int8, random_quant(rng, np.int8))
    y = add_conv(graph, rng, x, 3 * channels, (1, 1), Conv())
    y = graph.add(Unary("clip", (0.0, 6.0)), y)
    y = add_conv(graph, rng, y, 3 * channels, (3, 3), Conv(padding=SAME, groups=3 * channels))
    y = graph.add(Unary("hard_swish"), y)
    y = add_conv(graph, rng, y, channels, (1, 1), Conv())
    graph.outputs = [graph.add(Binary("add"), y, x)]
    steps = check_kernels(graph, target, rng, threads=2)
    assert [step.nodes[0] for step in steps][-3:] == ["conv2d"] * 3
    assert "add" in steps[-1].nodes


def test_the_reference_follows_the_definition(rng):
    op = Conv((2, 1), ((1, 2), (0, 1)), (1, 2), groups=2)
    graph = conv_graph(rng, (2, 5, 6, 4), 6, (3, 2), op, np.int8, weights="zero_points")
    (node,) = graph.nodes
    x, w, bias = node.inputs
    codes = random_array(rng, x.spec)
    padded = np.pad(Tensor(x.spec, data=codes).real(), ((0, 0), *op.padding, (0, 0)))
    real = np.zeros(node.output.shape)
    for n, i, j, f in np.ndindex(real.shape):
        window = padded[n, 2 * i : 2 * i + 3, j : j + 3 : 2, f // 3 * 2 : f // 3 * 2 + 2]
        real[n, i, j, f] = (window * w.real()[f]).sum()
    real += bias.values * np.float64(w.spec.scale) * x.spec.scale
    exact = np.clip(real / node.output.spec.scale + node.output.spec.zero_point, -128, 127)
    assert np.abs(evaluate(graph, [codes])[0] - exact).max() <= 0.51
