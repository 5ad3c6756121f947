"""Functions of one or two tensors, and logic."""

import numpy as np

from tests.support import random_array
from zeropoint.quant import Spec, code_range

from .case import case, every_code


@case("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ABS", "HARD_SWISH", "ELU", "QUANTIZE")
@case("NEG", "SQUARE", "FLOOR", "CEIL", "ROUND", "SIGN", "SIN", "COS", "LEAKY_RELU", "GELU")
def _(c, name):
    scale = c.scale()
    x, quant = every_code(c, c.quant(scale)), c.quant(scale / c.ratio())
    if name == "LEAKY_RELU":
        c.add(name, [x], quant, "LeakyRelu", alpha=c.ratio(0.2))
    elif name == "GELU":
        c.add(name, [x], quant, "Gelu", approximate=c.pick(False, True))
    else:
        c.add(name, [x], quant)


@case("EXP", "LOG", "SQRT", "RSQRT")
def _(c, name):
    quant = c.quant(c.scale(-8, -6))
    lowest = None if name == "EXP" else 0.01 if c.real else quant.zero_point + 1 + 4000 * c.wide
    c.add(name, [every_code(c, quant, lowest=lowest)], c.quant(c.scale(-6, -4)))


@case("LOGISTIC", "TANH")
def _(c, name):
    x = every_code(c, c.quant(c.pick(c.scale(-6, -2), 2.0 ** c.size(-4, -3) / 256**c.wide)))
    if c.wide or c.real:
        c.add(name, [x], c.quant(2**-15))
    else:
        lowest = code_range(c.dtype)[0]
        c.add(
            name, [x], c.quant(*((2**-8, lowest) if name == "LOGISTIC" else (2**-7, lowest + 128)))
        )


@case("QUANTIZE from float")
def _(c, name):
    quant = c.quant(c.scale())
    values = np.arange(-600, 600) / 2 * quant.scale
    c.add(name, [c.input(values.shape, None, np.float32, values)], quant)


@case("QUANTIZE to another type")
def _(c, name):
    scale = c.scale()
    dtype = np.int8 if c.dtype != np.int8 else c.pick(np.uint8, np.int16)
    near = 256 if dtype == np.int16 else 1 / 256 if c.wide else 1
    quant = c.quant(scale / c.pick(c.ratio(near), near), dtype=dtype)
    c.add(name, [every_code(c, c.quant(scale))], quant, dtype=dtype)


@case("DEQUANTIZE")
def _(c, name):
    c.add(name, [every_code(c, c.quant(c.scale()))], None, dtype=np.float32)


@case("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "PRELU", "POW")
def _(c, name):
    first = c.scale()
    second, last = first * c.ratio(), first / c.ratio(0.5)
    if name in ("MUL", "SQUARED_DIFFERENCE"):
        last = first * second / c.ratio(2**-6 / 256**c.wide)
    elif name == "PRELU":
        second = c.ratio(2**-7)
    elif name == "DIV":
        last = first / second / c.ratio(16 * 256**c.wide)
    quants = [c.quant(scale) for scale in (first, second, last)]
    if name in ("MAXIMUM", "MINIMUM"):
        quants = quants[:1] * 3
    shape = (2, 5, 17, 24)
    other = c.pick(shape, (24,), (2, 1, 17, 1), (1,))
    values = random_array(c.rng, Spec(other, np.int8 if c.wide and name == "PRELU" else c.dtype))
    if name == "DIV" and not c.real:
        values[values == quants[1].zero_point] += 1
    a = c.input(shape, quants[0])
    if name == "POW" and c.real:
        c.arrays[0] = np.abs(c.arrays[0]) + 0.1
    b = c.pick(c.constant, lambda v, q: c.input(other, q, v.dtype, v))(values, quants[1])
    if name in ("ADD", "SUB", "MUL", "DIV"):
        c.add(name, [a, b], quants[2], name.title(), **c.activation())
    else:
        c.add(name, [a, b], quants[2])


@case("ADD_N")
def _(c, name):
    c.add(name, [c.input((3, 5), c.quant(1)) for _ in range(c.size(2, 4))], c.quant(1))


@case("FLOOR_DIV", "FLOOR_MOD", *(f"{name} of integers" for name in ("ADD", "SUB", "MUL", "DIV")))
def _(c, name):
    a = c.input((5, 40), None, values=c.rng.integers(-999, 999, (5, 40)))
    b = c.input((40,), None, values=c.rng.integers(1, 30, 40) * c.rng.choice([-1, 1], 40))
    c.add(name, [a, b], None, name.title().replace("_", ""))


@case("CAST")
def _(c, name):
    x = c.input((300,), None, values=c.rng.uniform(0, 127, 300))
    c.add(name, [x], None, dtype=c.pick(np.uint8, np.int32, np.int64, np.float32, bool))


@case("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def _(c, name):
    quant = c.quant(scale := c.scale(-7, -5))
    quants = quant, quant if c.wide else c.pick(quant, c.quant(scale * c.ratio()))
    a, b = (
        c.input(shape, q, values=c.rng.integers(-20, 21, shape) + (q.zero_point if q else 0))
        for shape, q in zip(((7, 30), c.pick((7, 30), (30,), (7, 1))), quants, strict=True)
    )
    c.add(name, [a, b], None, dtype=bool)


def truths(c, *shape, share=0.5):
    return c.input(shape, None, bool, c.rng.random(shape) < share)


@case("LOGICAL_NOT", "LOGICAL_AND", "LOGICAL_OR")
def _(c, name):
    c.add(name, [truths(c, 5, 30)] + ([] if "NOT" in name else [truths(c, 30)]), None)


@case("REDUCE_ANY", "REDUCE_ALL")
def _(c, name):
    x = truths(c, 4, 5, 30, share=0.1 if name == "REDUCE_ANY" else 0.9)
    axes = c.constant(c.pick([1], [0, 1], [-1]))
    c.add(name, [x, axes], None, "Reducer", keepDims=c.pick(False, True))


@case("SELECT", "SELECT_V2")
def _(c, name):
    quant, old = c.quant(c.scale()), name == "SELECT"
    condition = truths(c, *c.pick((6, 30), (6,) if old else (30,)))
    inputs = [c.input((6, 30), quant), c.input((6, 30) if old else c.pick((6, 1), ()), quant)]
    c.add(name, [condition, *inputs], quant)


@case("ONE_HOT")
def _(c, name):
    indices = c.input((3, 4), None, np.int32, c.rng.integers(-1, 8, (3, 4)))
    marks = [c.constant(c.dtype.type(value)) for value in (5, 2)]
    c.add(name, [indices, c.constant(7), *marks], None, "OneHot", axis=c.size(-1, 2))
