"""The formulas of the elementwise functions, over a few primitives.

References evaluate them on NumPy arrays and kernels on vector values, each with primitives of
its own. So a formula without transcendental primitives gives the same bits in both.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from . import portable


class Maths(Protocol):
    """What a formula may use besides arithmetic operators and ordering comparisons."""

    def where(self, condition: Any, a: Any, b: Any, /) -> Any: ...
    def equal(self, a: Any, b: Any, /) -> Any: ...
    def abs(self, x: Any, /) -> Any: ...
    def floor(self, x: Any, /) -> Any: ...
    def rint(self, x: Any, /) -> Any: ...
    def sqrt(self, x: Any, /) -> Any: ...
    def exp(self, x: Any, /) -> Any: ...
    def expm1(self, x: Any, /) -> Any: ...
    def log(self, x: Any, /) -> Any: ...
    def erf(self, x: Any, /) -> Any: ...
    def sine(self, x: Any, quarter_turns: int, /) -> Any: ...


class _NumPyMaths:
    where = staticmethod(np.where)
    equal, abs, floor, rint, sqrt = np.equal, np.abs, np.floor, np.rint, np.sqrt
    exp, expm1 = staticmethod(portable.exp), staticmethod(portable.expm1)
    log, erf = staticmethod(portable.log), staticmethod(portable.erf)
    sine = staticmethod(portable.sine)


NUMPY: Maths = _NumPyMaths()


def _clip(m: Maths, x: Any, lowest: Any, highest: Any) -> Any:
    """NaN stays NaN."""
    x = m.where(x < lowest, lowest, x)
    return m.where(x > highest, highest, x)


def _sigmoid(m: Maths, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))


def _tanh(m: Maths, x: Any) -> Any:
    grown = m.expm1(2 * _clip(m, x, -20, 20))
    return grown / (grown + 2)


def _softplus(m: Maths, x: Any) -> Any:
    small = m.exp(-m.abs(x))
    rounded = 1 + small
    # The second term restores what rounding 1 + small has lost.
    return m.where(x < 0, 0, x) + (m.log(rounded) + (small - (rounded - 1)))


def _gelu_tanh(m: Maths, x: Any) -> Any:
    return x / (1 + m.exp(x * (1 + 0.044715 * x * x) * -math.sqrt(8 / math.pi)))


def _power(m: Maths, base: Any, exponent: Any) -> Any:
    size = m.abs(base)
    result = m.where(m.equal(exponent, 0) | m.equal(size, 1), 1, m.exp(exponent * m.log(size)))
    result = m.where(m.equal(exponent, 2), size * size, m.where(m.equal(exponent, 1), size, result))
    half = exponent * 0.5
    signed = m.where(m.equal(m.floor(half), half), result, -result)
    return m.where(base < 0, m.where(m.equal(m.floor(exponent), exponent), signed, np.nan), result)


#: Each formula takes the primitives, x, and then the function's parameters.
UNARY: dict[str, Callable[..., Any]] = {
    "requantize": lambda m, x: x,
    "clip": _clip,
    "linear": lambda m, x, a, b: a * x + b,
    "leaky_relu": lambda m, x, alpha: m.where(x > 0, x, alpha * x),
    "hard_sigmoid": lambda m, x, alpha, beta: _clip(m, alpha * x + beta, 0, 1),
    "hard_swish": lambda m, x: x * (_clip(m, x + 3, 0, 6) * (1 / 6)),
    "softsign": lambda m, x: x / (1 + m.abs(x)),
    "abs": lambda m, x: m.abs(x),
    "negative": lambda m, x: -x,
    "sign": lambda m, x: m.where(x > 0, 1, m.where(x < 0, -1, x)),
    "square": lambda m, x: x * x,
    "sqrt": lambda m, x: m.sqrt(x),
    "rsqrt": lambda m, x: 1 / m.sqrt(x),
    "reciprocal": lambda m, x: 1 / x,
    "floor": lambda m, x: m.floor(x),
    "ceil": lambda m, x: -m.floor(-x),
    "round": lambda m, x: m.rint(x),
    "exp": lambda m, x: m.exp(x),
    "log": lambda m, x: m.log(x),
    "erf": lambda m, x: m.erf(x),
    "sin": lambda m, x: m.sine(x, 0),
    "cos": lambda m, x: m.sine(x, 1),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "swish": lambda m, x, beta: x / (1 + m.exp(-beta * x)),
    "gelu": lambda m, x: 0.5 * x * (1 + m.erf(x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "elu": lambda m, x, alpha: m.where(x > 0, x, alpha * m.expm1(x)),
    "softplus": _softplus,
    "mish": lambda m, x: x * _tanh(m, _softplus(m, x)),
}

BINARY: dict[str, Callable[[Maths, Any, Any], Any]] = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - b,
    "multiply": lambda m, a, b: a * b,
    "divide": lambda m, a, b: a / b,
    "floor_divide": lambda m, a, b: m.floor(a / b),
    "minimum": lambda m, a, b: m.where(m.equal(a, a), m.where(a < b, a, b), a),
    "maximum": lambda m, a, b: m.where(m.equal(a, a), m.where(a > b, a, b), a),
    "squared_difference": lambda m, a, b: (a - b) * (a - b),
    "prelu": lambda m, a, b: m.where(a > 0, a, a * b),
    "power": _power,
}

#: The functions that a kernel computes only to rounding error, unless it has a table.
TRANSCENDENTAL = frozenset(
    {"exp", "log", "erf", "sin", "cos", "power"}
    | {"sigmoid", "tanh", "swish", "gelu", "gelu_tanh", "elu", "softplus", "mish"}
)

#: The one-input functions that also take plain integers to plain integers, which wrap.
ON_INTEGERS = frozenset({"requantize", "clip", "abs", "negative", "sign", "square"})
