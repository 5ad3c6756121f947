"""Pooling and resizing."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from zeropoint.ir import Tensor, constant
from zeropoint.loaders.onnx.builder import Builder, distinct_axes, refuse, require
from zeropoint.loaders.onnx.lowering import Codes, Floats, Ints, lowers
from zeropoint.ops.pool import Pool, PoolIndices
from zeropoint.ops.reduce import Reduce
from zeropoint.ops.resize import Resize
from zeropoint.quant import Spec

from .geometry import WindowAttributes, on_axis, on_image, planar, slides
from .reductions import check_not_double


class PoolAttributes(WindowAttributes, total=False):
    ceil_mode: int
    kernel_shape: Ints


def _pool(
    graph: Builder,
    x: Tensor,
    attributes: PoolAttributes,
    apply: Callable[[dict[str, Any], Tensor], Tensor],
) -> Tensor:
    """`apply` pools an NHWC tensor. More than two spatial axes are pooled one after another."""
    check_not_double(x)
    axes = slides(x.shape[2:], attributes.get("kernel_shape", ()), attributes)
    # As in ONNX Runtime and in ONNX's shape inference, "VALID" is no more than pads of 0.
    same = attributes.get("auto_pad", "").startswith("SAME")
    rounding = {"ceil_mode": bool(attributes.get("ceil_mode")) and not same}
    if len(axes) <= 2:
        return on_image(graph, x, functools.partial(apply, planar(axes) | rounding))
    for axis, slide in enumerate(axes, start=2):
        x = on_axis(graph, x, axis, functools.partial(apply, planar([slide]) | rounding))
    return x


@lowers("MaxPool", note="indices for 1 or 2 spatial axes")
def max_pool(
    graph: Builder, x: Codes, *, storage_order: int = 0, **attributes: Unpack[PoolAttributes]
) -> list[Tensor]:
    result = _pool(graph, x, attributes, lambda window, x: graph.add(Pool("max", **window), x))
    if not any(graph.results[1:]):
        return [result]
    if len(x.shape) > 4:
        refuse("indices are supported for 1 or 2 spatial axes only")
    places = _pool(
        graph, x, attributes, lambda window, x: graph.add(PoolIndices(**window), x, dtype=np.int64)
    )
    batch, channels, *sizes = x.shape
    if storage_order and len(sizes) == 2:
        rows = graph.binary("divide", places, sizes[1])
        columns = graph.binary("subtract", places, graph.binary("multiply", rows, sizes[1]))
        places = graph.binary("add", graph.binary("multiply", columns, sizes[0]), rows)
    graph.reserve(Spec((batch, channels), np.int64))
    planes = np.arange(batch * channels).reshape(batch, channels, *[1] * len(sizes))
    return [result, graph.binary("add", places, constant(planes * math.prod(sizes)))]


@lowers("AveragePool")
def average_pool(
    graph: Builder, x: Tensor, *, count_include_pad: int = 0, **attributes: Unpack[PoolAttributes]
) -> Tensor:
    def average(window: dict[str, Any], x: Tensor) -> Tensor:
        return graph.add(Pool("avg", bool(count_include_pad), **window), x)

    return _pool(graph, x, attributes, average)


def _norm(graph: Builder, x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    require(p > 0, f"p={p} must be positive")
    powers = graph.binary("power", graph.unary("abs", graph.single(x)), p)
    return graph.cast(graph.binary("power", total(powers), 1 / p), x.dtype)


@lowers("LpPool")
def lp_pool(
    graph: Builder, x: Tensor, *, p: int = 2, **attributes: Unpack[PoolAttributes]
) -> Tensor:
    def total(window: dict[str, Any], x: Tensor) -> Tensor:
        op = Pool("avg", **window)
        mean = graph.add(op, x)
        counts = np.outer(op.counts(x.spec, 0), op.counts(x.spec, 1))[..., None]
        return graph.binary("multiply", mean, constant(counts.astype(np.float32)))

    return _norm(graph, x, p, lambda powers: _pool(graph, powers, attributes, total))


def _over_image(graph: Builder, kind: Literal["mean", "max", "sum"], x: Tensor) -> Tensor:
    check_not_double(x)
    return graph.add(Reduce(kind, tuple(range(2, len(x.shape))), keepdims=True), x)


@lowers("GlobalAveragePool")
def global_average_pool(graph: Builder, x: Tensor) -> Tensor:
    return _over_image(graph, "mean", x)


@lowers("GlobalMaxPool")
def global_max_pool(graph: Builder, x: Codes) -> Tensor:
    return _over_image(graph, "max", x)


@lowers("GlobalLpPool")
def global_lp_pool(graph: Builder, x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(graph, x, p, functools.partial(_over_image, graph, "sum"))


Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


@lowers("Resize", note="integers round to the nearest, where ONNX Runtime truncates")
def resize(
    graph: Builder,
    x: Codes,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Ints = (),
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Tensor:
    if graph.opset < 11:
        # The scales were then the second input.
        return upsample(graph, x, roi, mode=mode)
    axes = tuple(range(len(x.shape))) if axes is None else distinct_axes(axes, len(x.shape))
    require(
        len(scales) + len(sizes) == len(axes) and not (scales and sizes),
        "needs either a scale or a size for each axis",
    )
    if sizes and keep_aspect_ratio_policy != "stretch":
        choose = min if keep_aspect_ratio_policy == "not_larger" else max
        scale = choose(size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True))
        scales = (scale,) * len(axes)
        sizes = tuple(math.floor(scale * x.shape[axis] + 0.5) for axis in axes)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    require(not crops or len(roi) == 2 * len(axes), f"roi must have {2 * len(axes)} values")
    # These span the input by the output's whole size, whatever scale led to that.
    spans = crops or coordinate_transformation_mode == "align_corners"
    stretches = {
        axis: _Stretch(
            sizes[i] if sizes else _scaled_size(x.shape[axis], scales[i]),
            scales[i] if scales and not spans else None,
            (roi[i], roi[len(axes) + i]) if crops else (0, 1),
        )
        for i, axis in enumerate(axes)
    }
    border = (extrapolation_value - x.spec.zero_point) * x.spec.scale
    return _resize(
        graph,
        x,
        stretches,
        mode="bilinear" if mode == "linear" else mode,
        coordinates=coordinate_transformation_mode,
        border=border if crops else None,
        rounding=nearest_mode,
        cubic_coefficient=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias),
    )


@lowers("Upsample")
def upsample(graph: Builder, x: Codes, scales: Floats, *, mode: Mode = "nearest") -> Tensor:
    require(len(scales) == len(x.shape), "needs a scale for each axis")
    stretches = {
        axis: _Stretch(_scaled_size(x.shape[axis], scale), scale)
        for axis, scale in enumerate(scales)
    }
    if mode != "nearest":
        smooth = "bilinear" if mode == "linear" else mode
        return _resize(graph, x, stretches, mode=smooth, coordinates="asymmetric")
    # Positions round up along the axes that shrink, and down along the others.
    for rounding, shrinks in (("ceil", True), ("floor", False)):
        some = {axis: one for axis, one in stretches.items() if (scales[axis] < 1) == shrinks}
        x = _resize(graph, x, some, mode=mode, coordinates="asymmetric", rounding=rounding)
    return x


class _Stretch(NamedTuple):
    """What a resize does to one axis."""

    size: int
    #: Output over input size, if the file states it.
    scale: float | None = None
    region: tuple[float, float] = (0, 1)

    def changes(self, size: int) -> bool:
        return self.size != size or self.scale not in (None, 1) or self.region != (0, 1)


def _scaled_size(size: int, scale: float) -> int:
    require(0 < scale < math.inf, f"the scale {scale} must be positive and finite")
    return math.floor(np.float32(size) * np.float32(scale))


def _resize(graph: Builder, x: Tensor, stretches: dict[int, _Stretch], **options: Any) -> Tensor:
    check_not_double(x)
    changed = {axis: one for axis, one in stretches.items() if one.changes(x.shape[axis])}

    def apply(rows: _Stretch | None, columns: _Stretch | None, x: Tensor) -> Tensor:
        rows, columns = rows or _Stretch(x.shape[1], 1), columns or _Stretch(x.shape[2], 1)
        scales = (rows.scale, columns.scale) if rows.scale and columns.scale else None
        region = rows.region, columns.region
        op = Resize((rows.size, columns.size), scales=scales, region=region, **options)
        return graph.add(op, x)

    if not changed:
        return x
    if len(x.shape) == 4 and changed.keys() <= {2, 3}:
        return on_image(graph, x, functools.partial(apply, changed.get(2), changed.get(3)))
    if len(x.shape) == 4 and changed.keys() <= {1, 2}:
        return apply(changed.get(1), changed.get(2), x)
    if len(x.shape) == 3 and changed.keys() == {2}:
        return on_image(graph, x, functools.partial(apply, None, changed[2]))
    for axis, stretch in changed.items():
        x = on_axis(graph, x, axis, functools.partial(apply, None, stretch))
    return x
