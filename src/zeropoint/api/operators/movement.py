"""Operators that rearrange elements. They take arrays of any type."""

from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.api.array import InvalidIndexError
from zeropoint.api.direct import operator
from zeropoint.api.tracing import Operand, Traced
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ir import constant
from zeropoint.ops import movement
from zeropoint.quant import DType, Quantization, code_range

from . import ranges
from .arguments import choice, integer, integers, real, widths
from .conversion import recoded

_INDEX_TYPES = (int, np.integer, slice, EllipsisType, NoneType, list, np.ndarray)


@operator("x")
def reshape(
    x: Operand,
    shape: int | Sequence[int],
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """The same elements under another shape, in which one size may be -1."""
    return recoded(x.through(movement.reshape, integers("shape", shape)), quant, dtype)


@operator("x")
def transpose(
    x: Operand,
    axes: Sequence[int] | None = None,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """Permute the axes, by default into reverse order."""
    order = range(x.ndim)[::-1] if axes is None else integers("axes", axes)
    return recoded(x.through(movement.transpose, order), quant, dtype)


@operator("*arrays")
def concatenate(
    arrays: Sequence[Operand],
    axis: int = 0,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """Join arrays along an axis. They may differ in type and quantization."""
    if not arrays:
        raise InvalidValueError(f"arrays={arrays} must hold at least one array")
    first = arrays[0]
    if any((x.dtype, x.quant) != (first.dtype, first.quant) for x in arrays):
        if any(x.quant is None and x.dtype.kind != "f" for x in arrays):
            listed = ", ".join(str(x.spec) for x in arrays)
            raise InvalidTypeError(f"arrays of plain integers must have one type, got {listed}")

        def union(element: DType) -> Quantization:
            return ranges.tightest(np.hstack([ranges.limits(x) for x in arrays]))(element)

        ranged = all(x.quant is not None for x in arrays)
        to = ranges.encoding(first, quant, dtype, union if ranged else None)
        arrays = [recoded(x, to.quant, to.dtype) for x in arrays]
    tensors = [x.tensor for x in arrays]
    joined = movement.concatenate(first.trace.graph, tensors, integer("axis", axis))
    return recoded(Traced(first.trace, joined), quant, dtype)


@operator("x")
def pad(
    x: Operand,
    pad_width: Any,
    value: float = 0,
    mode: str = "constant",
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """Extend the axes. `pad_width` is as in NumPy: a count, a pair, or a pair for each axis.

    `mode` is "constant", with the real `value`, or "edge", "reflect", "symmetric" or "wrap".
    """
    try:
        pairs = widths("pad_width", np.broadcast_to(pad_width, (x.ndim, 2)), x.ndim)
    except (TypeError, ValueError):
        raise InvalidValueError(
            f"pad_width={pad_width!r} must be a count, a pair, or a pair for each axis of {x.shape}"
        ) from None
    way = cast(movement.PadMode, choice("mode", mode, get_args(movement.PadMode)))
    number = real("value", value, finite=False)
    to = ranges.encoding(x, quant, dtype, ranges.kept(x, ("value", number))) if x.quant else None
    if to is None and x.dtype.kind in "iu":
        lowest, highest = code_range(x.dtype)
        if not (lowest <= value <= highest and number.is_integer()):
            raise InvalidValueError(f"value={value} is not a value of {x.dtype}")
        number = int(value)
    if to is None:
        return recoded(x.through(movement.pad, pairs, way, number), quant, dtype)
    return recoded(x, to.quant, to.dtype).through(movement.pad, pairs, way, number)


@operator("x")
def index(x: Operand, key: Any, *, out: Operand = None) -> Operand:
    """`x[key]` with integers, slices, `...`, None, and at most one list of integers."""
    items = list(key) if isinstance(key, tuple) else [key]
    lists = [np.asarray(item) for item in items if isinstance(item, list | np.ndarray)]
    simple = all(isinstance(item, _INDEX_TYPES) and not isinstance(item, bool) for item in items)
    if not simple or len(lists) > 1 or any(a.dtype.kind not in "iu" and a.size for a in lists):
        raise InvalidIndexError(
            f"{key!r} must hold integers, slices, ..., None and at most one list of integers"
        )
    try:
        shape = np.broadcast_to(np.empty((), bool), x.shape)[key].shape
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidIndexError(f"{key!r} on shape {x.shape}: {error}") from None

    # NumPy puts a list's axes first if anything stands between it and an integer.
    picks = [
        i for i, item in enumerate(items) if not isinstance(item, slice | NoneType | EllipsisType)
    ]
    apart = bool(lists) and picks[-1] - picks[0] >= len(picks)
    items = [item for item in items if item is not None]
    gap = next((i for i, item in enumerate(items) if item is Ellipsis), None)
    if gap is not None:
        items[gap : gap + 1] = [slice(None)] * (x.ndim - len(items) + 1)
    slices = [slice(i, i + 1 or None) if isinstance(i, int | np.integer) else i for i in items]
    x = x.through(
        movement.take_slices, [i if isinstance(i, slice) else slice(None) for i in slices]
    )
    for axis, item in enumerate(slices):
        if not isinstance(item, slice):
            gather = movement.Gather(axis)
            taken = movement.move(
                x.trace.graph, gather, x.tensor, constant(np.ravel(item).astype(int))
            )
            x = Traced(x.trace, taken)
            if apart:
                x = x.through(movement.transpose, [axis, *(i for i in range(x.ndim) if i != axis)])
    return x.through(movement.reshape, shape)
