"""Functions of two arrays, which broadcast as in NumPy. Either may be a Python number."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.api.direct import operator
from zeropoint.api.tracing import Operand, Traced
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ops.elementwise import Binary, is_integer, working_type
from zeropoint.ops.functions import BINARY
from zeropoint.ops.portable import NUMPY
from zeropoint.quant import Array, DType, Quantization, code_range

from . import ranges
from .arguments import check_operand, real


class Function(Protocol):
    def __call__(
        self,
        a: Operand,
        b: Operand,
        *,
        quant: Quantization | None = None,
        dtype: DTypeLike | None = None,
        out: Operand = None,
    ) -> Operand: ...


def _operand(name: str, x: Any, first: Traced) -> Traced:
    """`x` as a stand-in. A number takes its type from the first array."""
    if isinstance(x, Traced):
        check_operand(name, x, "float64", "int32", "int64")
        if x.dtype.itemsize < 8 or first.dtype.itemsize == 8:
            return x
        # Such as a list of slopes: it must not draw the whole computation into float64.
        known = x.frozen().tensor.data if first.quant is not None else None
        return x if known is None else first.trace.adopt(known.astype(np.float32))
    number = real(name, x, finite=False)
    if not is_integer(first.spec):
        with np.errstate(over="ignore"):
            return first.trace.adopt(np.array(number).astype(working_type(first.spec)))
    lowest, highest = code_range(first.dtype)
    if not (lowest <= x <= highest and number.is_integer()):
        raise InvalidValueError(f"{name}={x} is not a value of the other operand's {first.dtype}")
    return first.trace.adopt(np.array(int(x), first.dtype))


def _extremes(name: str, x: Traced) -> Array:
    """The values at which any of the functions is largest and smallest."""
    if x.quant is not None:
        return np.array([ranges.limits(x).min(), 0, ranges.limits(x).max()])
    known = x.frozen().tensor.data
    if known is None:
        raise InvalidValueError(f"quant is required, since {name} is {x.spec} and has no range")
    finite = known[np.isfinite(known)]
    bounds = [finite.min(), finite.max()] if finite.size else []
    # An infinity lets the other operand through a minimum or a maximum.
    return np.array([*bounds, *np.unique(known[np.isinf(known)])], np.float64)


def _binary(function: str, given: dict[str, Any], quant: Any, dtype: Any) -> Traced:
    first = next((x for x in given.values() if isinstance(x, Traced)), None)
    if first is None:
        shown = " and ".join(map(repr, given.values()))
        raise InvalidTypeError(f"{' or '.join(given)} must be an array, got {shown}")
    operands = {name: _operand(name, x, first) for name, x in given.items()}
    a, b = operands.values()

    def tightest(element: DType) -> Quantization:
        left, right = (_extremes(name, x) for name, x in operands.items())
        with np.errstate(all="ignore"):
            return ranges.tightest(BINARY[function](NUMPY, left[:, None], right))(element)

    to = ranges.encoding(first, quant, dtype, tightest)
    if to.quant is None and to.dtype.kind != "f" and not a.dtype == b.dtype == to.dtype:
        raise InvalidTypeError(f"plain integers must have one type, got {a.spec} and {b.spec}")
    return a.then(Binary(function), b, to=to)


def _function(name: str, doc: str) -> Function:
    def function(
        a: Operand,
        b: Operand,
        *,
        quant: Quantization | None = None,
        dtype: DTypeLike | None = None,
        out: Operand = None,
    ) -> Operand:
        return _binary(name, {"a": a, "b": b}, quant, dtype)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return operator("a?", "b?")(function)


add = _function("add", "a + b")
subtract = _function("subtract", "a - b")
multiply = _function("multiply", "a · b")
minimum = _function("minimum", "The smaller real value of each pair.")
maximum = _function("maximum", "The larger real value of each pair.")
squared_difference = _function("squared_difference", "(a - b)²")


@operator("x", "slopes?")
def prelu(
    x: Operand,
    slopes: Operand,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """x where it is positive, and slopes · x elsewhere."""
    return _binary("prelu", {"x": x, "slopes": slopes}, quant, dtype)
