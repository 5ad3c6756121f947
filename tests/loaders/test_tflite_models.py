"""What a .tflite file says beyond single operators: sizes, state, control flow and storage."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import zeropoint as zp
from tests import corpus, small_models
from tests.small_models import UNITS
from tests.support import data_file, random_array
from tests.tflite_writer import Writer, invoke, reference_interpreter, run_litert, schema
from zeropoint import Quantization

pytestmark = pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")


def one_operator(name, x, quant, *constants, out=UNITS, options=None, **fields):
    """A constant is an array, an array with its quantization, or None if it is absent."""
    writer = Writer()
    inputs = [writer.input(x.shape, x.dtype, quant)]
    for given in constants:
        operand = given if isinstance(given, tuple) else (given,)
        inputs.append(-1 if given is None else writer.constant(*operand))
    y = writer.tensor((), x.dtype, out, name="y")
    writer.add(name, inputs, [y], options, **fields)
    return writer.finish(y)


def results(data, *arrays, **options):
    """The first output as a list, on which the kernels and the reference agree."""
    native, reference = (
        zp.load(data, device=device, **options).run(*arrays)[0].tolist()
        for device in ("cpu", "reference")
    )
    assert native == reference
    return native


# Faults that other runtimes have had.


def test_an_absent_bias():
    x, weights = np.int8([[1, 2]]), (np.int8([[3, 4], [-5, 6]]), UNITS)
    assert results(one_operator("FULLY_CONNECTED", x, UNITS, weights, None), x) == [[11, 7]]


def test_a_slice_that_changes_scale():
    x = np.int8([2, 4, 6, 8])
    data = one_operator("SLICE", x, Quantization(0.5), [2], [2], out=Quantization(0.25))
    assert results(data, x) == [12, 16]


def test_a_depth_multiplier():
    x, weights = np.int8([[[[2, 5]]]]), (np.int8([[[[1, 2, 3, 4]]]]), UNITS)
    fields = {"options": "DepthwiseConv2D", "depthMultiplier": 2, "strideH": 1, "strideW": 1}
    data = one_operator("DEPTHWISE_CONV_2D", x, UNITS, weights, **fields)
    assert results(data, x) == [[[[2, 4, 15, 20]]]]


@pytest.mark.parametrize(
    ("arithmetic", "expected"), [("default", [1, 2, 3]), ("tflite-micro", [2, 3, 4])]
)
def test_rounding_twice(arithmetic, expected):
    x, weights = np.int8([[5], [9], [13]]), (np.int8([[1]]), Quantization(0.25))
    data = one_operator("FULLY_CONNECTED", x, UNITS, weights)
    assert np.ravel(results(data, x, arithmetic=arithmetic)).tolist() == expected


def test_dilation_by_space_to_batch_pads_with_real_zero():
    writer, quant = Writer(), Quantization(1, -5)
    x, block = writer.input((1, 1, 4, 1), np.int8, quant), writer.constant([1, 2])
    spread, summed, y = (writer.tensor((), np.int8, q) for q in (quant, UNITS, UNITS))
    writer.add("SPACE_TO_BATCH_ND", [x, block, writer.constant([[0, 0], [2, 2]])], [spread])
    weights = writer.constant(np.ones((1, 1, 3, 1), np.int8), UNITS)
    writer.add("CONV_2D", [spread, weights], [summed], "Conv2D", padding=1, strideH=1, strideW=1)
    writer.add("BATCH_TO_SPACE_ND", [summed, block, writer.constant([[0, 0], [0, 0]])], [y])
    codes = np.int8([-4, -3, -2, -1]).reshape(1, 1, 4, 1)
    assert np.ravel(results(writer.finish(y), codes)).tolist() == [4, 6, 4, 6]


def test_a_channel_of_zeros_has_the_scale_zero():
    writer = Writer()
    x, y = writer.input((1, 2), np.int8, UNITS), writer.tensor((1, 2), np.int8, UNITS)
    weights = writer.constant(np.int8([[0, 0], [127, -64]]), Quantization([1, 1], 0, 0))
    writer.graph.tensors[weights].quantization.scale = [0.0, 1.0]
    writer.add("FULLY_CONNECTED", [x, weights], [y])
    assert results(writer.finish(y), np.int8([[1, 1]])) == [[0, 63]]


# Other sizes.


@pytest.mark.parametrize("shape", [[1, 4], [1, -1], [-1, 4]])
def test_a_reshape_follows_the_batch(shape):
    x = np.arange(8, dtype=np.int8).reshape(2, 2, 2)
    assert results(one_operator("RESHAPE", x[:1], UNITS, shape), x) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_reshape_that_means_its_one_keeps_it():
    writer = Writer()
    x, y = writer.input((None, 4), np.int8, UNITS), writer.tensor((1, None, 4), np.int8, UNITS)
    writer.add("RESHAPE", [x, writer.constant([1, -1, 4])], [y])
    assert np.shape(results(writer.finish(y), np.zeros((3, 4), np.int8))) == (1, 3, 4)


def test_a_reshape_that_fixes_the_size_is_named():
    model = zp.load(one_operator("RESHAPE", np.zeros((1, 2, 2), np.int8), UNITS, [1, 4]))
    with pytest.raises(ValueError, match=r"got \(1, 3, 2\).*node 0 \(RESHAPE 'y'\)"):
        model.run(np.zeros((1, 3, 2), np.int8))


def test_a_convolution_at_one_image_size_and_another():
    x, weights = np.ones((1, 3, 3, 1), np.uint8), (np.ones((1, 3, 3, 1), np.uint8), UNITS)
    fields = {"options": "Conv2D", "padding": 1, "strideH": 1, "strideW": 1}
    model = zp.load(one_operator("CONV_2D", x, UNITS, weights, **fields))
    assert model.run(np.ones((1, 4, 4, 1), np.uint8))[0].ravel().tolist() == [9] * 4
    assert model.run(x)[0].ravel().tolist() == [9]


FIXED_BATCH = ("dtln_lstm_int8", "fastestdet_shufflenetv2_int8", "movenet_lightning_int8")


@pytest.mark.parametrize(
    "name", [name for name in corpus.TFLITE if not name.startswith((*FIXED_BATCH, "deep", "rnn"))]
)
def test_a_batch_is_its_images_one_by_one(name, rng):
    model = corpus.load(name, device="reference")
    singles = [corpus.random_inputs(model, rng) for _ in range(2)]
    outputs = model.run(*map(np.concatenate, zip(*singles, strict=True)))
    apart = zip(*(model.run(*inputs) for inputs in singles), strict=True)
    for output, parts in zip(outputs, apart, strict=True):
        assert_array_equal(output, np.concatenate(parts), strict=True)


@pytest.mark.parametrize("name", FIXED_BATCH)
def test_a_graph_that_fixes_the_batch_says_where(name, rng):
    model = corpus.load(f"{name}.tflite", device="reference")
    with pytest.raises(ValueError, match=r"which does not work: node \d+ \("):
        model.run(*(np.concatenate([x, x]) for x in corpus.random_inputs(model, rng)))


def test_a_classifier_takes_another_image_size_as_litert_does(rng):
    data = data_file("models", "mobilenet_v1_0.25_128_int8.tflite").read_bytes()
    x = random_array(rng, zp.Spec((2, 160, 96, 3), np.int8))
    ours = zp.load(data, device="reference", arithmetic="litert").run(x)
    assert_array_equal(ours, run_litert(data, [x]), strict=True)


def test_a_transposed_convolution_does_not_crop_a_larger_image():
    writer = Writer()
    x, y = writer.input((1, 2, 2, 1), np.int8, UNITS), writer.tensor((1, 4, 4, 1), np.int8, UNITS)
    inputs = [writer.constant([1, 4, 4, 1]), writer.constant(np.ones((1, 2, 2, 1), np.int8), UNITS)]
    writer.add("TRANSPOSE_CONV", [*inputs, x], [y], "TransposeConv", strideH=2, strideW=2)
    with pytest.raises(ValueError, match=r"node 0 \(TRANSPOSE_CONV"):
        zp.load(writer.finish(y), device="reference").run(np.ones((1, 3, 3, 1), np.int8))


# State.


def test_variables_live_from_call_to_call():
    data = small_models.streaming()
    model, theirs = zp.load(data), reference_interpreter(data)
    assert len(model.versions.get(((1,),)).initial_states) == 1
    for code, expected in ((1, [7, 18, 21]), (2, [8, 11, 22]), (5, [1, 12, 25])):
        x = np.int8([code])
        assert model.trace(x)["t5"].codes.tolist() == expected
        for outputs in (model.run(x), invoke(theirs, [x])):
            assert outputs[0].tolist() == expected
    model.reset()
    assert model.run(np.int8([1]))[0].tolist() == [7, 18, 21]


def test_an_lstm_keeps_its_state_until_reset(rng):
    model = corpus.load("dtln_lstm_int8.tflite")
    inputs = corpus.random_inputs(model, rng)
    first, second = (model.run(*inputs)[0] for _ in range(2))
    assert model.stateful and (first != second).any()
    assert_array_equal(model.clone().run(*inputs)[0], first)
    model.reset()
    assert_array_equal([model.run(*inputs)[0] for _ in range(2)], [first, second])


def test_a_signature_has_its_own_names_and_order():
    model = zp.load(small_models.adder(), signature="reverse")
    minus, plus = model.run({"left": np.int8([5, 7]), "right": np.int8([1, 2])})
    assert (minus.tolist(), plus.tolist()) == ([4, 5], [6, 9])


# Control flow.


def function(writer, operator, shape, constant=None):
    """A subgraph that applies one operator to its input, and to a constant if given."""
    with writer.subgraph() as index:
        x, y = writer.input(shape, np.float32), writer.tensor(shape, np.float32)
        operands = [x] if constant is None else [x, writer.constant(np.float32(constant))]
        writer.add(operator, operands, [y], operator.title())
        writer.graph.outputs = [y]
    return index


def doubling(rounds):
    """A loop that doubles its input. `rounds` may be None for an input, or -1 for no end."""
    writer = Writer()
    with writer.subgraph() as condition:
        left, _ = writer.input((), np.int32), writer.input((3,), np.float32)
        writer.graph.outputs = [writer.tensor((), bool)]
        writer.add("GREATER", [left, writer.constant(0)], writer.graph.outputs)
    with writer.subgraph() as body:
        left, x = writer.input((), np.int32), writer.input((3,), np.float32)
        writer.graph.outputs = [writer.tensor((), np.int32), writer.tensor((3,), np.float32)]
        writer.add("SUB", [left, writer.constant(rounds != -1)], writer.graph.outputs[:1], "Sub")
        writer.add("ADD", [x, x], writer.graph.outputs[1:], "Add")
    x = writer.input((3,), np.float32)
    left = writer.input((), np.int32) if rounds is None else writer.constant(abs(rounds))
    outputs = writer.tensor((), np.int32), writer.tensor((3,), np.float32)
    fields = {"condSubgraphIndex": condition, "bodySubgraphIndex": body}
    writer.add("WHILE", [left, x], outputs, "While", **fields)
    return writer.finish(outputs[1])


@pytest.mark.parametrize("rounds", [0, 1, 5])
def test_a_loop_is_unrolled(rounds):
    data, x = doubling(rounds), np.float32([1, -2, 3])
    assert results(data, x) == (x * 2**rounds).tolist() == run_litert(data, [x])[0].tolist()


def test_a_loop_that_the_data_end_is_refused():
    with pytest.raises(zp.Error, match=r"WHILE.*number of rounds must be known"):
        zp.load(doubling(None))


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr("zeropoint.loaders.limits.MAX_NODES", 100)
    with pytest.raises(zp.Error, match="with loops unrolled; the limit is 100"):
        zp.load(doubling(-1))


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("truth", [False, True])
def test_a_branch(truth, known):
    writer = Writer()
    fields = {
        "thenSubgraphIndex": function(writer, "NEG", (3,)),
        "elseSubgraphIndex": function(writer, "MUL", (3,), constant=10),
    }
    x, y = writer.input((3,), np.float32), writer.tensor((3,), np.float32)
    condition = writer.constant(np.bool_(truth)) if known else writer.input((), bool)
    writer.add("IF", [condition, x], [y], "If", **fields)
    arrays = [np.float32([1, 2, 3]), np.array(truth)][: 2 - known]
    assert results(writer.finish(y), *arrays) == ([-1, -2, -3] if truth else [10, 20, 30])


@pytest.mark.parametrize("recursive", [False, True])
def test_a_composite_runs_its_decomposition(recursive):
    writer = Writer()
    index = 0 if recursive else function(writer, "NEG", (2,))
    x, y = writer.input((2,), np.float32), writer.tensor((2,), np.float32)
    operator = writer.add("STABLEHLO_COMPOSITE", [x], [y])
    operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    operator.builtinOptions2 = schema.StableHLOCompositeOptionsT("negate", index)
    if recursive:
        with pytest.raises(zp.Error, match="subgraphs within each other"):
            zp.load(writer.finish(y))
    else:
        assert results(writer.finish(y), np.float32([1, -2])) == [-1, 2]


# How weights are stored.


def dense_layer(store):
    """A float layer of 4 by 8 weights, which `store` adds to the writer."""
    writer = Writer()
    x, y = writer.input((3, 8), np.float32), writer.tensor((3, 4), np.float32)
    writer.add("FULLY_CONNECTED", [x, store(writer), -1], [y], "FullyConnected")
    return writer.finish(y)


def through(writer, operator, stored):
    weights = writer.tensor((4, 8), np.float32)
    writer.add(operator, [stored], [weights])
    return weights


def sparse(writer, weights, block, damage=0):
    """Rows of blocks, of which those that are all zero are left out."""
    blocks = weights.reshape(4, -1, block)
    kept = blocks.any(axis=2)
    segments = schema.Int32VectorT([0, *kept.sum(axis=1).cumsum().tolist()])
    indices = schema.Uint8VectorT((kept.nonzero()[1] + damage).tolist())
    levels = [
        schema.DimensionMetadataT(denseSize=4),
        schema.DimensionMetadataT(1, 0, 1, segments, 3, indices),
        schema.DimensionMetadataT(denseSize=block),
    ]
    layout = ([0, 1], None, levels[:2]) if block == 1 else ([0, 1, 2], [1], levels)
    stored = writer.constant(blocks[kept], sparsity=schema.SparsityParametersT(*layout))
    writer.graph.tensors[stored].shape = [4, 8]
    return through(writer, "DENSIFY", stored)


STORAGE = {
    "float16": lambda w, values: through(w, "DEQUANTIZE", w.constant(values.astype(np.float16))),
    "int8": lambda w, values: w.constant((2 * values).astype(np.int8), Quantization(0.5)),
    "int8 by row": lambda w, values: w.constant(
        (values * [[1], [2], [4], [8]]).astype(np.int8), Quantization([1, 0.5, 0.25, 0.125], 0, 0)
    ),
    "int4": lambda w, values: w.nibbles(values, UNITS),
    "sparse": lambda w, values: sparse(w, values, 1),
    "sparse blocks": lambda w, values: sparse(w, values, 4),
}


@pytest.mark.parametrize("storage", STORAGE)
def test_weights_of_a_float_layer(storage, rng):
    weights = rng.integers(-8, 8, (4, 8)).astype(np.float32)
    weights[1], weights[2, :4] = 0, 0
    x = random_array(rng, zp.Spec((3, 8), np.float32))
    data = dense_layer(lambda writer: STORAGE[storage](writer, weights))
    assert_allclose(zp.load(data).run(x)[0], x @ weights.T, atol=1e-4)


# Errors.


def test_sparse_indices_must_lie_inside():
    data = dense_layer(lambda writer: sparse(writer, np.ones((4, 8), np.float32), 1, damage=1))
    with pytest.raises(zp.Error, match=r"sparse tensor .* inconsistent"):
        zp.load(data)


def test_blockwise_quantization_is_refused():
    def store(writer):
        weights = writer.constant(np.ones((4, 8), np.int8), UNITS)
        quant = writer.graph.tensors[weights].quantization
        quant.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        quant.details = schema.BlockwiseQuantizationT(blockSize=4)
        return weights

    with pytest.raises(zp.Error, match="blockwise"):
        zp.load(dense_layer(store))


def test_one_error_lists_every_unsupported_node():
    writer = Writer()
    x = writer.input((4,), np.float32)
    for name in ("WHERE", "RELU", "edgetpu-custom-op", "FlexErf"):
        writer.add(name, [x], [x := writer.tensor((4,), np.float32)])
    with pytest.raises(zp.Error) as caught:
        zp.load(writer.finish(x))
    first, second, third = caught.value.reasons
    assert first.startswith("node 0 (WHERE 't1')")
    assert "accelerator" in second and "SELECT_TF_OPS" in third


def test_a_file_that_is_cut_off_says_so():
    data = data_file("models", "hello_world_int8.tflite").read_bytes()
    for size in range(8, len(data) - 8, 97):
        with pytest.raises(zp.Error, match="cut off"):
            zp.load(data[:size], device="reference")


def test_a_mode_refuses_what_it_cannot_match():
    with pytest.raises(zp.Error, match=r"CONV_2D.*'tflite-micro' has no rule .* quantized uint8"):
        corpus.load("mobilenet_v1_0.25_128_uint8.tflite", arithmetic="tflite-micro")


def test_a_mode_refuses_to_quantize_a_float_sum():
    writer = Writer()
    x, y = writer.input((2, 9), np.float32), writer.tensor((2,), np.int8, UNITS)
    mean, magnitude = (writer.tensor((2,), np.float32) for _ in range(2))
    writer.add("MEAN", [x, writer.constant([1])], [mean], "Reducer")
    writer.add("ABS", [mean], [magnitude])
    writer.add("QUANTIZE", [magnitude], [y])
    with pytest.raises(zp.Error, match=r"node 2 \(QUANTIZE.*float sum"):
        zp.load(writer.finish(y), arithmetic="litert")
