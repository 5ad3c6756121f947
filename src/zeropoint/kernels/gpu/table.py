"""The ordered table of GPU candidates: the first whose predicate holds is selected."""

from typing import Any

from zeropoint.ir import Node, Op
from zeropoint.kernels.candidate import Candidate, candidate
from zeropoint.kernels.site import Site

from . import (
    conv,
    depthwise,
    elementwise,
    matmul,
    movement,
    pool,
    reduce,
    resize,
    softmax,
    transpose,
    wide,
)


@candidate(Op)
def host(site: Site[Op]) -> Node:
    """No GPU kernel takes this node, so the CPU computes it between two copies."""
    return site.node


CANDIDATES: tuple[Candidate[Any], ...] = (
    *depthwise.CANDIDATES,
    *conv.CANDIDATES,
    *wide.CANDIDATES,
    *matmul.CANDIDATES,
    *pool.CANDIDATES,
    *reduce.CANDIDATES,
    *resize.CANDIDATES,
    *softmax.CANDIDATES,
    *elementwise.CANDIDATES,
    *transpose.CANDIDATES,
    *movement.CANDIDATES,
    host,
)
