"""Comparisons, booleans, and choosing by them."""

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops.elementwise import Binary, Cast
from zeropoint.ops.logic import Compare, Relation, Where
from zeropoint.ops.movement import Gather, move
from zeropoint.ops.reduce import Reduce
from zeropoint.quant import Spec

from .exact import tables
from .file import MAX_OPERANDS
from .layer import Layer, converter, describe, is_index

#: Each with whether its operands change places.
_RELATIONS: dict[str, tuple[Relation, bool]] = {
    "EQUAL": ("==", False),
    "NOT_EQUAL": ("==", False),
    "LESS": ("<", False),
    "LESS_EQUAL": ("<=", False),
    "GREATER": ("<", True),
    "GREATER_EQUAL": ("<=", True),
}


def select(layer: Layer, condition: Tensor, a: Tensor, b: Tensor, like: Spec) -> Tensor:
    """`a` where the condition holds and `b` elsewhere, for codes too."""
    graph, choices = layer.graph, [layer.relabel(x, like) for x in (a, b)]
    if like.quant is None:
        return graph.add(Where(), *choices, condition)
    codes = (graph.add(Cast(), x, dtype=x.dtype) for x in choices)
    return graph.add(Cast(), graph.add(Where(), *codes, condition), quant=like.quant)


def _holds(layer: Layer, relation: Relation, a: Tensor, b: Tensor) -> Tensor:
    return layer.graph.add(Compare(relation), a, b, dtype=bool)


def _truth(layer: Layer, position: int = 0) -> Tensor:
    x = layer.input(position)
    if x.dtype != bool:
        layer.unsupported(f"it is not defined on {describe(x.spec)}")
    return x


@converter(*_RELATIONS)
def _compare(layer: Layer) -> Tensor:
    relation, swapped = _RELATIONS[layer.operator.name]
    comparable = layer.real if layer.arithmetic == "default" else lambda x: tables.ranks(layer, x)
    result = _holds(layer, relation, *(comparable(layer.input(i)) for i in (swapped, not swapped)))
    if layer.operator.name == "NOT_EQUAL":
        return _holds(layer, "==", result, constant(False))
    return result


@converter("LOGICAL_NOT")
def _not(layer: Layer) -> Tensor:
    return _holds(layer, "==", _truth(layer), constant(False))


@converter("LOGICAL_AND")
def _and(layer: Layer) -> Tensor:
    return layer.graph.add(Where(), _truth(layer, 1), constant(False), _truth(layer))


@converter("LOGICAL_OR")
def _or(layer: Layer) -> Tensor:
    return layer.graph.add(Where(), constant(True), _truth(layer, 1), _truth(layer))


@converter("REDUCE_ANY", "REDUCE_ALL")
def _any_or_all(layer: Layer) -> Tensor:
    graph, x = layer.graph, _truth(layer)
    axes, keep = layer.axes(1, x), bool(layer.options["keep_dims"])
    op = Reduce("max" if layer.operator.name == "REDUCE_ANY" else "min", axes, keep)
    return graph.add(Cast(), graph.add(op, graph.add(Cast(), x, dtype=np.uint8)), dtype=bool)


@converter("SELECT", "SELECT_V2")
def _select(layer: Layer) -> Tensor:
    condition, a, b = _truth(layer), layer.input(1), layer.input(2)
    if layer.operator.name == "SELECT" and len(condition.shape) == 1 and a.shape:
        # The older operator lines a vector of conditions up with the first axis.
        condition = layer.reshape(condition, condition.shape + (1,) * (len(a.shape) - 1))
    return select(layer, condition, a, b, layer.out)


@converter("ONE_HOT")
def _one_hot(layer: Layer) -> Tensor:
    indices, (depth,) = layer.input(), layer.integers(1, 1)
    if not is_index(indices.spec) or not 0 <= depth <= MAX_OPERANDS**2:
        layer.invalid(f"cannot mark {depth} classes by {describe(indices.spec)}")
    axis = layer.axis(layer.options["axis"], len(indices.shape) + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    classes = constant(np.arange(depth, dtype=indices.dtype).reshape(depth, *(1,) * len(after)))
    hot = _holds(layer, "==", layer.reshape(indices, (*before, 1, *after)), classes)
    on, off = (layer.reshape(layer.input(position), ()) for position in (2, 3))
    return select(layer, hot, on, off, layer.out)


@converter("DYNAMIC_UPDATE_SLICE")
def _update_slice(layer: Layer) -> Tensor:
    """Each element looks up where it lies in the update, and takes that if it lies inside."""
    graph, x, update = layer.graph, layer.input(), layer.input(1)
    inside = constant(True)
    for axis, start in layer.starts(2, x, update.shape):
        size, trailing = update.shape[axis], (1,) * (len(x.shape) - axis - 1)
        places = constant(np.arange(x.shape[axis], dtype=start.dtype))
        places = graph.add(Binary("subtract"), places, start)
        update = move(graph, Gather(axis), update, places)
        places = layer.reshape(places, (-1, *trailing))
        first, end = (constant(start.dtype.type(bound)) for bound in (0, size))
        for within in (_holds(layer, "<=", first, places), _holds(layer, "<", places, end)):
            inside = graph.add(Where(), inside, constant(False), within)
    return select(layer, inside, update, x, layer.out)
