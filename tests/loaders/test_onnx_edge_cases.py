"""Small models on which other runtimes have failed, with the results of real arithmetic."""

import numpy as np
import pytest
from numpy import float32 as f32
from numpy import int8 as i8
from numpy import uint8 as u8

import zeropoint as zp
from tests.onnx_writer import Writer


class Case(Writer):
    """A model with its inputs' values. Results are flattened."""

    def __init__(self, device):
        super().__init__()
        self.device, self.arrays = device, []

    def feed(self, array, shape=None):
        self.arrays.append(np.reshape(array, array.shape if shape is None else shape))
        return self.input(self.arrays[-1].shape, array.dtype)

    def real(self, codes, shape=None, scale=1.0, zero_point=0):
        return self.DequantizeLinear(self.feed(codes, shape), scale, codes.dtype.type(zero_point))

    def weights(self, codes, shape, scale=1.0):
        return self.DequantizeLinear(codes.reshape(shape), scale, axis=0)

    def run(self, *outputs):
        return zp.load(self.bytes(*outputs), device=self.device).run(*self.arrays)

    def result(self, output):
        return self.run(output)[0].ravel().tolist()

    def codes(self, real, zero_point, scale=1.0):
        return self.result(self.QuantizeLinear(real, scale, zero_point))


@pytest.fixture(params=["reference", "cpu"])
def w(request):
    return Case(request.param)


def test_sums_saturate_and_round_once(w):
    rows = w.real(i8([[3] * 100, [-3] * 100]))
    assert w.codes(w.ReduceSum(rows, [1]), i8(0)) == [127, -128]
    assert w.codes(w.ReduceSum(w.real(u8([11, 12, 13]), zero_point=10)), u8(0)) == [6]


def test_average_pools_round_once(w):
    x = w.real(i8([1, 2, 2, 2, -1, -2, -2, -2]), (1, 2, 2, 2))
    assert w.codes(w.AveragePool(x, kernel_shape=[2, 2]), i8(0)) == [2, -2]
    x = w.real(u8([0, 0, 1, 2]), (1, 1, 2, 2))
    assert w.codes(w.AveragePool(x, kernel_shape=[2, 2]), u8(0), 0.25) == [3]
    assert w.codes(w.AveragePool(x, kernel_shape=[1, 1]), u8(0)) == [0, 0, 1, 2]


@pytest.mark.parametrize(("counted", "code"), [(1, 108), (0, 118)])
def test_counted_padding_is_real_zero(w, counted, code):
    x = w.real(u8([118] * 4), (1, 1, 2, 2), zero_point=100)
    mean = w.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counted)
    assert w.codes(mean, u8(100)) == [code] * 4


def test_max_pool_with_ceil_mode(w):
    x = w.feed(np.arange(-9, 0, dtype=i8), (1, 1, 3, 3))
    pooled = w.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    assert w.result(pooled) == [-5, -4, -2, -1]


def test_linear_resize_rounds(w):
    wide = w.Resize(w.real(i8([0, 5]), (1, 1, 1, 2)), None, None, [1, 1, 1, 4], mode="linear")
    assert w.codes(wide, i8(0)) == [0, 1, 4, 5]


@pytest.mark.parametrize(
    ("codes", "rounding", "repeats"),
    [([10, 20, 30], "floor", [100, 100, 100]), ([10, 20], "round_prefer_floor", [2, 4])],
)
def test_nearest_resize_picks_the_right_pixels(w, codes, rounding, repeats):
    x, size = w.feed(u8(codes), (1, 1, 1, -1)), [1, 1, 1, sum(repeats)]
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    assert w.result(w.Resize(x, None, None, size, **options)) == np.repeat(codes, repeats).tolist()


def test_relu_stays_above_the_lowest_code(w):
    x = w.real(i8([-20, 9, 10, 30]), scale=0.5, zero_point=10)
    assert w.codes(w.Relu(x), i8(10), 0.5) == [10, 10, 10, 30]


@pytest.mark.parametrize("quantized", [True, False])
def test_relu_leaves_a_second_reader_alone(w, quantized):
    c = w.Conv(w.real(i8([-4, 3]), (1, 1, 1, 2)), w.weights(i8([2]), (1, 1, 1, 1)))
    c = w.qdq(c, 1.0, i8(0)) if quantized else c
    assert w.codes(w.Add(w.qdq(w.Relu(c), 1.0, i8(0)), c), i8(0)) == [-8, 12]


def test_softmax_saturates(w):
    x = w.real(i8([-100, 100, -100]), scale=0.25)
    assert w.codes(w.Softmax(x), i8(-128), 1 / 256) == [-128, 127, -128]


def test_movement_converts_between_scales(w):
    parts = w.real(u8([4, 8]), scale=0.25), w.real(u8([118, 178]), scale=2.0, zero_point=128)
    assert w.codes(w.Concat(*parts, axis=0), u8(50)) == [51, 52, 30, 150]
    taken = w.Slice(w.real(i8([2, 4, 6, 8]), scale=0.5), [2], [4])
    assert w.codes(taken, i8(0), 0.25) == [12, 16]


def test_add_broadcasts_and_centres_widely(w):
    total = w.Add(w.real(u8([[1, 2, 3]])), w.real(u8([[10], [20]])))
    assert w.codes(total, u8(0)) == [11, 12, 13, 21, 22, 23]
    a, b = (w.real(i8(codes), scale=0.5, zero_point=-100) for codes in ([100, 120], [-100, -96]))
    assert w.codes(w.Add(a, b), i8(0)) == [100, 112]


@pytest.mark.parametrize(
    ("a", "b", "scale", "expected"),
    [
        (u8([[7], [90]]), u8([[4]]), 1.0, [28, 255]),
        (i8([[60], [-60]]), i8([[5]]), 1.0, [127, -128]),
        (i8([[5], [9], [13]]), i8([[1]]), 4.0, [1, 2, 3]),
    ],
)
def test_matmul_rounds_once_and_saturates(w, a, b, scale, expected):
    zero = a.dtype.type(0)
    assert w.result(w.QLinearMatMul(w.feed(a), 1.0, zero, b, 1.0, zero, scale, zero)) == expected


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(
    ("a", "others", "expected"),
    [
        (np.full((1, 64), 250, u8), [np.full((64, 1), 120, i8)], [1920000]),
        (u8([[10, 20]]), [i8([[-3], [1]])], [-10]),
        (u8([[103, 98]]), [u8([[54], [45]]), u8(100), u8(50)], [22]),
        (u8([[5, 7], [9, 4]]), [i8([[1, -1], [2, 3]]), u8([2, 6])], [13, 12, -1, -9]),
    ],
)
def test_matmul_integer(w, a, others, expected, fed):
    x = w.feed(a)
    assert w.result(w.MatMulInteger(x, *(map(w.feed, others) if fed else others))) == expected


def test_conv_integer(w):
    hundreds = np.full((1, 1, 3, 3), 100, i8)
    assert w.result(w.ConvInteger(w.feed(hundreds), hundreds)) == [90000]
    x, weights = w.feed(u8([2, 3]), (1, 2, 1, 1)), np.full((4, 1, 1, 1), 10, u8)
    assert w.result(w.ConvInteger(x, weights, None, u8([1, 2, 3, 4]), group=2)) == [18, 16, 21, 18]


def test_weight_zero_points_may_differ(w):
    x, weights = w.feed(u8([3]), (1, 1, 1, 1)), np.full((2, 1, 1, 1), 20, u8)
    y = w.QLinearConv(x, 1.0, u8(0), weights, [1.0, 1.0], u8([10, 25]), 1.0, i8(0))
    assert w.result(y) == [30, -15]


def test_depth_multiplier(w):
    y = w.Conv(w.real(i8([2, 5]), (1, 2, 1, 1)), w.weights(i8([1, 2, 3, 4]), (4, 1, 1, 1)), group=2)
    assert w.codes(y, i8(0)) == [2, 4, 15, 20]


def test_transposed_convolution_with_odd_padding(w):
    x, weights = w.real(i8([1, 2, 3, 4]), (1, 1, 2, 2)), w.weights(np.ones(16, i8), (1, 1, 4, 4))
    y = w.ConvTranspose(x, weights, strides=[2, 2], pads=[1] * 4)
    assert w.codes(y, i8(0)) == [1, 3, 3, 2, 4, 10, 10, 6, 4, 10, 10, 6, 3, 7, 7, 4]


def test_a_bias_beyond_int32(w):
    x = w.real(i8([100]), (1, 1, 1, 1), 2.0**-7)
    y = w.Conv(x, w.weights(i8([100]), (1, 1, 1, 1), 2.0**-30), [1.5])
    assert w.codes(y, i8(0), 2.0**-4) == [24]


def test_a_bias_finer_than_the_products(w):
    y = w.Gemm(w.real(i8([[1]])), w.weights(i8([1]), (1, 1)), [0.4])
    assert w.codes(y, i8(0), 0.1) == [14]


def test_a_channel_of_zeros_may_have_scale_zero(w):
    weights = w.weights(i8([0, 0, 127, -64]), (2, 2), [0.0, 1.0])
    y = w.Gemm(w.real(i8([[1, 1]])), weights, [2.0, 0.0], transB=1)
    assert w.codes(y, i8(0)) == [2, 63]


@pytest.mark.parametrize(
    ("values", "scale", "zero_point", "expected"),
    [
        ([np.inf, -np.inf, np.nan], 1.0, u8(100), [255, 0, 100]),
        ([1, 3, 5, -1, -5], 2.0, i8(1), [1, 3, 3, 1, -1]),
        ([-500, -128, 500], 1.0, i8(0), [-128, -128, 127]),
        ([-1, 1, 200], 0.5, None, [0, 2, 255]),
    ],
)
def test_quantize(w, values, scale, zero_point, expected):
    assert w.codes(w.feed(f32(values)), zero_point, scale) == expected


def test_dynamic_quantization_of_zeros(w):
    outputs = w.DynamicQuantizeLinear(w.Relu(w.feed(f32([-1, -2, -3]))), outputs=3)
    assert [array.tolist() for array in w.run(*outputs)] == [[0, 0, 0], 1, 0]


def test_per_channel_dequantize_of_channels_last_memory(w):
    codes = np.ascontiguousarray(i8([1, 2, 3, 4]).reshape(1, 2, 1, 2).transpose(0, 2, 3, 1))
    x = w.feed(codes.transpose(0, 3, 1, 2))
    assert w.result(w.DequantizeLinear(x, [1.0, 10.0], axis=1)) == [1, 2, 30, 40]


def test_dequantize_without_axes(w):
    (result,) = w.run(w.real(np.array(11, u8), scale=0.5, zero_point=3))
    assert (result.shape, result) == ((), 4)


def test_another_batch_names_the_reshape_that_fixes_it(w):
    model = zp.load(w.bytes(w.Reshape(w.input(["n", 2, 2]), [1, 4])), device=w.device)
    with pytest.raises(zp.Error, match=r"Reshape 'reshape0'.*\(2, 2, 2\)"):
        model.run(np.zeros((2, 2, 2), f32))


def test_the_image_size_may_change_between_calls(w):
    x, ones = w.input([1, 1, "h", "w"], u8), np.ones((1, 1, 3, 3), u8)
    y = w.QLinearConv(x, 1.0, u8(0), ones, 1.0, u8(0), 1.0, u8(0))
    model = zp.load(w.bytes(y), device=w.device)
    for size in (3, 4, 3):
        (result,) = model.run(np.ones((1, 1, size, size), u8))
        np.testing.assert_array_equal(result, np.full((1, 1, size - 2, size - 2), 9, u8))
