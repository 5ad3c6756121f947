"""Input files as the arrays that a model takes."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from zeropoint.api import feeds
from zeropoint.api.model import Model
from zeropoint.errors import InvalidValueError
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Array

from .misfit import MisfitError
from .pictures import Frame, Normalization, PictureInput, decode, identify, is_picture_suffix

_NPY, _NPZ = b"\x93NUMPY", b"PK\x03\x04"


@dataclass
class Sample:
    """The inputs of one run."""

    arrays: list[Array] = field(default_factory=list)
    #: The first picture among the files, and how it was turned into values.
    picture: Image.Image | None = None
    preprocessing: str | None = None
    frame: Frame | None = None


def find_files(paths: Sequence[Path], leave_out: Path | None) -> tuple[list[Path], list[Path]]:
    """The files, with folders searched for pictures and arrays; and the files passed over.

    Hidden files and the subfolder `leave_out` do not count.
    """
    found: list[Path] = []
    skipped: list[Path] = []

    def unreadable(error: OSError) -> None:
        # Reading it as a file fails again, and is then reported like any other bad input.
        found.append(Path(error.filename))

    def searched(folder: Path) -> bool:
        target = folder.resolve()
        left_out = leave_out is not None and target == leave_out.resolve()
        is_loop = folder.is_symlink() and any(target == up.resolve() for up in folder.parents)
        return not (left_out or is_loop or folder.name.startswith("."))

    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        for folder, subfolders, names in os.walk(path, onerror=unreadable, followlinks=True):
            subfolders[:] = sorted(name for name in subfolders if searched(Path(folder, name)))
            for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
                known = is_picture_suffix(file.suffix) or file.suffix.lower() in (".npy", ".npz")
                (found if known and not file.is_fifo() else skipped).append(file)
    return found, skipped


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from error


def read_arrays(data: bytes) -> Array | dict[str, Array] | None:
    """The contents of a .npy or .npz file; None if it is neither."""
    if not data.startswith((_NPY, _NPZ)):
        return None
    try:
        content = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        return {name: np.asarray(array) for name, array in content.items()}
    except Exception as error:  # A damaged archive raises many kinds.
        raise InvalidValueError(f"cannot read the arrays: {error}") from error


def make_sample(
    model: Model,
    files: Sequence[bytes],
    normalization: Normalization | None,
    size: tuple[int, int] | None = None,
    draft: bool = False,
) -> Sample:
    """From one .npz file with all inputs, or one picture or .npy file for each.

    Pictures get the height and width `size`, or else the model's own. A `draft` decodes no more
    of a JPEG file than that takes.
    """
    contents = [read_arrays(data) for data in files]
    names = [info.name for info in model.inputs]
    if len(contents) == 1 and isinstance(archive := contents[0], dict):
        contents = list(_in_order(archive, names))
    elif len(files) != len(names) or any(isinstance(content, dict) for content in contents):
        raise MisfitError(
            f"the model's inputs are {names}: pass a picture or .npy file for each, "
            "or one .npz file with them all"
        )
    sample = Sample()
    for i, (info, content) in enumerate(zip(model.inputs, contents, strict=True)):
        if isinstance(content, np.ndarray):
            sample.arrays.append(_batched(info, content))
            continue
        picture = identify(files[i])
        entry = PictureInput.of(info, model.versions.default_shapes[i], normalization, size)
        picture = decode(picture, entry.longer_side if draft else None)
        sample.arrays.append(entry.convert(picture))
        if sample.picture is None:
            sample.picture, sample.preprocessing = picture, str(entry)
            sample.frame = entry.frame(picture)
    sample.arrays = list(feeds.accept(model.inputs, tuple(sample.arrays)))
    return sample


def _in_order(archive: dict[str, Array], names: Sequence[str]) -> list[Array]:
    """By the inputs' names, or as `np.savez` numbers unnamed arrays."""
    for keys in (names, [f"arr_{i}" for i in range(len(names))]):
        if archive.keys() >= set(keys):
            return [archive[key] for key in keys]
    if len(archive) == len(names) == 1:
        return list(archive.values())
    raise InvalidValueError(f"the model's inputs are {names}, but the file holds {list(archive)}")


def _batched(info: TensorInfo, array: Array) -> Array:
    return array[None] if feeds.fits(info, (1, *array.shape)) else array
