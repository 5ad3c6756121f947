"""Reductions over any axes, and softmax along one."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.api.direct import operator
from zeropoint.api.tracing import Encoding, Operand
from zeropoint.errors import InvalidTypeError
from zeropoint.ops.elementwise import is_integer
from zeropoint.ops.portable import NUMPY
from zeropoint.ops.reduce import Kind, Reduce
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import DType, Quantization

from . import ranges
from .arguments import check_operand, flag, integer, integers, real

Axes = int | tuple[int, ...] | list[int] | None


class Reduction(Protocol):
    def __call__(
        self,
        x: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        quant: Quantization | None = None,
        dtype: DTypeLike | None = None,
        out: Operand = None,
    ) -> Operand: ...


def _index_encoding(quant: Any, dtype: Any) -> Encoding:
    element = ranges.as_dtype(np.int64 if dtype is None else dtype)
    if quant is not None or element not in (np.int32, np.int64):
        raise InvalidTypeError(f"indices are int64 or int32, got quant={quant}, dtype={element}")
    return Encoding(element)


def _reduction(kind: Kind, doc: str) -> Reduction:
    def function(
        x: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        quant: Quantization | None = None,
        dtype: DTypeLike | None = None,
        out: Operand = None,
    ) -> Operand:
        check_operand("x", x, "int32", "int64", *["complex64"] * (kind == "sum"))
        axes = tuple(range(x.ndim)) if axis is None else integers("axis", axis)
        op = Reduce(kind, axes, flag("keepdims", keepdims))
        op.infer(x.spec)
        if kind in ("argmin", "argmax"):
            return x.then(op, to=_index_encoding(quant, dtype))
        default = ranges.kept(x) if kind in ("mean", "min", "max") else None
        plain = ("int32", "int64") if is_integer(x.spec) else ()
        to = ranges.per_tensor(ranges.encoding(x, quant, dtype, default, plain))
        if x.dtype.kind == "c" and to.dtype != x.dtype:
            raise InvalidTypeError(f"dtype={to.dtype} cannot hold a sum of {x.dtype}")
        return x.then(op, to=to)

    function.__name__ = function.__qualname__ = kind
    function.__doc__ = doc
    return operator("x")(function)


sum = _reduction("sum", "The exact sum, rounded once. A quantized result needs `quant`.")
mean = _reduction("mean", "The mean, rounded once over all the axes.")
prod = _reduction("prod", "The product of the real values. A quantized result needs `quant`.")
sum_squares = _reduction("sum_squares", "The sum of squares. A quantized result needs `quant`.")
min = _reduction("min", "The smallest value.")
max = _reduction("max", "The largest value.")
argmin = _reduction("argmin", "The index of the first minimum, as a plain int64 array.")
argmax = _reduction("argmax", "The index of the first maximum, as a plain int64 array.")


@operator("x")
def softmax(
    x: Operand,
    axis: int = -1,
    beta: float = 1.0,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """exp(beta · x) over its sum along the axis."""
    check_operand("x", x)
    op = Softmax(integer("axis", axis), real("beta", beta))
    return x.then(op, to=ranges.per_tensor(ranges.encoding(x, quant, dtype, ranges.unit)))


@operator("x")
def log_softmax(
    x: Operand,
    axis: int = -1,
    beta: float = 1.0,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """The logarithm of `softmax`."""
    check_operand("x", x)
    op = Softmax(integer("axis", axis), real("beta", beta), log=True)
    op.infer(x.spec)

    def tightest(element: DType) -> Quantization:
        # The worst case is the lowest code among highest ones.
        span = math.fabs(op.beta) * np.ptp(ranges.limits(x))
        others = np.float64(x.shape[axis] - 1)
        with np.errstate(all="ignore"):
            lowest = -span - NUMPY.log(others + NUMPY.exp(-span)) if others > 0 else 0
        return ranges.fit(lowest, 0, element)

    default = None if x.quant is None else tightest
    return x.then(op, to=ranges.per_tensor(ranges.encoding(x, quant, dtype, default)))
