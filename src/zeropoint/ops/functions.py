"""The formulas of the elementwise functions.

References evaluate them on NumPy arrays and kernels on vector values, through `Maths`.
"""

import math
from collections.abc import Callable
from typing import Any

from .portable import Maths


def _trunc(m: Maths, x: Any) -> Any:
    whole = m.floor(m.abs(x))
    return m.where(x < 0, -whole, whole)


def _round_away(m: Maths, x: Any) -> Any:
    whole = _trunc(m, x)
    return m.where(m.abs(x - whole) >= 0.5, m.where(x < 0, whole - 1, whole + 1), whole)


def _sign(m: Maths, x: Any) -> Any:
    """With no −1, which an unsigned type cannot hold."""
    unit = m.where((x > 0) | (x < 0), 1, x)
    return m.where(x < 0, -unit, unit)


def _sigmoid(m: Maths, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))


def _tanh(m: Maths, x: Any) -> Any:
    grown = m.expm1(2 * m.clip(x, -20, 20))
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
    return m.where(
        base < 0, m.where(m.equal(m.floor(exponent), exponent), signed, math.nan), result
    )


#: Each formula takes the primitives, x, and then the function's parameters.
UNARY: dict[str, Callable[..., Any]] = {
    "requantize": lambda m, x: x,
    "clip": lambda m, x, min, max: m.clip(x, min, max),
    "linear": lambda m, x, a, b: a * x + b,
    "leaky_relu": lambda m, x, alpha: m.where(x > 0, x, alpha * x),
    "hard_sigmoid": lambda m, x, alpha, beta: m.clip(alpha * x + beta, 0, 1),
    "hard_swish": lambda m, x: x * (m.clip(x + 3, 0, 6) * (1 / 6)),
    "softsign": lambda m, x: x / (1 + m.abs(x)),
    "abs": lambda m, x: m.abs(x),
    "negative": lambda m, x: -x,
    "sign": _sign,
    "square": lambda m, x: x * x,
    "sqrt": lambda m, x: m.sqrt(x),
    "rsqrt": lambda m, x: 1 / m.sqrt(x),
    "reciprocal": lambda m, x: 1 / x,
    "floor": lambda m, x: m.floor(x),
    "ceil": lambda m, x: -m.floor(-x),
    "trunc": _trunc,
    "round": lambda m, x: m.rint(x),
    "round_away": _round_away,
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

#: The functions that are defined in float64. A kernel gives their float results to rounding error.
TRANSCENDENTAL = frozenset(
    {"exp", "log", "erf", "sin", "cos", "power"}
    | {"sigmoid", "tanh", "swish", "gelu", "gelu_tanh", "elu", "softplus", "mish"}
)

#: The one-input functions that also take plain integers to plain integers, which wrap.
ON_INTEGERS = frozenset({"requantize", "clip", "abs", "negative", "sign", "square"})
