"""The .tflite format. Importing a module of converters enters them in `CONVERTERS`."""

from . import (  # noqa: F401
    control,
    detection,
    elementwise,
    logic,
    movement,
    products,
    recurrent,
    spatial,
    spectra,
)
from .layer import CONVERTERS
from .source import TfliteSource, read_tflite

__all__ = ["CONVERTERS", "TfliteSource", "read_tflite"]
