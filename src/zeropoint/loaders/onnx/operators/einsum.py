"""Einstein sums, as transposes, sums and matrix products."""

import math
import re
from typing import NamedTuple

from zeropoint.ir import Tensor
from zeropoint.loaders.onnx.builder import Builder, refuse, require
from zeropoint.loaders.onnx.lowering import lowers
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.movement import Broadcast, reshape, transpose

from .reductions import reduction

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    x: Tensor
    #: A letter for each axis. Those under an ellipsis are numbers, counted from its end.
    axes: list[str]

    def size(self, axis: str) -> int:
        return self.x.shape[self.axes.index(axis)]

    def summed(self, graph: Builder, kept: list[str]) -> "_Term":
        others = tuple(i for i, axis in enumerate(self.axes) if axis not in kept)
        if not others:
            return self
        total = reduction(graph, "ReduceSum", self.x, others, keepdims=0)
        return _Term(total, [axis for axis in self.axes if axis in kept])

    def ordered(self, graph: Builder, axes: list[str]) -> Tensor:
        return transpose(graph, self.x, map(self.axes.index, axes))


def _axes(term: str, spread: int) -> list[str]:
    """The axes of a term whose ellipsis, if it has one, stands for `spread` of them."""
    require(_TERM.fullmatch(term), f"{term!r} is not a term of an equation")
    before, dots, after = term.partition("...")
    axes = [*before, *map(str, range(spread if dots else 0, 0, -1)), *after]
    if len(set(axes)) < len(axes):
        refuse(f"the term {term!r} names an axis twice, which is not supported")
    return axes


def _multiply(graph: Builder, a: _Term, b: _Term, kept: list[str]) -> _Term:
    a, b = a.summed(graph, kept + b.axes), b.summed(graph, kept + a.axes)
    batch = [axis for axis in a.axes if axis in b.axes and axis in kept]
    depth = [axis for axis in a.axes if axis not in kept]
    rows, columns = ([i for i in p.axes if i not in q.axes] for p, q in ((a, b), (b, a)))
    inner = [b.size(axis) if a.size(axis) == 1 else a.size(axis) for axis in depth]

    def matrices(term: _Term, own: list[str]) -> Tensor:
        leading, sizes = list(map(term.size, batch)), list(map(term.size, own))
        x = term.ordered(graph, batch + own + depth)
        x = graph.add(Broadcast((*leading, *sizes, *inner)), x)
        return reshape(graph, x, (*leading, math.prod(sizes), math.prod(inner)))

    right = transpose(graph, matrices(b, columns), (*range(len(batch)), -1, -2))
    product = graph.add(MatMul(), matrices(a, rows), right)
    shape = *product.shape[:-2], *map(a.size, rows), *map(b.size, columns)
    return _Term(reshape(graph, product, shape), batch + rows + columns)


@lowers("Einsum", note="float16 and float32; no term may name an axis twice")
def einsum(graph: Builder, *operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(left.count(",") + 1 == len(operands), f"{equation!r} does not match the inputs")
    terms = [
        _Term(graph.single(x), _axes(term, len(x.shape) - len(term) + 3))
        for x, term in zip(operands, left.split(","), strict=True)
    ]
    require(all(len(t.axes) == len(t.x.shape) for t in terms), f"{equation!r} misses some axes")
    named = [axis for term in terms for axis in term.axes]
    if not arrow:
        right = "..." + "".join(sorted(i for i in named if i.isalpha() and named.count(i) == 1))
    wanted = _axes(right, len({axis for axis in named if axis.isdigit()}))
    require({*wanted} <= {*named}, f"{equation!r} gives an axis that no input has")
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        result = _multiply(graph, result, other, wanted + [i for t in terms for i in t.axes])
    return graph.cast(result.summed(graph, wanted).ordered(graph, wanted), operands[0].dtype)
