"""The ONNX package's own node tests, for every operator that the manual lists."""

import functools
import warnings
from collections import defaultdict
from fnmatch import fnmatchcase

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import zeropoint as zp
from docs.supported_operators import EXCLUDED_NODE_TESTS, PAGE, page
from tests.onnx_writer import Writer
from zeropoint.compat import onnx_backend
from zeropoint.errors import UnsupportedError
from zeropoint.loaders.onnx.operators import LOWERINGS

PATTERNS = [pattern for names in EXCLUDED_NODE_TESTS for pattern in names.split()]
#: The excluded tests that run, but give other values.
INEXACT = ("test_averagepool", "test_logsoftmax_small_log_probability_float32")


@functools.cache
def node_tests():
    """The tests of a single node, by its operator."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    by_kind = defaultdict(list)
    for case in cases:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            by_kind[case.model.graph.node[0].op_type].append(case)
    return by_kind


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check_case(case, device):
    for inputs, expected in case.data_sets:
        results = onnx_backend.run_model(case.model, list(map(as_array, inputs)), device)
        for result, wanted in zip(results, map(as_array, expected), strict=True):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), case.name
            tolerances = (case.rtol, case.atol) if wanted.dtype.kind == "f" else (0, 0)
            np.testing.assert_allclose(result, wanted, *tolerances, err_msg=case.name)


@pytest.mark.parametrize("device", ["reference", "CPU"])
@pytest.mark.parametrize("kind", [kind for kind in LOWERINGS if "." not in kind])
def test_node_tests_pass_unless_the_manual_excludes_them(kind, device):
    cases = node_tests()[kind]
    assert cases
    for case in cases:
        if not any(fnmatchcase(case.name, f"test_{pattern}") for pattern in PATTERNS):
            check_case(case, device)
        elif device == "CPU":
            with pytest.raises(
                AssertionError if case.name.startswith(INEXACT) else UnsupportedError
            ):
                check_case(case, device)


def test_einsum_passes_in_float32():
    for case in node_tests()["Einsum"]:
        ((inputs, (expected,)),) = case.data_sets
        if as_array(expected).dtype == np.float64 and "diagonal" not in case.name:
            singles = [np.float32(array) for array in inputs]
            (result,) = onnx_backend.run_node(case.model.graph.node[0], singles)
            np.testing.assert_allclose(result, np.float32(expected), 1e-5, 1e-6, strict=True)


def test_every_exclusion_names_a_test():
    names = [case.name for kind in LOWERINGS for case in node_tests()[kind]]
    assert [p for p in PATTERNS if not any(fnmatchcase(n, f"test_{p}") for n in names)] == []


def test_the_manual_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python docs/supported_operators.py"


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "top"], ["y"])
    outputs = onnx_backend.run_node(node, [np.float32([1, 5]), np.float32(2)])
    assert outputs["y"].tolist() == outputs[0].tolist() == [1, 2]


def test_devices_and_compatibility():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("TPU")
    w = Writer()
    x = w.input([2, 2])
    assert onnx_backend.is_compatible(w.model(w.Relu(x)))
    assert not onnx_backend.is_compatible(w.model(w.Det(x)))
    with pytest.raises(zp.Error, match="Det"):
        onnx_backend.prepare(w.model(w.Det(x)))
