"""The public ONNX models."""

import functools

import numpy as np
import pytest
from PIL import Image

import zeropoint as zp
from tests.onnx_writer import check_layers
from tests.support import data_file
from zeropoint.loaders.onnx import read_onnx

CLASSIFIERS = ["mobilenetv3_large_100_qdq", "resnet18_qdq", "shufflenet_v2_qoperator"]
MODELS = [*CLASSIFIERS, "micro_kws_qdq", "micro_kws_qoperator"]


def path(name):
    return data_file("models", f"{name}.onnx")


def example(name):
    if name not in CLASSIFIERS:
        return np.random.default_rng(0).uniform(-5, 5, (1, 1960)).astype(np.float32)
    photo = Image.open(data_file("images", "parrot.jpg")).convert("RGB").resize((224, 224))
    values = (np.asarray(photo) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return values.transpose(2, 0, 1)[None].astype(np.float32)


@functools.cache
def reference(name):
    return zp.load(path(name), device="reference").run(example(name))[0]


@pytest.mark.parametrize("name", MODELS)
def test_results_equal_the_reference(name):
    (result,) = zp.load(path(name)).run(example(name))
    np.testing.assert_array_equal(result, reference(name), strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_agrees_with_onnx_runtime(name):
    check_layers(path(name).read_bytes(), [example(name)], share=0.01)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_parrot_is_a_macaw(name):
    assert reference(name).argmax() == 88


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_only_the_input_and_the_output_are_float(name):
    source = read_onnx(path(name).read_bytes(), None)
    graph = source.build(source.default_shapes).graph
    tensors = {t for node in graph.nodes for t in (*node.inputs, node.output)}
    assert {t for t in tensors if t.dtype.kind == "f"} == {*graph.inputs, *graph.outputs}


def test_a_free_batch_comes_from_each_call(rng):
    model = zp.load(path("micro_kws_qdq"))
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((None, 1960), (None, 10))
    batch = rng.uniform(-5, 5, (3, 1960)).astype(np.float32)
    singly = [model.run(row[None])[0] for row in batch]
    np.testing.assert_array_equal(model.run(batch)[0], np.concatenate(singly))
