"""Public models: the kernels against the reference, and the reference against LiteRT."""

import functools
import zlib

import numpy as np
import pytest

from tests import corpus
from tests.support import data_file, guarded
from tests.tflite_writer import run_micro
from zeropoint.target import host_targets
from zeropoint.tools.comparison import compare_layers
from zeropoint.tools.witnesses import other_side

pytestmark = pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")

#: LiteRT refuses the axis that this file gives its biases.
IN_LITERT = [name for name in corpus.TFLITE if not name.startswith("person_detect")]
#: TFLite Micro has no uint8 convolution, nor a cast from uint8.
IN_MICRO = [name for name in corpus.TFLITE if "uint8" not in name and "movenet" not in name]
#: Quick to compile, and together they have most kinds of layer.
SMALL = ("ds_cnn", "dtln", "micro_kws_qdq", "mlperf_resnet8", "rnnoise")
#: Those that exercise a rule of the exact modes on more than a few values.
EXACT = (*SMALL, "deeplab", "mobilenet_v2_1.0_224_int8", "selfie")


def runs():
    """Each model runs on the best target, and the other targets share the models among them."""
    best, *others = targets = list(host_targets())
    for i, name in enumerate(corpus.MODELS):
        modes = ["default", *["litert"] * (name in corpus.TFLITE)]
        modes += ["tflite-micro"] * (name in IN_MICRO)
        if corpus.SWEEP:
            yield from ((name, t, n, mode) for t in targets for n in (1, 2, 3) for mode in modes)
            continue
        yield name, best, 1 + i % 2, "default"
        if name.startswith(SMALL):
            yield from ((name, target, 3, "default") for target in others)
        elif others and name.startswith(("mobilenet_v1", "mobilenet_v2", "selfie", "shufflenet")):
            yield name, others[i % len(others)], 2 - i % 2, "default"
        if name.startswith(EXACT) and "litert" in modes:
            yield name, best, 2 - i % 2, "litert"


@functools.lru_cache(3)
def reference_results(name, arithmetic):
    """The inputs of successive calls, each with its outputs."""
    model = corpus.load(name, device="reference", arithmetic=arithmetic)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    calls = corpus.samples(model, rng) * (1 + model.stateful)
    return [(inputs, model.run(*inputs)) for inputs in calls]


@pytest.mark.parametrize(("name", "instructions", "threads", "arithmetic"), list(runs()))
def test_kernels_give_the_bytes_of_the_reference(name, instructions, threads, arithmetic):
    model = corpus.load(name, target=instructions, threads=threads, arithmetic=arithmetic)
    for i, (inputs, expected) in enumerate(reference_results(name, arithmetic)):
        inputs = [guarded(array, at_end=i == 0) for array in inputs]
        for output, wanted in zip(model.run(*inputs), expected, strict=True):
            np.testing.assert_array_equal(output, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_photos_have_their_classes(dtype):
    model = corpus.load(f"mobilenet_v2_1.0_224_{dtype}.tflite")
    for photo, label in {"parrot.jpg": 89, "cat.bmp": 286, "hot_dog.jpg": 935}.items():
        assert model.run(*corpus.photo_inputs(model, photo))[0].argmax() == label


def test_the_detector_finds_the_cat():
    model = corpus.load("ssd_mobilenet_v1_300_uint8.tflite", device="reference")
    outputs = _, classes, scores, _ = model.run(*corpus.photo_inputs(model, "cat.bmp"))
    assert [info.shape for info in model.outputs] == [output.shape for output in outputs]
    assert classes[0, 0] == 16 and scores[0, 0] > 0.5


@pytest.mark.parametrize("name", IN_LITERT)
def test_layer_by_layer_against_litert(name, rng):
    """Its own arithmetic gives every tensor exactly. The default is within a step, or closer."""
    default, exact = (
        corpus.load(name, device="reference", arithmetic=mode) for mode in ("default", "litert")
    )
    for inputs in corpus.samples(default, rng):
        _, theirs = other_side(default, inputs, "litert")
        traced = exact.trace(*inputs)
        for tensor, wanted in theirs.items():
            ours = getattr(traced[tensor], "codes", traced[tensor])
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(ours, wanted, 1e-6, 1e-7, err_msg=tensor, strict=True)
            else:
                np.testing.assert_array_equal(ours, wanted, tensor, strict=True)
    layers = compare_layers(default, inputs, theirs).layers
    for before, layer in zip([None, *layers], layers, strict=False):
        if layer.differs(1):
            # LiteRT's 16-bit softmax interpolates in two coarse tables.
            assert (layer.operator, layer.spec.dtype) == ("SOFTMAX", np.int16), layer
            tensors = default.trace(*inputs)
            ours = softmax_error(tensors[before.name], tensors[layer.name])
            assert ours <= 1 < softmax_error(traced[before.name], traced[layer.name])


def softmax_error(logits, result):
    terms = np.exp(logits.dequantize().astype(np.float64))
    real = terms / terms.sum(axis=-1, keepdims=True)
    return np.abs(result.codes - real / result.quant.scale).max()


@pytest.mark.parametrize("name", IN_MICRO)
def test_outputs_against_tflite_micro(name, rng):
    model = corpus.load(name, device="reference", arithmetic="tflite-micro")
    data, calls = data_file("models", name).read_bytes(), []
    for inputs in corpus.samples(model, rng) * (1 + model.stateful):
        calls = [*calls, inputs] if model.stateful else [inputs]
        expected = run_micro(data, *calls, outputs=len(model.outputs))
        for output, wanted in zip(model.run(*inputs), expected, strict=True):
            np.testing.assert_array_equal(output, wanted, strict=True)
