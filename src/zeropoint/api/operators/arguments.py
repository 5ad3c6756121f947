"""Check the operators' arguments. The operator's name is added to the messages later."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from zeropoint.api.tracing import Traced
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ops.window import NO_PADDING, Padding, Pair, same_padding

_FLOATS = ("float16", "float32")


def check_operand(name: str, x: Traced, *also: str) -> None:
    """Accept codes, float16, float32 and the plain types that are named."""
    if x.quant is None and x.dtype.name not in (*_FLOATS, *also):
        hint = "; wrap codes as zp.QArray(codes, quant)" if x.dtype.kind in "iu" else ""
        plain = " or ".join((*_FLOATS, *also))
        raise InvalidTypeError(f"{name} must be a QArray or {plain}, got plain {x.dtype}{hint}")


def real(name: str, value: Any, *, finite: bool = True) -> float:
    if not isinstance(value, numbers.Real) and not _is_scalar_array(value):
        raise InvalidTypeError(f"{name} must be a number, got {value!r:.80}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    if math.isnan(number) or (finite and math.isinf(number)):
        raise InvalidValueError(f"{name} must be a {'finite ' * finite}number, got {value!r}")
    return number


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "iuf"


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _items(value: Any) -> list[Any] | None:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return list(value) if isinstance(value, list | tuple | range) else None


def flag(name: str, value: Any) -> bool:
    """A truth value. Anything else is most likely an argument in the wrong position."""
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise InvalidTypeError(f"{name} must be True or False, got {value!r:.80}")
    return bool(value)


def integer(name: str, value: Any) -> int:
    if not _is_integer(value):
        raise InvalidTypeError(f"{name} must be an integer, got {value!r:.80}")
    return int(value)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """One integer, or any number in a sequence."""
    items = [value] if _is_integer(value) else _items(value)
    if items is None or not all(map(_is_integer, items)):
        raise InvalidTypeError(f"{name} must be an integer or a list of them, got {value!r:.80}")
    return tuple(map(int, items))


def pair(name: str, value: Any) -> Pair:
    """A positive (height, width), or one integer for both."""
    sizes = integers(name, value) * (2 if _is_integer(value) else 1)
    if len(sizes) != 2 or min(sizes) < 1:
        raise InvalidValueError(f"{name}={value!r} must be one or two positive integers")
    if max(sizes) >= 2**31:
        raise InvalidValueError(f"{name}={value!r} must be below 2³¹")
    return sizes[0], sizes[1]


def widths(name: str, value: Any, axes: int) -> tuple[Pair, ...]:
    """(before, after) for each axis, from one integer, or an integer or a pair for each axis."""
    items = [value] * axes if _is_integer(value) else _items(value)
    if items is None:
        raise InvalidTypeError(f"{name} must be an integer or a list, got {value!r:.80}")
    pairs = [integers(name, item) * (2 if _is_integer(item) else 1) for item in items]
    if len(pairs) != axes or any(len(both) != 2 or min(both) < 0 for both in pairs):
        raise InvalidValueError(
            f"{name}={value!r} must give a count or a pair of counts for each of {axes} axes"
        )
    return tuple((before, after) for before, after in pairs)


def window_padding(
    value: Any, size: Pair, window: Pair, stride: Pair, dilation: Pair = (1, 1)
) -> Padding:
    if isinstance(value, str):
        same = choice("padding", value, ("same", "valid")) == "same"
        return same_padding(size, window, stride, dilation) if same else NO_PADDING
    rows, columns = widths("padding", value, 2)
    return rows, columns


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InvalidValueError(f"{name}={value!r} must be one of {', '.join(map(repr, allowed))}")
    return value


def image_size(x: Traced, layout: Any) -> Pair:
    """The height and width of a batch of images."""
    choice("layout", layout, ("NHWC", "NCHW"))
    if x.ndim != 4:
        raise InvalidValueError(f"x must have the 4 axes of {layout}, got shape {x.shape}")
    return x.shape[layout.index("H")], x.shape[layout.index("W")]
