"""The files that `zeropoint run` writes."""

import contextlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from zeropoint.errors import InvalidValueError
from zeropoint.tools.prediction import Prediction
from zeropoint.tools.results import Record

from .output import printable, protect, to_json, writing

_RECORDS, _ARRAYS = (".jsonl", ".json"), (".npz", ".npy")
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")


class Destination(contextlib.ExitStack):
    """Results are written as they come, so an interrupted run keeps those that it has.

    No file is touched before there is a result for it.
    """

    def __init__(
        self,
        output: Path | None,
        folder: Path | None,
        samples: Sequence[Sequence[Path]],
        keep: Sequence[Path | None],
    ) -> None:
        super().__init__()
        self._output, self._folder, self._many = output, folder, len(samples) > 1
        self._kind = None if output is None else output.suffix.lower()
        if self._kind not in (None, *_RECORDS, *_ARRAYS, *_PICTURES):
            kinds = ", ".join(_RECORDS + _ARRAYS + _PICTURES)
            raise InvalidValueError(f"--output must end in one of {kinds}, got {output}")
        if self._many and self._kind not in (None, ".jsonl", ".npz"):
            raise InvalidValueError(
                f"{output} holds one result, but there are {len(samples)} inputs; "
                "write .jsonl or .npz, or use --draw FOLDER"
            )
        inputs = [path for paths in samples for path in paths]
        protect(output, [*keep, *inputs])
        self._root = os.path.commonpath([_absolute(path).parent for path in inputs])
        if folder is not None:
            taken = set(map(_absolute, inputs))
            for drawing in taken.intersection(self._drawing(folder, paths) for paths in samples):
                protect(drawing, [drawing])
        self.takes_records, self.takes_arrays = self._kind in _RECORDS, self._kind in _ARRAYS
        self.drawings = frozenset(_PICTURES) & {self._kind, None if folder is None else ".png"}
        self._lines: IO[str] | None = None
        self._archive: zipfile.ZipFile | None = None

    def add(self, paths: Sequence[Path], record: Record, prediction: Prediction) -> None:
        if self._folder is not None and prediction.drawings:
            with writing(path := self._drawing(self._folder, paths)):
                path.write_bytes(prediction.drawings[".png"])
        if self._output is None:
            return
        with writing(self._output):
            if self.takes_records:
                self._lines = self._lines or self.enter_context(self._output.open("w"))
                print(to_json(record, indent=None), file=self._lines, flush=True)
            elif self._kind in prediction.drawings:
                self._output.write_bytes(prediction.drawings[self._kind])
            elif prediction.outputs is not None:
                self._add_arrays(self._output, printable(self._name(paths)), prediction.outputs)

    def _add_arrays(self, output: Path, name: str, arrays: dict[str, Any]) -> None:
        if self._kind == ".npy":
            if len(arrays) != 1:
                raise InvalidValueError(f"the model has {len(arrays)} outputs; write a .npz file")
            with output.open("wb") as file:
                np.save(file, *arrays.values())
            return
        self._archive = self._archive or self.enter_context(zipfile.ZipFile(output, "w"))
        for key, array in arrays.items():
            member = f"{name}/{key}.npy" if self._many else f"{key}.npy"
            with self._archive.open(member, "w", force_zip64=True) as stream:
                np.save(stream, array)

    def _name(self, paths: Sequence[Path]) -> str:
        """An input's path below the folder that holds them all."""
        return _absolute(paths[0]).relative_to(self._root).as_posix()

    def _drawing(self, folder: Path, paths: Sequence[Path]) -> Path:
        return _absolute(folder) / f"{self._name(paths)}.png"


def _absolute(path: Path) -> Path:
    """Without "..", but with links left alone, so that files keep the names they were given."""
    return Path(os.path.normpath(path.absolute()))
