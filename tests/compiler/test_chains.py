import numpy as np
import pytest

from tests.kernels.test_conv import SAME, add_conv
from tests.support import check_kernels, new_input, random_quant
from zeropoint.compiler import cpu
from zeropoint.compiler.chains import Chain
from zeropoint.ir import Graph
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Binary
from zeropoint.target import resolve_target


def bottleneck(rng, shape, dilation=1):
    """A strided convolution, then a residual block whose depthwise layer is wide."""
    graph = Graph()
    x = new_input(graph, shape, np.uint8, random_quant(rng, np.uint8))
    x = add_conv(graph, rng, x, 12, (3, 3), Conv((2, 2), ((0, 1), (1, 1))))
    y = add_conv(graph, rng, x, 72, (1, 1), Conv(), rectified=True)
    padding = ((dilation, dilation),) * 2
    y = add_conv(graph, rng, y, 72, (3, 3), Conv((1, 1), padding, (dilation,) * 2, groups=72))
    y = add_conv(graph, rng, y, 12, (1, 1), Conv(), weights="uint8")
    y = graph.add(Binary("add"), y, x)
    graph.outputs = [add_conv(graph, rng, y, 12, (3, 3), Conv((2, 2), SAME, groups=12))]
    return graph


@pytest.mark.parametrize("bands", [2, 3, 7])
@pytest.mark.parametrize(("shape", "dilation"), [((1, 58, 21, 3), 1), ((3, 27, 13, 3), 2)])
def test_any_cut_gives_the_same_bytes(target, rng, monkeypatch, shape, dilation, bands):
    def one_chain(links, *_):
        first = max((i + 1 for i, s in enumerate(links) if not s.launches[0].ordered), default=0)
        assert len(links) - first >= 4
        return [
            *(Chain(range(i, i + 1), 0) for i in range(first)),
            Chain(range(first, len(links)), bands),
        ]

    monkeypatch.setattr(cpu, "find_chains", one_chain)
    check_kernels(bottleneck(rng, shape, dilation), target, rng, threads=bands % 3 + 1)


def test_a_large_batch_needs_no_more_memory_than_a_small_one(rng):
    def memory(batch):
        program = cpu.compile_for_cpu(bottleneck(rng, (batch, 200, 200, 3)), resolve_target(), 1)
        return program.arena_bytes + program.scratch_bytes

    assert memory(64) < 2 * memory(2)


def test_threads_meet_less_often_than_once_a_step(rng):
    program = cpu.compile_for_cpu(bottleneck(rng, (1, 200, 200, 3)), resolve_target(), 2)
    assert program.threads == 2
    assert len(program.phases) < len(program.steps)
