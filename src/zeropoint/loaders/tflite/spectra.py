"""Fourier transforms, as products with a matrix.

A complex tensor is held as float32, with a last axis for the real and the imaginary part.
"""

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.ops import portable
from zeropoint.ops.conv import Conv
from zeropoint.ops.elementwise import Unary
from zeropoint.ops.movement import take_slices
from zeropoint.ops.reduce import Reduce

from .layer import Layer, converter, describe

#: The matrix grows with the square of this.
_MAX_LENGTH = 4096


@converter("RFFT2D", also="complex64", note=f"Along the last axis, of up to {_MAX_LENGTH} samples.")
def _real_transform(layer: Layer) -> Tensor:
    x, (rows, length) = layer.input(), layer.integers(1, 2)
    if x.dtype != np.float32 or len(x.shape) < 2 or 0 in x.shape[-2:] or length < 1:
        layer.invalid(f"cannot transform {length} samples of {x.spec}")
    if rows != 1 or length > _MAX_LENGTH:
        layer.unsupported(f"its size {rows}×{length} is not one row of up to {_MAX_LENGTH} samples")
    samples, bins = min(x.shape[-1], length), length // 2 + 1
    x = take_slices(layer.graph, x, [*[slice(None)] * (len(x.shape) - 2), slice(1), slice(samples)])
    angles = np.arange(length) * (-2 * np.pi / length)
    turns = np.stack([portable.NUMPY.sine(angles, quarter) for quarter in (1, 0)])
    matrix = turns.astype(np.float32)[:, np.outer(np.arange(bins), np.arange(samples)) % length]
    filters = constant(matrix.swapaxes(0, 1).reshape(2 * bins, 1, 1, samples))
    y = layer.graph.add(Conv(), layer.reshape(x, (1, 1, -1, samples)), filters)
    return layer.reshape(y, (*x.shape[:-1], bins, 2))


@converter("REAL", "IMAG", "COMPLEX_ABS", also="complex64")
def _part(layer: Layer) -> Tensor:
    graph, x = layer.graph, layer.input()
    if not layer.complex:
        layer.unsupported(f"it is not defined on {describe(x.spec)}")
    if layer.operator.name == "COMPLEX_ABS":
        return graph.add(Unary("sqrt"), graph.add(Reduce("sum_squares", (-1,)), x))
    part = slice(1) if layer.operator.name == "REAL" else slice(1, 2)
    y = take_slices(graph, x, [*[slice(None)] * (len(x.shape) - 1), part])
    return layer.reshape(y, x.shape[:-1])
