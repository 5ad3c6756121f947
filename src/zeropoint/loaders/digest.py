"""The digests by which model files and cache entries are known."""

import contextlib
import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from zeropoint.target import system

_PIECE = 4 << 20


def digest(content: Any) -> bytes:
    """SHA-256 over that of each piece, so that all cores can work on a large buffer of bytes."""
    with memoryview(content) as view:
        starts = range(0, len(view), _PIECE)

        def of_piece(start: int) -> bytes:
            return hashlib.sha256(view[start : start + _PIECE]).digest()

        parts = None
        if len(starts) > 2:
            # A process may be allowed no more threads.
            with (
                contextlib.suppress(RuntimeError),
                ThreadPoolExecutor(system.usable_cores()) as pool,
            ):
                parts = list(pool.map(of_piece, starts))
        return hashlib.sha256(b"".join(parts or map(of_piece, starts))).digest()
