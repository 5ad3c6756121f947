"""The lowering of each ONNX operator, by family. Importing a family registers its operators."""

from zeropoint.loaders.onnx.lowering import LOWERINGS

from . import (
    constants,
    elementwise,
    microsoft,
    movement,
    normalization,
    products,
    quantization,
    reductions,
    spatial,
)

#: In the order of the documentation.
FAMILIES = (
    quantization,
    products,
    spatial,
    reductions,
    elementwise,
    normalization,
    movement,
    constants,
    microsoft,
)

__all__ = ["FAMILIES", "LOWERINGS"]
