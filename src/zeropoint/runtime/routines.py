"""The runtime's native code: the way in from Python, and how threads share a run."""

from collections.abc import Iterator
from contextlib import contextmanager

from zeropoint.compiler.cpu import FIRST_ARRAY
from zeropoint.lang import CpuBuilder, Pointer, Value, i32, i64, u8
from zeropoint.quant import DType

from .records import LINE, Call, Job, Mailbox, Parameter, Pool

#: Spins before a thread takes over another's unclaimed item, and before a worker yields its core.
_PATIENCE, _COURTESY = 48, 512
#: Spins before the caller yields. If a stranger gets its core, the run loses a whole time slice.
_ENDURANCE = 8192
#: Spins before an idle worker sleeps.
_VIGIL = 2048

# NumPy's array object, after the Python header. The layout is part of NumPy's stable ABI.
_HEADER = object.__basicsize__
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = 0, 1, 2, 5, 6
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400


def _record(k: CpuBuilder, address: Value) -> Pointer:
    return k.pointer(address, i64)


def _object_fields(k: CpuBuilder, instance: Value) -> Pointer:
    return (k.pointer(instance, u8) + _HEADER).view(i64)


def type_code(dtype: DType) -> int:
    """What identifies an element type. An unpickled array has a `dtype` object of its own."""
    return int.from_bytes(f"{dtype.kind}{dtype.char}{dtype.byteorder}".encode(), "little")


def _type_code(k: CpuBuilder, dtype: Value) -> Value:
    """In NumPy's descriptor, the same three characters follow the header and one pointer."""
    return _object_fields(k, dtype).load(1) & 0xFFFFFF


def _make_calls(k: CpuBuilder, job: Pointer, bases: Pointer, start: Value, stop: Value) -> None:
    calls = _record(k, job.load(Job.CALLS))
    with k.loop(start, stop) as i:
        call = calls + i * Call.SIZE
        rectangle = (call.load(Call.RECTANGLE + j) for j in range(4))
        k.call(call.load(Call.FUNCTION), bases, call.load(Call.WORDS), *rectangle)


def _relax(k: CpuBuilder, job: Pointer, spins: Value) -> Value:
    """One round of waiting. It lets a thread that has no core of its own have this one."""
    k.pause()
    with k.when(spins > _ENDURANCE):
        k.call(job.load(Job.YIELD))
    return spins + 1


def take_part(k: CpuBuilder, address: Value, thread: Value) -> None:
    """Work through a job's phases as one of its threads.

    Each thread has its own items in a phase, so its data tends to stay in its cache. But any
    thread may claim any item, and a phase ends when its items are done, whoever did them. So a
    worker that is slow to wake, or has no core, holds up nobody.

    A run ends only when all workers have left it, so one that has waited long does not yield
    its core in here. It returns 1, and comes back afterwards.
    """
    job = _record(k, address)
    phases, items, progress, shared = (
        _record(k, job.load(field)) for field in (Job.PHASES, Job.ITEMS, Job.PROGRESS, Job.BASES)
    )
    bases = shared + thread * job.load(Job.BASES_STRIDE)
    with k.when(thread > 0), k.loop(job.load(Job.PARAMETER_COUNT)) as i:
        bases.store(FIRST_ARRAY + i, shared.load(FIRST_ARRAY + i))
    stamps = job.load(Job.STAMP)
    with k.loop(job.load(Job.PHASE_COUNT)) as phase:
        stamp, first = stamps + phase + 1, phases.load(phase)
        count = phases.load(phase + 1) - first

        def attempt(item: Value) -> None:
            claimed = progress + item * (2 * LINE)
            with k.when(k.load_shared(claimed) < stamp):  # noqa: SIM117
                with k.when(k.atomic("max", claimed, stamp) < stamp):
                    start, stop = items.load(first + item), items.load(first + item + 1)
                    _make_calls(k, job, bases, start, stop)
                    k.publish(claimed + LINE, stamp)

        threads = job.load(Job.THREADS)
        with k.loop(thread, count, threads) as item:
            attempt(item)
        with k.when(count > threads), k.loop(count) as item:
            # Others work forward, so what they have left is at the end.
            attempt(count - 1 - item)
        spins = k.var(k.constant(0, i64))
        with k.loop(count) as item:
            done = progress + item * (2 * LINE) + LINE
            with k.loop_while(lambda: k.load_shared(done) < stamp):
                with k.when(spins.get() >= _PATIENCE):
                    attempt(item)
                with k.when((spins.get() > _COURTESY) & (thread > 0)):
                    k.finish(1)
                spins.set(_relax(k, job, spins.get()))


def serve(k: CpuBuilder, address: Value, thread: Value) -> None:
    """A worker's life: wait for a signal, spinning and then asleep, and join the pool's job."""
    pool = _record(k, address)
    mailbox = pool + Pool.MAILBOXES + thread * LINE
    signal, asleep = mailbox + Mailbox.SIGNAL, mailbox + Mailbox.ASLEEP
    seen = k.var(k.constant(0, i64))

    def quiet() -> Value:
        return k.load_shared(signal).eq(seen.get())

    def join() -> Value:
        """Take part in the job, if there is one. True if it is unfinished."""
        k.atomic("add", pool + Pool.ACTIVE, 1)
        job, unfinished = k.load_shared(pool + Pool.JOB), k.var(k.constant(0, i64))
        with k.when(job.ne(0)), k.when(thread < _record(k, job).load(Job.THREADS)):
            unfinished.set(k.call(_record(k, job).load(Job.TAKE_PART), job, thread))
        k.atomic("add", pool + Pool.ACTIVE, -1)
        return unfinished.get().ne(0)

    with k.loop_while(lambda: k.load_shared(pool + Pool.RUNNING).ne(0)):
        spins = k.var(k.constant(0, i64))
        with k.loop_while(lambda: quiet() & (spins.get() < _VIGIL)):
            k.pause()
            spins.set(spins.get() + 1)
        with k.when(quiet()):
            k.atomic("xchg", asleep, 1)
            # Whoever clears the flag rings the bell, unless it is the worker itself.
            must_wait = k.var(quiet())
            with k.when(~must_wait.get()):
                must_wait.set(k.atomic("xchg", asleep, 0).eq(0))
            with k.when(must_wait.get()):
                k.call(pool.load(Pool.LOCK), mailbox.load(Mailbox.BELL), 1)
        seen.set(k.load_shared(signal))
        with k.loop_while(join):
            k.call(pool.load(Pool.YIELD))


def wake(k: CpuBuilder, address: Value, threads: Value, unlock: Value) -> None:
    """Signal the pool's first workers."""
    with k.loop(1, threads) as thread:
        mailbox = _record(k, address) + Pool.MAILBOXES + thread * LINE
        k.atomic("add", mailbox + Mailbox.SIGNAL, 1)
        asleep = mailbox + Mailbox.ASLEEP
        with k.when(k.load_shared(asleep).ne(0)), k.when(k.atomic("xchg", asleep, 0).ne(0)):
            k.call(unlock, mailbox.load(Mailbox.BELL))


def read_clock(k: CpuBuilder, bases: Value, destination: Value) -> None:
    """Called like a kernel, it stores the time where a kernel has its arguments."""
    _record(k, destination).store(0, k.ticks())


def _run(k: CpuBuilder, job: Pointer) -> None:
    """Run with the pool's workers or, if there are none or they are taken, alone."""
    address = job.load(Job.POOL)
    pool = _record(k, address)
    alone = k.var(address.eq(0))
    with k.when(~alone.get()):
        alone.set(k.atomic("xchg", pool + Pool.TAKEN, 1).ne(0))
    with k.when(alone.get()):
        bases = _record(k, job.load(Job.BASES))
        _make_calls(k, job, bases, k.constant(0, i64), job.load(Job.CALL_COUNT))
    with k.when(~alone.get()):
        k.publish(pool + Pool.JOB, k.address(job))
        wake(k, address, job.load(Job.THREADS), job.load(Job.UNLOCK))
        k.call(job.load(Job.TAKE_PART), job, 0)
        k.atomic("xchg", pool + Pool.JOB, 0)
        spins = k.var(k.constant(0, i64))
        with k.loop_while(lambda: k.load_shared(pool + Pool.ACTIVE).ne(0)):
            spins.set(_relax(k, job, spins.get()))
        job.store(Job.STAMP, job.load(Job.STAMP) + job.load(Job.PHASE_COUNT))
        k.publish(pool + Pool.TAKEN, 0)


def enter(k: CpuBuilder, owner: Value, arguments: Value, count: Value) -> None:
    """A `METH_FASTCALL` builtin, bound to the array that holds a job: `(*inputs, *outputs)`.

    It runs the job and returns True only if every array is exactly what the kernels assume
    and the job is free. Otherwise it touches nothing and returns False, for Python to sort out.
    """
    job = _record(k, _object_fields(k, owner).load(_DATA))
    arrays, parameters = _record(k, arguments), _record(k, job.load(Job.PARAMETERS))

    def refuse_if(condition: Value) -> None:
        with k.when(condition):
            k.finish(k.call(job.load(Job.MAKE_BOOL), 0))

    def extent(i: Value) -> tuple[Value, Value]:
        start = _object_fields(k, arrays.load(i)).load(_DATA)
        return start, start + parameters.load(i * Parameter.SIZE + Parameter.BYTES)

    refuse_if(count.ne(job.load(Job.PARAMETER_COUNT)))
    with k.loop(count) as i:
        array, expected = _object_fields(k, arrays.load(i)), parameters + i * Parameter.SIZE
        refuse_if(array.load(-1).ne(job.load(Job.ARRAY_TYPE)))
        rank, flags = ((array + field).view(i32).load().cast(i64) for field in (_RANK, _FLAGS))
        refuse_if(
            _type_code(k, array.load(_DTYPE)).ne(expected.load(Parameter.DTYPE))
            | rank.ne(expected.load(Parameter.RANK))
            | (~flags & expected.load(Parameter.FLAGS)).ne(0)
        )
        shape, sizes = _record(k, array.load(_SHAPE)), _record(k, expected.load(Parameter.SHAPE))
        with k.loop(rank) as axis:
            refuse_if(shape.load(axis).ne(sizes.load(axis)))
    with k.loop(job.load(Job.INPUT_COUNT), count) as output, k.loop(output) as other:
        (start, stop), (other_start, other_stop) = extent(output), extent(other)
        in_place = job.load(Job.IN_PLACE).ne(0) & start.eq(other_start)
        refuse_if((start < other_stop) & (other_start < stop) & ~in_place)
    pool = job.load(Job.POOL)
    with k.when(pool.ne(0)):
        refuse_if(_record(k, pool).load(Pool.RUNNING).eq(0))
    refuse_if(k.atomic("xchg", job + Job.BUSY, 1).ne(0))

    with k.loop(count) as i:
        _record(k, job.load(Job.BASES)).store(FIRST_ARRAY + i, extent(i)[0])
    with _without_gil(k, job):
        _run(k, job)
    k.publish(job + Job.BUSY, 0)
    k.finish(k.call(job.load(Job.MAKE_BOOL), 1))


@contextmanager
def _without_gil(k: CpuBuilder, job: Pointer) -> Iterator[None]:
    release, state = job.load(Job.RELEASE_GIL).ne(0), k.var(k.constant(0, i64))
    with k.when(release):
        state.set(k.call(job.load(Job.SAVE_THREAD)))
    yield
    with k.when(release):
        k.call(job.load(Job.RESTORE_THREAD), state.get())
