"""Constants and shape arithmetic."""

import math
from collections.abc import Callable

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, refuse, require
from zeropoint.loaders.onnx.lowering import Codes, Floats, Ints, lowers
from zeropoint.loaders.onnx.tensors import TYPES, type_name
from zeropoint.ops.movement import Broadcast
from zeropoint.quant import Array, Spec

_ON_CONSTANTS = "of constants and shapes only"


@lowers("Constant", role="light", note="not sparse, no strings")
def constant_(
    graph: Builder,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    given = [] if value is None else [value]
    given += [np.array(v, np.float32) for v in (value_float, value_floats) if v is not None]
    given += [np.array(v, np.int64) for v in (value_int, value_ints) if v is not None]
    require(len(given) == 1, f"needs one value, got {len(given)}")
    return constant(given[0], name=graph.results[0])


@lowers("Shape", role="shape")
def shape(graph: Builder, x: Codes, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant(np.array(x.shape[start:end], np.int64))


@lowers("Size", role="shape")
def size(graph: Builder, x: Codes) -> Tensor:
    return constant(np.int64(x.spec.size))


@lowers("ConstantOfShape", role="light")
def constant_of_shape(graph: Builder, shape: Ints, *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    if fill.dtype not in TYPES:
        refuse(f"{type_name(fill.dtype)} is not supported")
    return graph.add(Broadcast(shape), constant(fill))


@lowers("Range", role="light")
def range_(
    graph: Builder, start: Array, limit: Array, delta: Array, *, stash_type: int = 1
) -> Tensor:
    first, last, step = (bound.item() for bound in (start, limit, delta))
    require(step, "delta must not be 0")
    count = max(math.ceil((last - first) / step), 0)
    graph.reserve(Spec((count,), np.int64))
    return constant((first + np.arange(count) * step).astype(start.dtype))


def _compute(graph: Builder, function: Callable[..., Array], *operands: Tensor) -> Tensor:
    if not all(map(graph.is_constant, operands)):
        refuse("this operator is supported on constants and shapes only")
    graph.reserve(Spec(np.broadcast_shapes(*(x.shape for x in operands)), operands[-1].dtype))
    return constant(function(*map(graph.value, operands)))


@lowers("Mod", role="light", note=_ON_CONSTANTS)
def mod(graph: Builder, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return _compute(graph, np.fmod if fmod else np.mod, a, b)


@lowers("Not", role="light", note=_ON_CONSTANTS)
def not_(graph: Builder, x: Tensor) -> Tensor:
    return _compute(graph, np.logical_not, x)


@lowers("Where", role="light", note=_ON_CONSTANTS)
def where(graph: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _compute(graph, np.where, condition, a, b)


def _register_relation(kind: str, function: Callable[..., Array]) -> None:
    @lowers(kind, role="light", note=_ON_CONSTANTS)
    def lower(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
        return _compute(graph, function, a, b)


for _kind, _function in {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}.items():
    _register_relation(_kind, _function)
