"""Check an installed zeropoint: it finds TARGET, and two threads give the reference's bytes.

python installed.py TARGET MODEL...
"""

import sys
import threading

import numpy as np

import zeropoint as zp
from zeropoint.target import resolve_target

#: Enough work for a second thread, if the model leaves its batch open.
BATCH = 32


def check(path):
    model, rng = zp.load(path, threads=2), np.random.default_rng(0)
    inputs = [
        rng.integers(0, 256, [size or BATCH for size in info.shape]).astype(info.dtype)
        for info in model.inputs
    ]
    expected = zp.load(path, device="reference").run(*inputs)
    for _ in range(3):
        np.testing.assert_equal(model.run(*inputs), expected)
    assert threading.active_count() > 1, "the model is too small for two threads"


if __name__ == "__main__":
    target, *paths = sys.argv[1:]
    assert resolve_target().name == target, resolve_target()
    for path in paths:
        check(path)
        print(f"{path}: the reference's bytes on {target}")
