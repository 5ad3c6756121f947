"""Random graphs of movement and its neighbours give the same bytes before and after the passes."""

import math

import numpy as np
import pytest

from tests.support import check_kernels, new_input, random_array, random_quant
from zeropoint.ir import Graph, constant, evaluate
from zeropoint.ops import movement
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Binary, Unary
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.softmax import Softmax
from zeropoint.passes.pipeline import optimise
from zeropoint.quant import Quantization, Spec


def reshape(graph, x, rng):
    shape, size = [], x.spec.size
    for _ in range(rng.integers(0, 4)):
        shape.append(int(rng.choice([n for n in range(1, 13) if size % n == 0])))
        size //= shape[-1]
    return movement.reshape(graph, x, rng.permutation([*shape, size]))


def transpose(graph, x, rng):
    return movement.transpose(graph, x, rng.permutation(len(x.shape)))


def some_axis(x, rng):
    return int(rng.choice([len(x.shape) - 1, rng.integers(len(x.shape))]))


def take_slice(graph, x, rng):
    axis = some_axis(x, rng)
    start, step = rng.integers(x.shape[axis]), rng.choice([1, 1, 2, -1])
    return movement.take_slices(graph, x, [*[slice(None)] * axis, slice(start, None, step)])


def gather(graph, x, rng):
    axis = some_axis(x, rng)
    indices = rng.integers(-x.shape[axis], x.shape[axis], rng.integers(1, 7))
    return graph.add(movement.Gather(axis), x, constant(indices))


def pad(graph, x, rng):
    widths = np.zeros((len(x.shape), 2), int)
    widths[some_axis(x, rng)] = rng.integers(0, 3, 2)
    return movement.pad(graph, x, widths, rng.choice(["constant", "constant", "reflect", "edge"]))


def broadcast(graph, x, rng):
    return graph.add(movement.Broadcast(tuple(max(size, 2) for size in x.shape)), x)


def partner(graph, x, rng, axis=None):
    """An earlier tensor of the same shape, but for `axis`."""

    def key(tensor):
        return [size if i != axis else None for i, size in enumerate(tensor.shape)]

    tensors = [t for t in (*graph.inputs, *(n.output for n in graph.nodes)) if key(t) == key(x)]
    return tensors[rng.integers(len(tensors))]


def concatenate(graph, x, rng):
    axis = some_axis(x, rng)
    return movement.concatenate(graph, [x, partner(graph, x, rng, axis)], axis)


def add(graph, x, rng):
    return graph.add(Binary("add"), x, partner(graph, x, rng))


def scale(graph, x, rng):
    shape = [size if rng.random() < 0.5 else 1 for size in x.shape[rng.integers(len(x.shape)) :]]
    factors = random_array(rng, Spec(shape, "int8"))
    return graph.add(Binary("multiply"), x, constant(factors, Quantization(1 / 100)))


def activate(graph, x, rng):
    return graph.add(Unary("leaky_relu", (0.5,)), x)


def convolve(graph, x, rng):
    if len(x.shape) != 4 or x.shape[3] > 64:
        return x
    window = rng.choice([1, 1, 3])
    spec = Spec((rng.integers(1, 9), window, window, x.shape[3]), "int8")
    scales = rng.uniform(0.002, 0.01, spec.shape[0])
    weights = constant(random_array(rng, spec), Quantization(scales, rng.integers(-2, 3), axis=0))
    bias = constant(rng.integers(-999, 999, spec.shape[0], "int32"))
    return graph.add(Conv(padding=((int(window) // 2,) * 2,) * 2), x, weights, bias)


def reduce(graph, x, rng):
    axes = tuple(map(int, rng.permutation(len(x.shape))[: rng.integers(1, 3)]))
    keepdims = len(axes) == len(x.shape) or bool(rng.integers(2))
    return graph.add(Reduce(rng.choice(["mean", "max", "prod"]), axes, keepdims), x)


def softmax(graph, x, rng):
    return graph.add(Softmax(some_axis(x, rng), log=True), x)


MOVES = [reshape, transpose, transpose, take_slice, gather, pad, broadcast, concatenate]
NEIGHBOURS = [add, scale, activate, convolve, convolve, reduce, softmax]


def random_graph(rng, steps):
    graph = Graph()
    shape = rng.choice([1, 2, 3, 4, 6, 20], 4)
    tensors = [new_input(graph, shape, "int8", random_quant(rng, "int8"))]
    for _ in range(rng.integers(2, 12)):
        x = tensors[-1 if rng.random() < 0.8 else rng.integers(len(tensors))]
        if math.prod(x.shape) < 20_000:
            tensors.append(steps[rng.integers(len(steps))](graph, x, rng))
    graph.outputs = [tensors[-1], tensors[rng.integers(len(tensors))]][: rng.integers(1, 3)]
    return graph


@pytest.mark.parametrize("preferred", [None, np.dtype("uint8")], ids=str)
def test_passes_keep_every_byte(rng, preferred):
    for _ in range(400):
        graph = random_graph(rng, MOVES + NEIGHBOURS)
        arrays = [random_array(rng, graph.inputs[0].spec)]
        optimised = optimise(graph, preferred, specialised=True)
        for result, wanted in zip(
            evaluate(optimised, arrays), evaluate(graph, arrays), strict=True
        ):
            np.testing.assert_array_equal(result, wanted, f"{graph}\n\n{optimised}", strict=True)


@pytest.mark.parametrize("specialised", [True, False], ids=["static", "dynamic"])
def test_kernels_and_views_keep_every_byte(target, rng, specialised):
    for _ in range(20):
        graph = random_graph(rng, [*MOVES, activate])
        check_kernels(graph, target, rng, specialised=specialised, threads=2)
