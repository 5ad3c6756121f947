"""Operators of both file formats that need no node of their own, as graph builders."""

import math

import numpy as np

from zeropoint.ir import Graph, Tensor, constant

from .elementwise import Binary, Unary
from .movement import pad, reshape
from .pool import Pool
from .window import Pair


def cumulative_sum(graph: Graph, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Each round adds the sums so far from twice as far away."""

    def shifted(x: Tensor, distance: int) -> Tensor:
        widths = (-distance, distance) if reverse else (distance, -distance)
        return pad(graph, x, (widths if i == axis else (0, 0) for i in range(len(x.shape))))

    if exclusive and x.spec.size:
        x = shifted(x, 1)
    for power in range(max(x.shape[axis] - 1, 0).bit_length()):
        x = graph.add(Binary("add"), x, shifted(x, 1 << power))
    return x


def local_response(
    graph: Graph, x: Tensor, axis: int, reach: Pair, alpha: float, beta: float, bias: float
) -> Tensor:
    """x / (bias + alpha · Σ x²)^beta, over the neighbours within `reach` before and after."""
    size = x.shape[axis]
    before, after = (min(side, size) for side in reach)
    window, padding = (1, before + 1 + after), ((0, 0), (before, after))
    pool = Pool("avg", count_include_pad=True, window=window, stride=(1, 1), padding=padding)
    lines = math.prod(x.shape[:axis]), 1, size, math.prod(x.shape[axis + 1 :])
    squares = reshape(graph, graph.add(Unary("square"), x), lines)
    mean = reshape(graph, graph.add(pool, squares), x.shape)
    energy = graph.add(Unary("linear", (alpha * window[1], bias)), mean)
    factor = graph.add(Binary("power"), energy, constant(np.float32(-beta)))
    return graph.add(Binary("multiply"), x, factor)
