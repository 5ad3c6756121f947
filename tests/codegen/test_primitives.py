"""Each primitive of the kernel language against its meaning in NumPy, on every target."""

import hashlib
import inspect
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from tests.emulation.machines import HOST, MACHINES, Machine
from tests.support import guarded, new_input, random_array
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.ir import Graph, Op
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.launch import Launch
from zeropoint.lang import CpuKernel, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32
from zeropoint.lang.cpu import interleaved_order
from zeropoint.quant import Spec

_HOSTS = {name: Machine(replace(HOST, features=t.features)) for name, t in HOST.targets().items()}
_SOURCE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_BODIES = {}
#: Less than a register of any width, whole ones, and several with a rest.
LANES = (1, 3, 4, 8, 16, 24, 32, 64, 100)


@pytest.fixture(params=list(_HOSTS | MACHINES))
def machine(request):
    chosen = (_HOSTS | MACHINES)[request.param]
    chosen.require()
    return chosen


@dataclass(frozen=True)
class Probe(Op):
    """Stands for a piece of kernel code under test."""

    size: int

    def infer(self, *inputs):
        return (self.size,)

    def reference(self, out, *inputs):
        raise NotImplementedError


@dataclass(frozen=True)
class Body(CpuKernel):
    name: str
    pointers: tuple

    def emit(self, k, rows, columns):
        _BODIES[self.name](k, *self.pointers)


def compiled(machine, body, inputs, result):
    """A function that runs `body(k, *inputs, output)` on a given output, between guard pages."""
    variables = inspect.getclosurevars(body).nonlocals
    name = f"{_SOURCE} {body.__qualname__} {body.__code__.co_firstlineno} {variables}"
    _BODIES[name] = body

    @candidate(Probe)
    def probe(site):
        return Launch(Body(name, (*map(site.read, site.inputs), site.write(site.result))), 1, 1)

    graph = Graph()
    tensors = [new_input(graph, array.shape, array.dtype) for array in inputs]
    graph.outputs = [graph.add(Probe(result.size), *tensors, dtype=result.dtype)]
    executable = machine.executable(compile_for_cpu(graph, machine.target, 1, table=[probe]))

    def run(arrays, before, at_end):
        output = guarded(before, at_end)
        executable.run([guarded(array, at_end) for array in arrays], [output])
        return output

    return run


def check(machine, body, inputs, expected, before=None):
    run = compiled(machine, body, inputs, expected)
    before = np.full_like(expected, 77) if before is None else before
    for at_end in (True, False):
        np.testing.assert_array_equal(run(inputs, before, at_end), expected, strict=True)


def pieces(lanes=LANES):
    """Each lane count, at its offset when they follow each other."""
    return list(zip(np.cumsum([0, *lanes]).tolist(), lanes, strict=False))


def draw(rng, dtype, size=sum(LANES)):  # noqa: B008
    return random_array(rng, Spec([size], dtype))


def test_round(machine, rng):
    x = (rng.standard_normal(sum(LANES)) * 10.0 ** rng.integers(0, 6, sum(LANES))).astype(f32)
    x[::3] = rng.integers(-9, 9, len(x[::3])) + 0.5

    def body(k, x, y):
        for start, lanes in pieces():
            y.store(start, k.round(x.load(start, lanes)))

    check(machine, body, [x], np.rint(x).astype(i32))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(i32, i8), (i32, u8), (i32, i16), (i32, u16), (i16, i8), (i16, u8), (i64, i16)],
    ids=str,
)
def test_narrow(machine, rng, source, dtype):
    x = draw(rng, source) >> rng.integers(0, 8 * source.itemsize, sum(LANES)).astype(source)
    x[::7] = draw(rng, source, len(x[::7]))
    info = np.iinfo(dtype)
    offsets = np.array([0, info.max, info.min, 5], i32)

    def body(k, x, offsets, y):
        for start, lanes in pieces():
            value = x.load(start, lanes)
            y.store(start, k.narrow(value, dtype))
            with k.loop(1, 3) as i:
                y.store(i * sum(LANES) + start, k.narrow(value, dtype, offsets.load(i)))
            y.store(3 * sum(LANES) + start, k.narrow(value, dtype, 5))

    sums = x.astype(object) + offsets.astype(object)[:, None]
    check(machine, body, [x, offsets], sums.clip(info.min, info.max).astype(dtype).ravel())


@pytest.mark.parametrize(
    ("left", "right", "depth"),
    [
        (u8, i8, 4),
        (i8, i8, 4),
        (i8, u8, 4),
        (u8, u8, 4),
        (i16, i16, 2),
        (i16, i16, 1),
        (i8, i8, 2),
        (u8, u8, 2),
        (u8, i8, 2),
    ],
    ids=str,
)
def test_dot(machine, rng, left, right, depth):
    counts = (1, 2, 4, 8, 16, 21)
    a, b = (draw(rng, dtype, depth * sum(counts)) for dtype in (left, right))
    # Whole groups of extremes overflow any sum of pairs in 16 bits.
    for group, ends in enumerate([("min", "min"), ("max", "max"), ("max", "min")] * 4):
        for array, end in zip((a, b), ends, strict=True):
            array.reshape(-1, depth)[4 * group] = getattr(np.iinfo(array.dtype), end)
    total = -rng.integers(1, 1000, sum(counts), i32)

    def body(k, total, a, b, y):
        for start, lanes in pieces(counts):
            operands = (p.load(depth * start, depth * lanes) for p in (a, b))
            y.store(start, k.dot(total.load(start, lanes), *operands))

    products = (a.astype(i64) * b).reshape(-1, depth).sum(axis=1)
    check(machine, body, [total, a, b], (total + products).astype(i32))


def test_dot_into_16_bits(machine, rng):
    total, a, b = draw(rng, i16, 40) // 4, draw(rng, u8, 80), draw(rng, i8, 80) // 4

    def body(k, total, a, b, y):
        y.store(0, k.dot(total.load(0, 40), a.load(0, 80), b.load(0, 80)))

    check(machine, body, [total, a, b], total + (a * b).reshape(-1, 2).sum(axis=1, dtype=i16))


def test_dot_with_ones(machine, rng):
    total, a = draw(rng, i32, 20) // 2, draw(rng, i16, 40)

    def body(k, total, a, y):
        y.store(0, k.dot(total.load(0, 20), a.load(0, 40), k.value(1, i16, 40)))

    check(machine, body, [total, a], total + a.reshape(-1, 2).sum(axis=1, dtype=i32))


def test_dot_square(machine, rng):
    total, a, b = draw(rng, i32, 4) // 2, draw(rng, i8, 16), draw(rng, i8, 16)
    a[:8] = b[8:] = -128

    def body(k, total, a, b, y):
        y.store(0, k.dot_square(total.load(0, 4), a.load(0, 16), b.load(0, 16)))

    products = a.reshape(2, 8).astype(i32) @ b.reshape(2, 8).T
    check(machine, body, [total, a, b], total + products.ravel())


def test_high_product(machine, rng):
    a, b = draw(rng, i32), np.maximum(draw(rng, i32), 1 - 2**31)
    a[::5], b[::5] = rng.integers(-9, 9, len(a[::5])), 2**30

    def body(k, a, b, y):
        for start, lanes in pieces():
            for row, other in enumerate((b.load(start, lanes), b.load(1))):
                y.store(row * sum(LANES) + start, k.high_product(a.load(start, lanes), other))

    products = np.concatenate([a.astype(i64) * b, a.astype(i64) * b[1]])
    check(machine, body, [a, b], ((products + 2**30) >> 31).astype(i32))


def test_pick(machine, rng):
    size = machine.target.vector_bytes
    table, indices = draw(rng, u8, size), draw(rng, u8) % size

    def body(k, table, indices, y):
        for start, lanes in pieces():
            y.store(start, k.pick(table.load(0, size), indices.load(start, lanes)))

    check(machine, body, [table, indices], table[indices])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("codes", "entries"), [(i8, u8), (u8, i8), (u8, i16), (i8, f32), (i16, i16), (u16, u8)], ids=str
)
def test_lookup(machine, rng, codes, entries, padded):
    counts, spare = (1, 3, 4, 16, 40, 64), 4 * padded
    size = 256**codes.itemsize
    table = draw(rng, entries, size + spare)
    x = np.append(rng.permutation(size)[:256], [size - 1, 0] * 64).astype(codes)

    def body(k, table, x, y):
        with k.loop(0, 384, 128) as offset:
            for start, lanes in pieces(counts):
                found = k.lookup(
                    replace(table, padded=padded, constant=padded), x.load(offset + start, lanes)
                )
                y.store(offset + start, found)

    check(machine, body, [table, x], table[x.view(f"u{codes.itemsize}")])


_PARTS = [(u8, 1), (u8, 7), (u8, 16), (u8, 64), (u8, 128), (i16, 32), (f32, 12), (i64, 8)]


@pytest.mark.parametrize(("dtype", "lanes"), _PARTS, ids=str)
def test_load_up_to_a_guard_page(machine, rng, dtype, lanes):
    """Loads start at every place from before the array to past it, and may touch only it."""
    x, starts = draw(rng, dtype, lanes + 3), range(-lanes - 1, lanes + 5)
    static = sorted({-1, 0, 4, 5, lanes + 2})

    def body(k, x, y):
        def load(row, start):
            y.store(row * lanes, x.load(start, lanes, lanes + 3 - start, skip=-start, fill=9))

        with k.loop(-lanes - 1, lanes + 5) as start:
            load(start + lanes + 1, start)
        for row, start in enumerate(static, 3 * lanes + 11):
            load(row, start)
        with k.loop(lanes + 5) as start:
            tail = x.load(start, lanes, lanes + 3 - start, fill=9)
            y.store((2 * lanes + 6 + start) * lanes, tail)

    filled = np.pad(x, 3 * lanes + 5, constant_values=9)[2 * lanes + 4 :]
    order = (*starts, *range(lanes + 5), *static)
    check(machine, body, [x], np.concatenate([filled[s + lanes + 1 :][:lanes] for s in order]))


@pytest.mark.parametrize(("dtype", "lanes"), _PARTS, ids=str)
def test_store_only_what_is_asked(machine, rng, dtype, lanes):
    """Rows get every count, and the last row has room for only what it is given."""
    x, counts = draw(rng, dtype, lanes), [*range(-1, lanes + 2), 0, 2, lanes - 1, lanes // 2]

    def body(k, x, counts, y):
        value = x.load(0, lanes)
        for row, count in enumerate((0, 2, lanes - 1), lanes + 3):
            y.store(row * (lanes + 1), value, count)
        with k.loop(lanes + 7) as row, k.when((row < lanes + 3) | row.eq(lanes + 6)):
            y.store(row * (lanes + 1), value, counts.load(row))

    expected = np.full((len(counts), lanes + 1), 77, dtype)
    for row, count in zip(expected, np.clip(counts, 0, lanes), strict=True):
        row[:count] = x[:count]
    check(machine, body, [x, np.array(counts, i64)], expected.ravel()[: lanes // 2 - lanes - 1])


@pytest.mark.parametrize(("dtype", "depth"), [(u8, 1), (u8, 2), (u8, 4), (i16, 2)], ids=str)
def test_interleave(machine, rng, dtype, depth):
    lanes = machine.target.vector_bytes // dtype.itemsize
    x = draw(rng, dtype, depth * lanes)

    def body(k, x, y):
        y.store(0, k.concat(k.interleave(x.load(0, depth * lanes).split(lanes))))

    order = interleaved_order(machine.target, dtype, depth)
    check(machine, body, [x], x.reshape(depth, lanes).T[order].ravel())


@pytest.mark.parametrize("dtype", [i8, u8, i32, f32], ids=str)
def test_reduce(machine, rng, dtype):
    x = draw(rng, dtype, 64)
    x = np.rint(x) if dtype == f32 else x

    def body(k, x, y):
        results = [k.reduce(op, x.load(0, n)) for n in (1, 4, 64) for op in ("+", "min", "max")]
        y.store(0, k.concat(results))

    expected = [
        f.reduce(x[:n], dtype=dtype) for n in (1, 4, 64) for f in (np.add, np.fmin, np.fmax)
    ]
    check(machine, body, [x], np.array(expected))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(i8, f32), (u32, f32), (i64, f32), (i32, u8), (u8, i64), (f32, i32), (f32, f64), (f64, f32)],
    ids=str,
)
def test_cast(machine, rng, source, dtype):
    x = draw(rng, source, 20)

    def body(k, x, y):
        for start, lanes in pieces((1, 3, 16)):
            y.store(start, x.load(start, lanes).cast(dtype))

    check(machine, body, [x], x.astype(dtype))


@pytest.mark.parametrize(("source", "dtype"), [(f16, f32), (f32, f16), (f64, f16)], ids=str)
def test_cast_of_half_precision(machine, source, dtype):
    """Every float16, and around each midpoint of two, with no help from a compiler's library."""
    halves = np.arange(2**16, dtype=u16).view(f16)
    with np.errstate(all="ignore"):
        x = halves.astype(source)
        if source != f16:
            middles = np.append((x[:-1] + x[1:]) / 2, np.array([65520], source))
            x = np.concatenate([x, middles, *(np.nextafter(middles, end) for end in (0, 1e30))])
        expected, size = x.astype(dtype), x.size

    def body(k, x, y):
        with k.loop(0, size, 16) as offset:
            for start, lanes in pieces((1, 7, 8)):
                y.store(offset + start, x.load(offset + start, lanes).cast(dtype))

    check(machine, body, [x], expected)


@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_floor(machine, dtype):
    edge = 2.0 ** np.finfo(dtype).nmant
    x = np.array([0, 1e-40, 0.3, 0.5, 0.7, 1, 2.5, edge - 0.5, edge + 1, 1e30, np.inf], dtype)
    x = np.concatenate([x, -x])
    bits = f"u{x.itemsize}"

    def body(k, x, y):
        y.store(0, k.math("floor", x.load(0, 22)).view(y.dtype))

    check(machine, body, [x], np.floor(x).view(bits))


def test_float_operations_round_one_by_one(machine, rng):
    a, b, c = (draw(rng, f32, 19) for _ in range(3))
    a[0] = np.nan

    def body(k, *pointers):
        a, b, c = (pointer.load(0, 19) for pointer in pointers[:3])
        roots = k.math("sqrt", k.math("fabs", a))
        results = a * b + c, a / b, roots, k.math("floor", a), k.min(a, b), k.max(a, b)
        error = k.math("fma", a, b, -(a * b)) if k.target.fma else c
        pointers[3].store(0, k.concat([*results, error]))

    error = (a.astype(f64) * b - a * b).astype(f32) if machine.target.fma else c
    expected = a * b + c, a / b, np.sqrt(abs(a)), np.floor(a), np.fmin(a, b), np.fmax(a, b), error
    check(machine, body, [a, b, c], np.concatenate(expected))
