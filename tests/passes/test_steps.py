"""What the passes and views leave for kernels to do."""

import numpy as np
import pytest

from tests.kernels.test_conv import SAME, add_conv
from tests.support import build, check_kernels, new_input, random_array
from zeropoint.compiler import cpu
from zeropoint.compiler.chains import Chain
from zeropoint.ir import Graph, constant
from zeropoint.ops import blocks, movement
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Binary, Cast, Unary
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import Quantization, Spec


def product(graph, rng, x, columns):
    weights = constant(random_array(rng, Spec((x.shape[-1], columns), np.int8)), Quantization(1))
    return graph.add(MatMul(), x, weights, dtype=np.float32)


@pytest.mark.parametrize("columns", [64, 70, 300])
def test_a_scale_that_is_computed_later_still_fuses(columns, target, rng):
    graph = Graph()
    y = product(graph, rng, new_input(graph, (9, 8), np.uint8, Quantization(1)), columns)
    scales = graph.add(Unary("abs"), new_input(graph, (columns,), np.float32))
    graph.outputs = [graph.add(Binary("multiply"), y, scales)]
    steps = check_kernels(graph, target, rng)
    assert [step.nodes[-1] for step in steps] == ["abs", "multiply"]
    assert steps[1].nodes[0] == "conv2d"


@pytest.mark.parametrize("columns", [65, 200])
def test_a_vector_in_the_callers_memory_is_not_overread(columns, target, rng):
    graph = Graph()
    x, offsets = (new_input(graph, shape, np.int32) for shape in ((41, columns), (columns,)))
    graph.outputs = [graph.add(Cast(), graph.add(Binary("add"), x, offsets), dtype=np.uint8)]
    assert len(check_kernels(graph, target, rng)) == 1


def test_another_quantization_of_the_same_codes_is_no_step(target, rng):
    graph = Graph()
    x = new_input(graph, (4, 8), np.uint8)
    for scale in (1, 2):
        labelled = graph.add(Cast(), x, quant=Quantization(scale))
        graph.outputs.append(product(graph, rng, labelled, 5))
    assert [step.nodes[0] for step in check_kernels(graph, target, rng)] == ["conv2d"] * 2


def test_heads_are_merged_by_one_copy(target, rng):
    graph = Graph()
    heads = new_input(graph, (1, 3, 10, 8), np.float32)
    merged = movement.reshape(graph, movement.transpose(graph, heads, (0, 2, 1, 3)), (1, 10, 24))
    graph.outputs = [graph.add(Reduce("max", (0, 1, 2)), merged), merged]
    assert [step.nodes for step in check_kernels(graph, target, rng)] == [("transpose",), ("max",)]


@pytest.mark.parametrize("bands", [2, 5])
@pytest.mark.parametrize("shape", [(1, 3, 60, 101), (2, 3, 26, 64)])
def test_movement_runs_band_by_band_with_its_neighbours(shape, bands, target, rng, monkeypatch):
    def one_chain(links, *_):
        assert all(launch.ordered for link in links for launch in link.launches)
        return [Chain(range(len(links)), bands)]

    graph = Graph()
    x = new_input(graph, shape, np.uint8, Quantization(0.02, 128))
    x = add_conv(graph, rng, movement.transpose(graph, x, (0, 2, 3, 1)), 24, (1, 1), Conv())
    left, right = movement.split(graph, x, [4, 20], 3)
    right = add_conv(graph, rng, right, 20, (3, 3), Conv(padding=SAME, groups=20))
    x = blocks.depth_to_space(graph, movement.concatenate(graph, [left, right], 3), (2, 2))
    x = movement.take_slices(graph, x, [slice(None), slice(3, -1), slice(1, None)])
    graph.outputs = [add_conv(graph, rng, x, 5, (3, 3), Conv(padding=SAME))]
    monkeypatch.setattr(cpu, "find_chains", one_chain)
    steps = check_kernels(graph, target, rng, threads=2)
    assert {"move_strided", "shuffle_channels"} <= {step.kernel for step in steps}


def test_slow_paths_say_so(target):
    def reason(dtype, shape, op, *others):
        graph, quant = Graph(), None if dtype == np.float32 else Quantization(1)
        x = new_input(graph, shape, dtype, quant)
        others = (x if y is None else constant(np.ones(y, dtype), quant) for y in others)
        graph.outputs = [graph.add(op, x, *others)]
        return build(graph, target).steps[-1].reason

    assert "slower" not in reason(np.int8, (4, 4), MatMul(), (4, 4))
    assert "slower: the operands are float32" in reason(np.float32, (4, 4), MatMul(), (4, 4))
    assert "slower: the sums need 64 bits" in reason(np.int16, (4, 4), MatMul(), None)
    sparse = movement.Slice((range(0, 10**6, 100),))
    assert "one element at a time" in reason(np.int8, (10**6,), sparse)


def test_a_large_constant_is_transposed_in_slabs(rng):
    x = constant(random_array(rng, Spec((1030, 1024), np.int8)))
    result = movement.Transpose((1, 0)).reference(x.spec.with_shape((1024, 1030)), x)
    np.testing.assert_array_equal(result, x.values.T)
