"""Comparisons and booleans."""

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, require
from zeropoint.loaders.onnx.lowering import lowers
from zeropoint.ops.logic import Compare, Relation, Where


def _register_comparison(kind: str, relation: Relation, swapped: bool = False) -> None:
    @lowers(kind, role="light")
    def lower(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
        return graph.add(Compare(relation), *((b, a) if swapped else (a, b)), dtype=bool)


_register_comparison("Equal", "==")
_register_comparison("Less", "<")
_register_comparison("LessOrEqual", "<=")
_register_comparison("Greater", "<", swapped=True)
_register_comparison("GreaterOrEqual", "<=", swapped=True)


@lowers("Where", role="light")
def where(graph: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return graph.add(Where(), a, b, condition)


@lowers("Not", role="light")
def not_(graph: Builder, x: Tensor) -> Tensor:
    return graph.add(Compare("=="), x, constant(False))


@lowers("And", role="light")
def and_(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
    return where(graph, a, b, constant(False))


@lowers("Or", role="light")
def or_(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
    return where(graph, a, constant(True), b)


@lowers("Xor", role="light")
def xor(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
    return where(graph, a, not_(graph, b), b)


@lowers("IsNaN", role="light")
def is_nan(graph: Builder, x: Tensor) -> Tensor:
    return not_(graph, graph.add(Compare("=="), x, x, dtype=bool))


@lowers("IsInf", role="light")
def is_inf(
    graph: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    require(x.dtype.kind == "f", f"cannot take {x.dtype}")
    ends = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    equal = (graph.add(Compare("=="), x, constant(x.dtype.type(end)), dtype=bool) for end in ends)
    return or_(graph, *equal)
