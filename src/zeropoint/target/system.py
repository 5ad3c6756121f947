"""Every request that zeropoint makes of the operating system about CPUs."""

import ctypes
import os
import sys

_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


def request_tiles() -> bool:
    """Ask for permission to use AMX tile registers, which Linux grants per process."""
    if sys.platform != "linux":
        return False
    request = (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, request)) == 0)


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def yield_function() -> int:
    """The address of the C function that gives up the rest of a thread's time slice."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
