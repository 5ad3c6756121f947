"""Compiled code and models on disk. The cache is disposable: trouble with it only costs time."""

import contextlib
import hashlib
import importlib.machinery
import os
import pickle
import re
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import llvmlite
import numpy as np
import platformdirs
from llvmlite import binding

from zeropoint.errors import InvalidValueError
from zeropoint.loaders.digest import digest
from zeropoint.quant import Array

B = TypeVar("B", bytearray, Array)
#: What an entry is stored under: a SHA-256 digest.
Name: TypeAlias = bytes

#: Past this size, the entries that have gone unused for longest are removed.
DEFAULT_MEGABYTES = 2048
#: The size is checked about once for each such share of the limit that is written.
_CHECKS = 64
_BLOCK = 4096
#: The packages that only call the compiler, so that their source has no bearing on a kernel.
_CALLERS = ("api", "cli", "compat", "loaders", "tools")
#: Entries, and what a killed process left of one. The folder may hold other files.
_OURS = re.compile(r"[0-9a-f]{64}\.zp(\.\w+)?")


class MissingEntryError(Exception):
    """An entry refers to another, which is gone or damaged."""


def _generator_digests(root: Path) -> tuple[bytes, bytes]:
    """Digests of all that shapes a kernel, and of all that shapes a compiled model."""
    tools = llvmlite.__version__, binding.llvm_version_info, binding.get_process_triple()
    # The native entry reads Python's objects, which a free-threaded build lays out otherwise.
    python = importlib.machinery.EXTENSION_SUFFIXES, object.__basicsize__
    kernels = hashlib.sha256(repr((tools, python)).encode())
    # NumPy computes a model's tables and folds its constants.
    callers = hashlib.sha256(np.__version__.encode())
    sources = sorted(root.rglob("*.py"))
    for path in sources:
        share = callers if path.relative_to(root).parts[0] in _CALLERS else kernels
        share.update(path.read_bytes())
    if not sources:
        # A frozen application cannot tell its own entries from those of another release.
        kernels.update(os.urandom(16))
    return kernels.digest(), kernels.digest() + callers.digest()


# Taken at import, since an upgrade may replace the files under a running process.
_KERNEL_GENERATOR, _MODEL_GENERATOR = _generator_digests(Path(__file__).parent.parent)


def directory() -> Path:
    chosen = os.environ.get("ZEROPOINT_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("zeropoint", appauthor=False))


def _max_bytes() -> int:
    megabytes = os.environ.get("ZEROPOINT_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise InvalidValueError(f"ZEROPOINT_CACHE_MB must be a whole number, got {megabytes!r}")
    return int(megabytes) << 20


def code_name(key: str) -> Name:
    return hashlib.sha256(_KERNEL_GENERATOR + key.encode()).digest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `key`; if it is missing or damaged, `build()`, stored for next time."""
    name = code_name(key)
    if (stored := read(name, bytearray)) is not None:
        return bytes(stored)
    write(name, code := build())
    return code


def _object_name(key: object) -> Name:
    return hashlib.sha256(_MODEL_GENERATOR + ascii(key).encode()).digest()


def remember(key: object, value: object) -> None:
    """Store a Python object under the `repr` of a key."""
    write(_object_name(key), pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def recall(key: object) -> Any:
    """What `remember` stored, or None. A pickle needs no more trust than the code beside it."""
    stored = read(_object_name(key), bytearray)
    with contextlib.suppress(MissingEntryError):
        return None if stored is None else pickle.loads(stored)
    return None


def _path(name: Name) -> Path:
    return directory() / f"{name.hex()}.zp"


def _checksum(name: Name, content: Any) -> bytes:
    return hashlib.sha256(name + digest(content)).digest()


def read(name: Name, allocate: Callable[[int], B]) -> B | None:
    """An intact entry, in memory from `allocate`.

    Entries hold machine code, so one that another user could have written is not read.
    """
    path, no_waiting, limit = _path(name), getattr(os, "O_NONBLOCK", 0), _max_bytes()
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | no_waiting)) as file:
            status = os.fstat(file.fileno())
            foreign = sys.platform != "win32" and (
                status.st_uid not in (0, os.geteuid())
                or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            )
            size = status.st_size - len(name)
            if foreign or not stat.S_ISREG(status.st_mode) or not 0 <= size < limit:
                return None
            checksum, content = file.read(len(name)), allocate(size)
            file.readinto(cast(Any, content))
    except OSError:
        return None
    if checksum != _checksum(name, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(name: Name, content: bytes | Array) -> None:
    """Store an entry if there is room. Readers see all of it or none, and only the user may."""
    path, limit = _path(name), _max_bytes()
    if len(content) >= limit // 2:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(name, content))
                file.write(cast(bytes, content))
            Path(draft).replace(path)
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise
        # The name serves as a fair die, so that processes need not keep count together.
        if int.from_bytes(name) % (limit // _CHECKS) < len(content) + _BLOCK:
            _trim(path.parent, limit * 3 // 4)


def _trim(folder: Path, room: int) -> None:
    """Remove old entries. What the limit has beyond `room` is for writes before the next check."""
    entries = []
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(OSError):
                status = path.lstat()
                entries.append((status.st_mtime, -(-status.st_size // _BLOCK) * _BLOCK, path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
