"""Pictures as a model's input."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from zeropoint.errors import InvalidValueError
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Array, Shape, Spec, quantize

from .misfit import MisfitError

#: Pillow knows more formats, but some of those start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_MODES = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class Normalization:
    """Real value = (pixel - mean) / std, for pixels from 0 to 255."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not np.isfinite([*self.mean, *self.std]).all() or min(self.std) <= 0:
            raise InvalidValueError(f"{self}: --mean must be finite and --std positive")
        if max(self.std) < 1 and max(self.mean) <= 1:
            raise InvalidValueError(
                f"{self}: --mean and --std apply to pixels from 0 to 255; "
                "these look meant for 0 to 1, so multiply them by 255"
            )

    def __str__(self) -> str:
        mean, std = (",".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
        return f"(pixel - {mean}) / {std}"


PRESETS = {
    "raw": Normalization((0,), (1,)),
    "unit": Normalization((0,), (255,)),
    "symmetric": Normalization((127.5,), (127.5,)),
    "imagenet": Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}


def is_picture_suffix(suffix: str) -> bool:
    return Image.registered_extensions().get(suffix.lower()) in FORMATS


def identify(data: bytes) -> Image.Image:
    """The picture with only its header read."""
    with _decoding():
        return Image.open(io.BytesIO(data), "r", FORMATS)


def decode(picture: Image.Image, at_least: int | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and white where it is transparent.

    With `at_least`, a JPEG file may be decoded at a fraction of its size, down to that many
    pixels a side.
    """
    with _decoding():
        if at_least:
            picture.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(picture, in_place=True)
        # A 16-bit PPM file has the mode of 32-bit integers too.
        if picture.mode == "F" or (picture.mode == "I" and picture.format != "PPM"):
            raise ValueError("its pixels are floats or signed integers, whose range is unknown")
        if picture.mode.startswith("I"):
            # Pillow's own conversion would clip 16-bit pixels, not scale them.
            picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        known = ", ".join(FORMATS)
        raise InvalidValueError(f"not a .npy or .npz file, nor a picture ({known})") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise InvalidValueError(f"cannot decode the picture: {error}") from error


class Frame(NamedTuple):
    """The form in which a model got a picture."""

    height: int
    width: int
    channels_first: bool


@dataclass(frozen=True)
class PictureInput:
    """A model input that takes pictures, and how pixels become its values."""

    info: TensorInfo
    channels_first: bool
    channels: int
    #: Height and width; None where the model takes any.
    size: tuple[int | None, int | None]
    normalization: Normalization | None

    @classmethod
    def of(
        cls,
        info: TensorInfo,
        default: Shape,
        normalization: Normalization | None,
        size: tuple[int, int] | None = None,
    ) -> "PictureInput":
        """`default` is the shape that the file suggests; a `size` overrides height and width."""
        # A suggested size of 1 is a placeholder.
        shape = [d if n is None and d > 1 else n for n, d in zip(info.shape, default, strict=True)]
        found = None
        if len(shape) in (3, 4) and shape[-1] in _MODES:
            found = cls(info, False, shape[-1] or 0, size or (shape[-3], shape[-2]), normalization)
        elif len(shape) in (3, 4) and (shape[-3] or 1) in _MODES:
            found = cls(info, True, shape[-3] or 1, size or (shape[-2], shape[-1]), normalization)
        # One row of pixels is a vector of features.
        if found is None or 1 in found.size:
            raise MisfitError(
                f"input {info.name!r} is {info}, which is not a picture; pass a .npy or .npz file"
            )
        found._check_normalization()
        return found

    def _check_normalization(self) -> None:
        info, given = self.info, self.normalization
        if given is None and info.dtype not in (np.uint8, np.int8):
            raise MisfitError(
                f"input {info.name!r} takes {info.dtype}, so say how its pixels were scaled in "
                f"training: --normalize {'|'.join(PRESETS)}, or --mean and --std"
            )
        if given is not None and info.quant is None and info.dtype.kind != "f":
            raise MisfitError(
                f"input {info.name!r} takes plain {info.dtype}, which cannot hold {given}"
            )
        if given is not None and {len(given.mean), len(given.std)} - {1, self.channels}:
            raise MisfitError(
                f"{given} does not fit input {info.name!r} with {self.channels} channel(s)"
            )

    @property
    def longer_side(self) -> int | None:
        height, width = self.size
        return max(height, width) if height and width else None

    def frame(self, picture: Image.Image) -> Frame:
        height, width = self.size
        return Frame(height or picture.height, width or picture.width, self.channels_first)

    def convert(self, picture: Image.Image) -> Array:
        height, width, _ = self.frame(picture)
        picture = picture.resize((width, height)).convert(_MODES[self.channels])
        pixels = np.asarray(picture).reshape(height, width, self.channels)
        values: Array
        if self.normalization is not None:
            mean = np.array(self.normalization.mean, np.float32)
            values = (pixels - mean) / np.array(self.normalization.std, np.float32)
        else:
            values = pixels if self.info.dtype == np.uint8 else (pixels ^ 0x80).view(np.int8)
        values = values.transpose(2, 0, 1) if self.channels_first else values
        values = values[None] if len(self.info.shape) == 4 else values
        if self.normalization is None:
            return values
        return quantize(values, Spec(values.shape, self.info.dtype, self.info.quant))

    def __str__(self) -> str:
        height, width = self.size
        size = f"resized to {width}×{height}" if height and width else "at its own size"
        if self.normalization is None:
            rule = "pixels as they are" if self.info.dtype == np.uint8 else "pixels less 128"
        else:
            rule = f"{self.normalization}{', quantized' if self.info.quant else ''}"
        return f"{'grey' if self.channels == 1 else 'RGB'}, {size}, {rule}"
