"""Results drawn over the picture that they came from."""

import colorsys
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from zeropoint.quant import Array

from .misfit import MisfitError
from .results import Record

Colour = tuple[int, int, int]


def draw(picture: Image.Image | None, findings: Record, regions: Array | None) -> Image.Image:
    if picture is None or not findings:
        raise MisfitError(
            "nothing to draw: that takes a picture going in, and classes, boxes or regions out"
        )
    canvas = picture.copy() if regions is None else _tinted(picture, regions)
    pen, unit = ImageDraw.Draw(canvas), max(12, min(canvas.size) // 32)
    font = ImageFont.load_default(unit)

    def caption(x: float, y: float, found: Record, figure: str) -> None:
        text = f" {' '.join(str(found['label'] or found['class']).split())} {figure} "
        _, _, width, _ = pen.textbbox((0, 0), text, font)
        x = max(0, min(x, canvas.width - width))
        pen.rectangle((x, y, x + width, y + 1.3 * unit), _colour(found["class"]))
        pen.text((x, y), text, "black", font)

    for found in reversed(findings.get("detections", ())):
        top, left, bottom, right = np.clip([side or 0 for side in found["box"].values()], 0, 1)
        xs = sorted((left * (canvas.width - 1), right * (canvas.width - 1)))
        ys = sorted((top * (canvas.height - 1), bottom * (canvas.height - 1)))
        pen.rectangle((xs[0], ys[0], xs[1], ys[1]), None, _colour(found["class"]), unit // 5)
        caption(xs[0], ys[0], found, f"{found['score']:.2f}")
    legend = [found for found in findings.get("regions", ()) if found["class"] != 0]
    for row, found in enumerate(legend):
        caption(0, 1.4 * unit * row, found, f"{found['share']:.1%}")
    for row, found in enumerate(findings.get("classes", ())[:1]):
        caption(0, 1.4 * unit * row, found, f"{found['score'] or 0:.2f}")
    return canvas


def encoded(picture: Image.Image, suffix: str) -> bytes:
    file = io.BytesIO()
    picture.save(file, Image.registered_extensions()[suffix], compress_level=1, quality=90)
    return file.getvalue()


def _colour(index: int) -> Colour:
    """Steps of the golden ratio round the colour wheel keep any few classes far apart."""
    red, green, blue = (round(255 * c) for c in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))
    return red, green, blue


def _tinted(picture: Image.Image, regions: Array) -> Image.Image:
    """Class 0 is the background, and stays as it is."""
    colours = [(*_colour(i), 140 if i else 0) for i in range(regions.max() + 1)]
    tint = Image.fromarray(np.array(colours, np.uint8).take(regions, axis=0))
    tint, canvas = tint.resize(picture.size, Image.Resampling.NEAREST), picture.copy()
    canvas.paste(tint, mask=tint)
    return canvas
