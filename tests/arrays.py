"""Quantized arrays for tests of the public operators, and checks of their results."""

import numpy as np

import zeropoint as zp
from tests.support import random_array, random_quant
from zeropoint.quant import code_range

BYTES = [np.int8, np.uint8]
CODES = [*BYTES, np.int16, np.uint16]


def i8(codes, scale=1.0, zero_point=0):
    return zp.QArray(np.array(codes, np.int8), zp.Quantization(scale, zero_point))


def u8(codes, scale=1.0, zero_point=0):
    return zp.QArray(np.array(codes, np.uint8), zp.Quantization(scale, zero_point))


def random_codes(rng, shape, dtype=np.int8, quant=None):
    """By default the real values span a few units, whatever the width of the codes."""
    levels = 256 ** np.dtype(dtype).itemsize
    quant = quant or random_quant(rng, dtype, rng.uniform(4, 16) / levels)
    return zp.QArray(random_array(rng, zp.Spec(shape, dtype)), quant)


def reals(x):
    """The float64 values of an array, computed without the library."""
    if not isinstance(x, zp.QArray):
        return np.asarray(x, np.float64)
    shape = [-1 if axis == x.quant.axis else 1 for axis in range(x.ndim)]
    scale, zero_point = (np.reshape(n, shape) for n in (x.quant.scale, x.quant.zero_point))
    return (x.codes.astype(np.float64) - zero_point) * scale


def assert_near(y, exact, *, saturating=True):
    """`y` holds the real values `exact`, rounded once and, if allowed, saturated once."""
    steps = np.asarray(exact) / y.quant.scale + y.quant.zero_point
    assert y.shape == steps.shape
    steps = np.clip(steps, *code_range(y.dtype)) if saturating else steps
    assert np.abs(y.codes - steps).max(initial=0) <= (0.51 if y.dtype.itemsize == 1 else 1)


def assert_same(a, b):
    """Equal in type, quantization, shape and bytes."""
    assert getattr(a, "quant", None) == getattr(b, "quant", None)
    np.testing.assert_array_equal(getattr(a, "codes", a), getattr(b, "codes", b), strict=True)


def kernels(function, *arrays, **options):
    return [step.kernel for step in zp.compile(function, *arrays, **options).explain()]


def every_way(function, *arrays):
    """The function's result, which direct calls, compiled code and the reference must share."""
    result = function(*arrays)
    for device in ("cpu", "reference"):
        assert_same(zp.compile(function, *arrays, device=device)(*arrays), result)
    return result
