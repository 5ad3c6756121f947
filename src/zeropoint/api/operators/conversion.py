"""Between real values and codes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.api.array import Operable
from zeropoint.api.devices import to_device
from zeropoint.api.direct import naming, operator
from zeropoint.api.tracing import Encoding, Operand, Traced, as_operand, spec_of
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ops.elementwise import Binary, Cast, Unary, working_type
from zeropoint.quant import CODE_TYPES, Array, DType, Quantization, Spec, code_range

from . import ranges
from .arguments import check_operand, choice, integer

_ROUNDINGS = {"half_even": "round", "half_away": "round_away", "toward_zero": "trunc"}


def quantize(
    values: Operand,
    quant: Quantization | None = None,
    dtype: DTypeLike = np.int8,
    *,
    rounding: str = "half_even",
    axis: int | None = None,
    symmetric: bool = False,
    out: Operand = None,
) -> Operand:
    """The codes of real values. Infinities saturate, and NaN is an error.

    Without `quant`, the range is the tightest that holds the finite values and zero: one for
    each index of `axis` if that is given, and if `symmetric`, with zero on the middle code.
    `rounding` is "half_even", "half_away" or "toward_zero".
    """
    with naming("quantize"):
        values, element = as_operand("values", values), ranges.as_dtype(dtype)
        if element not in CODE_TYPES:
            raise InvalidTypeError(f"dtype must be int8, uint8, int16 or uint16, got {element}")
        if getattr(values, "quant", None) is not None or values.dtype.kind == "c":
            raise InvalidTypeError(
                f"values must be plain real numbers, got {spec_of(values)}; zp.requantize "
                "converts codes"
            )
        if quant is not None and (axis is not None or symmetric):
            raise InvalidValueError(
                f"axis={axis} and symmetric={symmetric} choose a range, so cannot go with {quant}"
            )
        if not isinstance(values, Operable):
            known = to_device(values, "cpu")
            if known.dtype.kind != "f" or known.dtype.itemsize > 8:
                known = values = known.astype(np.float64)
            if known.size and np.isnan(known.min()):
                place = tuple(np.argwhere(np.isnan(known))[0].tolist())
                raise InvalidValueError(f"values holds NaN at index {place}, which has no code")
            if quant is None:
                quant = _choose(known, element, axis, symmetric)
    return _quantize(values, quant, element, rounding, out=out)


def _choose(values: Array, dtype: DType, axis: int | None, symmetric: bool) -> Quantization:
    others = None
    if axis is not None:
        if not -values.ndim <= integer("axis", axis) < values.ndim or not values.shape[axis]:
            raise InvalidValueError(f"axis={axis} has no channels in shape {values.shape}")
        others = tuple(i for i in range(values.ndim) if i != axis % values.ndim)
    bounds = np.array([values.min(others, initial=0), values.max(others, initial=0)], np.float64)
    if np.isinf(bounds).any():
        return _choose(np.where(np.isinf(values), 0, values), dtype, axis, symmetric)
    if not symmetric:
        return ranges.fit(bounds[0], bounds[1], dtype, axis)
    middle, reach = ranges.signed_unit(dtype).zero_point, np.abs(bounds).max(axis=0)
    scale = ranges.representable(reach / (code_range(dtype)[1] - middle))
    return Quantization(np.where(reach == 0, 1, scale), middle, axis)


@operator("values")
def _quantize(values: Operand, quant: Any, dtype: DType, rounding: str, out: Operand = None) -> Any:
    if quant is None:
        raise InvalidValueError("quant is required in a compiled function")
    to = ranges.encoding(values, quant, dtype, None)
    if choice("rounding", rounding, _ROUNDINGS) == "half_even":
        return values.then(Unary("requantize"), to=to)
    real = Encoding(working_type(values.spec))
    fitted = Spec(values.shape, *to).quant or quant
    scales = values.trace.adopt(fitted.broadcast(values.ndim)[0].astype(real.dtype))
    steps = values.then(Binary("divide"), scales, to=real).then(
        Unary(_ROUNDINGS[rounding]), to=real
    )
    in_steps = Encoding(dtype, Quantization(1, fitted.zero_point, fitted.axis))
    return steps.then(Unary("requantize"), to=in_steps).then(Cast(), to=to)


@operator("x")
def dequantize(x: Operand, dtype: DTypeLike = np.float32, *, out: Operand = None) -> Operand:
    """The real values of codes, as a plain array."""
    element = ranges.as_dtype(dtype)
    if element.name not in ("float16", "float32", "float64"):
        raise InvalidTypeError(f"dtype must be float16, float32 or float64, got {element}")
    check_operand("x", x, "float64")
    return x.then(Unary("requantize"), to=Encoding(element))


@operator("x")
def requantize(
    x: Operand,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    *,
    out: Operand = None,
) -> Operand:
    """The same real values under another quantization or type."""
    check_operand("x", x, "float64")
    return x.then(Unary("requantize"), to=ranges.encoding(x, quant, dtype, ranges.kept(x)))


def recoded(x: Traced, quant: Any, dtype: Any) -> Traced:
    """The result of an operator that only moves elements, in the encoding that was asked for."""
    if quant is None and dtype is None:
        return x
    to = ranges.encoding(x, quant, dtype, ranges.kept(x))
    return x if to == (x.dtype, x.quant) else x.then(Unary("requantize"), to=to)
