"""Comparisons and booleans."""

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder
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
