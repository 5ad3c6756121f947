"""Choose how a result is stored when the caller leaves that out. No default loses range."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.api.tracing import Encoding, Traced
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ops.elementwise import every_code
from zeropoint.quant import CODE_TYPES, Array, DType, Quantization, Spec, code_range

#: Gives the quantization for a type of codes.
Default = Callable[[DType], Quantization]


def as_dtype(dtype: Any) -> DType:
    try:
        element: DType = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InvalidTypeError(f"dtype must be a NumPy type, got {dtype!r}") from None
    return np.dtype(element.newbyteorder("=").str)


def encoding(
    x: Traced, quant: Any, dtype: Any, default: Default | None, plain: tuple[str, ...] = ()
) -> Encoding:
    """The result's encoding, given the first input and the caller's wishes.

    Codes, float16, float32, the input's own type and the `plain` ones are allowed. Without a
    `default`, or without codes to derive it from, codes need a `quant`.
    """
    element = x.dtype if dtype is None else as_dtype(dtype)
    if quant is not None and not isinstance(quant, Quantization):
        raise InvalidTypeError(f"quant must be a zp.Quantization, got {quant!r}")
    if element not in CODE_TYPES:
        if quant is not None:
            raise InvalidTypeError(f"quant={quant} needs an 8- or 16-bit dtype=, got {element}")
        if element != x.dtype and element.name not in ("float16", "float32", *plain):
            raise InvalidTypeError(f"dtype={element} is not a type that the result can have")
        return Encoding(element)
    if quant is None and default is None:
        raise InvalidValueError(
            "quant is required, since the result has no natural range: call it with "
            "quant=zp.Quantization(...), or with dtype=np.float32 for real values"
        )
    quant = quant or default(element)  # type: ignore[misc]
    try:
        Spec(np.shape(quant.scale), element, Quantization(quant.scale, quant.zero_point, 0))
    except InvalidValueError as error:
        raise InvalidValueError(f"quant={quant}: {error}") from None
    return Encoding(element, quant)


def per_tensor(chosen: Encoding) -> Encoding:
    if chosen.quant is not None and chosen.quant.axis is not None:
        raise InvalidValueError(f"quant={chosen.quant} must have one scale and zero point")
    return chosen


def fit(
    lowest: ArrayLike, highest: ArrayLike, dtype: DType, axis: int | None = None
) -> Quantization:
    """The finest quantization whose range holds these bounds and zero."""
    below, above = -np.minimum(lowest, 0.0), np.maximum(highest, 0.0)
    first, last = code_range(dtype)
    steps = last - first
    with np.errstate(all="ignore"):
        # Zero must fall on a code: try those on either side of its ideal place.
        ideal = np.nan_to_num(steps / (1 + above / below))
        places = np.stack([np.floor(ideal), np.ceil(ideal)])
        places = np.clip(places, below > 0, steps - (above > 0))
        scales = np.fmax(below / places, above / (steps - places))
    place = np.where(scales[0] <= scales[1], places[0], places[1])
    empty = (below == 0) & (above == 0)
    scale = np.where(empty, 1, representable(scales.min(axis=0)))
    return Quantization(scale, np.where(empty, 0, first + place), axis)


def representable(scale: Array) -> Array:
    """The nearest valid scales."""
    return np.clip(scale, np.finfo(np.float32).smallest_normal, np.finfo(np.float32).max)


def tightest(values: Array) -> Default:
    """For results among these values. An infinity saturates, and NaN becomes zero."""
    finite = values[np.isfinite(values)]
    return lambda dtype: fit(finite.min(initial=0), finite.max(initial=0), dtype)


def limits(x: Traced) -> Array:
    """The lowest and the highest real value of quantized `x`, as two rows of its channels."""
    codes = np.array(code_range(x.dtype), np.float64)[:, None]
    return np.asarray((codes - x.spec.zero_point) * np.asarray(x.spec.scale, np.float64))


def possible_values(x: Traced) -> Array:
    """The real value of every code; per channel, enough of them to find a function's extremes."""
    assert x.quant is not None
    if not x.spec.per_channel:
        return table_values(x.dtype, x.quant)
    # With 16 bits, a dip such as hard-swish's may be far narrower than a 256th of the range.
    lowest, highest = limits(x)
    widest = (
        table_values(x.dtype, Quantization(x.quant.scale[i], x.quant.zero_point[i]))
        for i in (lowest.argmin(), highest.argmax())
    )
    return np.concatenate([np.linspace(lowest, highest, 256).ravel(), *widest])


def table_values(dtype: DType, quant: Quantization) -> Array:
    """The real value of every code, in the order of a table's entries."""
    return np.asarray((every_code(dtype).astype(np.float64) - quant.zero_point) * quant.scale)


def kept(x: Traced, *stored: tuple[str, float]) -> Default | None:
    """The input's own range, which must then hold the named values."""
    quant = x.quant
    if quant is None:
        return None

    def default(dtype: DType) -> Quantization:
        lowest, highest = limits(x)
        for name, value in stored:
            if np.any((value < lowest - quant.scale / 2) | (value > highest + quant.scale / 2)):
                raise InvalidValueError(
                    f"{name}={value:g} lies outside the input's range, {lowest.max():g} to "
                    f"{highest.min():g}; pass a quant that holds it"
                )
        if dtype.itemsize < x.dtype.itemsize:
            return fit(lowest, highest, dtype, quant.axis)
        (old_first, old_last), (first, last) = code_range(x.dtype), code_range(dtype)
        if first <= old_first and old_last <= last:
            return quant
        return Quantization(quant.scale, quant.zero_point + first - old_first, quant.axis)

    return default


def unit(dtype: DType) -> Quantization:
    """From 0 to one step below 1."""
    return Quantization(256.0**-dtype.itemsize, code_range(dtype)[0])


def signed_unit(dtype: DType) -> Quantization:
    """From -1 to one step below 1."""
    return Quantization(2 * 256.0**-dtype.itemsize, (sum(code_range(dtype)) + 1) // 2)
