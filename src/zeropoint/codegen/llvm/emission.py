"""Run LLVM's code generator on other cores, while Python goes on to build the next module.

llvmlite holds one lock around every call into LLVM. LLVM itself only asks that no two threads
share a context or a target machine, so the one long call is made here without that lock.
"""

import ctypes
import os
import threading
import weakref
from typing import Any

from llvmlite.binding import ffi

_emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
_starting = threading.RLock()
_started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Emission:
    """An object file in the making. Until it is done, it has the machine and module to itself."""

    def __init__(self, machine: Any, module: Any) -> None:
        self.machine, self._module, self._error = machine, module, ffi.OutputString()
        self._buffer: Any = None
        self._thread = threading.Thread(target=self._run, name="zeropoint-compiler", daemon=False)
        with _starting:
            try:
                self._thread.start()
            except RuntimeError:
                # The process may have no more threads, or is exiting.
                self._run()
            else:
                _started.add(self._thread)

    def _run(self) -> None:
        # Only this call, since each return into Python waits its turn for the GIL.
        self._buffer = _emit(self.machine, self._module, 1, self._error)

    def result(self) -> bytes:
        if self._thread.ident is not None:
            self._thread.join()
        if not self._buffer:
            raise RuntimeError(str(self._error))
        start, size = (
            ffi.lib.LLVMPY_GetBufferStart(self._buffer),
            ffi.lib.LLVMPY_GetBufferSize(self._buffer),
        )
        code = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
        return code


def _before_fork() -> None:
    """Wait until no thread is inside LLVM, or the child would inherit locks that nobody frees."""
    _starting.acquire()
    for thread in list(_started):
        thread.join()
    ffi.lib._lock.__enter__()


def _after_fork() -> None:
    ffi.lib._lock.__exit__()
    _starting.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
