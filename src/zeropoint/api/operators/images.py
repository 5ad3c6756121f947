"""Pooling and resizing of batches of images, laid out as NHWC or NCHW."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.api.direct import operator
from zeropoint.api.tracing import Encoding, Operand, Traced
from zeropoint.errors import InvalidValueError
from zeropoint.ir import Op
from zeropoint.ops.movement import reshape
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.resize import Resize
from zeropoint.quant import Quantization

from . import ranges
from .arguments import check_operand, choice, flag, image_size, pair, real, window_padding

Sizes = int | tuple[int, int] | list[int]


def _on_planes(x: Traced, op: Op, layout: str, to: Encoding) -> Traced:
    """NCHW is a batch of images with one channel each."""
    if x.spec.per_channel:
        raise InvalidValueError(f"x must be quantized per tensor, got {x.quant}")
    ranges.per_tensor(to)
    if layout == "NHWC":
        return x.then(op, to=to)
    batch, channels, height, width = x.shape
    planes = x.through(reshape, (batch * channels, height, width, 1)).then(op, to=to)
    return planes.through(reshape, (batch, channels, *planes.shape[1:3]))


def _geometry(
    x: Traced, window: Any, stride: Any, padding: Any, ceil_mode: bool, layout: str
) -> dict[str, Any]:
    check_operand("x", x)
    size, window = image_size(x, layout), pair("window", window)
    stride = window if stride is None else pair("stride", stride)
    padding = window_padding(padding, size, window, stride)
    ceil_mode = flag("ceil_mode", ceil_mode)
    return {"window": window, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}


@operator("x")
def max_pool2d(
    x: Operand,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    return_indices: bool = False,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """The maximum of each window. The stride defaults to the window.

    `return_indices` adds the place of each first maximum, as `row · width + column`.
    """
    geometry = _geometry(x, window, stride, padding, ceil_mode, layout)
    to = ranges.encoding(x, quant, dtype, ranges.kept(x))
    maxima = _on_planes(x, Pool("max", **geometry), layout, to)
    if not flag("return_indices", return_indices):
        return maxima
    return maxima, _on_planes(x, PoolIndices(**geometry), layout, Encoding(np.dtype(np.int64)))


@operator("x")
def avg_pool2d(
    x: Operand,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    count_include_pad: bool = False,
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """The mean of each window, rounded once. Padding that counts is real zero."""
    geometry = _geometry(x, window, stride, padding, ceil_mode, layout)
    to = ranges.encoding(x, quant, dtype, ranges.kept(x))
    op = Pool("avg", flag("count_include_pad", count_include_pad), **geometry)
    return _on_planes(x, op, layout, to)


@operator("x")
def l2_pool2d(
    x: Operand,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """The root of the mean square of each window."""
    geometry = _geometry(x, window, stride, padding, ceil_mode, layout)
    default = None if x.quant is None else ranges.tightest(np.abs(ranges.limits(x)))
    return _on_planes(x, Pool("l2", **geometry), layout, ranges.encoding(x, quant, dtype, default))


@operator("x")
def resize(
    x: Operand,
    size: Sizes,
    mode: str = "bilinear",
    coordinates: str = "half_pixel",
    border: float | None = None,
    layout: str = "NHWC",
    *,
    quant: Quantization | None = None,
    dtype: DTypeLike | None = None,
    out: Operand = None,
) -> Operand:
    """Resample to `size` = (height, width).

    `mode` is "nearest", "bilinear" or "area", and `coordinates` is "half_pixel", "asymmetric" or
    "align_corners". Samples outside the input repeat the edge, or take the real value `border`.
    """
    check_operand("x", x)
    image_size(x, layout)
    op = Resize(
        pair("size", size),
        choice("mode", mode, ("nearest", "bilinear", "area")),
        choice("coordinates", coordinates, ("half_pixel", "asymmetric", "align_corners")),
        None if border is None else real("border", border),
    )
    default = ranges.kept(x, ("border", op.border or 0))
    return _on_planes(x, op, layout, ranges.encoding(x, quant, dtype, default))
