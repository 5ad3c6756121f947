"""A file's content as it was at one moment, kept out of this process's memory."""

import contextlib
import hashlib
import io
import mmap
import tempfile
import weakref
from typing import Any, BinaryIO

#: A file up to this size stays in memory, and a larger one is copied in pieces of this size.
_PIECE = 64 << 10
#: Each copy holds a file descriptor, of which the application may need the rest.
_MOST_COPIES = 128


class Snapshot:
    """A loaded model needs its file again only for new input shapes, a trace or a pickle.

    So the bytes wait in a temporary file without a name, which nobody can change or delete.
    Where there is no room for one, they stay in memory.
    """

    def __init__(self, content: bytes | mmap.mmap, digest: bytes | None = None) -> None:
        self._content, self._digest = content, digest

    @staticmethod
    def take(file: BinaryIO) -> "Snapshot":
        start = file.read(_PIECE)
        if len(start) == _PIECE and len(_copies) < _MOST_COPIES and file.seekable():
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as copy:
                digest, piece = hashlib.sha256(), start
                while piece:
                    digest.update(piece)
                    copy.write(piece)
                    piece = file.read(_PIECE)
                copy.flush()
                pages = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
                return _copies.setdefault(digest.digest(), Snapshot(pages, digest.digest()))
            file.seek(_PIECE)
        return Snapshot(start + file.read())

    @property
    def digest(self) -> bytes:
        if self._digest is None:
            self._digest = hashlib.sha256(self._content).digest()
        return self._digest

    def __len__(self) -> int:
        return len(self._content)

    def __getitem__(self, part: slice) -> bytes:
        data = self._content[part]
        if isinstance(self._content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._content.madvise(mmap.MADV_DONTNEED)
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore if isinstance(self._content, mmap.mmap) else Snapshot, (self[:],)


def _restore(data: bytes) -> Snapshot:
    return Snapshot.take(io.BytesIO(data))


_copies: weakref.WeakValueDictionary[bytes, Snapshot] = weakref.WeakValueDictionary()
