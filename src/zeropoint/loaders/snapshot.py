"""A file's content as it was at one moment, kept out of this process's memory."""

import contextlib
import io
import mmap
import shutil
import tempfile
import weakref
from typing import Any, BinaryIO

from .digest import digest

#: A file below this size stays in memory.
_SMALL = 64 << 10
#: Each copy holds a file descriptor, of which the application may need the rest.
_MOST_COPIES = 128


class Snapshot:
    """A loaded model needs its file again only for new input shapes, a trace or a pickle.

    So the bytes wait in a temporary file without a name, which nobody can change or delete.
    Where there is no room for one, they stay in memory.
    """

    def __init__(self, content: bytes | mmap.mmap) -> None:
        self._content = content
        self._digest: bytes | None = None

    @staticmethod
    def take(file: BinaryIO) -> "Snapshot":
        start = file.read(_SMALL)
        if len(start) == _SMALL and len(_copies) < _MOST_COPIES and file.seekable():
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as copy:
                copy.write(start)
                shutil.copyfileobj(file, copy)
                copy.flush()
                snapshot = Snapshot(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))
                return _copies.setdefault(snapshot.digest, snapshot)
            file.seek(_SMALL)
        return Snapshot(start + file.read())

    @property
    def digest(self) -> bytes:
        if self._digest is None:
            self._digest = digest(self._content)
            self._release_pages()
        return self._digest

    def __len__(self) -> int:
        return len(self._content)

    def __getitem__(self, part: slice) -> bytes:
        data = self._content[part]
        self._release_pages()
        return data

    def _release_pages(self) -> None:
        if isinstance(self._content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            # Locked memory cannot be released.
            with contextlib.suppress(OSError):
                self._content.madvise(mmap.MADV_DONTNEED)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore if isinstance(self._content, mmap.mmap) else Snapshot, (self[:],)


def _restore(data: bytes) -> Snapshot:
    return Snapshot.take(io.BytesIO(data))


_copies: weakref.WeakValueDictionary[bytes, Snapshot] = weakref.WeakValueDictionary()
