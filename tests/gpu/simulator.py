"""A GPU in NumPy, which runs all threads in lockstep and checks every access.

It gives the tensor-core kernels a place to run without a card, and is stricter than any card:
an access that is misaligned or leaves its buffer fails the test.
"""

import operator
from contextlib import contextmanager

import numpy as np

from zeropoint.compiler.gpu import Place
from zeropoint.lang import Value, Variable, boolean, i32, i64
from zeropoint.lang.builder import COMPARISONS
from zeropoint.lang.gpu import WARP, GpuBuilder
from zeropoint.runtime.gpu.device import Device, Memory


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


OPERATIONS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": _divide, "%": np.fmod},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor},
    **{"<<": operator.lshift, ">>": operator.rshift, "==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    "min": lambda a, b: np.where(a < b, a, b),
    "max": lambda a, b: np.where(a > b, a, b),
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
    **{"sqrt": np.sqrt, "floor": np.floor, "fabs": np.fabs},
}


class Register(Variable):
    """Holds an array [thread, lane]; one row stands for all threads."""

    def __init__(self, k, array=None, like=None):
        self.k, self.array, self.like = k, array, like

    def get(self):
        return self.k.compute(self.like.dtype, self.like.lanes, lambda: self.array)

    def set(self, value):
        source = self.k.value(value, self.like.dtype, self.like.lanes).handle

        def assign(active):
            self.array = np.where(active[:, None], source.array, self.array)

        self.k.body.append(assign)


class Simulator(GpuBuilder):
    """Records one Python function of the active threads for each operation."""

    def __init__(self, target, function, groups):
        super().__init__(target, function)
        self.count, self.body = groups * function.threads, []

    def known(self, array):
        return Value(self, Register(self, array), array.dtype, array.shape[1])

    def compute(self, dtype, lanes, function, *values):
        result, sources = Register(self), [value.handle for value in values]

        def step(active):
            result.array = function(*(source.array for source in sources))

        self.body.append(step)
        return Value(self, result, dtype, lanes)

    def constant(self, values, dtype):
        with np.errstate(over="ignore"):
            return self.known(np.asarray(values).astype(dtype).reshape(1, -1))

    def operate(self, op, a, b):
        return self.compute(
            boolean if op in COMPARISONS else a.dtype, a.lanes, OPERATIONS[op], a, b
        )

    def choose(self, condition, a, b):
        return self.compute(a.dtype, a.lanes, np.where, condition, a, b)

    def cast(self, value, dtype):
        return self.compute(dtype, value.lanes, lambda x: x.astype(dtype), value)

    def view(self, value, dtype):
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        return self.compute(dtype, lanes, lambda x: np.ascontiguousarray(x).view(dtype), value)

    def shuffle(self, value, lanes):
        return self.compute(value.dtype, len(lanes), lambda x: x[:, lanes], value)

    def concat(self, values):
        def join(*arrays):
            rows = max(map(len, arrays))
            return np.hstack([np.broadcast_to(a, (rows, a.shape[1])) for a in arrays])

        lanes = sum(value.lanes for value in values)
        return (
            values[0] if len(values) == 1 else self.compute(values[0].dtype, lanes, join, *values)
        )

    def math(self, function, *values):
        values = self._match(*values)
        return self.compute(values[0].dtype, values[0].lanes, OPERATIONS[function], *values)

    def var(self, initial):
        register = Register(self, like=initial)
        self.body.append(lambda active: setattr(register, "array", initial.handle.array))
        return register

    @contextmanager
    def _nested(self):
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    @contextmanager
    def when(self, condition):
        test = self.value(condition, boolean).handle
        with self._nested() as body:
            yield
        self.body.append(lambda active: run(body, active & test.array[:, 0]))

    @contextmanager
    def loop_while(self, condition):
        with self._nested() as head:
            test = condition().handle
        with self._nested() as body:
            yield

        def repeat(active):
            while active.any():
                run(head, active)
                active = active & test.array[:, 0]
                run(body, active)

        self.body.append(repeat)

    def thread(self):
        return self.known((np.arange(self.count) % self.threads).astype(self.index)[:, None])

    def group(self):
        return self.known((np.arange(self.count) // self.threads).astype(self.index)[:, None])

    def _together(self, threads):
        def check(active):
            teams = active.reshape(-1, threads)
            assert (teams == teams[:, :1]).all(), "some threads skip a joint operation"

        self.body.append(check)

    def barrier(self):
        self._together(self.threads)

    def reserve(self, nbytes):
        stride = -(-nbytes // 16) * 16
        return garbage(stride * self.count // self.threads), self.group().cast(i64) * stride

    def displace(self, pointer, offset):
        buffer, start = pointer.handle.raw
        return buffer, start + offset.cast(i64) * pointer.dtype.itemsize

    def low_bits(self, pointer):
        return pointer.handle.raw[1].cast(self.index) & 3

    def _bytes(self, pointer, lanes, active):
        (buffer, start), size = pointer.handle.raw, lanes * pointer.dtype.itemsize
        starts = np.broadcast_to(start.handle.array[:, 0], self.count)[active]
        assert starts.min() >= 0 and starts.max() + size <= len(buffer), "out of bounds"
        assert not (starts % size).any(), "misaligned"
        return buffer[: len(buffer) // size * size].reshape(-1, size), starts // size

    def read(self, pointer, lanes):
        result = Register(self)

        def step(active):
            units, which = self._bytes(pointer, lanes, active)
            result.array = np.zeros((self.count, lanes), pointer.dtype)
            result.array[active] = units[which].view(pointer.dtype)

        self.body.append(step)
        return Value(self, result, pointer.dtype, lanes)

    def write(self, pointer, value):
        def step(active):
            units, which = self._bytes(pointer, value.lanes, active)
            lanes = np.broadcast_to(value.handle.array, (self.count, value.lanes))[active]
            units[which] = np.ascontiguousarray(lanes).view(np.uint8)

        self.body.append(step)

    def dot_tiles(self, total, a, b):
        def multiply(total, a, b):
            warps = self.count // WARP
            a, b = (np.broadcast_to(x, (self.count, x.shape[1])).astype(np.float32) for x in (a, b))
            left = (
                a.reshape(warps, 8, 4, -1, 2, 4).transpose(0, 4, 1, 3, 2, 5).reshape(warps, 16, -1)
            )
            right = b.reshape(warps, 8, 4, -1, 4).transpose(0, 3, 2, 4, 1).reshape(warps, -1, 8)
            sums = (left @ right).reshape(warps, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4)
            return total + sums.reshape(-1, 4).astype(np.int32)

        self._together(WARP)
        return self.compute(i32, 4, multiply, total, a, b)


def run(body, active):
    if active.any():
        for step in body:
            step(active)


def garbage(nbytes):
    return np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)


class SimulatedDevice(Device):
    name, model, memory_bytes = "simulator", "NumPy", 2**32

    def __init__(self, target):
        self.target = target

    def open(self):
        pass

    def synchronize(self):
        pass

    def allocate(self, nbytes):
        return Memory(garbage(nbytes), nbytes, lambda memory: None)

    def write(self, memory, array, offset=0):
        memory.handle[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)

    def read(self, memory, array, offset=0):
        array.reshape(-1).view(np.uint8)[:] = memory.handle[offset : offset + array.nbytes]

    def copy(self, destination, source, nbytes):
        destination.handle[:nbytes] = source.handle[:nbytes]

    def record(self, dispatches):
        def replay(slots):
            for dispatch in dispatches:
                self._launch(dispatch, slots)

        return replay

    def _launch(self, dispatch, slots):
        k = Simulator(self.target, dispatch.function, dispatch.groups)
        arguments = iter(dispatch.arguments)

        def parameter(_):
            argument = next(arguments)
            if isinstance(argument, Place):
                return slots[argument.slot].handle, k.constant(argument.offset, i64)
            return k.constant(argument, argument.dtype).handle

        dispatch.function.emit(k, parameter)
        with np.errstate(all="ignore"):
            run(k.body, np.ones(k.count, bool))
