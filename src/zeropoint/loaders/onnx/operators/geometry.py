"""Layouts and windows, for the operators with spatial axes."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict

from zeropoint.ir import Tensor
from zeropoint.loaders.onnx.builder import Builder, require
from zeropoint.loaders.onnx.lowering import Ints
from zeropoint.ops.movement import reshape, transpose
from zeropoint.ops.window import Pair, same_padding


class WindowAttributes(TypedDict, total=False):
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
    dilations: Ints
    pads: Ints
    strides: Ints


def channels_last(graph: Builder, x: Tensor) -> Tensor:
    """NCHW as NHWC, and NCW as NHWC with one row."""
    require(len(x.shape) in (3, 4), f"shape {x.shape} must have 1 or 2 spatial axes")
    x = transpose(graph, x, (0, *range(2, len(x.shape)), 1))
    return x if len(x.shape) == 4 else reshape(graph, x, (x.shape[0], 1, *x.shape[1:]))


def on_image(graph: Builder, x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply an NHWC operator to a channels-first tensor. The passes cancel the transposes."""
    result = apply(channels_last(graph, x))
    if len(x.shape) == 4:
        return transpose(graph, result, (0, 3, 1, 2))
    return transpose(graph, reshape(graph, result, (x.shape[0], *result.shape[2:])), (0, 2, 1))


def on_axis(graph: Builder, x: Tensor, axis: int, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply an NHWC operator along any one axis, which it sees as the width."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    result = apply(reshape(graph, x, (math.prod(before), 1, x.shape[axis], math.prod(after))))
    return reshape(graph, result, (*before, result.shape[2], *after))


class Slide(NamedTuple):
    """How a window moves along one axis. The defaults leave the axis as it is."""

    window: int = 1
    stride: int = 1
    padding: Pair = (0, 0)
    dilation: int = 1


def per_axis(name: str, values: Ints, count: int, default: int) -> Ints:
    require(len(values) in (0, count), f"{name} must have {count} values, got {len(values)}")
    return values or (default,) * count


def slides(sizes: Ints, window: Ints, attributes: WindowAttributes) -> list[Slide]:
    """One for each spatial axis."""
    count = len(sizes)
    require(count and len(window) == count, f"the window {window} does not match sizes {sizes}")
    strides = per_axis("strides", attributes.get("strides", ()), count, 1)
    dilations = per_axis("dilations", attributes.get("dilations", ()), count, 1)
    pads = per_axis("pads", attributes.get("pads", ()), 2 * count, 0)
    require(
        min(*window, *strides, *dilations) > 0, "window, strides and dilations must be positive"
    )
    auto_pad = attributes.get("auto_pad", "NOTSET")
    result = []
    for i in range(count):
        padding = (pads[i], pads[count + i]) if auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            pairs = ((values[i], 1) for values in (sizes, window, strides, dilations))
            less, more = same_padding(*pairs)[0]
            padding = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        result.append(Slide(window[i], strides[i], padding, dilations[i]))
    return result


def planar(axes: list[Slide]) -> dict[str, Any]:
    """The `window`, `stride`, `padding` and `dilation` of an operator on images."""
    rows, columns = [Slide(), *axes][-2:]
    return dict(zip(Slide._fields, zip(rows, columns, strict=True), strict=True))
