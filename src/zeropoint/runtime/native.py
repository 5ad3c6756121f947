"""Raw memory and function addresses, as the native routines need them."""

import contextlib
import ctypes
import functools
import inspect
import mmap
import sys

import numpy as np

from zeropoint.codegen.llvm.cpu import Routine
from zeropoint.lang import round_up
from zeropoint.quant import Array
from zeropoint.target import host_targets

from .code import Code

_HUGE_PAGE = 2 << 20


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def allocate(size: int) -> Array:
    """Zeroed bytes that start on a pair of cache lines.

    A large block asks for huge pages: streaming weights through small ones is bound by the TLB.
    """
    if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        block, alignment = np.zeros(size + 128, np.uint8), 128
    else:
        try:
            pages = mmap.mmap(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes of working memory") from error
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        block, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
    start = -address(block) % alignment
    return block[start : start + size]


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep most of what compiling has used."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def words(count: int) -> Array:
    return allocate(8 * count).view(np.int64)


def python_function(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@functools.cache
def routine(emit: Routine) -> int:
    """The address of one of the runtime's routines."""
    arity = len(inspect.signature(emit).parameters) - 1
    code = Code.of({emit.__qualname__: emit}, arity, host_targets()["generic"])
    # Never unloaded, not even at exit, when threads may still be inside.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    return code.addresses[0]
