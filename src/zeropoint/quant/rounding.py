"""Conversions between real values and codes, in NumPy."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .spec import Array, Spec, code_range


def saturate(steps: ArrayLike, out: Spec) -> Array:
    """Codes of `out` from whole numbers of steps away from its zero point. NaN counts as 0."""
    steps = np.nan_to_num(np.asarray(steps, np.float64))
    zero_point = 0 if out.quant is None else out.quant.broadcast(len(out.shape))[1]
    return np.asarray(np.clip(steps + zero_point, *code_range(out.dtype))).astype(out.dtype)


def quantize(values: ArrayLike, out: Spec) -> Array:
    """Q(values), dividing in the values' own precision; a plain `out` only converts the type."""
    values = np.asarray(values)
    with np.errstate(over="ignore"):
        if out.quant is None:
            return values.astype(out.dtype)
        scale, _ = out.quant.broadcast(len(out.shape))
        return saturate(np.rint(values / scale), out)


def dequantize(codes: Array, spec: Spec, dtype: DTypeLike = np.float32) -> Array:
    """D(codes) in the float type `dtype`; a plain array only converts its type."""
    if spec.quant is None:
        return codes.astype(dtype)
    scale, zero_point = spec.quant.broadcast(len(spec.shape))
    with np.errstate(over="ignore"):
        return np.asarray((codes - zero_point).astype(dtype) * scale.astype(dtype))
