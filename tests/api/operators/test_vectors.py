"""Cases that were run through Arm Compute Library, against their real-number results."""

import json

import numpy as np

import zeropoint as zp
from tests.arrays import every_way
from tests.support import data_file
from zeropoint.quant import code_range


def check(name, case):
    arrays = np.load(data_file("vectors", f"{name}.npz"))
    x, exact = zp.QArray(arrays["input"], zp.Quantization(**case["input_quant"])), arrays["exact"]
    quant = case.get("output_quant") and zp.Quantization(**case["output_quant"])

    def call(x, **out):
        return getattr(zp, case["call"])(x, **case["arguments"], quant=quant, **out)

    y = every_way(call, x)
    if quant is None:
        np.testing.assert_array_equal(y, exact, name)
        return
    assert y.shape == exact.shape, name
    assert np.abs(y.codes - np.clip(exact, *code_range(y.dtype))).max() <= 0.51, name
    if name.endswith("inplace"):
        call(x, out=zp.QArray(x.codes, quant))
        np.testing.assert_array_equal(x.codes, y.codes, name)


def test_every_vector():
    cases = json.loads(data_file("vectors", "index.json").read_text())
    assert cases
    for name, case in cases.items():
        check(name, case)
