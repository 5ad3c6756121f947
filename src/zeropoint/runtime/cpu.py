"""Run a CPU program as one native call."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.compiler.cpu import ARENA, CONSTANTS, FIRST_ARRAY, SCRATCH, CpuProgram
from zeropoint.lang import round_up
from zeropoint.quant import Array, DType, Spec
from zeropoint.target import system

from . import routines
from .executable import Executable
from .image import Image, link
from .native import address, allocate, python_function, routine, words
from .pool import UNLOCK, shared_pool
from .records import LINE, Call, Job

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
    definition.function, definition.flags = routine(routines.enter), _METH_FASTCALL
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
    """The one spelling of the type that the native check accepts: `long`, not `long long`."""
    return np.dtype(dtype.str)


def _as_accepted(array: Array) -> Array:
    """The array as the native entry takes it: contiguous, and of the canonical type."""
    return np.asarray(array, order="C").view(_canonical(array.dtype))


class _JobRecord(np.ndarray[Any, Any]):
    """A job's words, with everything that they point to."""

    keeps: list[object]


class CpuExecutable(Executable):
    def __init__(self, program: CpuProgram | Image, threads: int) -> None:
        self.image = image = program if isinstance(program, Image) else link(program)
        self.inputs, self.outputs, self.steps = image.inputs, image.outputs, image.steps
        self._pool = shared_pool(threads) if image.threads > 1 else None
        self._keeps: list[object] = [self._pool, image]

        self._calls = calls = image.calls.copy()
        calls[:, Call.FUNCTION] = np.array(image.code.addresses)[calls[:, Call.FUNCTION]]
        calls[:, Call.WORDS] = self._table(image.words) + 8 * calls[:, Call.WORDS]
        parameters = [self._parameter(spec, 0) for spec in self.inputs]
        parameters += [self._parameter(spec, routines.WRITEABLE) for spec in self.outputs]
        self._fields = _process_fields() | {
            Job.PARAMETERS: self._table(parameters),
            Job.PARAMETER_COUNT: len(parameters),
            Job.INPUT_COUNT: len(self.inputs),
            Job.IN_PLACE: image.in_place,
            Job.RELEASE_GIL: image.cycles > _BRIEF or self._pool is not None,
            Job.CALLS: self._table(calls),
            Job.CALL_COUNT: len(calls),
        }
        if self._pool is not None:
            self._fields |= {
                Job.TAKE_PART: routine(routines.take_part),
                Job.ITEMS: self._table(image.items),
                Job.PHASES: self._table(image.phases),
                Job.PHASE_COUNT: len(image.phases) - 1,
                Job.POOL: address(self._pool.record),
                Job.THREADS: image.threads,
            }
        self.try_run = self._new_job()
        #: One job for each run that has ever overlapped with others.
        self._jobs = [self.try_run]

    def __reduce__(self) -> tuple[Any, ...]:
        """For the cache only, since an image refers to other entries."""
        return CpuExecutable, (self.image, self._pool.threads if self._pool else 1)

    def memory(self) -> dict[int, float]:
        image = self.image
        job = image.arena_bytes + image.threads * image.scratch_bytes
        return {id(self): job * len(self._jobs), id(image.weights): len(image.weights.block)}

    def _table(self, rows: ArrayLike) -> int:
        """The address of the rows as words, which live as long as any job."""
        table = np.require(rows, np.int64, ["C", "A"])
        self._keeps.append(table)
        return address(table)

    def _parameter(self, spec: Spec, flags: int) -> tuple[int, ...]:
        dtype, flags = routines.type_code(_canonical(spec.dtype)), flags | routines.C_CONTIGUOUS
        return dtype, flags, spec.nbytes, len(spec.shape), self._table(spec.shape)

    def _new_job(self) -> Any:
        image, threads = self.image, self.image.threads
        scratch = round_up(2 * image.margin + image.arena_bytes, 8 * LINE)
        scratch_bytes = round_up(image.scratch_bytes + image.margin, 8 * LINE)
        memory = allocate(scratch + threads * scratch_bytes)
        most_items = int(np.diff(image.phases).max(initial=1))
        stride = round_up(FIRST_ARRAY + len(self.inputs) + len(self.outputs), LINE)
        record = words(Job.SIZE + threads * stride + most_items * 2 * LINE)
        bases = record[Job.SIZE :][: threads * stride].reshape(-1, stride)
        bases[:, CONSTANTS] = address(image.weights.block) + image.margin
        bases[:, ARENA] = address(memory) + image.margin
        bases[:, SCRATCH] = address(memory) + scratch + np.arange(threads) * scratch_bytes
        fields = self._fields | {
            Job.BASES: address(bases),
            Job.BASES_STRIDE: stride,
            Job.PROGRESS: address(bases) + bases.nbytes,
        }
        record[list(fields)] = list(fields.values())
        job = record.view(_JobRecord)
        job.keeps = [memory, self._keeps]
        return _builtin_maker()(job)

    def _new_outputs(self) -> list[Array]:
        return [np.empty(spec.shape, _canonical(spec.dtype)) for spec in self.outputs]

    def profile(self, inputs: Sequence[Array], runs: int = 20) -> list[float]:
        """The median seconds that each step takes within a run on one thread."""
        sources, outputs = list(map(_as_accepted, inputs)), self._new_outputs()
        job = self._new_job()
        clock = np.zeros(len(self._calls) + 1, np.int64)
        ticks = address(clock)
        # Between the program's calls go others that read the clock.
        stamps = [
            (routine(routines.read_clock), ticks + 8 * i, 0, 0, 0, 0) for i in range(len(clock))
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
        return list(np.bincount(self.image.call_steps, durations, len(self.steps)).tolist())

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self._pool is not None:
            self._pool.start()
        sources = list(map(_as_accepted, inputs))
        if any(job(*sources, *outputs) for job in self._jobs):
            return
        # Either every job is busy, or an output is strided or overlaps another array.
        results = self._new_outputs()
        if not any(job(*sources, *results) for job in self._jobs):
            job = self._new_job()
            accepted = job(*sources, *results)
            assert accepted, "the inputs do not match the program"
            self._jobs.append(job)
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
