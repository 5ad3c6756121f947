"""Tensors are read without importing the `onnx` package."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.onnx_writer import Writer
from tests.support import random_array
from zeropoint import Spec
from zeropoint.loaders.onnx.tensors import TYPES, TensorReader


@pytest.mark.parametrize("shape", [(), (0, 2), (5, 7)], ids=str)
@pytest.mark.parametrize("dtype", sorted(TYPES, key=str), ids=str)
def test_both_encodings_of_every_type(dtype, shape, rng):
    values = random_array(rng, Spec(shape, np.int8 if dtype.kind == "b" else dtype))
    values = np.asarray(values > 0 if dtype.kind == "b" else values)
    listed = helper.make_tensor("t", helper.np_dtype_to_tensor_dtype(dtype), shape, values)
    assert not listed.HasField("raw_data")
    for proto in (listed, numpy_helper.from_array(values)):
        np.testing.assert_array_equal(TensorReader(None).read(proto), values, strict=True)


def test_the_package_is_not_imported_and_works_afterwards():
    writer = Writer()
    data = writer.bytes(writer.Add(writer.input((2,)), [1.0, 2.0]))
    script = f"""
import pickle, sys, numpy as np, zeropoint as zp
assert zp.load({data!r}).run(np.float32([1, 1]))[0].tolist() == [2, 3]
assert "onnx" not in sys.modules
import onnx
model = onnx.load_from_string({data!r})
assert pickle.loads(pickle.dumps(model)) == model
assert onnx.numpy_helper.to_array(model.graph.initializer[0]).tolist() == [1, 2]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
