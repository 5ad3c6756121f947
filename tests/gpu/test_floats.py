"""Float arithmetic has the same bits on a device without float64, exact division or subnormals."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.gpu.conftest import real_device
from tests.gpu.support import check
from tests.support import new_input
from zeropoint.compiler.gpu import compile_for_gpu
from zeropoint.ir import Graph
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.gpu.launch import Launch
from zeropoint.lang import Pointer, f32, f64, i64, u64, unsigned
from zeropoint.lang.builder import COMPARISONS
from zeropoint.lang.gpu import GpuKernel
from zeropoint.ops.elementwise import Binary, Cast, Unary
from zeropoint.quant import Quantization
from zeropoint.runtime.gpu.executable import GpuExecutable

COUNT = 2**16


@pytest.fixture
def weakest():
    """An OpenCL device that is told to promise only what the standard demands."""
    original = real_device("opencl")
    gpu = type(original)(original._device, 0)
    gpu.target = replace(gpu.target, capability=0, exact_division=False, subnormals=False)
    gpu.open()
    return gpu


def operands(rng, dtype):
    """Pairs of special numbers, of any bits, of nearby numbers, and of short ones that tie."""
    info, bits = np.finfo(dtype), unsigned(dtype)
    special = [
        0,
        1,
        0.5,
        3,
        info.smallest_subnormal,
        info.smallest_normal,
        info.max,
        np.inf,
        np.nan,
    ]
    special = np.array([*special, *np.negative(special)], dtype)
    a, b = rng.integers(0, np.iinfo(bits).max, (2, COUNT), bits, endpoint=True)
    b[::3] = a[::3] ^ (b[::3] >> rng.integers(5, info.bits, len(b[::3]), bits))
    a[::5] >>= rng.integers(5, info.bits, len(a[::5]), bits)
    a, b = a.view(dtype), b.view(dtype)
    for x in (a, b):
        size, half = len(x[1::4]), info.nmant // 2 + 1
        x[1::4] = np.ldexp(
            rng.integers(-(2**half), 2**half, size), rng.integers(-2 * half, 9, size)
        )
    a[: len(special) ** 2], b[: len(special) ** 2] = np.reshape(
        np.meshgrid(special, special), (2, -1)
    )
    return a, b


@dataclass(frozen=True)
class Everything(GpuKernel):
    a: Pointer
    b: Pointer
    y: Pointer

    def emit(self, k):
        i = k.position()
        a, b = self.a.load(i), self.b.load(i)
        whole = a.view(unsigned(a.dtype)).cast(u64)
        results = [a + b, a - b, a * b, a / b, k.math("sqrt", a), k.math("floor", a)]
        results += [k.binary(op, a, b).cast(a.dtype) for op in COMPARISONS]
        results += [a.cast(f32).cast(a.dtype), a.cast(f64).cast(a.dtype)]
        results += [whole.cast(a.dtype), whole.view(i64).cast(a.dtype)]
        results.append(k.clamp(a, -1e18, 1e18).cast(i64).cast(a.dtype))
        for row, result in enumerate(results):
            self.y.store(row * COUNT + i, result)


def everything(a, b):
    whole = a.view(unsigned(a.dtype)).astype(u64)
    results = [a + b, a - b, a * b, a / b, np.sqrt(a), np.floor(a)]
    results += [a < b, a <= b, a > b, a >= b, a == b, a != b, a.astype(f32), a]
    results += [whole, whole.view(i64), np.fmin(np.fmax(a, -1e18), 1e18).astype(i64)]
    return np.stack([result.astype(a.dtype) for result in results])


@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_each_operation_gives_the_bits_of_ieee_754(weakest, rng, dtype):
    a, b = operands(rng, dtype)
    with np.errstate(all="ignore"):
        a, b = (np.where(np.isnan(x), np.nan, x) for x in (a, b))
        wanted = everything(a, b)
    graph = Graph()
    inputs = [new_input(graph, shape, dtype) for shape in (wanted.shape, b.shape)]
    graph.outputs = [graph.add(Binary("add"), *inputs)]

    @candidate(Binary)
    def stand_in(site):
        kernel = Everything(*map(site.read, site.inputs), site.write(site.output))
        return Launch.over(site, kernel, COUNT)

    program = compile_for_gpu(graph, weakest.target, table=[stand_in])
    (found,) = GpuExecutable(program, weakest, None)(np.broadcast_to(a, wanted.shape), b)
    np.testing.assert_array_equal(found, wanted)
    numbers = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(wanted[numbers]))


def test_quantizing_by_a_subnormal_scale(weakest, rng):
    graph, scale = Graph(), np.float32(3e-42)
    x = new_input(graph, (1024,), np.float32)
    graph.outputs = [graph.add(Unary("requantize"), x, dtype=np.int8, quant=Quantization(scale))]
    check(graph, weakest, rng, arrays=[(np.arange(-512, 512) / 4 * scale).astype(np.float32)])


def test_operators_that_are_defined_in_float64(gpu, rng):
    graph = Graph()
    x, a, b = (new_input(graph, (301,), dtype) for dtype in (np.float32, np.int32, np.int32))
    graph.outputs = [
        graph.add(Unary("gelu"), x, dtype=np.int16, quant=Quantization(3e-4)),
        graph.add(Unary("requantize"), x, dtype=np.int32, quant=Quantization(1e-8)),
        graph.add(Binary("floor_divide"), a, graph.add(Cast(), x, dtype=np.int32)),
        graph.add(Cast(), b, dtype=np.float64),
    ]
    check(graph, gpu, rng)
