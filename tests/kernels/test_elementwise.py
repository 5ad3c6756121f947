import numpy as np
import pytest

from tests.support import check_kernels, new_input, random_quant
from zeropoint.ir import Graph
from zeropoint.ops.elementwise import Binary, Unary


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("function", ["add", "subtract", "multiply"])
def test_binary_fuses_with_a_table(target, rng, dtype, function):
    for size in (1, 63, 65, 100_001):
        graph = Graph()
        a, b = (new_input(graph, (size,), dtype, random_quant(rng, dtype)) for _ in range(2))
        y = graph.add(Binary(function), a, b, quant=random_quant(rng, dtype, 0.2))
        graph.outputs = [graph.add(Unary("hard_swish"), y, quant=random_quant(rng, dtype, 0.2))]
        (step,) = check_kernels(graph, target, rng, threads=2)
        assert step.nodes == (function, "lookup")
