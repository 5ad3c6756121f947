"""The lowering of each ONNX operator, by family. Importing a family registers its operators."""

from zeropoint.loaders.onnx.lowering import LOWERINGS

from . import (  # noqa: F401
    constants,
    einsum,
    elementwise,
    fused,
    indexing,
    logic,
    microsoft,
    movement,
    normalization,
    products,
    quantization,
    reductions,
    spatial,
)

__all__ = ["LOWERINGS"]
