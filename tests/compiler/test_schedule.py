import numpy as np
import pytest

from tests.support import new_input
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.ir import Graph
from zeropoint.ops.elementwise import Unary
from zeropoint.quant import Quantization


@pytest.mark.parametrize(
    ("size", "allowed", "used"),
    [(200_000, 16, 1), (2_000_000, 2, 2), (30_000_000, 2, 2), (30_000_000, 16, 16)],
)
def test_threads_follow_the_size_even_of_a_step_as_cheap_as_a_copy(target, size, allowed, used):
    graph = Graph()
    x = new_input(graph, (size,), np.int8, Quantization(0.1))
    graph.outputs = [graph.add(Unary("clip", (0.0, 6.0)), x)]
    assert compile_for_cpu(graph, target, allowed).threads == used
