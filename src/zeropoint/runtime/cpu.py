"""Run a CPU program as one native call."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from zeropoint.codegen.llvm.cpu import KERNEL_ARITY, kernel_routine
from zeropoint.compiler.cpu import ARENA, CONSTANTS, FIRST_ARRAY, SCRATCH, CpuProgram
from zeropoint.lang import round_up
from zeropoint.quant import Array, DType, Spec
from zeropoint.target import system

from . import routines
from .code import native
from .executable import Executable
from .native import address, allocate, python_function, routine, words
from .pool import UNLOCK, shared_pool
from .records import LINE, Job

#: A run shorter than this many cycles keeps the GIL: handing it over would cost more.
_BRIEF = 5000
_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _builtin_maker() -> Callable[[Array], Callable[..., bool]]:
    """A function that binds `routines.enter` to a job, as a CPython builtin."""
    # A builtin reads its definition even while it is destroyed, so this one is never freed.
    allocate_raw = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    memory = allocate_raw(python_function("PyMem_RawCalloc"))(1, ctypes.sizeof(_MethodDefinition))
    definition = _MethodDefinition.from_address(memory)
    definition.name = b"try_run"
    definition.function, definition.flags = routine(routines.enter).address, _METH_FASTCALL
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
        python_function("PyCFunction_NewEx")
    )
    return lambda job: new(ctypes.addressof(definition), job, None)


@functools.cache
def _process_fields() -> dict[Job, int]:
    return {
        Job.ARRAY_TYPE: id(np.ndarray),
        Job.SAVE_THREAD: python_function("PyEval_SaveThread"),
        Job.RESTORE_THREAD: python_function("PyEval_RestoreThread"),
        Job.MAKE_BOOL: python_function("PyBool_FromLong"),
        Job.YIELD: system.yield_function(),
        Job.UNLOCK: UNLOCK,
    }


def _canonical(dtype: DType) -> DType:
    """NumPy's own object for the type, which the native check compares by address."""
    return np.dtype(dtype.str)


class _JobRecord(np.ndarray[Any, Any]):
    """A job's words, with everything that they point to."""

    keeps: list[object]


class CpuExecutable(Executable):
    def __init__(self, program: CpuProgram, threads: int) -> None:
        self.inputs, self.outputs, self.steps = program.inputs, program.outputs, program.steps
        self._margin, self._arena_bytes = program.margin, program.arena_bytes
        self._scratch_bytes = round_up(program.scratch_bytes + program.margin, 8 * LINE)
        self._threads = program.threads
        self._most_items = max(map(len, program.phases), default=1)
        self._pool = shared_pool(threads) if self._threads > 1 else None

        functions = {
            key: native(key, kernel_routine(kernel), KERNEL_ARITY, program.target)
            for key, kernel in program.kernels.items()
        }
        self._constants = allocate(program.constants.size + 2 * self._margin)[self._margin :]
        program.constants.write(self._constants)
        self._keeps: list[object] = [self._pool, self._constants, *functions.values()]

        items = [item for phase in program.phases for item in phase]
        arguments = self._table(program.words)
        calls = [
            (functions[call.kernel].address, arguments + 8 * call.words, *call.rectangle)
            for item in items
            for call in item
        ]
        parameters = [self._parameter(spec, 0) for spec in self.inputs]
        parameters += [self._parameter(spec, routines.WRITEABLE) for spec in self.outputs]
        self._calls = calls
        self._call_steps = [call.step for item in items for call in item]
        self._fields = _process_fields() | {
            Job.PARAMETERS: self._table(parameters),
            Job.PARAMETER_COUNT: len(parameters),
            Job.INPUT_COUNT: len(self.inputs),
            Job.IN_PLACE: program.in_place,
            Job.RELEASE_GIL: program.cycles > _BRIEF or self._pool is not None,
            Job.CALLS: self._table(calls),
            Job.CALL_COUNT: len(calls),
        }
        if self._pool is not None:
            self._fields |= {
                Job.TAKE_PART: routine(routines.take_part).address,
                Job.ITEMS: self._table([0, *accumulate(map(len, items))]),
                Job.PHASES: self._table([0, *accumulate(map(len, program.phases))]),
                Job.PHASE_COUNT: len(program.phases),
                Job.POOL: address(self._pool.record),
                Job.THREADS: self._threads,
            }
        self.try_run = self._new_job()
        #: One job for each run that has ever overlapped with others.
        self._jobs = [self.try_run]

    def _table(self, rows: Sequence[Any]) -> int:
        """The address of the rows as words, which live as long as any job."""
        table = np.array(rows, np.int64)
        self._keeps.append(table)
        return address(table)

    def _parameter(self, spec: Spec, flags: int) -> tuple[int, ...]:
        dtype, flags = id(_canonical(spec.dtype)), flags | routines.C_CONTIGUOUS
        return dtype, flags, spec.nbytes, len(spec.shape), self._table(spec.shape)

    def _new_job(self) -> Any:
        scratch = round_up(2 * self._margin + self._arena_bytes, 8 * LINE)
        memory = allocate(scratch + self._threads * self._scratch_bytes)
        stride = round_up(FIRST_ARRAY + len(self.inputs) + len(self.outputs), LINE)
        record = words(Job.SIZE + self._threads * stride + self._most_items * 2 * LINE)
        bases = record[Job.SIZE :][: self._threads * stride].reshape(-1, stride)
        bases[:, CONSTANTS] = address(self._constants)
        bases[:, ARENA] = address(memory) + self._margin
        bases[:, SCRATCH] = address(memory) + scratch + np.arange(len(bases)) * self._scratch_bytes
        fields = self._fields | {
            Job.BASES: address(bases),
            Job.BASES_STRIDE: stride,
            Job.PROGRESS: address(bases) + bases.nbytes,
        }
        record[list(fields)] = list(fields.values())
        job = record.view(_JobRecord)
        job.keeps = [memory, self._keeps]
        return _builtin_maker()(job)

    def profile(self, inputs: Sequence[Array], runs: int = 20) -> list[float]:
        """The median seconds that each step takes within a run on one thread."""
        sources = [np.asarray(array, order="C").view(_canonical(array.dtype)) for array in inputs]
        outputs = [np.empty(spec.shape, _canonical(spec.dtype)) for spec in self.outputs]
        job = self._new_job()
        clock = np.zeros(len(self._calls) + 1, np.int64)
        ticks = address(clock)
        # Between the program's calls go others that read the clock.
        stamps = [
            (routine(routines.read_clock).address, ticks + 8 * i, 0, 0, 0, 0)
            for i in range(len(clock))
        ]
        calls = np.array([*chain.from_iterable(zip(stamps, self._calls, strict=False)), stamps[-1]])
        job.__self__[[Job.CALLS, Job.CALL_COUNT, Job.POOL]] = address(calls), len(calls), 0
        samples, times = [], []
        for _ in range(runs + 1):
            job(*sources, *outputs)
            samples.append(clock.copy())
            times.append(time.perf_counter())
        seconds_per_tick = (times[-1] - times[0]) / max(samples[-1][-1] - samples[0][-1], 1)
        durations = np.median(np.diff(samples[1:]), axis=0) * seconds_per_tick
        return list(np.bincount(self._call_steps, durations, len(self.steps)).tolist())

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self._pool is not None:
            self._pool.start()
        sources = [np.asarray(array, order="C").view(_canonical(array.dtype)) for array in inputs]
        if any(job(*sources, *outputs) for job in self._jobs):
            return
        # Either every job is busy, or an output is strided or overlaps another array.
        results = [np.empty(spec.shape, _canonical(spec.dtype)) for spec in self.outputs]
        if not any(job(*sources, *results) for job in self._jobs):
            job = self._new_job()
            accepted = job(*sources, *results)
            assert accepted, "the inputs do not match the program"
            self._jobs.append(job)
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
