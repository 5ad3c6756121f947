"""Every public operator against float64, on each type and on awkward arrays."""

import functools
import math

import numpy as np
import pytest

import zeropoint as zp
from tests.arrays import CODES, assert_near, assert_same, every_way, i8, random_codes, reals, u8
from tests.support import random_quant

Q = zp.Quantization
every_type = pytest.mark.parametrize("dtype", CODES)


def logistic(x):
    return 1 / (1 + np.exp(-x))


#: Each function's arguments and formula.
FUNCTIONS = {
    "relu": ((), lambda x: np.maximum(x, 0)),
    "relu6": ((), lambda x: np.clip(x, 0, 6)),
    "clip": ((-1.3, 2.1), lambda x: np.clip(x, -1.3, 2.1)),
    "leaky_relu": ((0.2,), lambda x: np.where(x > 0, x, 0.2 * x)),
    "hard_swish": ((), lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "hard_sigmoid": ((), lambda x: np.clip(x + 3, 0, 6) / 6),
    "sigmoid": ((), logistic),
    "tanh": ((), np.tanh),
    "swish": ((1.7,), lambda x: x * logistic(1.7 * x)),
    "gelu": ((), lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
    "elu": ((0.6,), lambda x: np.where(x > 0, x, 0.6 * np.expm1(x))),
    "softplus": ((), lambda x: np.logaddexp(0, x)),
    "abs": ((), np.abs),
    "negative": ((), np.negative),
    "square": ((), np.square),
    "sqrt": ((), np.sqrt),
    "rsqrt": ((), lambda x: 1 / np.sqrt(x)),
    "exp": ((), np.exp),
    "log": ((), np.log),
    "linear": ((-0.4, 1.5), lambda x: 1.5 - 0.4 * x),
    "requantize": ((), lambda x: x),
    "apply": ((np.cbrt,), np.cbrt),
}
PAIRS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
}


def formula(name, x):
    with np.errstate(all="ignore"):
        return FUNCTIONS[name][1](reals(x))


@every_type
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_codes(rng, name, dtype):
    function, arguments = getattr(zp, name), FUNCTIONS[name][0]
    x = random_codes(rng, (3, 1000), dtype)
    # Outside its domain a function gives zero, and a pole saturates.
    exact = np.nan_to_num(formula(name, x), posinf=1e30, neginf=-1e30)
    quant = random_quant(rng, dtype, x.quant.scale * rng.uniform(0.3, 3))
    assert_near(every_way(lambda x: function(x, *arguments, quant=quant), x), exact)
    if name not in ("exp", "log", "rsqrt"):
        assert_near(function(x, *arguments), exact, saturating=name in ("sigmoid", "tanh"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_floats_and_to_floats(rng, name):
    function, arguments = getattr(zp, name), FUNCTIONS[name][0]
    codes = random_codes(rng, (77,))
    for x in (codes, codes.dequantize(), codes.dequantize().astype(np.float16)):
        y = function(x, *arguments, **({"dtype": np.float32} if x is codes else {}))
        assert y.dtype == (np.float32 if x is codes else x.dtype)
        with np.errstate(over="ignore"):
            expected, tolerance = formula(name, x).astype(y.dtype), 16 * np.finfo(y.dtype).eps
        np.testing.assert_allclose(y, expected, tolerance, tolerance)


@every_type
@pytest.mark.parametrize("name", PAIRS)
def test_functions_of_two_arrays(rng, name, dtype):
    function, a = getattr(zp, name), random_codes(rng, (2, 9, 19), dtype)
    for b in (random_codes(rng, a.shape, dtype), random_codes(rng, (2, 1, 19), np.uint8)):
        exact = PAIRS[name](reals(a), reals(b))
        assert_near(every_way(function, a, b), exact, saturating=False)
        assert_near(function(a, b, quant=a.quant), exact)
    assert_near(function(a, -0.37), PAIRS[name](reals(a), -0.37), saturating=False)


def test_python_operators(rng):
    a, b = random_codes(rng, (4, 5)), random_codes(rng, (5,), np.uint8)
    weights = np.float32([1, -2, 3, 0.5, 0])
    functions = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: -a]
    functions += [lambda a, b: 2 - a, lambda a, b: 0.5 * b, lambda a, b: abs(a)]
    for function in functions:
        assert_near(every_way(function, a, b), function(reals(a), reals(b)), saturating=False)
    scaled = every_way(lambda a: a * weights, a)
    assert_near(scaled, reals(a) * weights, saturating=False)


@every_type
def test_default_quantizations(rng, dtype):
    x, info = random_codes(rng, (1, 4, 4, 3), dtype), np.iinfo(dtype)
    levels, middle = 2**info.bits, (info.min + info.max + 1) // 2
    kept = [zp.relu(x), zp.max_pool2d(x, 2), zp.avg_pool2d(x, 2), zp.mean(x, 1), zp.resize(x, 3)]
    kept += [zp.min(x), zp.max(x), zp.pad(x, 1), zp.transpose(x), zp.concatenate([x, x])]
    assert {y.quant for y in kept} == {x.quant}
    assert zp.sigmoid(x).quant == zp.softmax(x).quant == Q(1 / levels, info.min)
    assert zp.tanh(x).quant == Q(2 / levels, middle)


def test_a_default_range_is_the_tightest():
    y = zp.square(i8([-128, 0, 127], 0.5))
    assert y.codes.tolist()[:2] == [127, -128]
    y = u8([0, 255]) - u8([255, 0], 2)
    assert y.codes.tolist() == [0, 255]


REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "min": np.min,
    "max": np.max,
    "sum_squares": lambda x, *axis, **options: np.sum(x * x, *axis, **options),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_every_type(rng, name):
    function, shape = getattr(zp, name), (2, 3, 4)
    for dtype, axis in zip(CODES, (-1, (0, 2), [1], None), strict=True):
        x = random_codes(rng, shape, dtype)
        exact = REDUCTIONS[name](reals(x), tuple(axis) if axis == [1] else axis, keepdims=True)
        quant = zp.quantize(exact, dtype=dtype).quant
        assert_near(function(x, axis, True, quant=quant), exact)
        np.testing.assert_allclose(function(x, axis, True, dtype=np.float32), exact, 1e-6)
    whole = rng.integers(-3, 4, shape)
    for dtype in (np.float32, np.float16, np.int32):
        y = function(whole.astype(dtype), 2)
        np.testing.assert_array_equal(y, REDUCTIONS[name](whole, 2).round(9 * (dtype != np.int32)))
        assert y.dtype == dtype


def test_indices_and_complex_sums(rng):
    x = random_codes(rng, (5, 6, 70))
    for axis in (None, 0, -1):
        assert_same(zp.argmax(x, axis), np.asarray(x.codes.argmax(axis)))
        assert_same(zp.argmin(x.dequantize(), axis, True), x.codes.argmin(axis, keepdims=True))
    numbers = (x.codes + 1j * x.codes[::-1]).astype(np.complex64)
    assert_same(zp.sum(numbers, 1), numbers.sum(1))


def test_pooling_indices_name_the_first_maximum():
    x = u8([[1, 7, 7, 0], [7, 2, 3, 9]]).reshape(1, 1, 2, 4)
    maxima, places = zp.max_pool2d(x, 2, layout="NCHW", return_indices=True)
    assert maxima.codes.ravel().tolist() == [7, 9]
    assert_same(places, np.int64([[[[1, 7]]]]))


@pytest.mark.parametrize(
    ("padding", "explicit"),
    [(1, ((1, 1), (1, 1))), ([0, 2], ((0, 0), (2, 2))), ("same", ((0, 1), (1, 1))), ("valid", 0)],
)
def test_spellings_of_padding(rng, padding, explicit):
    x = random_codes(rng, (1, 6, 7, 3))
    assert_same(zp.avg_pool2d(x, [3, 3], 2, padding), zp.avg_pool2d(x, 3, (2, 2), explicit))


IMAGES = {
    "max": functools.partial(zp.max_pool2d, window=3, stride=2, padding=1),
    "avg": functools.partial(zp.avg_pool2d, window=(2, 3), ceil_mode=True),
    "l2": functools.partial(zp.l2_pool2d, window=2),
    "bilinear": functools.partial(zp.resize, size=(11, 7), border=0.0),
    "area": functools.partial(zp.resize, size=(4, 3), mode="area"),
}


@pytest.mark.parametrize("function", IMAGES.values(), ids=IMAGES)
def test_layout_and_signedness_change_no_value(rng, function):
    x = random_codes(rng, (2, 9, 10, 3), np.uint8)
    y = every_way(function, x)
    planar = every_way(functools.partial(function, layout="NCHW"), x.transpose(0, 3, 1, 2))
    assert_same(planar.transpose(0, 2, 3, 1), y)
    np.testing.assert_array_equal(reals(function(zp.requantize(x, dtype=np.int8))), reals(y))
    assert_near(y, function(x.dequantize()), saturating=False)
    np.testing.assert_allclose(function(zp.dequantize(x, np.float16)), reals(y), atol=0.05)


@every_type
def test_softmax(rng, dtype):
    x = random_codes(rng, (3, 21, 5), dtype)
    for axis in (1, -1):
        logs = reals(x) - np.logaddexp.reduce(reals(x), axis, keepdims=True)
        assert_near(zp.softmax(x, axis), np.exp(logs))
        assert_near(zp.log_softmax(x, axis), logs, saturating=False)


def convolved(x, w, stride, padding):
    x = np.pad(x, ((0, 0), (padding,) * 2, (padding,) * 2, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[1:3], (1, 2))
    return np.einsum("nyxchw,ohwc->nyxo", windows[:, ::stride, ::stride], w)


@every_type
def test_convolutions(rng, dtype):
    x, bias = random_codes(rng, (2, 7, 6, 5), dtype), rng.standard_normal(19).astype(np.float32)
    w = zp.quantize(rng.standard_normal((19, 3, 2, 5)), dtype=np.uint8, axis=0)
    unit = np.float64(x.quant.scale) * w.quant.scale
    exact = convolved(reals(x), reals(w), 2, 1) + np.rint(bias / unit) * unit
    quant = zp.quantize(exact, dtype=dtype).quant
    y = every_way(lambda x: zp.conv2d(x, w, bias, 2, 1, quant=quant), x)
    assert_near(y, exact)
    steps, planar = np.rint(bias / unit).astype(np.int32), x.transpose(0, 3, 1, 2)
    y_planar = zp.conv2d(planar, w, steps, 2, 1, layout="NCHW", quant=quant)
    assert_same(y_planar.transpose(0, 2, 3, 1), y)

    spread = np.zeros((2, 13, 11, 5))
    spread[:, ::2, ::2] = reals(x)
    exact = convolved(spread, reals(w)[:, ::-1, ::-1], 1, 2)[:, :, 1:-1]
    y = zp.conv_transpose2d(x, w, stride=2, dtype=np.float32)
    np.testing.assert_allclose(y, exact, 1e-5)


@pytest.mark.parametrize(
    "shapes", [((5, 19), (19, 3)), ((2, 1, 4, 7), (3, 7, 6)), ((7,), (2, 7, 3)), ((4, 7), (7,))]
)
def test_matrix_products(rng, shapes):
    a, b = random_codes(rng, shapes[0], np.uint8), random_codes(rng, shapes[1])
    exact = reals(a) @ reals(b)
    matmul = functools.partial(zp.matmul, quant=zp.quantize(exact, dtype=np.uint8).quant)
    y = every_way(matmul, a, b)
    assert_near(y, exact)
    assert_same(zp.compile(lambda a: matmul(a, b), a)(a), y)
    assert_same(zp.compile(lambda b: matmul(a, b), b)(b), y)


@pytest.mark.parametrize("axis", [None, 1])
def test_movement_follows_numpy(rng, axis):
    x = zp.quantize(rng.standard_normal((4, 3, 5)), axis=axis)
    keys = [1, (..., -1), np.s_[::-1, 1:, None, 1::2], np.s_[:, [2, 0, 0]], np.s_[0, :, [1, 4]]]
    for key in keys:
        np.testing.assert_array_equal(reals(every_way(lambda x, k=key: x[k], x)), reals(x)[key])
    widths = [(1, 0), (0, 0), (2, 3)]
    for y, expected in [
        (zp.reshape(x, (2, 2, 3, -1)), reals(x).reshape(2, 2, 3, 5)),
        (zp.transpose(x), reals(x).T),
        (zp.pad(x, widths), np.pad(reals(x), widths)),
        (zp.pad(x, widths, mode="reflect"), np.pad(reals(x), widths, "reflect")),
        (zp.concatenate([x, x], -1), np.concatenate([reals(x)] * 2, -1)),
    ]:
        np.testing.assert_array_equal(reals(y), expected)


def test_joined_arrays_lose_no_range(rng):
    parts = [random_codes(rng, (9, n), dtype) for n, dtype in enumerate(CODES[:2], 1)]
    y = every_way(lambda *parts: zp.concatenate(parts, 1), *parts)
    assert_near(y, np.hstack([reals(part) for part in parts]), saturating=False)


SAMPLES = {
    "table": zp.hard_swish,
    "clamp": zp.relu,
    "add": lambda x, **out: zp.add(x, x[..., ::-1, :], **out),
    "pool": functools.partial(zp.avg_pool2d, window=3, stride=1, padding=1),
    "resize": functools.partial(zp.resize, size=(6, 7), coordinates="align_corners"),
    "softmax": zp.softmax,
    "reduce": functools.partial(zp.mean, axis=1),
    "transpose": zp.transpose,
}
each_sample = pytest.mark.parametrize("function", SAMPLES.values(), ids=SAMPLES)


@each_sample
def test_strided_and_read_only_arrays(rng, function):
    x = random_codes(rng, (2, 6, 7, 19))
    expected, frozen = function(x), x.codes.copy()
    frozen.flags.writeable = False
    spaced = np.repeat(x.codes, 2, axis=3)[..., ::2]
    for codes in (frozen, spaced, np.asfortranarray(x.codes), x.codes[::-1].copy()[::-1]):
        assert_same(function(zp.QArray(codes, x.quant)), expected)
    wide = np.zeros((*expected.shape, 2), np.int8)
    out = zp.QArray(wide[..., 0], expected.quant)
    assert function(x, out=out) is out
    assert_same(out, expected)
    assert not wide[..., 1].any()


@each_sample
@pytest.mark.parametrize("shift", [0, 1, -70])
def test_out_may_overlap_the_input(rng, function, shift):
    x = random_codes(rng, (2, 6, 7, 19))
    expected, program = function(x), zp.compile(function, x)
    for call in (function, program):
        memory = np.pad(x.codes.ravel(), 100)
        source = zp.QArray(memory[100:-100].reshape(x.shape), x.quant)
        codes = memory[100 + shift :][: expected.size].reshape(expected.shape)
        assert_same(call(source, out=zp.QArray(codes, expected.quant)), expected)


@each_sample
@pytest.mark.parametrize("shape", [(0, 6, 7, 3), (1, 6, 7, 0)])
def test_empty_arrays(rng, function, shape):
    assert every_way(function, random_codes(rng, shape)).size == 0


def test_arrays_of_rank_zero():
    x = i8(-20, 0.1)
    assert_near(every_way(zp.tanh, x), np.tanh(-2.0))
    assert_near(every_way(lambda x: x * x, x), 4.0)
    assert_same(every_way(zp.mean, x), x)
    assert_same(zp.quantize(-2, x.quant), x)


def test_reducing_no_elements():
    x = i8(np.zeros((2, 0)))
    assert zp.sum(x, 1, quant=Q(0.5, 3)).codes.tolist() == [3, 3]
    assert zp.prod(x, 1, quant=Q(0.5, 3)).codes.tolist() == [5, 5]
