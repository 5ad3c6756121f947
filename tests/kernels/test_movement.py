import numpy as np
import pytest

from tests.support import build, check_kernels, new_input, random_quant
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.ir import Graph, constant
from zeropoint.ops import movement
from zeropoint.ops.elementwise import Binary, Unary
from zeropoint.ops.movement import Broadcast, Gather, GatherND
from zeropoint.quant import Quantization

both_modes = pytest.mark.parametrize("specialised", [True, False], ids=["static", "dynamic"])


def source(graph, rng, shape, dtype):
    coded = np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize <= 2
    return new_input(graph, shape, dtype, random_quant(rng, dtype) if coded else None)


def check(target, rng, shape, dtype, make, **options):
    graph = Graph()
    graph.outputs = [make(graph, source(graph, rng, shape, dtype))]
    return check_kernels(graph, target, rng, **options)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2, 3, 9, 11), (0, 2, 3, 1), "uint8"),
        ((2, 9, 11, 3), (0, 3, 1, 2), "int8"),
        ((1, 3, 5, 7), (0, 2, 3, 1), "float32"),
        ((1, 5, 7, 3), (0, 3, 1, 2), "float32"),
        ((2, 19, 67), (0, 2, 1), "uint8"),
        ((2, 67, 19), (0, 2, 1), "uint8"),
        ((12, 130), (1, 0), "int8"),
        ((130, 12), (1, 0), "int8"),
        ((300, 700), (1, 0), "uint8"),
        ((33, 41), (1, 0), "int16"),
        ((17, 23), (1, 0), "float32"),
        ((9, 11), (1, 0), "int64"),
        ((9, 35, 2), (1, 0, 2), "uint8"),
        ((9, 35, 3), (1, 0, 2), "uint8"),
        ((5, 4, 70), (1, 0, 2), "uint8"),
        ((2, 3, 4, 5, 3, 2), (4, 2, 0, 5, 3, 1), "float16"),
    ],
)
def test_transposes(target, rng, shape, axes, dtype):
    check(target, rng, shape, dtype, lambda g, x: movement.transpose(g, x, axes), threads=2)


@pytest.mark.parametrize("dtype", ["bool", "complex64", "float64"])
def test_any_type_moves(target, rng, dtype):
    graph = Graph()
    x = new_input(graph, (5, 18), dtype)
    graph.outputs = [
        movement.pad(graph, movement.transpose(graph, x, (1, 0)), [(1, 0), (0, 2)], value=1),
        graph.add(Gather(1), x, constant([7, 1, 2])),
    ]
    array = rng.integers(0, 2, x.shape).astype(dtype)
    results = [np.empty(y.shape, dtype) for y in graph.outputs]
    build(graph, target).run([array], results)
    np.testing.assert_array_equal(results[0], np.pad(array.T, [(1, 0), (0, 2)], constant_values=1))
    np.testing.assert_array_equal(results[1], array[:, [7, 1, 2]])


@both_modes
@pytest.mark.parametrize(
    "index",
    [
        np.s_[1:, 2:7, 3:],
        np.s_[::-1, :, ::-1],
        np.s_[:, ::2, 1::2],
        np.s_[:, :, 5:6],
        np.s_[:, :, 70:3:-13],
        np.s_[1:2, :, :],
        np.s_[:, 3:3, :],
    ],
    ids=str,
)
def test_slices(target, rng, index, specialised):
    def make(graph, x):
        return movement.take_slices(graph, x, index)

    check(target, rng, (3, 9, 75), "int8", make, specialised=specialised)


@pytest.mark.parametrize(
    ("shape", "grown"), [((), (70,)), ((40, 1), (2, 40, 3)), ((1, 3), (50, 3)), ((3, 1), (3, 99))]
)
def test_broadcasts(target, rng, shape, grown):
    check(target, rng, shape, "uint8", lambda g, x: g.add(Broadcast(grown), x))


@both_modes
@pytest.mark.parametrize(
    ("widths", "axis", "dtype"),
    [
        ((1, 4, 1), 2, "int8"),
        ((24, 0, 24), 2, "uint8"),
        ((58, 58), 2, "uint8"),
        ((1100, 3), 2, "uint8"),
        ((2, 5), 2, "float32"),
        ((2, 1, 4), 1, "int16"),
        ((2, 1), 0, "int8"),
    ],
)
def test_concatenations(target, rng, widths, axis, dtype, specialised):
    graph = Graph()
    shapes = ([width if i == axis else n for i, n in enumerate((3, 7, 5))] for width in widths)
    parts = [source(graph, rng, shape, dtype) for shape in shapes]
    graph.outputs = [movement.concatenate(graph, parts, axis)]
    check_kernels(graph, target, rng, specialised=specialised)


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize(
    "widths",
    [((1, 2), (3, 0), (0, 0)), ((0, 0), (0, 0), (2, 1)), ((9, 0), (1, 13), (1, 1))],
    ids=str,
)
def test_padding(target, rng, mode, widths):
    check(target, rng, (4, 6, 3), "int8", lambda g, x: movement.pad(g, x, widths, mode, 0.25))


def test_padding_takes_each_channels_zero_point(target, rng):
    graph = Graph()
    x = new_input(graph, (4, 3, 5), "int8", Quantization([1, 2, 4], [-7, 0, 9], axis=1))
    graph.outputs = [movement.pad(graph, x, [(1, 1), (0, 0), (2, 0)], value=8)]
    check_kernels(graph, target, rng)


@both_modes
@pytest.mark.parametrize(
    ("op", "shape", "indices", "index_type"),
    [
        (Gather(0), (9, 70), (2, 3), "int32"),
        (Gather(1), (4, 9, 3), (), "int64"),
        (Gather(2), (4, 3, 9), (21,), "int8"),
        (Gather(2, 1), (2, 3, 9, 5), (2, 4), "uint32"),
        (GatherND(), (5, 6, 34), (7, 2), "int32"),
        (GatherND(1), (2, 5, 6), (2, 7, 2), "int64"),
    ],
    ids=str,
)
def test_gathers_stay_inside(target, rng, op, shape, indices, index_type, specialised):
    graph = Graph()
    x = source(graph, rng, shape, "uint8")
    graph.outputs = [graph.add(op, x, new_input(graph, indices, index_type))]
    check_kernels(graph, target, rng, specialised=specialised)
    arrays = [rng.integers(0, 256, shape, "uint8"), rng.integers(-7, 7, indices).astype(index_type)]
    check_kernels(graph, target, rng, arrays=arrays, specialised=specialised)


@pytest.mark.parametrize(("channels", "taken"), [(3, 5), (70, 33), (2000, 1500)])
def test_constant_gathers(target, rng, channels, taken):
    indices = constant(rng.integers(-channels, channels, taken))
    check(target, rng, (23, channels), "int8", lambda g, x: g.add(Gather(1), x, indices))


@pytest.mark.parametrize("channels", [3, 20])
def test_an_image_is_transposed_and_quantized_in_one_step(target, rng, channels):
    def make(graph, x):
        codes = graph.add(Unary("requantize"), x, dtype="uint8", quant=Quantization(0.05, 120))
        return movement.transpose(graph, codes, (0, 2, 3, 1))

    assert len(check(target, rng, (1, channels, 9, 11), "float32", make)) == 1


def test_a_sum_fuses_into_channel_padding(target, rng):
    def make(graph, x):
        padded = movement.pad(graph, x, [(0, 0), (0, 7)])
        return graph.add(Binary("add"), padded, source(graph, rng, padded.shape, "int8"))

    assert len(check(target, rng, (37, 16), "int8", make)) == 1


@pytest.mark.parametrize("channels", [3, 24])
def test_direct_calls_share_code_between_image_sizes(target, rng, channels):
    def kernels(batch, height, width):
        graph = Graph()
        x = source(graph, rng, (batch, height, width, channels), "uint8")
        planes = source(graph, rng, (batch, channels, height, width), "uint8")
        graph.outputs = [
            movement.transpose(graph, x, (0, 3, 1, 2)),
            movement.transpose(graph, planes, (0, 2, 3, 1)),
            movement.concatenate(graph, [x, x], 3),
            movement.pad(graph, x, [(0, 0), (1, 1), (1, 1), (0, 0)]),
            movement.take_slices(graph, x, np.s_[:, 1:, 1:]),
        ]
        return set(compile_for_cpu(graph, target, 1, specialised=False).kernels)

    assert kernels(1, 30, 31) == kernels(5, 224, 100)
