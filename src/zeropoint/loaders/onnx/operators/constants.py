"""Constants and shape arithmetic."""

import math

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, refuse, require
from zeropoint.loaders.onnx.lowering import Codes, Floats, Ints, lowers
from zeropoint.loaders.onnx.tensors import TYPES, type_name
from zeropoint.ops.movement import Broadcast
from zeropoint.quant import Array, Spec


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


@lowers("Mod", role="light", note="of floats, only if they are constants")
def mod(graph: Builder, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if a.dtype.kind != "f":
        quotient = graph.binary("divide" if fmod else "floor_divide", a, b)
        return graph.binary("subtract", a, graph.binary("multiply", quotient, b))
    if not graph.is_constant(a) or not graph.is_constant(b):
        refuse("floats that are computed at run time are not supported")
    graph.reserve(Spec(np.broadcast_shapes(a.shape, b.shape), a.dtype))
    return constant((np.fmod if fmod else np.mod)(graph.value(a), graph.value(b)))
