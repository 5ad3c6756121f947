"""Patterns that quantizers write: each agrees with ONNX Runtime, and stays on integers."""

import numpy as np
import pytest

import zeropoint as zp
from tests.onnx_writer import Writer, check_layers, run_unoptimised
from tests.support import random_array
from zeropoint.loaders.onnx import read_onnx

SHAPE = (2, 4, 6, 5)


def weights(w, rng, *shape, axis=0):
    scales = rng.uniform(0.001, 0.003, shape[axis]).astype(np.float32)
    return w.DequantizeLinear(rng.integers(-127, 128, shape, np.int8), scales, axis=axis)


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def other(w, x):
    """`x` under another quantization."""
    return w.qdq(x, 0.031, np.uint8(90))


#: From dequantized codes of `SHAPE` to a float tensor, which is then quantized.
PATTERNS = {
    "conv with a float bias": lambda w, r, x: w.Conv(x, weights(w, r, 3, 4, 3, 3), floats(r, 3)),
    "conv and clip": lambda w, r, x: w.Clip(w.Conv(x, weights(w, r, 3, 4, 1, 1)), -0.5, 0.7),
    "conv, relu and pool": lambda w, r, x: w.MaxPool(
        w.Relu(w.Conv(x, weights(w, r, 4, 2, 2, 3), group=2, auto_pad="SAME_LOWER")),
        kernel_shape=[2, 2],
    ),
    "float weights quantized in the graph": lambda w, r, x: w.Conv(
        x, w.qdq(floats(r, 3, 4, 3, 3) / 8, [0.002, 0.003, 0.004], np.int8([0, 0, 0]), axis=0)
    ),
    "relu and pad before conv": lambda w, r, x: w.Conv(
        w.Pad(w.Relu(x), [0, 0, 1, 2, 0, 0, 2, 1]), weights(w, r, 3, 4, 3, 3), dilations=[2, 1]
    ),
    "1-D conv and pool": lambda w, r, x: w.AveragePool(
        other(
            w, w.Conv(w.Reshape(x, [0, 0, -1]), weights(w, r, 3, 4, 5), pads=[1, 2], strides=[2])
        ),
        kernel_shape=[3],
    ),
    "grouped transposed conv": lambda w, r, x: w.ConvTranspose(
        x, weights(w, r, 4, 3, 3, 2, axis=1), group=2, strides=[2, 3], output_padding=[1, 0]
    ),
    "3-D conv": lambda w, r, x: w.Conv(
        w.Reshape(x, [1, 4, 6, 2, 5]),
        weights(w, r, 6, 2, 3, 2, 3),
        group=2,
        pads=[2, 0, 1, 1, 1, 1],
        strides=[2, 1, 1],
        dilations=[2, 1, 1],
    ),
    "3-D transposed conv": lambda w, r, x: w.ConvTranspose(
        w.Reshape(x, [2, 4, 3, 2, 5]),
        weights(w, r, 4, 3, 3, 2, 2, axis=1),
        pads=[1, 0, 0, 0, 0, 1],
        strides=[2, 1, 2],
        output_padding=[1, 0, 0],
    ),
    "gemm": lambda w, r, x: w.Gemm(w.Flatten(x), weights(w, r, 7, 120), floats(r, 1, 7), transB=1),
    "matmul and add": lambda w, r, x: w.Relu(
        w.Add(floats(r, 7), w.MatMul(x, weights(w, r, 5, 7, axis=1)))
    ),
    "matmul of activations": lambda w, r, x: w.MatMul(
        x, w.Transpose(other(w, x), perm=[0, 1, 3, 2])
    ),
    "shuffle of two scales": lambda w, r, x: w.Transpose(
        w.Reshape(w.Concat(x, other(w, x), axis=1), [2, 2, 4, 6, 5]), perm=[0, 2, 1, 3, 4]
    ),
    "pad with a value between codes": lambda w, r, x: w.Pad(x, [0, 0, 0, 1, 0, 0, 1, 0], 0.07),
    "split and multiply": lambda w, r, x: w.Mul(*w.Split(x, axis=1, num_outputs=2, outputs=2)),
    "mean": lambda w, r, x: w.ReduceMean(x, [2, 3], keepdims=0),
    "resize to a computed size": lambda w, r, x: w.Resize(
        x, None, None, w.Mul(w.Shape(x), [1, 1, 3, 2]), mode="linear"
    ),
    "softmax": lambda w, r, x: w.Softmax(x, axis=1),
    "depth to space": lambda w, r, x: w.DepthToSpace(x, blocksize=2, mode="CRD"),
}


def float_results(data):
    source = read_onnx(data, None)
    graph = source.build(source.default_shapes).graph
    return [node.op.name for node in graph.nodes if node.output.dtype.kind == "f"]


def check(data, arrays, share=0.02):
    check_layers(data, arrays, share)
    expected = zp.load(data, device="reference").run(*arrays)
    for ours, wanted in zip(zp.load(data).run(*arrays), expected, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-5 * (ours.dtype.kind == "f"), strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_qdq_patterns_fold(pattern, dtype, rng):
    w = Writer()
    middle = dtype(3 if dtype == np.int8 else 131)
    x = w.DequantizeLinear(w.input(SHAPE, dtype), 0.0213, middle)
    data = w.bytes(w.QuantizeLinear(PATTERNS[pattern](w, rng, x), 0.0371, middle))
    assert float_results(data) == []
    check(data, [random_array(rng, zp.Spec(SHAPE, dtype))])


def test_a_float_result_still_multiplies_integers(rng):
    w = Writer()
    x = w.DequantizeLinear(w.input(SHAPE, np.int8), 0.02)
    data = w.bytes(w.Conv(x, weights(w, rng, 3, 4, 3, 3), floats(rng, 3)))
    (conv,) = (n for n in read_onnx(data, None).build([SHAPE]).graph.nodes if "conv" in n.op.name)
    assert [tensor.dtype for tensor in conv.inputs] == [np.int8, np.int8]
    check_layers(data, [random_array(rng, zp.Spec(SHAPE, np.int8))])


def test_readers_that_disagree_each_get_their_own_rounding(rng):
    w = Writer()
    y = w.Conv(w.DequantizeLinear(w.input(SHAPE, np.int8), 0.02), weights(w, rng, 3, 4, 1, 1))
    coarse, fine = (w.QuantizeLinear(y, scale, np.int8(0)) for scale in (0.1, 0.003))
    check(w.bytes(coarse, fine, y), [random_array(rng, zp.Spec(SHAPE, np.int8))])


def test_codes_may_be_read_under_another_quantization(rng):
    w = Writer()
    codes = w.QuantizeLinear(w.input(SHAPE), 0.05, np.uint8(100))
    narrowed = w.Pad(w.Clip(codes, np.uint8(7), np.uint8(127)), [1] * 8, np.uint8(9))
    real = w.DequantizeLinear(narrowed, 0.3, np.uint8(20))
    data = w.bytes(real, w.Add(codes, codes), w.Cast(codes, to=1))
    x = random_array(rng, zp.Spec(SHAPE, np.float32))
    for ours, theirs in zip(zp.load(data).run(x), run_unoptimised(data, [x]), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


IN, OUT = (0.0213, np.uint8(131)), (0.0371, np.uint8(120))

QOPERATORS = {
    "add": lambda w, r, x: w.QLinearAdd(x, *IN, np.uint8([1, 9, 80, 160, 255]), 0.01, IN[1], *OUT),
    "mul": lambda w, r, x: w.QLinearMul(x, *IN, x, *IN, *OUT),
    "concat": lambda w, r, x: w.QLinearConcat(*OUT, x, *IN, x, *OUT, axis=-3),
    "sigmoid": lambda w, r, x: w.QLinearSigmoid(x, *IN, 1 / 256, None),
    "leaky relu": lambda w, r, x: w.QLinearLeakyRelu(x, *IN, *OUT, alpha=0.3),
    "softmax": lambda w, r, x: w.QLinearSoftmax(x, *IN, 1 / 256, np.uint8(0), axis=2, opset=12),
    "global pool": lambda w, r, x: w.QLinearGlobalAveragePool(x, *IN, *OUT, channels_last=1),
    "pool": lambda w, r, x: w.QLinearAveragePool(
        x, *IN, *OUT, kernel_shape=[3, 2], pads=[1, 0, 1, 1], count_include_pad=1
    ),
    "gemm": lambda w, r, x: w.QGemm(
        w.Flatten(x),
        *IN,
        *(r.integers(-127, 128, (3, 120), np.int8), [0.001, 0.002, 0.003], np.int8([0, 0, 0])),
        np.int32([-9000, 0, 4000]),
        *OUT,
        alpha=0.5,
        transB=1,
    ),
}


@pytest.mark.parametrize("operator", QOPERATORS)
def test_onnx_runtimes_own_operators(operator, rng):
    w = Writer()
    data = w.bytes(QOPERATORS[operator](w, rng, w.input(SHAPE, np.uint8)))
    assert float_results(data) == []
    check(data, [random_array(rng, zp.Spec(SHAPE, np.uint8))])


def integer_matrix(rng):
    """Codes, with a scale for each column."""
    return rng.integers(-128, 128, (5, 3), np.int8), [0.01, 0.02, 0.03]


def to_float(w, rng, x):
    (codes, scale, zero_point), (b, b_scale) = (
        w.DynamicQuantizeLinear(x, outputs=3),
        integer_matrix(rng),
    )
    return w.MatMulIntegerToFloat(codes, b, scale, b_scale, zero_point, None, floats(rng, 3))


COMPOSED = {
    "bias gelu": lambda w, r, x: w.BiasGelu(x, floats(r, 5)),
    "fast gelu": lambda w, r, x: w.FastGelu(x, floats(r, 5)),
    "quick gelu": lambda w, r, x: w.QuickGelu(x),
    "skip layer norm": lambda w, r, x: w.SkipLayerNormalization(
        w.Reshape(x, [2, 24, 5]), floats(r, 2, 24, 5), *floats(r, 3, 5)
    ),
    "fused matmul": lambda w, r, x: w.FusedMatMul(x, x, alpha=0.25, transA=1),
    "integers to float": to_float,
    "dynamic matmul": lambda w, r, x: w.DynamicQuantizeMatMul(x, *integer_matrix(r)),
    "where": lambda w, r, x: w.QLinearWhere(
        w.Less(x, 0.0), w.QuantizeLinear(x, *IN), *IN, np.uint8([3, 60, 90, 150, 201]), *IN, *OUT
    ),
    "attention by einsum": lambda w, r, x: w.Einsum(x, x, equation="bhqd,bhkd->bqkh"),
    "einsum of three": lambda w, r, x: w.Einsum(
        x, floats(r, 5, 3, 2), floats(r, 1, 4, 3), equation="...ab,bcd,...c"
    ),
    "einsum of one": lambda w, r, x: w.Einsum(x, equation="a...c->c..."),
    "scatter": lambda w, r, x: w.ScatterND(x, [[[1, -1]], [[0, 2]]], floats(r, 2, 1, 6, 5)),
    "gather elements": lambda w, r, x: w.GatherElements(x, r.integers(-4, 4, (1, 7, 6, 3)), axis=1),
    "running sum": lambda w, r, x: w.CumSum(x, 2, exclusive=1, reverse=1),
}


@pytest.mark.parametrize("operator", COMPOSED)
def test_operators_made_of_others(operator, rng):
    w, x = Writer(), floats(rng, *SHAPE)
    data = w.bytes(COMPOSED[operator](w, rng, w.input(SHAPE)))
    (ours,), (theirs,) = zp.load(data).run(x), run_unoptimised(data, [x])
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_dynamic_quantization(rng):
    w = Writer()
    codes, scale, zero_point = w.DynamicQuantizeLinear(w.input(SHAPE), outputs=3)
    filters = rng.integers(0, 256, (3, 4, 3, 3), np.uint8)
    conv = w.ConvInteger(codes, filters, zero_point, np.uint8(77), pads=[1, 0, 2, 1])
    product = w.MatMulInteger(codes, rng.integers(-128, 128, (5, 7), np.int8), zero_point)
    both = w.MatMulInteger(codes, w.Transpose(codes, perm=[0, 1, 3, 2]), zero_point, zero_point)
    data = w.bytes(conv, product, both, w.DequantizeLinear(codes, scale, zero_point))
    check(data, [floats(rng, *SHAPE) + 1], share=0)


def test_four_bit_weights_are_widened(rng):
    int4 = pytest.importorskip("ml_dtypes").int4
    w = Writer()
    matrix = w.DequantizeLinear(rng.integers(-8, 8, (5, 3)).astype(int4), 0.1, np.array(1, int4))
    product = w.MatMul(w.DequantizeLinear(w.input(SHAPE, np.int8), 0.02), matrix)
    data = w.bytes(w.QuantizeLinear(product, 0.0371, np.int8(0)))
    assert float_results(data) == []
    check(data, [random_array(rng, zp.Spec(SHAPE, np.int8))])


def test_inputs_and_outputs_show_their_quantization():
    w = Writer()
    x = w.DequantizeLinear(w.input([2], np.uint8), *IN)
    model = zp.load(w.bytes(w.QuantizeLinear(w.Abs(x), *OUT)))
    assert model.inputs[0].quant == zp.Quantization(*IN)
    assert (model.outputs[0].shape, model.outputs[0].quant) == ((2,), zp.Quantization(*OUT))


def test_weights_and_scales_may_change_between_calls():
    w = Writer()
    x, filters = w.input([1, 1, 2], np.uint8), w.input([1, 1, 1], np.int8)
    real = w.Conv(w.DequantizeLinear(x, w.input([])), w.DequantizeLinear(filters, 1.0))
    model = zp.load(w.bytes(w.QuantizeLinear(real, 1.0)))
    weight = np.int8([[[2]]])
    for value, scale, expected in [(2, 1, [6, 10]), (3, 1, [9, 15]), (3, 2, [18, 30])]:
        weight[...] = value
        assert model.run(np.uint8([[[3, 5]]]), weight, np.float32(scale))[0].tolist() == [
            [expected]
        ]


def test_a_trace_has_the_files_names_and_layout(rng):
    w = Writer()
    y = w.Conv(w.qdq(w.input(SHAPE), *IN), weights(w, rng, 3, 4, 1, 1))
    codes = w.QuantizeLinear(y, *OUT)
    trace = zp.load(w.bytes(w.DequantizeLinear(codes, *OUT))).trace(floats(rng, *SHAPE))
    assert (trace[codes].shape, trace[codes].quant) == ((2, 3, 6, 5), zp.Quantization(*OUT))
    assert y not in trace
