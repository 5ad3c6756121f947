"""Whole models in the cache, and what a loaded model needs of its files."""

import errno
import gc
import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest

import zeropoint as zp
from tests import onnx_writer, small_models
from tests.support import data_file, random_array
from zeropoint.loaders import ModelFile
from zeropoint.runtime import cache
from zeropoint.target import resolve_target

#: Wide enough for the file to be kept outside memory.
CHANNELS = 64


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROPOINT_CACHE", str(tmp_path / "cache"))
    gc.collect()
    return tmp_path / "cache"


@pytest.fixture
def parses(monkeypatch):
    """Grows by one whenever a model file is parsed."""
    parsed, parse = [], ModelFile.parse
    monkeypatch.setattr(ModelFile, "parse", lambda *a: parsed.append(None) or parse(*a))
    return parsed


@pytest.fixture
def path(tmp_path):
    (tmp_path / "net.tflite").write_bytes(small_models.convolutions(side=4, channels=CHANNELS))
    return tmp_path / "net.tflite"


@pytest.fixture
def x(rng):
    return random_array(rng, zp.Spec((2, 4, 4, CHANNELS), np.int8))


@pytest.fixture
def expected(path, x):
    return zp.load(path.read_bytes(), device="reference").run(x)[0]


def offset_model(folder, offset):
    """Adds a constant that lies in a file of its own."""
    writer = onnx_writer.Writer()
    total = writer.Add(writer.input((None, 20_000)), np.full(20_000, offset, np.float32))
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(
        writer.model(total), folder / "m.onnx", save_as_external_data=True, location="weights"
    )
    return folder / "m.onnx"


def offset_of(model, batch=1):
    return np.unique(model.run(np.zeros((batch, 20_000), np.float32))[0]).tolist()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["dtln_lstm_int8.tflite", "micro_kws_qdq.onnx"])
def test_a_second_load_parses_nothing_and_gives_the_same_model(name, threads, parses):
    def observe():
        model = zp.load(data_file("models", name), threads=threads)
        spec = zp.Spec(model.versions.default_shapes[0], model.inputs[0].dtype)
        x = random_array(np.random.default_rng(0), spec)
        runs = [model.run(x)[0].tolist() for _ in range(3)]
        return model.inputs, model.outputs, model.signatures, model.explain(), runs

    assert observe() == observe()
    assert len(parses) == 1


def test_each_batch_size_is_remembered(path, x, expected, parses):
    for _ in range(2):
        parses.clear()
        np.testing.assert_array_equal(zp.load(path).run(x)[0], expected)
    assert not parses


def test_each_option_has_its_own_entry(tmp_path, parses, monkeypatch):
    (path := tmp_path / "adder.tflite").write_bytes(small_models.adder())
    choices = [{}, {"threads": 61}, {"arithmetic": "litert"}, {"signature": "reverse"}]
    for count, options in enumerate([*choices, {"target": "generic"}], 1):
        zp.load(path, **{"target": resolve_target().name} | options)
        assert len(parses) == count or resolve_target().name == "generic"
    monkeypatch.setattr(cache, "_MODEL_GENERATOR", b"another release")
    parses.clear()
    zp.load(path)
    assert parses


def test_a_file_is_known_by_its_content_alone(tmp_path, parses):
    path, ones = tmp_path / "adder.tflite", np.int8([1, 1])
    for scale in (1.0, 2.0):
        path.write_bytes(small_models.adder(quant=zp.Quantization(scale)))
        os.utime(path, (0, 0))
        assert zp.load(path).run(ones, ones, dequantize=True)[0].tolist() == [2 * scale] * 2
    zp.load(path.rename(tmp_path / "moved.tflite"))
    assert len(parses) == 2


def test_external_data_is_part_of_the_content(tmp_path, parses):
    for offset in (1, 2):
        assert offset_of(zp.load(offset_model(tmp_path, offset))) == [offset]
    assert offset_of(zp.load(tmp_path / "m.onnx")) == [2] and len(parses) == 2
    (tmp_path / "weights").unlink()
    with pytest.raises(zp.ModelError, match="'weights' is not a file"):
        zp.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("damage", [lambda p: p.unlink(), lambda p: p.write_bytes(b"?" * 99)])
def test_any_entry_may_be_lost(folder, path, x, expected, parses, damage):
    zp.load(path)
    for entry in sorted(folder.iterdir()):
        damage(entry)
        np.testing.assert_array_equal(zp.load(path).run(x[:1])[0], expected[:1])
        parses.clear()
        zp.load(path)
        assert not parses


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("change", [lambda p: p.unlink(), lambda p: os.truncate(p, 9)])
def test_a_loaded_model_needs_neither_its_files_nor_the_cache(
    folder, tmp_path, path, x, expected, warm, change
):
    paths = path, offset_model(tmp_path, 3)
    for _ in range(1 + warm):
        network = adder = None
        network, adder = map(zp.load, paths)
    for file in (*paths, tmp_path / "weights", *folder.iterdir()):
        change(file)
    for twin in (network, pickle.loads(pickle.dumps(network))):
        np.testing.assert_array_equal(twin.run(x[:1])[0], expected[:1])
        np.testing.assert_array_equal(twin.run(x)[0], expected)
        np.testing.assert_array_equal(twin.trace(x)["y"].codes, expected)
    assert offset_of(adder) == offset_of(pickle.loads(pickle.dumps(adder)), 3) == [3]
    assert offset_of(adder, 2) == [3]


def test_a_model_loads_where_nothing_can_be_written(folder, path, x, expected, monkeypatch):
    class Full(tempfile.SpooledTemporaryFile):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    folder.write_text("a file")
    model = zp.load(path)
    path.unlink()
    np.testing.assert_array_equal(model.run(x)[0], expected)


def test_of_a_model_given_as_bytes_only_kernels_reach_the_disk(folder, path, x):
    zp.load(path.read_bytes()).run(x)
    stored = [entry.read_bytes() for entry in folder.iterdir()]
    assert stored and all(b"zeropoint_" in entry and b"second" not in entry for entry in stored)


def test_models_and_batch_sizes_share_equal_weights(path):
    first, second = zp.load(path), zp.load(path.read_bytes())
    second.prepare((2, 4, 4, CHANNELS))
    weights = [model._latest.executable.image.weights for model in (first, second)]
    assert weights[0] is weights[1]


def test_many_processes_start_at_once(folder, tmp_path, path, x, expected):
    np.save(tmp_path / "x.npy", x[:1])
    script = (
        "import sys, numpy as np, zeropoint as zp; x = np.load(sys.argv[2]); "
        "print(flush=True); sys.stdin.read(); print(zp.load(sys.argv[1]).run(x)[0].tolist())"
    )
    command = [sys.executable, "-c", script, path, tmp_path / "x.npy"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.close()
    for child in children:
        with child:
            assert child.stdout.read() == f"{expected[:1].tolist()}\n"
    assert {entry.suffix for entry in folder.iterdir()} == {".zp"}
