"""A bad argument names the operator, the argument and the value."""

import numpy as np
import pytest

import zeropoint as zp
from tests.arrays import i8

Q = zp.Quantization
X, W = i8(np.zeros((1, 4, 4, 3)), 0.1), i8(np.ones((2, 3, 3, 3)))
CHANNELS = zp.QArray(X.codes, Q([1, 2, 3], axis=3))
LOCKED = zp.QArray(np.broadcast_to(X.codes, X.shape), X.quant)
UNIT = {"quant": Q(1.0)}

#: The operator, its arguments, and the words that the message must hold.
BAD_VALUES = [
    ("Quantization", (0,), {}, ["scale", "0"]),
    ("Quantization", (1e-50,), {}, ["scale", "1e-50"]),
    ("Quantization", (np.nan,), {}, ["scale", "nan"]),
    ("Quantization", (1, 0.5), {}, ["zero_point", "0.5"]),
    ("Quantization", ([1, 2],), {}, ["axis=None"]),
    ("Quantization", ([1, 2], [0, 0, 0], 0), {}, ["2 scales", "3 zero points"]),
    ("QArray", (X.codes, Q(1, 200)), {}, ["quant", "200", "int8"]),
    ("QArray", (X.codes, Q([1, 2], axis=3)), {}, ["quant", "(1, 4, 4, 3)"]),
    ("quantize", ([1, np.nan], Q(1)), {}, ["values", "NaN", "(1,)"]),
    ("quantize", ([1.0], Q(1)), {"rounding": "up"}, ["rounding='up'", "half_away"]),
    ("quantize", ([1.0],), {"axis": 2}, ["axis=2"]),
    ("quantize", ([1.0], Q(1, -1), np.uint8), {}, ["quant=Quantization(1.0, -1)"]),
    ("relu", (X,), {"quant": Q(1, 128)}, ["quant", "128"]),
    ("relu", (X,), {"quant": Q([1, 2], axis=0)}, ["2 scales", "axis 0"]),
    ("relu", (X,), {"out": X[0]}, ["out", "[4,4,3]", "[1,4,4,3]"]),
    ("relu", (X,), {"out": zp.QArray(X.codes, Q(2))}, ["out", "Quantization(2.0, 0)"]),
    ("relu", (X,), {"out": X.codes}, ["out", "Quantization(0.1, 0)"]),
    ("relu", (X,), {"out": LOCKED}, ["out", "read-only"]),
    ("clip", (X, 2, 1), {}, ["min=2", "max=1"]),
    ("clip", (X, 50), {}, ["min=50", "12.7"]),
    ("leaky_relu", (X, np.inf), {}, ["alpha", "inf"]),
    ("exp", (X,), {}, ["quant", "np.float32"]),
    ("apply", (X, np.sum), {}, ["fn=", "sum"]),
    ("add", (X, X[..., :2]), {}, ["(1, 4, 4, 3)", "(1, 4, 4, 2)"]),
    ("add", (X, np.nan), {}, ["b", "nan"]),
    ("max_pool2d", (X, 0), {}, ["window=0"]),
    ("max_pool2d", (X, 5), {}, ["window=(5, 5)", "4×4"]),
    ("max_pool2d", (X[0], 2), {}, ["x", "(4, 4, 3)"]),
    ("max_pool2d", (CHANNELS, 2), {}, ["x", "axis=3"]),
    ("avg_pool2d", (X, 2, (1, 2, 3)), {}, ["stride=(1, 2, 3)"]),
    ("avg_pool2d", (X, 2), {"padding": 2}, ["padding=((2, 2), (2, 2))"]),
    ("avg_pool2d", (X, 2), {"padding": -1}, ["padding=-1"]),
    ("avg_pool2d", (X, 2), {"padding": "full"}, ["padding='full'", "same"]),
    ("l2_pool2d", (X, 2), {"layout": "HWC"}, ["layout='HWC'", "NCHW"]),
    ("resize", (X, (0, 2)), {}, ["size=(0, 2)"]),
    ("resize", (X, 2, "cubic"), {}, ["mode='cubic'", "bilinear"]),
    ("resize", (X, 2), {"coordinates": "centre"}, ["coordinates='centre'"]),
    ("resize", (X, 8), {"border": 99}, ["border=99"]),
    ("sum", (X,), {}, ["quant"]),
    ("mean", (X, 4), {}, ["axis=4", "(1, 4, 4, 3)"]),
    ("mean", (X, (1, -3)), {}, ["axis=(1, -3)", "twice"]),
    ("argmax", (X[:0], 0), {}, ["axis=0", "(0, 4, 4, 3)"]),
    ("softmax", (X, 7), {}, ["axis=7"]),
    ("log_softmax", (X, -1, -2.0), {}, ["beta=-2.0"]),
    ("conv2d", (X, W), {}, ["quant"]),
    ("conv2d", (X, W[..., :2]), UNIT, ["weights (2, 3, 3, 2)", "OHWI"]),
    ("conv2d", (X, W[0]), UNIT, ["weights", "(3, 3, 3)"]),
    ("conv2d", (X, W), {"groups": 2, **UNIT}, ["groups=2"]),
    ("conv2d", (X, W, np.zeros(5, np.int32)), UNIT, ["bias", "(5,)"]),
    ("conv2d", (X, W, np.float32([1e30, 0])), UNIT, ["bias", "e+30"]),
    ("conv_transpose2d", (X, W), {"padding": 4, **UNIT}, ["padding=((4, 4), (4, 4))"]),
    ("matmul", (X, X), UNIT, ["a (1, 4, 4, 3)", "b (1, 4, 4, 3)"]),
    ("reshape", (X, (5, -1)), {}, ["shape", "(5, -1)"]),
    ("transpose", (X, (0, 0, 1, 2)), {}, ["axes", "(0, 0, 1, 2)"]),
    ("concatenate", ([X, X], 4), {}, ["axis", "4"]),
    ("concatenate", ([X, W],), {}, ["(1, 4, 4, 3)", "(2, 3, 3, 3)"]),
    ("pad", (X, -1), {}, ["pad_width=-1"]),
    ("pad", (X, 1, 99), {}, ["value=99"]),
]
BAD_TYPES = [
    ("Quantization", ("1",), {}, ["scale", "'1'"]),
    ("QArray", (np.zeros(3), Q(1)), {}, ["codes", "float64", "zp.quantize"]),
    ("QArray", (X.codes, 0.1), {}, ["quant", "0.1"]),
    ("quantize", (X,), {}, ["values", "zp.requantize"]),
    ("quantize", ([1.0], Q(1), np.int32), {}, ["dtype", "int32"]),
    ("relu", (X.codes,), {}, ["x", "plain int8", "zp.QArray"]),
    ("relu", ("text",), {}, ["x", "'text'"]),
    ("relu", (X,), {"quant": 0.5}, ["quant", "0.5"]),
    ("relu", (X,), {"dtype": "byte!"}, ["dtype", "'byte!'"]),
    ("relu", (X,), {"dtype": np.float32, **UNIT}, ["quant", "float32"]),
    ("relu", (X,), {"out": [0]}, ["out", "[0]"]),
    ("relu", (X,), {"scale": 2}, ["'scale'"]),
    ("max_pool2d", (X,), {}, ["'window'"]),
    ("max_pool2d", (X, 2.5), {}, ["window", "2.5"]),
    ("max_pool2d", (X, 2, 2, 0, "NCHW"), {}, ["ceil_mode", "'NCHW'"]),
    ("mean", (X, 1, 2), {}, ["keepdims", "2"]),
    ("mean", (X, "1"), {}, ["axis", "'1'"]),
    ("elu", (X, None), {}, ["alpha", "None"]),
    ("apply", (X, 3), {}, ["fn", "3"]),
    ("add", (1, 2), {}, ["a or b"]),
    ("add", (X, X.codes), {}, ["b", "plain int8"]),
    ("argmax", (X,), UNIT, ["quant=Quantization(1.0, 0)"]),
    ("conv2d", (X, W.dequantize()), UNIT, ["weights", "float32[2,3,3,3]", "zp.quantize"]),
    ("concatenate", (X,), {}, ["arrays", "QArray"]),
]


@pytest.mark.parametrize(
    ("kind", "name", "arguments", "options", "words"),
    [(ValueError, *row) for row in BAD_VALUES] + [(TypeError, *row) for row in BAD_TYPES],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_message(kind, name, arguments, options, words):
    with pytest.raises(zp.Error) as caught:
        getattr(zp, name)(*arguments, **options)
    message = str(caught.value)
    assert isinstance(caught.value, kind)
    assert message.startswith(f"{name}: ")
    assert message.count(": ") <= 2
    assert [word for word in words if word not in message] == [], message


def test_an_earlier_call_does_not_excuse_an_equal_value_of_the_wrong_type():
    zp.mean(X, 1)
    with pytest.raises(zp.InvalidTypeError, match=r"axis .* got 1\.0"):
        zp.mean(X, 1.0)


def test_a_failed_call_leaves_out_untouched():
    out = i8(np.ones((1, 2, 2, 3)), 0.2)
    with pytest.raises(zp.InvalidValueError):
        zp.max_pool2d(X, 2, out=out)
    assert (out.codes == 1).all()


def test_a_bad_index_is_an_index_error():
    for x in (X, CHANNELS):
        with pytest.raises(IndexError, match=r"index: 5 on shape \(1, 4, 4, 3\)") as caught:
            x[5]
        assert isinstance(caught.value, zp.Error)
