"""The references of pooling, reductions, resize and softmax, against float64 done another way."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.spatial_cases import Case, pool_case, reduce_case, resize_case, softmax_case
from zeropoint.errors import InvalidValueError
from zeropoint.ir import evaluate
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import KINDS, Reduce
from zeropoint.ops.resize import Resize
from zeropoint.ops.softmax import Softmax
from zeropoint.quant import Quantization, Spec, code_range

UNIT = Quantization(1.0)


def run(op, codes, quant=UNIT, dtype=None, out_quant=None):
    out_quant = out_quant or (None if dtype else quant)
    case = Case(op, Spec(codes.shape, codes.dtype, quant), dtype or codes.dtype, out_quant)
    return evaluate(case.graph(), [codes])[0]


def check(case, rng, compute):
    """`compute` maps the input's real values to the result's."""
    codes = case.array(rng)
    (result,) = evaluate(case.graph(), [codes])
    with np.errstate(over="ignore", invalid="ignore"):
        real = compute((codes.astype(np.float64) - case.x.zero_point) * case.x.scale)
        assert result.shape == real.shape, case
        if result.dtype.kind == "f":
            tolerance = 8 * np.finfo(result.dtype).eps
            floor = tolerance * max(np.abs(codes.astype(np.float64)).max() * case.x.scale, 1)
            wanted = real.astype(result.dtype)
            np.testing.assert_allclose(result, wanted, tolerance, floor, err_msg=str(case))
            return
        out = Spec((), case.dtype, case.quant)
        # Only a product can be NaN here: zero times an overflow.
        steps = np.clip(np.nan_to_num(real) / out.scale + out.zero_point, *code_range(out.dtype))
    assert np.abs(result - steps).max() <= (1 if out.dtype.itemsize == 2 else 0.51), case


def windows(op, axis, size):
    """For each output, its taps inside the input and the number of those inside the padding."""
    (before, after), stride, dilation = op.padding[axis], op.stride[axis], op.dilation[axis]
    room = (size + before + after - (op.window[axis] - 1) * dilation - 1) / stride
    for output in range((math.ceil(room) if op.ceil_mode else math.floor(room)) + 1):
        taps = [output * stride - before + tap * dilation for tap in range(op.window[axis])]
        if taps[0] < size:
            yield [tap for tap in taps if 0 <= tap < size], sum(t < size + after for t in taps)


def pooled(op, x):
    def pixel(rows, columns, padded):
        taps = x[:, rows][:, :, columns].reshape(len(x), -1, x.shape[3])
        if isinstance(op, PoolIndices):
            return np.add.outer(np.array(rows) * x.shape[2], columns).ravel()[taps.argmax(1)]
        count = padded if op.count_include_pad else taps.shape[1]
        if op.kind == "l2":
            return np.sqrt((taps**2).sum(1) / count)
        return taps.max(1) if op.kind == "max" else taps.sum(1) / count

    result = [
        [pixel(rows, columns, m * n) for columns, n in windows(op, 1, x.shape[2])]
        for rows, m in windows(op, 0, x.shape[1])
    ]
    return np.moveaxis(np.array(result), 2, 0)


@pytest.mark.parametrize("kind", ["max", "avg", "l2", "indices"])
def test_pooling(rng, kind):
    for _ in range(30):
        case = pool_case(rng, kind)
        check(case, rng, lambda x, op=case.op: pooled(op, x))


def reduced(op, x):
    if op.kind == "sum_squares":
        return (x * x).sum(op.axes, keepdims=op.keepdims)
    if op.kind == "prod":
        size = np.exp(np.log(np.abs(x) + (x == 0)).sum(op.axes, keepdims=op.keepdims))
        return np.sign(x).prod(op.axes, keepdims=op.keepdims) * size
    if not op.kind.startswith("arg"):
        return getattr(x, op.kind)(op.axes, keepdims=op.keepdims)
    axes = tuple(sorted(axis % x.ndim for axis in op.axes))
    counted = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    places = np.arange(math.prod(counted)).reshape(counted)
    is_extreme = x == getattr(x, op.kind[3:])(axes, keepdims=True)
    if op.last_index:
        return np.where(is_extreme, places, -1).max(axes, keepdims=op.keepdims)
    return np.where(is_extreme, places, places.size).min(axes, keepdims=op.keepdims)


@pytest.mark.parametrize("kind", KINDS)
def test_reductions(rng, kind):
    for _ in range(40):
        case = reduce_case(rng, kind)
        check(case, rng, lambda x, op=case.op: reduced(op, x))


def resize_matrix(op, mode, size, outputs):
    """[output, input]. The inputs' last stands for the border."""
    corners, half = op.coordinates == "align_corners", Fraction(1, 2)
    ratio = Fraction(size - 1, max(outputs - 1, 1)) if corners else Fraction(size, outputs)
    if mode == "area" and corners and 1 in (size, outputs):
        ratio = Fraction(size, outputs)
    matrix = np.zeros((outputs, size + 1))
    for j in range(outputs):
        centre = (j + half) * ratio if op.coordinates == "half_pixel" else j * ratio
        if mode == "nearest":
            weights = {math.floor(centre + half * corners): 1}
        elif mode == "bilinear":
            position = centre - half * (op.coordinates == "half_pixel")
            weights = {
                math.floor(position): 1 - position % 1,
                math.floor(position) + 1: position % 1,
            }
        else:
            start, stop = j * ratio, (j + 1) * ratio
            cells = range(math.floor(start), math.ceil(stop))
            weights = {i: (min(i + 1, stop) - max(i, start)) / ratio for i in cells}
        for i, weight in weights.items():
            outside = op.border is not None and not 0 <= i < size
            matrix[j, size if outside else min(max(i, 0), size - 1)] += weight
    return matrix


def resized(op, x):
    grows = op.size[0] >= x.shape[1] and op.size[1] >= x.shape[2]
    mode = "nearest" if op.mode == "area" and grows else op.mode
    down, across = (resize_matrix(op, mode, x.shape[1 + i], op.size[i]) for i in range(2))
    x = np.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=op.border or 0)
    return np.einsum("ih,nhwc,jw->nijc", down, x, across, optimize=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "area"])
def test_resize(rng, mode):
    for _ in range(50):
        case = resize_case(rng, mode)
        check(case, rng, lambda x, op=case.op: resized(op, x))


@pytest.mark.parametrize(
    ("op", "shape", "dtype"),
    [
        (Resize((1, 1), "area"), (3000, 3000), np.int16),
        (Resize((2, 1), "area"), (40_001, 1), np.int8),
        (Resize((1, 7), "area"), (1, 40_001), np.uint16),
        (Resize((1, 2), antialias=True), (1, 9001), np.uint16),
        (Resize((2, 1), "cubic", antialias=True), (5001, 1), np.uint16),
    ],
)
def test_a_resize_of_many_taps_does_not_drift(op, shape, dtype):
    """The weights add up to one, so a flat image stays as it is, even before rounding."""
    highest = np.iinfo(dtype).max
    for code in (highest, highest * 6 // 7):
        result = run(op, np.full((1, *shape, 1), code, dtype), dtype=np.float32)
        np.testing.assert_allclose(result, code, rtol=2**-19)


def test_a_resize_of_many_taps_keeps_an_infinity():
    x = np.ones((1, 100, 100, 1), np.float32)
    x[0, 3, 4] = -np.inf
    assert run(Resize((1, 1), "area"), x, None) == -np.inf


@pytest.mark.parametrize("log", [False, True])
def test_softmax(rng, log):
    def normalised(op, x):
        logs = op.beta * x - np.logaddexp.reduce(op.beta * x, op.axis, keepdims=True)
        return logs if log else np.exp(logs)

    for _ in range(60):
        case = softmax_case(rng, log)
        check(case, rng, lambda x, op=case.op: normalised(op, x))


def test_a_product_saturates_only_at_the_end():
    codes = np.repeat(np.uint8([128, 2]), 2000)  # 8 and 1/8
    assert run(Reduce("prod", (0,)), codes, Quantization(1 / 16)) == 16
    assert run(Reduce("prod", (0,)), np.uint8([255] * 2000 + [3]), Quantization(1.0, 3)) == 3


def test_resized_codes_do_not_depend_on_a_kept_quantization(rng):
    codes = rng.integers(256, size=(1, 5, 7, 3), dtype=np.uint8)
    op = Resize((10, 14))
    expected = run(op, codes)
    np.testing.assert_array_equal(run(op, codes, Quantization(0.3, 7)), expected)
    np.testing.assert_array_equal(
        run(op, (codes ^ 128).view(np.int8)).view(np.uint8) ^ 128, expected
    )


def test_a_float32_scale_means_the_fraction_that_it_was_rounded_from():
    op = Resize((1, 6), "nearest", "asymmetric", scales=(1, np.float32(0.6)))
    assert run(op, np.arange(10, dtype=np.uint8).reshape(1, 1, 10, 1)).ravel().tolist() == [
        0,
        1,
        3,
        5,
        6,
        8,
    ]


@pytest.mark.parametrize(
    ("op", "shape", "message"),
    [
        (Pool("max", window=(0, 2), stride=(1, 1)), (1, 4, 4, 1), r"max_pool2d: window=\(0, 2\)"),
        (Pool("avg", window=(5, 5), stride=(1, 1)), (1, 4, 4, 1), "does not fit the 4×4 input"),
        (
            Pool("l2", window=(2, 2), stride=(1, 1), padding=((2, 0), (0, 0))),
            (1, 4, 4, 1),
            "padding=",
        ),
        (Reduce("sum", (2,)), (3, 4), "sum: axis=2 is out of range"),
        (Reduce("mean", (1, -1)), (3, 4), "names an axis twice"),
        (Reduce("max", (0,)), (0, 4), "no elements"),
        (Resize((0, 3)), (1, 4, 4, 1), r"resize: size=\(0, 3\)"),
        (Resize((3, 3), "lanczos"), (1, 4, 4, 1), "mode='lanczos'"),
        (Softmax(beta=math.nan), (3, 4), "softmax: beta=nan"),
    ],
)
def test_bad_attributes_are_named(op, shape, message):
    with pytest.raises(InvalidValueError, match=message):
        op.infer(Spec(shape, np.int8, UNIT))
