"""Scales, zero points, array descriptions and the NumPy rounding rules."""

from .quantization import Quantization
from .rescaling import Rescaling
from .rounding import dequantize, quantize, saturate
from .spec import CODE_TYPES, Array, DType, Shape, Spec, code_range

__all__ = [
    "CODE_TYPES",
    "Array",
    "DType",
    "Quantization",
    "Rescaling",
    "Shape",
    "Spec",
    "code_range",
    "dequantize",
    "quantize",
    "saturate",
]
