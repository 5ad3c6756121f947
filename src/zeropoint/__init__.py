"""Fast, reproducible computation on 8-bit quantized tensors."""

from .api.array import QArray
from .api.devices import set_threads
from .errors import Error
from .quant import Quantization, Spec

__all__ = ["Error", "QArray", "Quantization", "Spec", "set_threads"]
