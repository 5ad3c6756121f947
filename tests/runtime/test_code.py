"""Generating and loading machine code."""

import ctypes
import subprocess
import sys
import threading

import numpy as np
import pytest

import zeropoint as zp
from tests import small_models
from tests.support import random_array
from zeropoint.codegen.llvm.linking import call_symbol
from zeropoint.lang import f32, i64
from zeropoint.runtime import cache, code
from zeropoint.target import host_targets, system


@pytest.mark.skipif(sys.platform != "linux", reason="arranges Linux's address space")
def test_code_loads_where_free_pages_lie_far_apart(tmp_path):
    """CUDA leaves the address space like this, and code reaches its data only within 2 GiB."""
    (tmp_path / "net.tflite").write_bytes(small_models.convolutions())
    script = """
import ctypes, mmap, sys, numpy as np, zeropoint as zp
libc, word = ctypes.CDLL(None), ctypes.c_size_t
libc.mmap.restype, private = word, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
reserve = lambda size: libc.mmap(None, word(size), 0, private, -1, word(0))
x = np.ones((1, 8, 8, 8), np.int8)
expected = zp.load(sys.argv[1], device="reference").run(x)
far = reserve(200 << 32)
while reserve(mmap.PAGESIZE) > far:
    pass
for i in range(1, 200):
    libc.munmap(word(far + (i << 32)), word(mmap.PAGESIZE))
assert np.array_equal(zp.load(sys.argv[1]).run(x), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "net.tflite"], check=True)


def test_functions_of_one_library_may_call_the_c_library():
    """Without such an instruction, LLVM calls `fmaf`."""

    def routine(factor):
        def emit(k, x):
            real = x.cast(f32)
            k.finish(k.overloaded("llvm.fma", real, k.constant(factor, f32), real).cast(i64))

        return emit

    routines = {f"x * {factor} + x": routine(factor) for factor in range(3, 60)}
    loaded = code.Code.of(routines, 1, host_targets()["generic"])
    functions = map(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64), loaded.addresses)
    assert [function(2) for function in functions] == list(range(8, 122, 2))


@pytest.mark.skipif(sys.platform == "darwin", reason="only ELF files are checked")
def test_a_symbol_that_the_process_lacks_is_an_error():
    def emit(k, x):
        k.finish(call_symbol(k, "no_such_helper", x))

    for _ in ("generated", "from the cache"):
        with pytest.raises(zp.UnsupportedError, match="calls no_such_helper"):
            code.Code.of({"calls a missing helper": emit}, 1, host_targets()["generic"])


@pytest.mark.parametrize("cores", [3, "refused"])
def test_kernels_are_the_same_however_many_threads_compile(monkeypatch, rng, cores):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def compile_anew():
        written = {}
        monkeypatch.setattr(code, "_loaded", {})
        monkeypatch.setattr(cache, "write", written.__setitem__)
        return zp.load(data, threads=1).run(x), written

    data, x = small_models.convolutions(), random_array(rng, zp.Spec((1, 8, 8, 8), np.int8))
    expected = zp.load(data).run(x)
    monkeypatch.setattr(cache, "read", lambda name, allocate: None)
    monkeypatch.setattr(system, "usable_cores", lambda: 1)
    _, alone = compile_anew()
    monkeypatch.setattr(system, "usable_cores", lambda: 2 if cores == "refused" else cores)
    if cores == "refused":
        monkeypatch.setattr(threading.Thread, "start", refuse)
    results, together = compile_anew()
    assert together == alone and len(alone) > 1
    np.testing.assert_array_equal(results, expected)
