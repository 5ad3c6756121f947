"""Unpack the weights of a pruned model."""

import math

import numpy as np

from zeropoint.errors import ModelError
from zeropoint.loaders.limits import MAX_RANK
from zeropoint.quant import Array, Shape

from . import schema
from .flatbuffer import Table


def densify(sparsity: Table, values: Array, shape: Shape) -> Array:
    """The tensor whose stored elements are `values`, and whose others are 0.

    Some axes may be cut into blocks, each of which adds an inner axis. The file walks all axes in
    its own order, as a tree: a dense level has every index, and a compressed one lists them.
    """
    order, blocked = (sparsity.integers(name, 2 * MAX_RANK) for name in ("order", "block_map"))
    levels = sparsity.tables("levels", schema.SPARSE_LEVEL, 2 * MAX_RANK)
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise ModelError(f"its order {order} does not fit {rank} axes and {len(levels)} levels")
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)].number("dense_size", "i")
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            raise ModelError(f"blocks of {block} along axis {axis} do not fit shape {shape}")
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block

    places = np.zeros(1, np.int64)
    for level, axis in zip(levels, order, strict=True):
        if not level.number("format", "b"):
            places = np.add.outer(places, np.arange(sizes[axis]) * strides[axis]).reshape(-1)
            continue
        counts, indices = np.diff(_list(level, "segments")), _list(level, "indices")
        if (
            (len(counts), counts.sum()) != (len(places), len(indices))
            or ((counts < 0) | (counts > sizes[axis])).any()
            or ((indices < 0) | (indices >= sizes[axis])).any()
        ):
            raise ModelError(f"the indices of its axis {axis} are inconsistent")
        places = places.repeat(counts) + indices * strides[axis]
    if len(values) < len(places):
        raise ModelError(f"it has {len(values):,} values for {len(places):,} places")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values[: len(places)]
    return dense.reshape(shape)


def _list(level: Table, name: str) -> Array:
    kind, table = level.number(f"{name}_type", "B"), level.table(name, ("values",))
    if table is None or kind not in (1, 2, 3):
        raise ModelError(f"its {name} are missing")
    return table.array("values", "iHB"[kind - 1]).astype(np.int64)
