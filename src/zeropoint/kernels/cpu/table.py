"""The ordered table of CPU candidates: the first whose predicate holds is selected."""

from zeropoint.kernels.candidate import Candidate

from . import (
    conv,
    detection,
    elementwise,
    exact,
    matmul,
    movement,
    pool,
    ranking,
    reduce,
    resize,
    softmax,
)
from .launch import Launch

CANDIDATES: tuple[Candidate[Launch], ...] = (
    *exact.CANDIDATES,
    *conv.CANDIDATES,
    *matmul.CANDIDATES,
    *pool.CANDIDATES,
    *reduce.CANDIDATES,
    *resize.CANDIDATES,
    *softmax.CANDIDATES,
    *elementwise.CANDIDATES,
    *movement.CANDIDATES,
    *detection.CANDIDATES,
    *ranking.CANDIDATES,
)
