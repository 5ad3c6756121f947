"""Compiled code on disk. The cache is disposable: any trouble with it only costs time."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import platformdirs
from llvmlite import binding

#: Past this size, the entries that have gone unused for longest are removed.
MAX_BYTES = 128 << 20
#: The size is checked about once for each such share of `MAX_BYTES` that is written.
_CHECKS = 32
_BLOCK = 4096
#: The packages whose source has no bearing on what code a key stands for.
_BYSTANDERS = ("api", "cli", "compat", "loaders", "passes", "tools")
#: Entries, and what a killed process left of one. The folder may hold other files.
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+)?")


@functools.cache
def _generator_digest() -> bytes:
    tools = llvmlite.__version__, binding.llvm_version_info, binding.get_process_triple()
    digest = hashlib.sha256(repr((tools, sys.implementation.cache_tag)).encode())
    for package in sorted(Path(__file__).parent.parent.iterdir()):
        if package.name not in _BYSTANDERS and package.is_dir():
            for path in sorted(package.rglob("*.py")):
                digest.update(path.read_bytes())
    return digest.digest()


def directory() -> Path:
    chosen = os.environ.get("ZEROPOINT_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("zeropoint", appauthor=False))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `key`; if it is missing or damaged, `build()`, stored for next time."""
    name = hashlib.sha256(_generator_digest() + key.encode()).digest()
    path = directory() / f"{name.hex()}.kernel"

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(name + code).digest()

    with contextlib.suppress(OSError):
        stored = _read(path)
        code = stored[len(name) :]
        if stored[: len(name)] == checksum(code):
            return code
    code = build()
    with contextlib.suppress(OSError):
        _write(path, checksum(code) + code)
        # The name serves as a fair die, so that processes need not keep count together.
        if int.from_bytes(name) % (MAX_BYTES // _CHECKS) < len(code) + _BLOCK:
            _trim(path.parent)
    return code


def _read(path: Path) -> bytes:
    """An entry is machine code, so one that another user could have written is not read."""
    no_waiting = getattr(os, "O_NONBLOCK", 0)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | no_waiting)) as file:
        status = os.fstat(file.fileno())
        foreign = sys.platform != "win32" and (
            status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        )
        if foreign or not stat.S_ISREG(status.st_mode):
            return b""
        stored = file.read()
    with contextlib.suppress(OSError):
        os.utime(path)
    return stored


def _write(path: Path, content: bytes) -> None:
    """Readers see the whole entry or none. Only the user may read or write it."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        Path(draft).replace(path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def _trim(folder: Path) -> None:
    """Remove old entries, leaving room for what will be written before the next check."""
    entries = []
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(OSError):
                status = path.lstat()
                entries.append((status.st_mtime, -(-status.st_size // _BLOCK) * _BLOCK, path))
    room = MAX_BYTES * 3 // 4
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
