"""The .tflite format. Importing a module of converters enters them in `CONVERTERS`."""

from . import detection, elementwise, movement, products, recurrent, spatial  # noqa: F401
from .layer import CONVERTERS
from .source import TfliteSource, read_tflite

__all__ = ["CONVERTERS", "TfliteSource", "read_tflite"]
