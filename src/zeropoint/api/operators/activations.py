"""Functions of one array. On codes, each is a table with an entry for every code, or a clamp."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.api.direct import naming, operator
from zeropoint.api.tracing import Operand, Traced, as_operand, spec_of
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ops.elementwise import Lookup, Unary
from zeropoint.quant import Array, Quantization, Spec, quantize

from . import ranges
from .arguments import check_operand, real
from .conversion import requantize
from .ranges import Default

#: Says how to choose the quantization of a result, given the input and the function.
Rule = Callable[[Traced, Unary], Default | None]


class Function(Protocol):
    def __call__(
        self,
        x: Operand,
        *,
        quant: Quantization | None = None,
        dtype: DTypeLike | None = None,
        out: Operand = None,
    ) -> Operand: ...


def _tightest(x: Traced, op: Unary) -> Default | None:
    if x.quant is None:
        return None
    return lambda dtype: ranges.tightest(op(ranges.possible_values(x)))(dtype)


def _required(x: Traced, op: Unary) -> None:
    return None


def _kept(x: Traced, op: Unary) -> Default | None:
    """A bound is stored only if it lies on the far side of the input's range."""
    lowest, highest = op.parameters
    return ranges.kept(
        x, ("min", lowest if lowest > 0 else 0), ("max", highest if highest < 0 else 0)
    )


def _unary(x: Traced, op: Unary, quant: Any, dtype: Any, rule: Rule = _tightest) -> Traced:
    check_operand("x", x, "float64")
    return x.then(op, to=ranges.encoding(x, quant, dtype, rule(x, op)))


def _plain(name: str, doc: str, op: Unary | None = None, rule: Rule = _tightest) -> Function:
    """The operator for a function without parameters."""

    def function(
        x: Operand,
        *,
        quant: Quantization | None = None,
        dtype: DTypeLike | None = None,
        out: Operand = None,
    ) -> Operand:
        return _unary(x, op or Unary(name), quant, dtype, rule)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return operator("x")(function)


relu = _plain("relu", "max(0, x)", Unary("clip", (0, math.inf)), _kept)
relu6 = _plain("relu6", "min(6, max(0, x))", Unary("clip", (0, 6)), _kept)
hard_swish = _plain("hard_swish", "x · min(6, max(0, x + 3)) / 6")
hard_sigmoid = _plain(
    "hard_sigmoid", "min(6, max(0, x + 3)) / 6", Unary("hard_sigmoid", (1 / 6, 0.5))
)
sigmoid = _plain("sigmoid", "1 / (1 + e⁻ˣ)", rule=lambda x, op: ranges.unit)
tanh = _plain("tanh", "The hyperbolic tangent.", rule=lambda x, op: ranges.signed_unit)
gelu = _plain("gelu", "x · (1 + erf(x / √2)) / 2")
softplus = _plain("softplus", "ln(1 + eˣ)")
abs = _plain("abs", "|x|")
negative = _plain("negative", "-x")
square = _plain("square", "x²")
sqrt = _plain("sqrt", "√x. A quantized result is zero where x is negative.")
rsqrt = _plain("rsqrt", "1 / √x. A quantized result needs `quant`.", rule=_required)
exp = _plain("exp", "eˣ. A quantized result needs `quant`.", rule=_required)
log = _plain("log", "ln x. A quantized result needs `quant`.", rule=_required)


@operator("x")
def clip(
    x: Operand,
    min: float | None = None,
    max: float | None = None,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """Limit the real values. A bound that is None does not apply."""
    lowest = -math.inf if min is None else real("min", min, finite=False)
    highest = math.inf if max is None else real("max", max, finite=False)
    if lowest > highest:
        raise InvalidValueError(f"min={min} is above max={max}")
    return _unary(x, Unary("clip", (lowest, highest)), quant, dtype, _kept)


@operator("x")
def leaky_relu(
    x: Operand,
    alpha: float = 0.01,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """x where it is positive, and alpha · x elsewhere."""
    return _unary(x, Unary("leaky_relu", (real("alpha", alpha),)), quant, dtype)


@operator("x")
def swish(
    x: Operand,
    beta: float = 1.0,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """x · sigmoid(beta · x)"""
    return _unary(x, Unary("swish", (real("beta", beta),)), quant, dtype)


@operator("x")
def elu(
    x: Operand,
    alpha: float = 1.0,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """x where it is positive, and alpha · (eˣ - 1) elsewhere."""
    return _unary(x, Unary("elu", (real("alpha", alpha),)), quant, dtype)


@operator("x")
def linear(
    x: Operand,
    a: float,
    b: float = 0.0,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """a · x + b"""
    return _unary(x, Unary("linear", (real("a", a), real("b", b))), quant, dtype)


def apply(
    x: Operand,
    fn: Callable[[Array], Any],
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """Any elementwise function of NumPy arrays, at the speed of a table.

    `fn` gets the float64 value of every code. It is asked at each call, in case its answer has
    changed, and once by `compile`.
    """
    with naming("apply"):
        x = as_operand("x", x)
        if not callable(fn):
            raise InvalidTypeError(f"fn must be a function, got {fn!r}")
        if isinstance(x, np.ndarray) and x.dtype.kind == "f":
            values = _results(fn, x.copy()).astype(x.dtype)
            return requantize(values, quant, dtype=dtype, out=out)
        if getattr(x, "quant", None) is None or x.quant.axis is not None:
            raise InvalidTypeError(f"x must be quantized per tensor, got {spec_of(x)}")
        results = _results(fn, ranges.table_values(x.dtype, x.quant))
    return _apply(x, results.tobytes(), quant=quant, dtype=dtype, out=out)


def _results(fn: Callable[[Array], Any], values: Array) -> Array:
    with np.errstate(all="ignore"):
        results = np.asarray(fn(values))
    if results.shape != values.shape or results.dtype.kind not in "biuf":
        raise InvalidValueError(
            f"fn={fn!r} must give a real number for each element, but took shape {values.shape} "
            f"to {results.dtype} of shape {results.shape}"
        )
    return results.astype(np.float64)


@operator("x")
def _apply(
    x: Operand,
    results: bytes,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    values = np.frombuffer(results)
    to = ranges.per_tensor(ranges.encoding(x, quant, dtype, ranges.tightest(values)))
    return x.then(Lookup(quantize(values, Spec(values.shape, *to)).tobytes(), ("apply",)), to=to)
