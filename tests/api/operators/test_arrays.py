"""`Quantization`, `QArray`, and the way from real values to codes and back."""

import copy
import pickle

import numpy as np
import pytest

import zeropoint as zp
from tests.arrays import CODES, assert_same, every_way, i8, random_codes, reals

Q = zp.Quantization


def test_a_quantization_cannot_change():
    scales = np.float32([1, 2])
    quant = Q(scales, 3, axis=0)
    scales[0] = 9
    assert quant == Q([1, 2], [3, 3], 0) == pickle.loads(pickle.dumps(quant))
    with pytest.raises(AttributeError):
        quant.axis = 1
    with pytest.raises(ValueError, match="read-only"):
        quant.scale[0] = 5


def test_an_axis_may_count_from_the_end():
    x = zp.QArray(np.int8([[1, 1]]), Q([1, 2], axis=-1))
    out = zp.QArray(np.int8([[0, 0]]), Q([1, 2], axis=1))
    assert zp.relu(x, out=out).dequantize().tolist() == [[1, 2]]


def test_an_array_shares_its_codes():
    codes = np.arange(6, dtype=np.uint8).reshape(2, 3)
    x = zp.QArray(codes, Q(0.5, 1))
    assert x.codes is codes
    assert (x.shape, x.dtype, x.ndim, x.size, len(x), x.device) == ((2, 3), "u1", 2, 6, 2, "cpu")
    for shared in (x[1].codes, x.reshape(-1).codes, np.from_dlpack(x)):
        assert np.shares_memory(shared, codes)
    for copied in (x.copy(), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert_same(copied, x)
        assert not np.shares_memory(copied.codes, codes)


def test_numpy_does_not_mistake_codes_for_values():
    with pytest.raises(zp.InvalidTypeError, match="dequantize"):
        np.asarray(i8([1]))
    for function in (np.tanh, lambda x: zp.compile(np.tanh, x)):
        with pytest.raises(zp.InvalidTypeError, match=r"np\.tanh .* zp\.apply"):
            function(i8([1]))


def test_shorthands():
    x = i8([[2, -4, 8]], 0.5)
    assert (x.T.shape, x.nbytes, float(x[0, 1])) == ((3, 1), 3, -2.0)
    assert reals(x / 4).tolist() == [[0.25, -0.5, 1]]
    assert_same(np.float32(2) * x, x * 2)
    assert_same(np.float32([1, 1, 1]) - x, np.float32([[0, 3, -3]]))
    with pytest.raises(zp.InvalidValueError, match="matmul: quant is required"):
        x @ x.T


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("half_even", [-1, -1, 1, 1, 3, 3, 3, 127]),
        ("half_away", [-2, -1, 0, 2, 3, 4, 3, 127]),
        ("toward_zero", [-1, 0, 1, 1, 2, 3, 2, 127]),
    ],
)
def test_roundings(rounding, expected):
    values = np.float32([-5, -3, -1, 1, 3, 5, 3.9, np.inf])
    y = every_way(lambda x: zp.quantize(x, Q(2, 1), rounding=rounding), values)
    assert y.codes.tolist() == expected


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_chosen_range_holds_the_data_and_zero(rng, dtype, axis, symmetric):
    values = (rng.standard_normal((5, 40)) + rng.uniform(-3, 3, (5, 1))).astype(np.float32)
    values[0, 0] = 0
    x = zp.quantize(values, dtype=dtype, axis=axis, symmetric=symmetric)
    step, info = np.reshape(x.quant.scale, (-1, 1) if axis == 0 else -1), np.iinfo(dtype)
    assert (np.abs(reals(x) - values) <= 0.51 * step).all()
    assert reals(x)[0, 0] == 0
    assert x.codes.max() == info.max or x.codes.min() <= info.min + symmetric
    assert not symmetric or np.all(x.quant.zero_point == (info.min + info.max + 1) // 2)


@pytest.mark.parametrize("dtype", CODES)
def test_codes_survive_the_trip_through_real_values(rng, dtype):
    x = random_codes(rng, (1000,), dtype)
    assert_same(zp.quantize(x.dequantize(), x.quant, dtype), x)
    assert_same(zp.dequantize(x, np.float64), reals(x))


def test_values_of_any_numeric_type():
    expected = i8([2, -4], 0.5)
    for values in ([1, -2], np.float16([1, -2]), np.array([1, -2], ">f4"), np.int64([1, -2])):
        assert_same(zp.quantize(values, Q(0.5)), expected)
