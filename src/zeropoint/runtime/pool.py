"""Worker threads, shared by all programs with one thread count and ended with the last."""

import contextlib
import ctypes
import os
import threading
import weakref

from zeropoint.quant import Array
from zeropoint.target import system

from . import routines
from .native import address, python_function, routine, words
from .records import LINE, Mailbox, Pool

_WORD = ctypes.c_int64
# CPython's locks work on every system and need no GIL, so workers sleep on them.
_new_lock = ctypes.CFUNCTYPE(_WORD)(python_function("PyThread_allocate_lock"))
_free_lock = ctypes.CFUNCTYPE(None, _WORD)(python_function("PyThread_free_lock"))
LOCK, UNLOCK = python_function("PyThread_acquire_lock"), python_function("PyThread_release_lock")


class ThreadPool:
    """The workers are Python threads that spend their whole life in one native call."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.record = words(Pool.MAILBOXES + threads * LINE)
        self._starting = threading.Lock()
        self._stop: weakref.finalize[..., ThreadPool] | None = None

    def start(self) -> None:
        """Start the workers, unless they are running."""
        with self._starting:
            if self.record[Pool.RUNNING]:
                return
            bells = self.record[Pool.MAILBOXES + Mailbox.BELL :: LINE]
            for thread in range(1, self.threads):
                bells[thread] = _new_lock()
                ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(LOCK)(int(bells[thread]), 1)
            self.record[[Pool.LOCK, Pool.YIELD]] = LOCK, system.yield_function()
            self.record[Pool.RUNNING] = 1
            serve = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(routine(routines.serve))
            wake = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD)(routine(routines.wake))
            crew = _Crew(self.record, bells[1:].tolist())

            def dismiss(record: Array = self.record, threads: int = self.threads) -> None:
                record[Pool.RUNNING] = 0
                wake(address(crew.record), threads, UNLOCK)

            self._stop = weakref.finalize(self, dismiss)
            self._stop.atexit = False
            # If the system refuses more threads, those that there are take over their items.
            with contextlib.suppress(RuntimeError):
                for thread in range(1, self.threads):
                    threading.Thread(
                        target=lambda thread=thread: serve(address(crew.record), thread),
                        name=f"zeropoint-{thread}",
                        daemon=True,
                    ).start()

    def forget(self) -> None:
        """After a fork the workers are gone, perhaps in the middle of a run."""
        if self._stop is not None:
            self._stop.detach()
        self.record[:] = 0
        self._starting = threading.Lock()


class _Crew:
    """What the workers and their dismissal use. It goes when the last of them is done."""

    def __init__(self, record: Array, bells: list[int]) -> None:
        self.record = record
        for bell in bells:
            weakref.finalize(self, _free_lock, bell).atexit = False


_pools: weakref.WeakValueDictionary[int, ThreadPool] = weakref.WeakValueDictionary()


def shared_pool(threads: int) -> ThreadPool:
    return _pools.get(threads) or _pools.setdefault(threads, ThreadPool(threads))


def _after_fork() -> None:
    for pool in list(_pools.values()):
        pool.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
