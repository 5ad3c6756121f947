"""Model files as graphs."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from zeropoint.errors import InvalidTypeError, InvalidValueError, ModelError

from .limits import MAX_FILE_BYTES
from .snapshot import Snapshot
from .source import Source

ARITHMETICS = ("default", "litert", "tflite-micro")

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

#: How files begin that are often mistaken for a model.
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint",
    b"\x89HDF": "an HDF5 file, such as a Keras checkpoint",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"<": "a web page or XML",
}


@dataclass(frozen=True)
class ModelFile:
    """The bytes of a model, and where they came from. Later changes to its files have no effect."""

    content: Snapshot = field(repr=False)
    path: Path | None = None
    #: The files of external data that have been read, by their location from the model's folder.
    companions: dict[str, Snapshot] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def open(cls, model: ModelLike) -> "ModelFile":
        if isinstance(model, bytes | bytearray | memoryview):
            return cls(Snapshot(bytes(model)))
        if not isinstance(model, str | os.PathLike):
            raise InvalidTypeError(f"a model is a path or bytes, got {type(model).__name__}")
        path = Path(model)
        try:
            return cls(_take(path), path.absolute())
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error

    def companion(self, location: str) -> Snapshot:
        """A file of external data, which must lie in the model's folder."""
        assert self.path is not None
        if location not in self.companions:
            folder = self.path.parent.resolve()
            path = (folder / location).resolve()
            if Path(location).is_absolute() or not path.is_relative_to(folder):
                raise ModelError(f"its external data {location!r} lies outside the model's folder")
            if not path.is_file():
                raise ModelError(f"its external data {location!r} is not a file in {folder}")
            self.companions[location] = _take(path)
        return self.companions[location]

    def has_companions(self, digests: dict[str, bytes]) -> bool:
        """Whether the files at these locations can be read, and have these digests."""
        try:
            return all(self.companion(at).digest == digest for at, digest in digests.items())
        except (ModelError, OSError):
            return False

    @property
    def name(self) -> str:
        return "the model" if self.path is None else self.path.name

    @property
    def format(self) -> str:
        """Either "tflite" or "onnx", judged by the content."""
        head = self.content[:64]
        if head[4:8] == b"TFL3":
            return "tflite"
        # A serialized ONNX model opens with the tag of its first field, the IR version.
        if head.startswith(b"\x08"):
            return "onnx"
        if not head:
            raise ModelError(f"{self.name} is empty")
        kind = next((k for start, k in _FOREIGN.items() if head.startswith(start)), None)
        hint = f"it is {kind}" if kind else f"it begins with {head[:8]!r}"
        raise ModelError(f"{self.name} is neither a .tflite nor an .onnx file: {hint}")

    def parse(self, arithmetic: str = "default") -> Source:
        """Each format's loader is imported on first use, since `onnx` is slow to import."""
        if arithmetic not in ARITHMETICS:
            raise InvalidValueError(
                f"arithmetic must be one of {', '.join(ARITHMETICS)}, got {arithmetic!r}"
            )
        if self.format == "tflite":
            from .tflite import read_tflite

            return read_tflite(self.content[:], arithmetic)
        if arithmetic != "default":
            raise InvalidValueError(
                f"arithmetic={arithmetic!r} is defined for .tflite files, and {self.name} is ONNX"
            )
        from .onnx import read_onnx

        return read_onnx(self.content[:], None if self.path is None else self.companion)


def _take(path: Path) -> Snapshot:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ModelError(f"{path} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
    with path.open("rb") as file:
        return Snapshot.take(file)
