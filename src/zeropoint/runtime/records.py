"""The records that Python and the native routines share, as indices of 64-bit words."""

from enum import IntEnum

#: Words between fields that different threads write: two cache lines, which are fetched in pairs.
LINE = 16


class Job(IntEnum):
    """One program with its working memory. It serves one run at a time."""

    ARRAY_TYPE = 0
    #: Addresses of C functions.
    SAVE_THREAD, RESTORE_THREAD, MAKE_BOOL, YIELD, UNLOCK, TAKE_PART = range(1, 7)
    #: `Parameter` records: how many, and how many of them are inputs.
    PARAMETERS, PARAMETER_COUNT, INPUT_COUNT = range(7, 10)
    IN_PLACE, RELEASE_GIL = range(10, 12)
    #: `Call` records, in an order in which one thread can make them all.
    CALLS, CALL_COUNT = range(12, 14)
    #: The index of each item's first call, and of each phase's first item, both with an end mark.
    ITEMS, PHASES, PHASE_COUNT = range(14, 17)
    #: A `Pool`, or 0, and the number of threads that take part.
    POOL, THREADS = range(17, 19)
    #: One table of base addresses per thread, this many words apart.
    BASES, BASES_STRIDE = range(19, 21)
    #: Per item of a phase, a line for the last stamp at which it was claimed, then one for done.
    PROGRESS = 21
    #: Phases completed over all runs, so that progress never needs resetting.
    STAMP = 2 * LINE
    BUSY = 3 * LINE
    SIZE = 4 * LINE


class Parameter(IntEnum):
    """What one array argument must be."""

    DTYPE, FLAGS, BYTES, RANK, SHAPE, SIZE = range(6)


class Call(IntEnum):
    FUNCTION, WORDS, RECTANGLE = range(3)
    SIZE = 6


class Pool(IntEnum):
    RUNNING = 0
    #: Addresses of C functions.
    LOCK, YIELD = 1, 2
    #: Whether a run has the pool, and the `Job` that workers may still join, or 0.
    TAKEN, JOB = LINE, LINE + 1
    #: The workers that are inside a job.
    ACTIVE = 2 * LINE
    #: A line for each thread.
    MAILBOXES = 3 * LINE


class Mailbox(IntEnum):
    #: Counts the calls for this worker; `ASLEEP` says that it waits on the held lock `BELL`.
    SIGNAL, ASLEEP, BELL = range(3)
