"""What the cases are written with."""

import copy

import numpy as np

from tests.support import random_array
from tests.tflite_writer import Writer, schema
from zeropoint.loaders.tflite import read_tflite
from zeropoint.quant import CODE_TYPES, Quantization, Spec, code_range

CASES = {}


class Case:
    """A model under construction, with an array for each of its inputs."""

    def __init__(self, rng, dtype, variant=""):
        self.rng, self.dtype, self.variant = rng, np.dtype(dtype), variant
        self.writer, self.arrays, self.outputs = Writer(), [], []
        self.real = self.dtype.kind == "f"
        self.wide = self.dtype == np.int16
        self.on_boundaries = rng.random() < 0.5

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, lowest, highest):
        return int(self.rng.integers(lowest, highest + 1))

    def scale(self, lowest=-7, highest=-3):
        return float(np.float32(2 ** self.rng.uniform(lowest, highest) / 256**self.wide))

    def ratio(self, near=1.0):
        ratio = near * 2 ** self.rng.uniform(-1, 1)
        fraction, exponent = np.frexp(ratio)
        return (
            float(np.ldexp(np.rint(fraction * 16) / 16, exponent)) if self.on_boundaries else ratio
        )

    def quant(self, scale, zero_point=None, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype not in CODE_TYPES:
            return None
        if zero_point is None:
            lowest, highest = code_range(dtype)
            zero_point = 0 if dtype == np.int16 else self.size(lowest + 64, highest - 64)
        return Quantization(scale, zero_point)

    def input(self, shape, quant, dtype=None, values=None):
        spec = Spec(shape, dtype or self.dtype, quant)
        values = random_array(self.rng, spec) if values is None else values
        self.arrays.append(np.asarray(values, spec.dtype))
        return self.writer.input(shape, spec.dtype, quant)

    def constant(self, values, quant=None):
        return self.writer.constant(values, quant)

    def output(self, quant, dtype=None):
        self.outputs.append(self.writer.tensor((), dtype or self.dtype, quant))
        return self.outputs[-1]

    def add(self, name, inputs, quant, options=None, dtype=None, **fields):
        return self.writer.add(name, inputs, [self.output(quant, dtype)], options, **fields)

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def finish(self):
        """The file. TFLite Micro needs the outputs' shapes, which the other runtimes infer."""
        source = read_tflite(self.writer.finish(*self.outputs))
        results = source.build(source.default_shapes).graph.outputs
        for index, result in zip(self.outputs, results, strict=False):
            self.writer.graph.tensors[index].shape = list(result.shape)
        return self.writer.finish(*self.outputs)

    def in_floats(self):
        """The same model on real values, and its inputs. It must have no quantized constants."""
        twin, arrays = copy.deepcopy(self.writer), list(self.arrays)
        for index, tensor in enumerate(twin.graph.tensors):
            if (quant := tensor.quantization) is not None:
                assert not tensor.buffer
                tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
                if index in twin.graph.inputs:
                    at = twin.graph.inputs.index(index)
                    arrays[at] = (arrays[at] - np.float32(quant.zeroPoint[0])) * quant.scale[0]
        return twin.finish(*self.outputs), arrays


def make(name, dtype, rng):
    operator, _, variant = name.partition(" ")
    case = Case(rng, dtype, variant)
    CASES[name](case, operator)
    return case


def case(*names):
    """After a space, a name may tell variants of one operator apart."""
    return lambda function: CASES.update(dict.fromkeys(names, function)) or function


def every_code(c, quant, shape=(1, 4, 8, 8), lowest=None):
    if c.real or c.wide:
        values = random_array(c.rng, Spec((1, 16, 32, 8), c.dtype))
    else:
        values = np.arange(256, dtype=np.uint8).view(c.dtype).reshape(shape)
    return c.input(
        values.shape, quant, values=values if lowest is None else np.maximum(values, lowest)
    )
