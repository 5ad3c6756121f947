import io

import numpy as np
import pytest
from PIL import ExifTags, Image

import zeropoint as zp
from zeropoint.loaders.source import TensorInfo
from zeropoint.tools.pictures import PRESETS, Normalization, PictureInput, decode, identify

PIXELS = np.uint8([[[255, 0, 0], [0, 128, 0], [0, 0, 64]], [[9, 9, 9], [201, 100, 0], [0, 0, 0]]])
GREYS = np.uint8([[0, 1, 128], [200, 254, 255]])


def saved(picture, file_format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def pixels(data):
    return np.asarray(decode(identify(data)))


def entry(shape, dtype, normalization=None, quant=None):
    info = TensorInfo("x", shape, np.dtype(dtype), quant)
    return PictureInput.of(info, tuple(size or 1 for size in shape), normalization)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("RGB", "BMP"), ("RGBA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("CMYK", "TIFF"), ("RGB", "PPM")],
)
def test_colour_modes(mode, file_format):
    picture = Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE)
    np.testing.assert_array_equal(pixels(saved(picture, file_format)), PIXELS)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("greys", [GREYS, GREYS * np.uint16(257)], ids=["8-bit", "16-bit"])
def test_greys(greys, file_format):
    data = saved(Image.fromarray(greys), file_format)
    np.testing.assert_array_equal(pixels(data), np.dstack([GREYS] * 3))


def test_a_draft_keeps_the_pixels_that_the_model_needs():
    data = saved(Image.new("RGB", (800, 400), "red"), "JPEG")
    assert decode(identify(data), at_least=60).size == (200, 100)


def test_transparent_pixels_are_white():
    rgba = Image.fromarray(np.uint8([[[9, 9, 9, 0], [0, 0, 0, 51], [1, 2, 3, 255]]]))
    assert pixels(saved(rgba)).tolist() == [[[255] * 3, [204] * 3, [1, 2, 3]]]
    palette = Image.new("P", (1, 1))
    assert pixels(saved(palette, transparency=0)).tolist() == [[[255] * 3]]


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation(orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(Image.fromarray(PIXELS), exif=exif)
    np.testing.assert_array_equal(pixels(data), np.rot90(PIXELS, turns))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "nor a picture"),
        (saved(Image.effect_noise((64, 64), 50), "JPEG")[:900], "cannot decode.*truncated"),
        (saved(Image.new("F", (2, 2)), "TIFF"), "floats"),
        (saved(Image.new("I", (2, 2)), "TIFF"), "range is unknown"),
    ],
    ids=["empty", "cut off", "floats", "32-bit"],
)
def test_bad_pictures(data, message):
    with pytest.raises(zp.Error, match=message):
        decode(identify(data))


@pytest.mark.parametrize(
    ("target_input", "expected", "words"),
    [
        (entry((1, 2, 3, 3), "uint8"), PIXELS[None], "3×2, pixels as they are"),
        (entry((1, None, None, 3), "int8"), PIXELS[None] - 128.0, "own size, pixels less 128"),
        (entry((2, 3, 1), "uint8"), [[[76], [75], [7]], [[9], [119], [0]]], "grey"),
        (
            entry((None, 3, None, None), "float32", PRESETS["imagenet"]),
            ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[
                None
            ],
            "(pixel - 123.675,116.28,103.53) / 58.395",
        ),
        (
            entry((1, 2, 3, 3), "int8", PRESETS["unit"], zp.Quantization(3 / 255, -100)),
            np.rint(PIXELS[None] / 3) - 100,
            "(pixel - 0) / 255, quantized",
        ),
    ],
)
def test_pixels_become_values(target_input, expected, words):
    values = target_input.convert(Image.fromarray(PIXELS))
    assert (values.dtype, values.shape) == (target_input.info.dtype, np.shape(expected))
    np.testing.assert_allclose(values, expected, atol=1e-5)
    assert words in str(target_input)


def test_nothing_is_guessed():
    with pytest.raises(zp.Error, match="takes float32, so say how"):
        entry((1, 8, 8, 3), "float32")
    for shape in ((1, 640), (1, 1, 257)):
        with pytest.raises(zp.Error, match="not a picture"):
            entry(shape, "int8")
    with pytest.raises(zp.Error, match="1 channel"):
        entry((1, 8, 8, 1), "float32", PRESETS["imagenet"])
    with pytest.raises(zp.Error, match="multiply them by 255"):
        Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
