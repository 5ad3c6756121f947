"""The affine map between integer codes and real values."""

import struct
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from zeropoint.errors import InvalidTypeError, InvalidValueError

#: One scale and zero point.
_PAIR = struct.Struct("=fq")


class Quantization:
    """Real value = `scale * (code - zero_point)`, per tensor or per channel along `axis`.

    Immutable, and equal by meaning: scales compare as float32, and a single scale and zero
    point is per-tensor whatever the axis. Per tensor, `scale` is a float, `zero_point` an int
    and `axis` None; per channel the first two are read-only arrays.
    """

    __slots__ = ("axis", "key", "scale", "zero_point")

    scale: Any
    zero_point: Any
    axis: int | None
    #: The meaning as bytes, which hash and compare without running Python code.
    key: bytes

    def __init__(
        self, scale: ArrayLike, zero_point: ArrayLike | None = 0, axis: int | None = None
    ) -> None:
        if (
            (type(scale) is float or type(scale) is int)
            and type(zero_point) is int
            and 1e-37 < scale < 1e38
            and abs(zero_point) < 2**31
        ):
            # This often stands inside an operator's call, which NumPy's checks would outlast.
            content = _PAIR.pack(scale, zero_point)
            fields = *_PAIR.unpack(content), None, b"None:" + content
        else:
            fields = _fields(_scales(scale), _zero_points(zero_point), axis)
        for name, value in zip(("scale", "zero_point", "axis", "key"), fields, strict=True):
            object.__setattr__(self, name, value)

    def broadcast(self, rank: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Scales and zero points, shaped to broadcast against an array of this rank."""
        shape = [] if self.axis is None else [-1] + [1] * (rank - 1 - self.axis % rank)
        return (
            np.asarray(self.scale, np.float32).reshape(shape),
            np.asarray(self.zero_point, np.int64).reshape(shape),
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Quantization is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Quantization is immutable")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantization, (self.scale, self.zero_point, self.axis)

    def __repr__(self) -> str:
        if self.axis is None:
            return f"Quantization({np.float32(self.scale)!s}, {self.zero_point})"
        scales, zero_points = (
            np.array2string(values, separator=", ", threshold=6, max_line_width=200)
            for values in (self.scale, self.zero_point)
        )
        return f"Quantization({scales}, {zero_points}, axis={self.axis})"


def _fields(scales: NDArray[Any], zero_points: NDArray[Any], axis: object) -> tuple[Any, ...]:
    channels = max(scales.size, zero_points.size)
    if scales.size not in (1, channels) or zero_points.size not in (1, channels):
        raise InvalidValueError(
            f"Quantization: {scales.size} scales do not match {zero_points.size} zero points"
        )
    if channels == 1:
        pair = float(scales[0]), int(zero_points[0])
        return *pair, None, b"None:" + _PAIR.pack(*pair)
    if not isinstance(axis, int | np.integer):
        raise InvalidValueError(
            f"Quantization: {channels} channels need an integer axis, got axis={axis!r}"
        )
    scales, zero_points = (np.broadcast_to(values, channels) for values in (scales, zero_points))
    key = f"{int(axis)}:".encode() + scales.tobytes() + zero_points.tobytes()
    return scales, zero_points, int(axis), key


def _numbers(name: str, given: ArrayLike) -> NDArray[Any]:
    values = np.asarray(given)
    if values.dtype.kind not in "iuf":
        raise InvalidTypeError(f"Quantization: {name} must be numeric, got {given!r}")
    if values.ndim > 1 or values.size == 0:
        raise InvalidValueError(
            f"Quantization: {name} must be a number or a list of them, got shape {values.shape}"
        )
    return values.reshape(-1)


def _scales(given: ArrayLike) -> NDArray[np.float32]:
    values = _numbers("scale", given)
    with np.errstate(over="ignore"):
        scales = values.astype(np.float32)
    valid = np.isfinite(scales) & (scales > 0)
    if not valid.all():
        raise InvalidValueError(
            f"Quantization: scale must be a finite positive float32, got {values[~valid][0]}"
        )
    return scales


def _zero_points(given: ArrayLike | None) -> NDArray[np.int64]:
    values = _numbers("zero_point", 0 if given is None else given)
    real = values.astype(np.float64)
    valid = (real == np.rint(real)) & (np.abs(real) < 2**31)
    if not valid.all():
        raise InvalidValueError(
            f"Quantization: zero_point must be an integer code, got {values[~valid][0]}"
        )
    return values.astype(np.int64)
