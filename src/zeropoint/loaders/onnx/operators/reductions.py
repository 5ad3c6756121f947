"""Reductions and softmax."""

import math
from collections.abc import Callable

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, distinct_axes, from_front, refuse
from zeropoint.loaders.onnx.lowering import Codes, Ints, lowers
from zeropoint.ops.movement import Broadcast, reshape
from zeropoint.ops.reduce import Kind, Reduce
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import code_range

#: Reduces its input by one of the graph's kinds, over the node's axes.
Reducer = Callable[[Kind, Tensor], Tensor]


def check_not_double(x: Tensor) -> None:
    if x.dtype == np.float64:
        refuse("float64 is not supported here")


def _reduce(graph: Builder, kind: Kind, x: Tensor, axes: Ints) -> Tensor:
    """The result keeps its axes."""
    op = Reduce(kind, axes, keepdims=True)
    if kind == "mean" and x.dtype.kind != "f":
        # ONNX truncates the mean of integers.
        sums = graph.add(Reduce("sum", axes, keepdims=True), x, dtype=np.int64)
        return graph.cast(graph.binary("divide", sums, op.count(x.spec)), x.dtype)
    if kind in ("min", "max") and op.count(x.spec) == 0:
        ends = {"f": (-np.inf, np.inf), "b": (False, True)}.get(x.dtype.kind) or code_range(x.dtype)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return graph.add(Broadcast(shape), constant(np.array(ends[kind == "min"], x.dtype)))
    return graph.add(op, x)


def _in_float(graph: Builder, function: str, x: Tensor) -> Tensor:
    return graph.cast(graph.unary(function, graph.cast(x, np.float32)), x.dtype)


def _log_sum_exp(graph: Builder, reduce: Reducer, x: Tensor) -> Tensor:
    real = graph.cast(x, np.float32)
    largest = float(np.finfo(np.float32).max)
    peak = graph.unary("clip", reduce("max", real), -largest, largest)
    total = reduce("sum", graph.unary("exp", graph.binary("subtract", real, peak)))
    return graph.cast(graph.binary("add", graph.unary("log", total), peak), x.dtype)


_FORMULAS: dict[str, Callable[[Builder, Reducer, Tensor], Tensor]] = {
    "ReduceSum": lambda graph, reduce, x: reduce("sum", x),
    "ReduceMean": lambda graph, reduce, x: reduce("mean", x),
    "ReduceProd": lambda graph, reduce, x: reduce("prod", x),
    "ReduceMin": lambda graph, reduce, x: reduce("min", x),
    "ReduceMax": lambda graph, reduce, x: reduce("max", x),
    "ReduceSumSquare": lambda graph, reduce, x: reduce("sum_squares", x),
    "ReduceL1": lambda graph, reduce, x: reduce("sum", graph.unary("abs", x)),
    "ReduceL2": lambda graph, reduce, x: _in_float(graph, "sqrt", reduce("sum_squares", x)),
    "ReduceLogSum": lambda graph, reduce, x: _in_float(graph, "log", reduce("sum", x)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _register_reduction(kind: str) -> None:
    @lowers(kind)
    def lower(
        graph: Builder,
        x: Codes,
        axes: Ints = (),
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if kind not in ("ReduceMin", "ReduceMax"):
            x = graph.label(x, None)
        return reduction(graph, kind, x, axes, keepdims, noop_with_empty_axes)


def reduction(
    graph: Builder, kind: str, x: Tensor, axes: Ints, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    check_not_double(x)
    rank = len(x.shape)
    axes = distinct_axes(axes, rank) if axes or noop_with_empty_axes else tuple(range(rank))
    result = _FORMULAS[kind](graph, lambda kind, x: _reduce(graph, kind, x, axes), x)
    if keepdims:
        return result
    return reshape(graph, result, (n for axis, n in enumerate(x.shape) if axis not in axes))


def _register_search(name: str, kind: Kind) -> None:
    @lowers(name)
    def lower(
        graph: Builder, x: Codes, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        check_not_double(x)
        op = Reduce(kind, (axis,), bool(keepdims), bool(select_last_index))
        return graph.add(op, x, dtype=np.int64)


def softmax(graph: Builder, x: Tensor, axis: int | None, opset: int, log: bool = False) -> Tensor:
    check_not_double(x)
    if opset >= 13:
        return graph.add(Softmax(-1 if axis is None else axis, log=log), x)
    # Earlier opsets normalise over all the axes from `axis` on.
    axis = from_front(1 if axis is None else axis, len(x.shape))
    if math.prod(x.shape[axis + 1 :]) == 1:
        return graph.add(Softmax(axis, log=log), x)
    rows = reshape(graph, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    return reshape(graph, graph.add(Softmax(log=log), rows), x.shape)


@lowers("Softmax")
def _softmax(graph: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax(graph, x, axis, graph.opset)


@lowers("LogSoftmax")
def _log_softmax(graph: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax(graph, x, axis, graph.opset, log=True)


for _kind in _FORMULAS:
    _register_reduction(_kind)
_register_search("ArgMin", "argmin")
_register_search("ArgMax", "argmax")
