import copy
import gzip
import pickle

import numpy as np
import pytest

import zeropoint as zp
from tests import small_models
from tests.support import data_file, guarded, random_array
from zeropoint.api import versions

A, B = np.int8([1, 2]), np.int8([3, 5])


def lists(arrays):
    return [array.tolist() for array in arrays]


def codes(rng, *shape):
    return random_array(rng, zp.Spec(shape, np.int8))


@pytest.fixture(scope="module")
def adder():
    return zp.load(small_models.adder())


def test_loads_from_text_path_and_bytes(tmp_path):
    path = tmp_path / "no suffix"
    path.write_bytes(data := small_models.adder())
    for source in (str(path), path, data, bytearray(data), memoryview(data)):
        assert lists(zp.load(source).run(A, B)) == [[4, 7], [-2, -3]]


def test_describes_its_edges():
    (x,) = zp.load(small_models.convolutions()).inputs
    assert (x.name, x.shape, x.quant) == ("x", (None, 8, 8, 8), small_models.HALVES)
    assert isinstance(x.dtype, np.dtype) and x.dtype == np.int8


@pytest.mark.parametrize(
    "arguments",
    [
        ({"b": B, "a": A},),
        ([A, B],),
        (zp.QArray(A, zp.Quantization(1.0)), B),
        (np.int8([1, 9, 2])[::2], np.int8([5, 3])[::-1]),
    ],
    ids=["dict", "list", "QArray", "strided"],
)
def test_ways_to_pass_inputs(adder, arguments):
    assert lists(adder.run(*arguments)) == [[4, 7], [-2, -3]]


def test_float64_and_other_byte_orders_serve_for_float32():
    model = zp.load(small_models.adder(dtype=np.float32, quant=None))
    total, _ = model.run(np.array([0.5, 1]), np.array([2, 3], ">f4"))
    assert total.dtype == np.float32 and total.tolist() == [2.5, 4]


def test_dequantize():
    model = zp.load(small_models.adder(quant=zp.Quantization(0.5, 1)))
    results = model.run(A, B, dequantize=True)
    assert lists(results) == [[1, 2.5], [-1, -1.5]] and results[0].dtype == np.float32


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_dequantize_gives_the_values_of_the_codes(rng, dtype, device):
    quant = zp.Quantization(0.37, 0 if dtype == np.int16 else 11)
    model = zp.load(small_models.adder((None, 67), dtype, quant), device=device)
    for rows in (1, 5):
        inputs = [random_array(rng, zp.Spec((rows, 67), dtype)) for _ in "ab"]
        wanted = [(y - np.float32(quant.zero_point)) * np.float32(0.37) for y in model.run(*inputs)]
        np.testing.assert_array_equal(model.run(*inputs, dequantize=True), wanted, strict=True)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((A,), ValueError, r"takes 2 input\(s\), \['a', 'b'\], got 1"),
        ((A, B, A, B), ValueError, "got 4"),
        (({"a": A, "c": B},), ValueError, r"inputs are \['a', 'b'\], got \['a', 'c'\]"),
        ((A, B.astype(np.uint8)), TypeError, "'b' takes int8, got uint8; .* subtract 128"),
        ((A / 2, B), TypeError, r"zp.quantize\(x, zp.Quantization\(1.0, 0\), np.int8\)"),
        ((zp.QArray(A, zp.Quantization(2.0)), B), ValueError, r"got int8 codes with .*\(2.0, 0\)"),
        ((A[None], B), ValueError, r"'a' has shape \(2,\) in the model, got \(1, 2\)"),
        ((A, np.int8([1, 2, 3])), ValueError, r"'b' .* got \(3,\), which does not work: .*ADD"),
        ((A, None), TypeError, "'b' takes int8, got object"),
    ],
)
def test_bad_inputs_name_the_cause(adder, arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        adder.run(*arguments)
    assert isinstance(caught.value, zp.Error)
    assert lists(adder.run(A, B)) == [[4, 7], [-2, -3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "net.tflite is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"hello, world", "neither a .tflite nor an .onnx file"),
        (None, "cannot read .*No such file"),
    ],
)
def test_foreign_files_are_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "net.tflite").write_bytes(content)
    with pytest.raises(zp.Error, match=message):
        zp.load(tmp_path / "net.tflite")


def test_bad_options_and_unsupported_nodes_fail_at_load():
    with pytest.raises(zp.Error, match="arithmetic must be one of"):
        zp.load(small_models.adder(), arithmetic="exact")
    with pytest.raises(zp.Error, match=r"no signature 'forward'; it has \['reverse'\]"):
        zp.load(small_models.adder(), signature="forward")
    with pytest.raises(zp.Error, match=r"(?s)Frobnicate.*Transmogrify"):
        zp.load(small_models.unsupported())


def test_results_belong_to_the_caller(adder):
    first = adder.run(A, B)
    adder.run(B, B)
    assert lists(first) == [[4, 7], [-2, -3]]


def test_a_signature_has_its_own_names_and_order(adder):
    assert adder.signatures == ("reverse",)
    model = zp.load(small_models.adder(), signature="reverse")
    assert [info.name for info in model.inputs + model.outputs] == [
        "right",
        "left",
        "minus",
        "plus",
    ]
    assert lists(model.run(B, A)) == lists(model.run({"left": A, "right": B})) == [[-2, -3], [4, 7]]


@pytest.mark.parametrize(
    ("budget", "kept"), [(2**20, versions.MAX_VERSIONS), (0, versions.MIN_VERSIONS)]
)
def test_only_the_latest_shapes_stay_compiled(monkeypatch, budget, kept):
    monkeypatch.setattr(versions, "_LITTLE_MEMORY", budget)
    model = zp.load(small_models.adder((None,)))
    compiled, compile_ = [], versions.Versions._compile
    monkeypatch.setattr(
        versions.Versions, "_compile", lambda *a: compiled.append(a[1][0][0]) or compile_(*a)
    )
    others = range(3, 3 + kept)
    for size in [2, *(n for other in others for n in (other, 2)), 3]:
        x = np.ones(size, np.int8)
        assert model.run(x, x)[0].tolist() == [2] * size
    assert compiled == [2, *others, 3]


def test_a_batch_gives_the_results_of_its_items(rng):
    model, x = zp.load(small_models.convolutions()), codes(rng, 3, 8, 8, 8)
    (together,) = model.run(x)
    assert model.explain()[-1].spec.shape == (3, 8, 8, 8)
    np.testing.assert_array_equal(together, [model.run(item[None])[0][0] for item in x])


def test_shapes_may_be_given_as_examples():
    model = zp.load(small_models.convolutions())
    x = np.zeros((2, 8, 8, 8), np.int8)
    for given in (x.shape, list(x.shape), np.array(x.shape), x, zp.QArray(x, small_models.HALVES)):
        assert model.explain(given)[-1].spec.shape == x.shape
    assert zp.load(small_models.adder()).explain(A, B)[-1].spec.shape == A.shape


def test_an_empty_batch_is_named():
    model = zp.load(data_file("models", "mlperf_kws_int8.tflite"))
    with pytest.raises(ValueError, match=r"is empty: \(0, 49, 10, 1\)"):
        model.run(np.zeros((0, 49, 10, 1), np.int8))


def test_arrays_from_a_pickle_take_the_quick_way(adder, monkeypatch):
    monkeypatch.setattr(zp.Model, "_run_any", None)
    assert lists(adder.run(*pickle.loads(pickle.dumps((A, B))))) == [[4, 7], [-2, -3]]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "name", ["mlperf_kws_int8.tflite", "dtln_lstm_int8.tflite", "micro_kws_qdq.onnx"]
)
def test_a_run_stays_inside_the_caller_s_arrays(name, threads, rng):
    model = zp.load(data_file("models", name), threads=threads)
    version = model._latest
    x = random_array(rng, version.executable.inputs[0])
    expected = model.run(x)
    for at_end in (True, False):
        inputs = [guarded(array, at_end) for array in (x, *version.initial_states)]
        outputs = [guarded(np.zeros(*result), at_end) for result in version.results]
        assert version.try_run(*inputs, *outputs)
        assert lists([inputs[0], *outputs[: len(expected)]]) == lists([x, *expected])


def test_trace_shows_what_fusion_removes(rng):
    data, x = small_models.convolutions(), codes(rng, 1, 8, 8, 8)
    model = zp.load(data)
    assert "third" not in [step.output for step in model.explain()]
    traced, expected = model.trace(x), zp.load(data, device="reference").trace(x)
    for name in ("x", "first", "second", "third", "y"):
        assert traced[name].quant == small_models.HALVES
        np.testing.assert_array_equal(traced[name].codes, expected[name].codes)
    np.testing.assert_array_equal(np.maximum(traced["third"].codes, 3), model.run(x)[0])
    assert not np.shares_memory(traced["x"].codes, x)


def test_state_across_reset_clone_copy_and_pickle(rng):
    model = zp.load(data_file("models", "dtln_lstm_int8.tflite"))
    x = codes(rng, *model.inputs[0].shape)
    first, second, third = (lists(model.run(x)) for _ in range(3))
    assert model.stateful and first != second != third
    model.reset()
    assert lists(model.run(x)) == first
    model.trace(x)
    twins = model.clone(), copy.copy(model), pickle.loads(pickle.dumps(model))
    assert [lists(twin.run(x)) for twin in twins] == [first, second, second]
    assert lists(model.run(x)) == second


def test_a_pickle_does_not_need_the_file(tmp_path):
    path = tmp_path / "adder.tflite"
    path.write_bytes(small_models.adder())
    pickled = pickle.dumps(zp.load(path, signature="reverse"))
    path.unlink()
    assert lists(pickle.loads(pickled).run(B, A)) == [[-2, -3], [4, 7]]
