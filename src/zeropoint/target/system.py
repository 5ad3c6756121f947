"""Every request that zeropoint makes of the operating system about CPUs."""

import contextlib
import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

#: Linux's `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`, as arguments of `syscall`.
TILE_REQUEST = (158, 0x1023, 18)


def request_tiles() -> bool:
    """Ask for permission to use AMX tile registers, which Linux grants per process."""
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, TILE_REQUEST)) == 0)


class _ArmFeature(NamedTuple):
    """How each system reports a feature."""

    #: The entry of the auxiliary vector, and the bit in it.
    linux: tuple[int, int]
    #: The name for `sysctlbyname`. Apple's CPUs have no SVE outside streaming mode.
    macos: bytes | None
    #: The number for `IsProcessorFeaturePresent`.
    windows: int


_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {
    "dotprod": _ArmFeature((_AT_HWCAP, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _ArmFeature((_AT_HWCAP2, 13), b"hw.optional.arm.FEAT_I8MM", 66),
    "sve": _ArmFeature((_AT_HWCAP, 22), None, 46),
    "sve2": _ArmFeature((_AT_HWCAP2, 1), None, 47),
}


def arm_features() -> set[str]:
    """The features of a 64-bit Arm CPU that all its cores have, by LLVM's names."""
    return {"neon", *(name for name, feature in _ARM_FEATURES.items() if _has(feature))}


def _has(feature: _ArmFeature) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature.windows))
    if sys.platform == "darwin" and feature.macos is not None:
        return any(_sysctl(feature.macos))
    if sys.platform in ("linux", "android"):
        entry, bit = feature.linux
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    return False


def brand_name() -> str | None:
    """The CPU's name as its maker spells it, where the system tells."""
    if sys.platform == "darwin":
        return _sysctl(b"machdep.cpu.brand_string").rstrip(b"\0").decode() or None
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER")
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return None


def _sysctl(name: bytes) -> bytes:
    """A value of the macOS kernel's; empty if it has none of that name."""
    answer, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name, answer, ctypes.byref(size), None, None)
    return b"" if failed else answer.raw[: size.value]


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has less CPU time."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores, quota = len(os.sched_getaffinity(0)), cpu_quota()
    return cores if quota is None else min(cores, math.ceil(quota))


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time that Linux's control groups allow this process, if limited."""
    quotas = []
    for folder in _control_groups(root):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            # Each version has only its own files, and writes no limit as "max" or as -1.
            with contextlib.suppress(OSError, ValueError):
                time, period = (int(n) for f in files for n in (folder / f).read_bytes().split())
                if time > 0:
                    quotas.append(time / period)
    return min(quotas, default=None)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU control groups and of their ancestors.

    A container often has its own group mounted at the top, so that the deeper ones are missing.
    """
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                group = PurePosixPath(path.lstrip("/"))
                yield from (mount / level for level in (group, *group.parents))


def yield_function() -> int:
    """The address of the C function that gives up the rest of a thread's time slice."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
