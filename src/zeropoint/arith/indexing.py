"""Indices that come from the data."""

from zeropoint.lang import Builder, Size, Value, i64


def position(k: Builder, index: Value, size: Size) -> Value:
    """The rule of `ops.movement.positions`: count negatives from the end, then stay inside."""
    count = size.cast(i64) if isinstance(size, Value) else size
    wide = index.cast(i64)
    return k.clamp(k.select(wide < 0, wide + count, wide), 0, count - 1).cast(k.index)
