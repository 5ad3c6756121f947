"""Compiled code on disk. The cache is disposable: any trouble with it only costs time."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from llvmlite import binding

#: The packages whose source decides what code a key stands for.
_GENERATORS = ("arith", "codegen", "compiler", "kernels", "lang", "runtime")


@functools.cache
def _generator_digest() -> bytes:
    digest = hashlib.sha256(
        repr((binding.llvm_version_info, binding.get_process_triple())).encode()
    )
    package = Path(__file__).parent.parent
    for name in _GENERATORS:
        for path in sorted((package / name).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def directory() -> Path:
    return Path(os.environ.get("ZEROPOINT_CACHE") or platformdirs.user_cache_dir("zeropoint"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `key`; if it is missing or damaged, `build()`, stored for next time."""
    name = hashlib.sha256(_generator_digest() + key.encode())
    path = directory() / name.hexdigest()

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(name.digest() + code).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[name.digest_size :]
        if stored[: name.digest_size] == checksum(code):
            return code
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(checksum(code) + code)
        Path(file.name).replace(path)
    return code
