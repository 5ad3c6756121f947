"""Read FlatBuffers tables from untrusted bytes.

The generated Python bindings follow any offset without checking it, and importing them takes
longer than loading a model. Here every offset and length is checked, and vectors are views.
"""

import struct
from typing import Any

import numpy as np

from zeropoint.errors import ModelError
from zeropoint.quant import Array

_MAX_TEXT_BYTES = 1 << 16


def _unpack(layout: str, data: bytes, position: int) -> tuple[Any, ...]:
    if position >= 0:
        try:
            return struct.unpack_from(layout, data, position)
        except struct.error:
            pass
    raise _outside(data, position)


def _outside(data: bytes, position: int) -> ModelError:
    return ModelError(
        f"the file is cut off or damaged: it refers to byte {position:,} but has {len(data):,}"
    )


def view(data: bytes, start: int, count: int, dtype: str) -> Array:
    """`count` little-endian numbers, without a copy."""
    end = start + count * np.dtype(dtype).itemsize
    if end > len(data):
        raise _outside(data, end)
    return np.frombuffer(data, "<" + dtype, count, start)


class Table:
    """A table whose fields are named by `fields`, in the schema's order.

    Numbers have the one-letter types of the `struct` module.
    """

    __slots__ = ("_data", "_offsets", "_position")

    def __init__(self, data: bytes, position: int, fields: tuple[str, ...]) -> None:
        vtable = position - _unpack("<i", data, position)[0]
        (size,) = _unpack("<H", data, vtable)
        count = min(max(size // 2 - 2, 0), len(fields))
        self._data, self._position = data, position
        self._offsets = dict(zip(fields, _unpack(f"<{count}H", data, vtable + 4), strict=False))

    @classmethod
    def root(cls, data: bytes, fields: tuple[str, ...]) -> "Table":
        return cls(data, _unpack("<I", data, 0)[0], fields)

    def has(self, field: str) -> bool:
        return bool(self._offsets.get(field))

    def number(self, field: str, kind: str, default: Any = 0) -> Any:
        offset = self._offsets.get(field)
        return _unpack("<" + kind, self._data, self._position + offset)[0] if offset else default

    def _target(self, field: str) -> int:
        """Where a field that is present points to."""
        return int(self._position + self._offsets[field] + self.number(field, "I"))

    def _extent(self, field: str) -> tuple[int, int]:
        """The first byte and the length of a vector, which is empty if absent."""
        if not self.has(field):
            return 0, 0
        start = self._target(field)
        return start + 4, _unpack("<I", self._data, start)[0]

    def length(self, field: str) -> int:
        return self._extent(field)[1]

    def array(self, field: str, kind: str) -> Array:
        return view(self._data, *self._extent(field), kind)

    def integers(self, field: str, limit: int) -> tuple[int, ...]:
        start, count = self._limited(field, limit)
        return _unpack(f"<{count}i", self._data, start)

    def text(self, field: str) -> str:
        start, count = self._limited(field, _MAX_TEXT_BYTES)
        return str(_unpack(f"{count}s", self._data, start)[0], errors="replace")

    def table(self, field: str, fields: tuple[str, ...]) -> "Table | None":
        return Table(self._data, self._target(field), fields) if self.has(field) else None

    def tables(self, field: str, fields: tuple[str, ...], limit: int) -> list["Table"]:
        start, count = self._limited(field, limit)
        offsets = _unpack(f"<{count}I", self._data, start)
        return [Table(self._data, start + 4 * i + at, fields) for i, at in enumerate(offsets)]

    def _limited(self, field: str, limit: int) -> tuple[int, int]:
        start, count = self._extent(field)
        if count > limit:
            raise ModelError(
                f"the file is damaged or too large: its {field!r} list has {count:,} entries, "
                f"and the limit is {limit:,}"
            )
        return start, count
