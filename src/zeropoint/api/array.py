"""Quantized arrays."""

import numpy as np

from zeropoint.errors import InvalidTypeError
from zeropoint.quant import CODE_TYPES, Array, DType, Quantization, Shape, Spec, dequantize


class QArray:
    """Integer codes with the quantization that gives them their meaning. It copies nothing."""

    __slots__ = ("codes", "quant")

    def __init__(self, codes: Array, quant: Quantization) -> None:
        codes = np.asarray(codes)
        if codes.dtype not in CODE_TYPES:
            raise InvalidTypeError(
                f"QArray: codes must be int8, uint8, int16 or uint16, got {codes.dtype}"
            )
        fitted = Spec(codes.shape, codes.dtype, quant).quant
        if fitted is None:
            raise InvalidTypeError("QArray: quant must be a zp.Quantization, got None")
        self.codes, self.quant = codes, fitted

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def dtype(self) -> DType:
        return self.codes.dtype

    def dequantize(self) -> Array:
        """The real values, as float32."""
        return dequantize(self.codes, Spec(self.shape, self.dtype, self.quant))
