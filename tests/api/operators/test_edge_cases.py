"""Small inputs on which other runtimes went wrong, with the results of real arithmetic."""

import warnings

import numpy as np
import pytest

import zeropoint as zp
from tests.arrays import every_way, i8, u8

Q, UNIT = zp.Quantization, zp.Quantization(1.0)


def image(x, height=1, channels=1):
    return x.reshape(1, height, -1, channels)


def filters(w, count=1, side=1):
    return w.reshape(count, side, side, -1)


def per_filter(w, scales, zero_points):
    return zp.QArray(w.codes, Q(scales, zero_points, axis=0))


def relu_beside_its_input(x):
    c = zp.conv2d(x, filters(i8([2])), quant=UNIT)
    return zp.add(zp.relu(c), c, quant=UNIT)


CASES = {
    "a signed sum saturates at the signed limits": (
        lambda x: zp.sum(x, 1, quant=UNIT),
        [i8([[3] * 100, [-3] * 100])],
        [127, -128],
    ),
    "a sum adds no stray half step": (
        lambda x: zp.sum(x, quant=UNIT),
        [u8([11, 12, 13], 1, 10)],
        [6],
    ),
    "an average rounds": (
        lambda x: zp.avg_pool2d(x, 2),
        [i8([[1, 2, 2, 2], [-1, -2, -2, -2]]).reshape(2, 2, 2, 1)],
        [2, -2],
    ),
    "an average rescales before it rounds": (
        lambda x: zp.avg_pool2d(x, 2, quant=Q(0.25)),
        [image(u8([0, 0, 1, 2]), 2)],
        [3],
    ),
    "counted padding is real zero": (
        lambda x: zp.avg_pool2d(x, 3, 1, 1, count_include_pad=True),
        [image(u8([118] * 4, 1, 100), 2)],
        [108] * 4,
    ),
    "other padding leaves the divisor": (
        lambda x: zp.avg_pool2d(x, 3, 1, 1),
        [image(u8([118] * 4, 1, 100), 2)],
        [118] * 4,
    ),
    "ceil mode": (
        lambda x: zp.max_pool2d(x, 2, 2, ceil_mode=True),
        [image(i8(range(-9, 0)), 3)],
        [-5, -4, -2, -1],
    ),
    "a window of one": (
        lambda x: zp.avg_pool2d(x, 1, 1),
        [image(u8([1, 2, 3, 4]), 2)],
        [1, 2, 3, 4],
    ),
    "a linear resize rounds": (lambda x: zp.resize(x, (1, 4)), [image(i8([0, 5]))], [0, 1, 4, 5]),
    "nearest picks exact pixels": (
        lambda x: zp.resize(x, (1, 300), "nearest", "asymmetric"),
        [image(u8([10, 20, 30]))],
        [10] * 100 + [20] * 100 + [30] * 100,
    ),
    "relu stays where zero is not the lowest code": (
        zp.relu,
        [i8([-20, 9, 10, 30], 0.5, 10)],
        [10, 10, 10, 30],
    ),
    "relu spares a second reader": (relu_beside_its_input, [image(i8([-4, 3]))], [-8, 12]),
    "a probability near one does not wrap": (
        zp.softmax,
        [i8([-100, 100, -100], 0.25)],
        [-128, 127, -128],
    ),
    "concatenation requantizes each part": (
        lambda a, b: zp.concatenate([a, b], quant=Q(1, 50)),
        [u8([4, 8], 0.25), u8([118, 178], 2, 128)],
        [51, 52, 30, 150],
    ),
    "add broadcasts": (
        lambda a, b: zp.add(a, b, quant=UNIT),
        [u8([[1, 2, 3]]), u8([[10], [20]])],
        [11, 12, 13, 21, 22, 23],
    ),
    "centred codes do not wrap": (
        lambda a, b: zp.add(a, b, quant=UNIT),
        [i8([100, 120], 0.5, -100), i8([-100, -96], 0.5, -100)],
        [100, 112],
    ),
    "a slice changes scale": (
        lambda x: zp.requantize(x[2:4], Q(0.25)),
        [i8([2, 4, 6, 8], 0.5)],
        [12, 16],
    ),
    "a multiplier of exactly one": (
        lambda a, b: zp.matmul(a, b, quant=UNIT),
        [u8([[7], [90]]), u8([[4]])],
        [28, 255],
    ),
    "matmul saturates": (
        lambda a, b: zp.matmul(a, b, quant=UNIT),
        [i8([[60], [-60]]), i8([[5]])],
        [127, -128],
    ),
    "sums round once": (
        lambda a, b: zp.matmul(a, b, quant=Q(4)),
        [i8([[5], [9], [13]]), i8([[1]])],
        [1, 2, 3],
    ),
    "pairs of products pass 16 bits": (
        lambda a, b: zp.matmul(a, b, dtype=np.int32),
        [u8([250] * 64), i8([120] * 64)],
        [1920000],
    ),
    "partial sums pass 16 bits": (
        lambda x: zp.conv2d(x, filters(i8([100] * 9), side=3), dtype=np.int32),
        [image(i8([100] * 9), 3)],
        [90000],
    ),
    "signed weights stay signed": (
        lambda a, b: zp.matmul(a, b, dtype=np.int32),
        [u8([10, 20]), i8([-3, 1])],
        [-10],
    ),
    "matmul subtracts zero points": (
        lambda a, b: zp.matmul(a, b, dtype=np.int32),
        [u8([103, 98], 1, 100), u8([54, 45], 1, 50)],
        [22],
    ),
    "a zero point per row": (
        lambda a, b: zp.matmul(a, b, dtype=np.int32),
        [per_filter(u8([[5, 7], [9, 4]]), 1, [2, 6]), i8([[1, -1], [2, 3]])],
        [13, 12, -1, -9],
    ),
    "a zero point per filter": (
        lambda x: zp.conv2d(
            x, per_filter(filters(u8([20, 20]), 2), 1, [10, 25]), quant=UNIT, dtype=np.int8
        ),
        [image(u8([3]))],
        [30, -15],
    ),
    "each group has its own zero points": (
        lambda x: zp.conv2d(
            x, per_filter(filters(u8([10] * 4), 4), 1, [1, 2, 3, 4]), groups=2, dtype=np.int32
        ),
        [image(u8([2, 3]), channels=2)],
        [18, 16, 21, 18],
    ),
    "dilation pads with real zero": (
        lambda x: zp.conv2d(
            x, i8([1, 1, 1]).reshape(1, 1, 3, 1), padding="same", dilation=2, quant=UNIT
        ),
        [image(i8([-4, -3, -2, -1], 1, -5))],
        [4, 6, 4, 6],
    ),
    "a depth multiplier": (
        lambda x: zp.conv2d(x, filters(i8([1, 2, 3, 4]), 4), groups=2, quant=UNIT),
        [image(i8([2, 5]), channels=2)],
        [2, 4, 15, 20],
    ),
    "transposed padding that is no multiple of the stride": (
        lambda x: zp.conv_transpose2d(x, filters(i8([1] * 16), side=4), None, 2, 1, quant=UNIT),
        [image(i8([1, 2, 3, 4]), 2)],
        [1, 3, 3, 2, 4, 10, 10, 6, 4, 10, 10, 6, 3, 7, 7, 4],
    ),
    "the last pixel of an odd width": (
        lambda x: zp.conv2d(x, filters(i8([1, 2])), quant=UNIT),
        [image(i8(np.repeat(range(1, 10), 2)), 3, 2)],
        list(range(3, 30, 3)),
    ),
    "a scale per filter": (
        lambda x: zp.conv2d(
            x, per_filter(filters(i8([2, 4] * 3), 3), [1, 0.5, 0.25], 0), quant=UNIT
        ),
        [image(i8([3, 7], 0.5, -1), channels=2)],
        [20, 10, 5],
    ),
    "a bias beyond int32": (
        lambda x: zp.conv2d(x, filters(i8([100], 2**-30)), np.float32([1.5]), quant=Q(2**-4)),
        [image(i8([100], 2**-7))],
        [24],
    ),
    "infinities saturate": (
        lambda x: zp.quantize(x, Q(1, 100), np.uint8),
        [np.float32([np.inf, -np.inf])],
        [255, 0],
    ),
    "ties go to even before the zero point joins": (
        lambda x: zp.quantize(x, Q(2, 1)),
        [np.float32([1, 3, 5, -1, -5])],
        [1, 3, 3, 1, -1],
    ),
    "the lowest code is used": (
        lambda x: zp.quantize(x, UNIT),
        [np.float32([-500, -128, 500])],
        [-128, -128, 127],
    ),
    "a scale per channel on channels-last memory": (
        zp.dequantize,
        [zp.QArray(np.int8([[[[1, 3], [2, 4]]]]).transpose(0, 3, 1, 2), Q([1, 10], axis=1))],
        [1, 2, 30, 40],
    ),
}


@pytest.mark.parametrize(("function", "arrays", "expected"), CASES.values(), ids=CASES)
def test_result(function, arrays, expected):
    result = every_way(function, *arrays)
    assert getattr(result, "codes", result).ravel().tolist() == expected


@pytest.mark.parametrize("count", [1, 3, 5, 17, 33])
def test_depthwise_channels_need_not_fill_a_vector(count):
    weights, x = filters(i8([2] * count), count), image(i8(range(1, count + 1)), channels=count)
    y = every_way(lambda x: zp.conv2d(x, weights, groups=count, quant=UNIT), x)
    assert y.codes.ravel().tolist() == list(range(2, 2 * count + 1, 2))


def test_a_filter_of_zeros_gets_a_usable_scale():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weights = zp.quantize(np.float32([[[[0, 0]]], [[[127, -64]]]]), axis=0, symmetric=True)
        y = zp.conv2d(image(i8([1, 1]), channels=2), weights, np.float32([2, 0]), quant=UNIT)
    assert y.codes.ravel().tolist() == [2, 63]


def test_a_range_chosen_from_zeros():
    y = zp.quantize(zp.relu(np.float32([-1, -2, -3])), dtype=np.uint8)
    assert (y.codes.tolist(), y.quant) == ([0, 0, 0], UNIT)


def test_dequantizing_one_number():
    y = every_way(zp.dequantize, u8(11, 0.5, 3))
    assert (y.shape, y) == ((), 4)


def test_a_convolution_at_another_image_size():
    weights = filters(u8([1] * 9), side=3)
    small, large = (image(u8([1] * n * n), n) for n in (3, 4))
    program = zp.compile(lambda x: zp.conv2d(x, weights, quant=UNIT), small)
    assert [program(x).codes.ravel().tolist() for x in (large, small)] == [[9] * 4, [9]]
