"""Model files as graphs."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from zeropoint.errors import InvalidTypeError, InvalidValueError, ModelError

from .limits import MAX_FILE_BYTES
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
    """The bytes of a model, and where they came from."""

    data: bytes = field(repr=False)
    path: Path | None = None

    @classmethod
    def open(cls, model: ModelLike) -> "ModelFile":
        if isinstance(model, bytes | bytearray | memoryview):
            return cls(bytes(model))
        if not isinstance(model, str | os.PathLike):
            raise InvalidTypeError(f"a model is a path or bytes, got {type(model).__name__}")
        path = Path(model)
        try:
            size = path.stat().st_size
            if size > MAX_FILE_BYTES:
                raise ModelError(f"{path} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
            return cls(path.read_bytes(), path.absolute())
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error

    @property
    def name(self) -> str:
        return "the model" if self.path is None else self.path.name

    @property
    def format(self) -> str:
        """Either "tflite" or "onnx", judged by the content."""
        if self.data[4:8] == b"TFL3":
            return "tflite"
        # A serialized ONNX model opens with the tag of its first field, the IR version.
        if self.data.startswith(b"\x08"):
            return "onnx"
        if not self.data:
            raise ModelError(f"{self.name} is empty")
        kind = next((k for start, k in _FOREIGN.items() if self.data.startswith(start)), None)
        hint = f"it is {kind}" if kind else f"it begins with {self.data[:8]!r}"
        raise ModelError(f"{self.name} is neither a .tflite nor an .onnx file: {hint}")

    def parse(self, arithmetic: str = "default") -> Source:
        """Each format's loader is imported on first use, since `onnx` is slow to import."""
        if arithmetic not in ARITHMETICS:
            raise InvalidValueError(
                f"arithmetic must be one of {', '.join(ARITHMETICS)}, got {arithmetic!r}"
            )
        if self.format == "tflite":
            from .tflite import read_tflite

            return read_tflite(self.data, arithmetic)
        if arithmetic != "default":
            raise InvalidValueError(
                f"arithmetic={arithmetic!r} is defined for .tflite files, and {self.name} is ONNX"
            )
        from .onnx import read_onnx

        return read_onnx(self.data, None if self.path is None else self.path.parent)
