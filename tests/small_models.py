"""Small .tflite files whose results are easy to work out."""

import numpy as np

from tests.tflite_writer import Writer
from zeropoint import Quantization

UNITS, HALVES = Quantization(1.0), Quantization(0.5, 3)


def adder(shape=(2,), dtype=np.int8, quant=UNITS):
    """sum = a + b and difference = a - b. The signature "reverse" has other names and orders."""
    writer = Writer()
    a, b = (writer.input(shape, dtype, quant, name=name) for name in "ab")
    total, difference = (writer.tensor(shape, dtype, quant, name=n) for n in ("sum", "difference"))
    writer.add("ADD", [a, b], [total], "Add")
    writer.add("SUB", [a, b], [difference], "Sub")
    writer.signature("reverse", {"right": b, "left": a}, {"minus": difference, "plus": total})
    return writer.finish(total, difference)


def colours():
    """The mean red, green and blue of an 8×8 picture, as the scores of three classes."""
    writer = Writer()
    picture = writer.input((1, 8, 8, 3), np.uint8, UNITS, name="picture")
    means = writer.tensor((1, 3), np.uint8, UNITS, name="means")
    writer.add("MEAN", [picture, writer.constant([1, 2])], [means], "Reducer")
    return writer.finish(means)


def convolutions(names=("first", "second", "third"), side=8, channels=8, skip=0):
    """A chain of 3×3 convolutions with a free batch, then a ReLU that fusion removes.

    `skip` leaves out the first ones.
    """
    rng, writer = np.random.default_rng(0), Writer()
    shape = (None, side, side, channels)
    x = writer.input(shape, np.int8, HALVES, name="x")
    all_weights = rng.integers(-127, 128, (len(names), channels, 3, 3, channels), np.int8)
    for name, weights in zip(names[skip:], all_weights[skip:], strict=True):
        operands = (
            writer.constant(weights, Quantization(0.0045 / channels**0.5)),
            writer.constant(np.zeros(channels, np.int32), Quantization(0.00225 / channels**0.5)),
        )
        y = writer.tensor(shape, np.int8, HALVES, name=name)
        writer.add("CONV_2D", [x, *operands], [y], "Conv2D", strideH=1, strideW=1)
        x = y
    y = writer.tensor(shape, np.int8, HALVES, name="y")
    writer.add("RELU", [x], [y])
    return writer.finish(y)


def unsupported():
    """Two nodes that no runtime has."""
    writer = Writer()
    x = writer.input((4,), np.int8, HALVES)
    for name in ("Frobnicate", "Transmogrify"):
        y = writer.tensor((4,), np.int8, HALVES)
        writer.add(name, [x], [y])
        x = y
    return writer.finish(x)


def streaming():
    """The last three inputs, plus a variable that keeps its first value."""
    writer = Writer()
    with writer.subgraph() as first_values:
        for name, values in (("past", [7, 8]), ("offset", [3, 13, 23])):
            value = writer.constant(np.int8(values), HALVES)
            writer.add("ASSIGN_VARIABLE", [writer.variable(name), value], [])
    x = writer.input((1,), np.int8, HALVES)
    past, window, kept, offset, y = (writer.tensor((n,), np.int8, HALVES) for n in (2, 3, 2, 3, 3))
    writer.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=first_values)
    writer.add("READ_VARIABLE", [handle := writer.variable("past")], [past])
    writer.add("CONCATENATION", [past, x], [window], "Concatenation")
    writer.add("SLICE", [window, writer.constant([1]), writer.constant([2])], [kept])
    writer.add("ASSIGN_VARIABLE", [handle, kept], [])
    writer.add("READ_VARIABLE", [writer.variable("offset")], [offset])
    writer.add("ADD", [window, offset], [y], "Add")
    return writer.finish(y)
