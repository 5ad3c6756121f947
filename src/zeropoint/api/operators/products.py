"""Convolutions and matrix products."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.api.direct import operator
from zeropoint.api.tracing import Operand, Traced
from zeropoint.errors import InvalidTypeError, InvalidValueError
from zeropoint.ir import Op
from zeropoint.ops.conv import Conv
from zeropoint.ops.conv_transpose import ConvTranspose
from zeropoint.ops.matmul import MatMul
from zeropoint.ops.movement import transpose
from zeropoint.ops.window import Pair, extent
from zeropoint.quant import Quantization

from . import ranges
from .arguments import image_size, integer, pair, widths, window_padding
from .images import Sizes

#: A bias stays below this, so that int64 also holds the products added to it.
_BIAS_LIMIT = 2.0**62


def _bias(bias: Traced, x: Traced, weights: Traced) -> Traced:
    """The bias in the units of the sums. Real values round to the product of the scales."""
    bias = bias.frozen()
    known = bias.tensor.data
    if x.quant is None:
        return bias if known is None else x.trace.adopt(bias.tensor.real(np.float32))
    if bias.quant is None and bias.dtype.kind != "f":
        return bias
    if known is None or x.spec.per_channel:
        raise InvalidTypeError(
            f"bias must be int32 or int64 if it is computed or rows have scales, got {bias.spec}"
        )
    scales = np.float64(x.spec.scale) * np.asarray(weights.spec.scale, np.float64)
    if scales.ndim and scales.shape != known.shape:
        raise InvalidValueError(f"bias has shape {known.shape}, but there are {len(scales)} scales")
    steps = np.rint(bias.tensor.real() / scales)
    if not np.all(np.abs(steps) < _BIAS_LIMIT):
        worst = bias.tensor.real().flat[np.abs(steps).argmax()]
        raise InvalidValueError(f"bias holds {worst}, which int64 cannot hold at the sums' scale")
    return x.trace.adopt(np.asarray(steps).astype(np.int64))


def _product(
    op: Op, x: Traced, weights: Traced, bias: Traced | None, quant: Any, dtype: Any
) -> Traced:
    if (x.quant is None) != (weights.quant is None):
        name = "b" if isinstance(op, MatMul) else "weights"
        raise InvalidTypeError(
            f"{name} and the input must both be QArrays or both float32, got {weights.spec} and "
            f"{x.spec}; zp.quantize makes codes from real values"
        )
    op.infer(x.spec, weights.spec)
    sums = () if x.quant is None else ("int32", "int64")
    to = ranges.per_tensor(ranges.encoding(x, quant, dtype, None, sums))
    return x.then(op, weights, *([] if bias is None else [_bias(bias, x, weights)]), to=to)


def _convolution(
    op: Conv | ConvTranspose,
    x: Traced,
    weights: Traced,
    bias: Traced | None,
    layout: str,
    quant: Any,
    dtype: Any,
) -> Traced:
    channels = x.shape[layout.index("C")]
    if weights.shape[3] * op.groups != channels:
        raise InvalidValueError(
            f"weights {weights.shape} in groups={op.groups} do not fit {channels} input channels; "
            "their axes are OHWI, so OIHW weights need .transpose(0, 2, 3, 1)"
        )
    if layout == "NHWC":
        return _product(op, x, weights.frozen(), bias, quant, dtype)
    y = _convolution(op, x.through(transpose, (0, 2, 3, 1)), weights, bias, "NHWC", quant, dtype)
    return y.through(transpose, (0, 3, 1, 2))


def _window(weights: Traced) -> Pair:
    if weights.ndim != 4:
        raise InvalidValueError(f"weights must have the 4 axes of OHWI, got shape {weights.shape}")
    return weights.shape[1], weights.shape[2]


@operator("x", "weights", "bias")
def conv2d(
    x: Operand,
    weights: Operand,
    bias: Operand = None,
    stride: Sizes = 1,
    padding: Any = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "NHWC",
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """Convolve with OHWI weights, whatever the layout of `x`. Padding is real zero.

    An integer bias counts in the product of the two scales; a float one holds real values.
    Pass `quant` for codes, `dtype=np.float32` for real values or `np.int32` for the raw sums.
    """
    steps, gaps = pair("stride", stride), pair("dilation", dilation)
    padded = window_padding(padding, image_size(x, layout), _window(weights), steps, gaps)
    op = Conv(steps, padded, gaps, integer("groups", groups))
    return _convolution(op, x, weights, bias, layout, quant, dtype)


@operator("x", "weights", "bias")
def conv_transpose2d(
    x: Operand,
    weights: Operand,
    bias: Operand = None,
    stride: Sizes = 1,
    padding: Any = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "NHWC",
    output_padding: Sizes = 0,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """The transpose of `conv2d`, with the same arguments. O counts the result's channels.

    `padding` crops the result, "same" to the input's size times the stride, and
    `output_padding` extends its end.
    """
    steps, gaps = pair("stride", stride), pair("dilation", dilation)
    window, size = _window(weights), image_size(x, layout)
    grown = size[0] * steps[0], size[1] * steps[1]
    cropped = window_padding(padding, grown, window, steps, gaps)
    extra = [after for _, after in widths("output_padding", output_padding, 2)]
    if isinstance(padding, str) and padding == "same":
        extra = [extra[i] + max(steps[i] - extent(window[i], gaps[i]), 0) for i in range(2)]
    op = ConvTranspose(steps, cropped, gaps, integer("groups", groups), (extra[0], extra[1]))
    return _convolution(op, x, weights, bias, layout, quant, dtype)


@operator("a", "b", "bias")
def matmul(
    a: Operand,
    b: Operand,
    bias: Operand = None,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """a @ b + bias with NumPy's batching. The bias and the result's type are as for `conv2d`."""
    return _product(MatMul(), a, b, bias, quant, dtype)
