"""Operators with random attributes and opsets, between quantize pairs, against ONNX Runtime."""

import numpy as np
import pytest

import zeropoint as zp
from tests.corpus import SWEEP
from tests.onnx_writer import Writer, run_unoptimised
from tests.support import random_array

ROUNDS = 200 if SWEEP else 5


def pick(rng, *options):
    return options[rng.integers(len(options))]


def numbers(rng, lowest, highest, count):
    return rng.integers(lowest, highest, count, endpoint=True).tolist()


def window(rng, rank, dilated=True):
    kernel = numbers(rng, 1, 3, rank)
    attributes = {"kernel_shape": kernel, "strides": [int(rng.integers(1, k + 1)) for k in kernel]}
    if rng.random() < 0.3:
        return attributes | {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    attributes["pads"] = [int(rng.integers(k)) for k in kernel * 2]
    return attributes | ({"dilations": numbers(rng, 1, 2, rank)} if dilated else {})


def filters(w, rng, shape, axis):
    codes = rng.integers(-127, 128, shape, np.int8)
    if w.opset < 13:
        return w.DequantizeLinear(codes, 0.002, np.int8(rng.integers(-5, 5)))
    return w.DequantizeLinear(codes, np.float32(rng.uniform(0.001, 0.003, shape[axis])), axis=axis)


def conv(w, rng, x, shape):
    attributes, groups = window(rng, len(shape) - 2), pick(rng, 1, 2, shape[1])
    count = groups * int(rng.integers(1, 4))
    weights = filters(w, rng, (count, shape[1] // groups, *attributes["kernel_shape"]), 0)
    return w.Conv(x, weights, np.float32(rng.normal(size=count)), group=groups, **attributes)


def conv_transpose(w, rng, x, shape):
    attributes, groups = window(rng, len(shape) - 2), pick(rng, 1, 2, shape[1])
    if rng.random() < 0.3:
        attributes["output_shape"] = np.multiply(shape[2:], attributes["strides"]).tolist()
    elif "pads" in attributes:
        attributes["output_padding"] = [int(rng.integers(s)) for s in attributes["strides"]]
    weights = filters(w, rng, (shape[1], 3, *attributes["kernel_shape"]), 1)
    return w.ConvTranspose(x, weights, group=groups, **attributes)


def max_pool(w, rng, x, shape):
    return w.MaxPool(x, ceil_mode=pick(rng, 0, 1), **window(rng, len(shape) - 2))


def average_pool(w, rng, x, shape):
    attributes = window(rng, len(shape) - 2, dilated=w.opset >= 19)
    return w.AveragePool(
        x, ceil_mode=pick(rng, 0, 1), count_include_pad=pick(rng, 0, 1), **attributes
    )


def resize(w, rng, x, shape):
    """Scales and sizes that put no position near a tie, which float32 would break at random."""
    scales = [1.0, 1.0, *(pick(rng, 0.5, 1.0, 2.0, 4.0) for _ in shape[2:])]
    mode = pick(rng, "nearest", "linear", *["cubic"] * (w.opset > 10 and len(shape) == 4))
    if w.opset == 10:
        return w.Resize(x, scales, mode=mode)
    coordinates = pick(rng, "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest" and coordinates == "align_corners":
        return w.Resize(x, np.float32([]), scales, mode=mode)
    attributes["nearest_mode"] = pick(
        rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    )
    return w.Resize(x, np.float32([]), scales, **attributes)


def pad(w, rng, x, shape):
    mode = pick(rng, "constant", "reflect", "edge")
    pads = [n for _ in "ab" for n in (0, *numbers(rng, -(mode == "constant"), 3, len(shape) - 1))]
    if w.opset == 10:
        return w.Pad(x, pads=pads, mode=mode, value=0.3)
    return w.Pad(x, pads, 0.3, mode=mode)


def slice_(w, rng, x, shape):
    axes = rng.permutation(len(shape))[:2].tolist()
    steps = [pick(rng, 1, 2, -1, -3) for _ in axes]
    starts = [int(rng.integers(-3, 0) if step < 0 else rng.integers(2)) for step in steps]
    return w.Slice(x, starts, [pick(rng, 9, 2**62) * np.sign(step) for step in steps], axes, steps)


def reduce(w, rng, x, shape):
    kind = pick(rng, "Sum", "Mean", "Min", "Max", "L1", "L2", "SumSquare", "LogSumExp")
    axes, keep = rng.permutation(len(shape))[: rng.integers(1, 3)].tolist(), pick(rng, 0, 1)
    if w.opset >= (13 if kind == "Sum" else 18):
        return getattr(w, f"Reduce{kind}")(x, axes, keepdims=keep)
    return getattr(w, f"Reduce{kind}")(x, axes=axes, keepdims=keep)


def softmax(w, rng, x, shape):
    return pick(rng, w.Softmax, w.LogSoftmax)(x, axis=int(rng.integers(len(shape))))


def broadcast(w, rng, x, shape):
    sizes = [pick(rng, 1, size) for size in shape[rng.integers(len(shape) + 1) :]]
    other = w.DequantizeLinear(rng.integers(1, 256, sizes, np.uint8), 0.013)
    return pick(rng, w.Add, w.Sub, w.Mul, w.Div, w.Min, w.Max, w.PRelu)(x, other)


def normalize(w, rng, x, shape):
    scale, bias, mean, variance = np.float32(rng.uniform(0.2, 1, (4, shape[1])))
    if rng.random() < 0.5:
        return w.InstanceNormalization(x, scale, bias, epsilon=0.1)
    return w.BatchNormalization(x, scale, bias, mean, variance)


@pytest.mark.parametrize(
    "layer",
    [
        *(conv, conv_transpose, max_pool, average_pool, resize, pad),
        *(slice_, reduce, softmax, broadcast, normalize),
    ],
)
def test_random_attributes_agree_within_a_step(layer, rng):
    for _ in range(ROUNDS):
        w, dtype = Writer(pick(rng, 10, 11, 13, 17, 21)), pick(rng, np.int8, np.uint8)
        shape = (2, 4, *numbers(rng, 5, 9, pick(rng, 1, 2, 2, 2, 3)))
        middle = dtype(3 if dtype == np.int8 else 131)
        x = w.DequantizeLinear(w.input(shape, dtype), 0.0213, middle)
        data = w.bytes(w.QuantizeLinear(layer(w, rng, x, shape), 0.0371, middle))
        codes = random_array(rng, zp.Spec(shape, dtype))
        (ours,), (theirs,) = zp.load(data).run(codes), run_unoptimised(data, [codes])
        story = f"opset {w.opset}, {shape}: {w.nodes[-2]}"
        np.testing.assert_allclose(
            np.int64(ours), np.int64(theirs), 0, 1, err_msg=story, strict=True
        )


def test_ceil_mode_applies_to_valid_padding():
    w = Writer()
    options = {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1}
    model = zp.load(w.bytes(w.MaxPool(w.input([1, 1, 3]), **options)))
    assert model.run(np.float32([[[1, 2, 3]]]))[0].tolist() == [[[2, 3]]]


def test_an_old_resize_may_shrink_one_axis_and_grow_another():
    w, x = Writer(10), np.arange(10, dtype=np.float32).reshape(1, 1, 5, 2)
    data = w.bytes(w.Resize(w.input(x.shape), [1, 1, 0.6, 2.0]))
    np.testing.assert_array_equal(zp.load(data).run(x)[0], run_unoptimised(data, [x])[0])
