"""Whole models. A card runs the corpus; PoCL, which is slow to build, runs a few of each kind."""

import pickle

import numpy as np
import pytest

import zeropoint as zp
from tests.gpu.conftest import is_card
from tests.gpu.simulator import SimulatedDevice
from tests.gpu.support import check
from tests.support import DATA, data_file, random_array
from zeropoint.target.gpu import GpuTarget

FEW = [
    ("mlperf_kws_int8.tflite", "default"),
    ("mlperf_resnet8_int8.tflite", "tflite-micro"),
    ("mlperf_ad01_int8.tflite", "litert"),
    ("micro_speech_int8.tflite", "default"),
    ("micro_kws_qdq.onnx", "default"),
]
ALL = [
    (path.name, arithmetic)
    for pattern, modes in [
        ("*.tflite", ["default", "litert", "tflite-micro"]),
        ("*.onnx", ["default"]),
    ]
    for path in sorted(DATA.glob(f"models/{pattern}"))
    for arithmetic in modes
]


def inputs_of(model, rng, batch=1):
    shapes = [[batch if size is None else size for size in x.shape] for x in model.inputs]
    return [
        random_array(rng, zp.Spec(s, x.dtype)) for s, x in zip(shapes, model.inputs, strict=True)
    ]


def assert_same(found, wanted):
    for result, expected in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def compare(name, device, against, arithmetic, rng):
    path = data_file("models", name)
    try:
        wanted = zp.load(path, device=against, arithmetic=arithmetic)
    except zp.UnsupportedError:
        with pytest.raises(zp.UnsupportedError):
            zp.load(path, device=device, arithmetic=arithmetic)
        return
    model = zp.load(path, device=device, arithmetic=arithmetic)
    for _ in range(2):
        arrays = inputs_of(model, rng)
        assert_same(model.run(*arrays), wanted.run(*arrays))
    on_host = [step.nodes for step in model.explain() if step.kernel == "host"]
    assert on_host == ([("non_max_suppression",)] if "ssd_mobilenet_v1" in name else [])


@pytest.mark.parametrize(("name", "arithmetic"), FEW)
def test_models_give_the_bytes_of_the_reference(device, rng, name, arithmetic):
    compare(name, device, "reference", arithmetic, rng)


def test_a_card_gives_the_bytes_of_the_cpu(card, rng, corpus_model):
    name, arithmetic = corpus_model
    compare(name, card, "cpu", arithmetic, rng)


def pytest_generate_tests(metafunc):
    if "corpus_model" in metafunc.fixturenames:
        cards = [driver for driver in ("opencl", "cuda") if is_card(driver)]
        cases = [pytest.param(c, m, id="-".join([c, *m])) for c in cards for m in ALL]
        absent = pytest.param(None, None, marks=pytest.mark.skip("the whole corpus needs a GPU"))
        metafunc.parametrize(("card", "corpus_model"), cases or [absent])


def test_a_model_on_simulated_tensor_cores(rng):
    versions = zp.load(
        data_file("models", "mlperf_vww_96_int8.tflite"), device="reference"
    ).versions
    gpu = SimulatedDevice(GpuTarget(cores=16, capability=90, tensor_cores=True))
    check(versions.network([(1, 96, 96, 3)]).graph, gpu, rng)


def test_arrays_on_the_device_stay_there(device, rng):
    path = data_file("models", "hello_world_int8.tflite")
    model, reference = zp.load(path, device=device), zp.load(path, device="reference")
    inputs = [zp.QArray(*inputs_of(model, rng, 9), model.inputs[0].quant) for _ in range(3)]
    results = [model.run(x.to(device).codes)[0] for x in inputs]
    assert {result.device for result in results} == {device}
    assert_same([y.to("cpu") for y in results], [reference.run(x)[0] for x in inputs])

    x = inputs[0]
    (real,) = model.run({model.inputs[0].name: x.to(device)}, dequantize=True)
    assert_same([real.to("cpu")], reference.run(x, dequantize=True))
    traced = model.trace(x.to(device))[model.outputs[0].name]
    assert_same([traced.codes], reference.run(x))
    with pytest.raises(zp.Error, match=rf"on {device}.*\.to\('cpu'\)"):
        zp.load(path).run(x.to(device))


def test_state_follows_the_inputs_between_host_and_device(device, rng):
    path = data_file("models", "dtln_lstm_int8.tflite")
    model, reference = zp.load(path, device=device), zp.load(path, device="reference")
    for place in (device, device, "cpu", device):
        x = zp.QArray(*inputs_of(model, rng), model.inputs[0].quant)
        y = zp.QArray(*model.run(x.to(place)), model.outputs[0].quant)
        assert y.device == place
        assert_same([y.to("cpu").codes], reference.run(x))
    assert_same(pickle.loads(pickle.dumps(model)).run(x), reference.run(x))
