"""Damaged, oversized and unsupported ONNX files, and external data."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import zeropoint as zp
from tests.onnx_writer import Writer
from zeropoint.errors import ModelError, UnsupportedError
from zeropoint.loaders import limits


def adder():
    """x + [1, 2, 3], then negated."""
    w = Writer()
    return w.model(w.Neg(w.Add(w.input([3]), [1.0, 2.0, 3.0])))


def result(model):
    return zp.load(model).run(np.zeros(3, np.float32))[0].tolist()


def test_one_error_lists_every_unsupported_node():
    w = Writer()
    x = w.input([1, 1, 2, 2, 2])
    _, volume = w.MaxPool(x, kernel_shape=[1, 1, 1], outputs=2)
    later = w.Relu(w.Mystery(w.Relu(w.Det(volume)), domain="com.example"), strength=2)
    w.Acos(x)
    with pytest.raises(UnsupportedError) as caught:
        zp.load(w.bytes(later, w.Gelu(x, approximate="roughly")))
    causes = ["2 spatial axes only", "Det", "com.example.Mystery", "'strength'", "'roughly'"]
    assert all(c in line for c, line in zip(causes, caught.value.reasons, strict=True))


def test_a_shape_that_depends_on_data_is_not_supported():
    w = Writer()
    x = w.input([2, 2])
    with pytest.raises(UnsupportedError, match="shape is computed at run time"):
        zp.load(w.bytes(w.Reshape(x, w.ArgMax(x, keepdims=0))))


def test_nodes_may_come_in_any_order():
    model = adder()
    model.graph.node.reverse()
    assert result(model.SerializeToString()) == [-1, -2, -3]


def test_every_truncation_is_an_error():
    w = Writer()
    model = w.model(w.Relu(w.input([3])))
    del model.opset_import[1]
    data = model.SerializeToString()
    for size in range(len(data)):
        with pytest.raises(ModelError):
            zp.load(data[:size])


DAMAGE = {
    "reads 'nowhere'": lambda g: g.node[0].input.__setitem__(0, "nowhere"),
    "cycle": lambda g: g.node[0].input.__setitem__(0, g.output[0].name),
    "twice": lambda g: g.node[1].output.append(g.node[0].output[0]),
    "b is missing": lambda g: g.node[0].input.pop(),
    "too many": lambda g: g.node[1].input.append("x0"),
    "cannot read tensor": lambda g: setattr(g.initializer[0], "raw_data", b"short"),
    "negative size": lambda g: g.initializer[0].dims.append(-1),
    "99 is not": lambda g: setattr(g.initializer[0], "data_type", 99),
    "differ in type": lambda g: setattr(g.initializer[0], "data_type", onnx.TensorProto.INT32),
    "do not broadcast": lambda g: setattr(g.input[0].type.tensor_type.shape.dim[0], "dim_value", 2),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause):
    model = adder()
    DAMAGE[cause](model.graph)
    with pytest.raises(ModelError, match=cause):
        zp.load(model.SerializeToString())


def chain(w, x, length):
    for _ in range(length):
        x = w.Relu(x)
    return x


INVALID = {
    "finite positive": lambda w, x: w.QuantizeLinear(x, 0.0),
    "2 scales along axis 0": lambda w, x: w.QuantizeLinear(x, [1.0, 2.0], axis=0),
    "zero point is int8": lambda w, x: w.DequantizeLinear(w.Cast(x, to=2), 1.0, np.int8(0)),
    "alpha has the wrong type": lambda w, x: w.Elu(x, alpha="one"),
    "lie outside 3": lambda w, x: w.Gather(x, [3]),
    "axis 1 does not exist": lambda w, x: w.ReduceSum(x, [1]),
    "elements in tensor": lambda w, x: w.Expand(x, [2**20, 2**20, 3]),
    "axes in tensor": lambda w, x: w.Reshape(x, [3] + [1] * limits.MAX_RANK),
    "constants to compute": lambda w, x: w.ConstantOfShape([2**30]),
    "in use at once": lambda w, x: w.Relu(w.Expand(x, [2**29, 3])),
    "around the input of conv2d": lambda w, x: w.Conv(
        w.Reshape(x, [1, 1, 3]), np.ones((1, 1, 3), "f4"), dilations=[2**30], pads=[2**30] * 2
    ),
    "outputs of nodes": lambda w, x: w.Sum(*[x] * limits.MAX_OPERANDS),
    "100,001 nodes; the limit": lambda w, x: chain(w, x, limits.MAX_NODES + 1),
}


@pytest.mark.parametrize("cause", INVALID)
def test_invalid_and_oversized_nodes_are_named(cause):
    w = Writer()
    with pytest.raises(ModelError, match=cause):
        zp.load(w.bytes(INVALID[cause](w, w.input([3]))))


def test_mirrored_padding_of_many_axes_takes_few_steps(rng):
    w, x = Writer(), rng.random((2,) * 9, np.float32)
    model = zp.load(w.bytes(w.Pad(w.input(x.shape), [1] * 18, mode="reflect")))
    np.testing.assert_array_equal(model.run(x)[0], np.pad(x, 1, "reflect"))
    assert len(model.explain()) <= 9


@pytest.fixture
def external(tmp_path):
    """Writes a model whose constant has these external entries. The data exists in two folders."""
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path, folder):
        (place / "data.bin").write_bytes(np.float32([0, 4, 5, 6]).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "data.bin")

    def write(**entries):
        model = adder()
        tensor = model.graph.initializer[0]
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value).format(folder=folder))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    return write


def test_external_data_loads(external, tmp_path):
    assert result(external(location="data.bin", offset=4)) == [-4, -5, -6]
    path = tmp_path / "saved.onnx"
    onnx.save(adder(), path, save_as_external_data=True, size_threshold=0)
    assert result(path) == [-1, -2, -3]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../data.bin"}, "outside"),
        ({"location": "{folder}/data.bin"}, "outside"),
        ({"location": "link.bin"}, "outside"),
        ({"location": "absent.bin"}, "not a file"),
        ({}, "not a file"),
        ({"location": "data.bin", "offset": 8}, "does not hold"),
        ({"location": "data.bin", "offset": -4}, "does not hold"),
        ({"location": "data.bin", "length": 16}, "takes 12 bytes"),
        ({"location": "data.bin", "offset": "soon"}, "soon"),
    ],
)
def test_bad_external_data_is_named(external, entries, cause):
    with pytest.raises(ModelError, match=cause):
        zp.load(external(**entries))


def test_bytes_have_no_folder(external, monkeypatch):
    path = external(location="data.bin")
    monkeypatch.chdir(path.parent)
    with pytest.raises(ModelError, match="from its path"):
        zp.load(path.read_bytes())


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    for name, limit in vars(limits).items():
        if name.startswith("MAX_"):
            assert (f"| {limit >> 30} GiB" if "BYTES" in name else f"| {limit:,} ") in page, name
