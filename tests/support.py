"""Helpers that tests of every layer share."""

import ctypes
import mmap
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from zeropoint.compiler import schedule
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.ir import Tensor, evaluate
from zeropoint.kernels.cpu.table import CANDIDATES
from zeropoint.quant import Quantization, Spec, code_range
from zeropoint.runtime.cpu import CpuExecutable

DATA = Path(os.environ.get("ZEROPOINT_TEST_DATA", Path(__file__).parents[2] / "shared"))


def data_file(*parts):
    """A file of the test data. Without it a test skips, but in CI it fails."""
    path = DATA.joinpath(*parts)
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{path} is missing; point ZEROPOINT_TEST_DATA at the test data")
    return path


def random_quant(rng, dtype, scale=None):
    lowest, highest = code_range(np.dtype(dtype))
    return Quantization(scale or 2 ** rng.uniform(-7, -2), rng.integers(lowest, highest + 1))


def random_array(rng, spec):
    """Values over the type's whole range, its extremes more often than chance would have them."""
    if spec.dtype.kind == "f":
        return (rng.standard_normal(spec.shape) * 3).astype(spec.dtype)
    lowest, highest = code_range(spec.dtype)
    values = rng.integers(lowest, highest, spec.shape, spec.dtype, endpoint=True)
    extremes = rng.choice(np.array([lowest, highest], spec.dtype), spec.shape)
    return np.where(rng.random(spec.shape) < 0.1, extremes, values)


def new_input(graph, shape, dtype, quant=None):
    graph.inputs.append(Tensor(Spec(shape, dtype, quant), f"x{len(graph.inputs)}"))
    return graph.inputs[-1]


def guarded(array, at_end):
    """A copy of the array that touches an inaccessible page with its last or its first byte."""
    if sys.platform == "win32":
        return array.copy()
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        start = ctypes.c_void_p(block.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(page), 0) == 0
    start = page + (inner - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, block, start)
    copy[...] = array
    return copy


def build(graph, target, *, threads=1, specialised=True, kernel=None):
    """The graph's executable. `kernel` names a candidate to prefer wherever it applies."""
    table = sorted(CANDIDATES, key=lambda candidate: candidate.name != kernel)
    # With threads nearly free, even a tiny graph is divided among them.
    with mock.patch.multiple(schedule, _SHARE=1, MEETING=0):
        program = compile_for_cpu(graph, target, threads, specialised=specialised, table=table)
    return CpuExecutable(program, threads)


def check_kernels(graph, target, rng, *, arrays=None, kernel=None, tolerance=None, **options):
    """Run the graph between guard pages and compare it with the reference. Returns the steps.

    Results must match bytewise, except float ones when a `tolerance` is given.
    """
    arrays = arrays or [random_array(rng, tensor.spec) for tensor in graph.inputs]
    expected = evaluate(graph, arrays)
    executable = build(graph, target, kernel=kernel, **options)
    assert kernel is None or kernel in [step.kernel for step in executable.steps], executable.steps
    for at_end in (True, False):
        outputs = [guarded(random_array(rng, spec), at_end) for spec in executable.outputs]
        executable.run([guarded(array, at_end) for array in arrays], outputs)
        for output, wanted in zip(outputs, expected, strict=True):
            if tolerance is not None and wanted.dtype.kind == "f":
                np.testing.assert_allclose(output, wanted, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(output, wanted, str(executable.steps), strict=True)
    return executable.steps
