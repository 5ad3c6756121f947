"""The shapes that a convolution can take as a matrix product, and the quickest of them."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.site import Site
from zeropoint.ops.conv import Conv
from zeropoint.quant import Array

from .engine import Engine
from .inputs import Geometry
from .results import Panels

#: The height and width that code for any size is tuned to.
_TYPICAL_SIDE = 29
#: Images with fewer pixels than this are not worth keeping apart.
_SMALL_IMAGE = 8

#: Gives the engines that suit a number of runs, and their length.
Engines = Callable[[int, int], Iterable[Engine]]


class Product(NamedTuple):
    geometry: Geometry
    #: The neighbouring results that count as one pixel.
    merged: int
    engine: Engine
    #: An estimate for the whole batch.
    cycles: float

    def matrix(self, weights: Array) -> Array:
        """From OHWI to [filter, run, element]."""
        g, (filters, height, width, depth) = self.geometry, weights.shape
        if self.merged > 1:
            stride = 1 if g.pointwise else g.stride[1] // self.merged
            span = width + (self.merged - 1) * stride
            padded = np.zeros((self.merged, filters, height, span, depth), weights.dtype)
            for i in range(self.merged):
                padded[i, :, :, i * stride : i * stride + width] = weights
            weights = padded.reshape(-1, height, span, depth)
        return (weights.swapaxes(1, 2) if g.stacked > 1 else weights).reshape(-1, g.runs, g.run)


def geometry_of(site: Site[Conv]) -> Geometry:
    op, (x, weights) = site.op, site.inputs[:2]
    corner, window = (op.padding[0][0], op.padding[1][0]), (weights.shape[1], weights.shape[2])
    g = Geometry(x.shape, site.output.shape, window, op.stride, op.dilation, corner, op.groups)
    if window != (1, 1) or op.stride != (1, 1) or max(map(max, op.padding)):
        return g
    images = x.shape[0] if site.specialised and x.shape[1] * x.shape[2] >= _SMALL_IMAGE else 1
    row = images, 1, math.prod(x.shape[:3]) // images
    return g._replace(x=(*row, g.x[3]), y=(*row, g.y[3]), pointwise=True)


def _merge_pixels(g: Geometry, count: int) -> Geometry:
    """Treat `count` neighbouring results as one pixel with that many times the filters.

    The filters are padded with zeros to span all the windows. In thin layers those zeros are
    free, and the wider pixel fills blocks and registers that would be part empty.
    """
    y = (*g.y[:2], g.y[2] // count, g.y[3] * count)
    if g.pointwise:
        return g._replace(x=(*y[:3], g.x[3] * count), y=y)
    window = g.window[0], g.window[1] + (count - 1) * g.stride[1]
    return g._replace(y=y, window=window, stride=(g.stride[0], g.stride[1] * count))


def _stack_rows(g: Geometry) -> Geometry:
    """Treat the rows under a window as one row with that many times the channels."""
    return g._replace(
        x=(g.x[0], g.y[1], g.x[2], g.x[3] * g.window[0]),
        window=(1, g.window[1]),
        stride=(1, g.stride[1]),
        dilation=(1, 1),
        corner=(0, g.corner[1]),
        stacked=g.window[0],
    )


def _variants(site: Site[Conv], mergeable: bool) -> Iterator[tuple[Geometry, int, float]]:
    """Each geometry, with the pixels that it merges and its own cycles for an image."""
    g, target = geometry_of(site), site.target
    reshapable = site.specialised and g.joined
    layouts = [(g, 0.0)]
    # One shuffle must stack several pixels.
    pixels = target.vector_bytes // (g.x[3] * g.window[0]) * (site.inputs[0].dtype.itemsize == 1)
    if reshapable and g.window[0] > 1 and pixels > 1 and target.quick_lookup:
        layouts.append((_stack_rows(g), g.y[1] * g.x[2] / pixels * (g.window[0] + 1)))
    for layout, cycles in layouts:
        yield layout, 1, cycles
        for count in (2, 4, 8):
            if mergeable and reshapable and g.run <= 128 and g.y[2] % count == 0:
                yield _merge_pixels(layout, count), count, cycles


def _quickest(g: Geometry, engines: list[Engine]) -> tuple[float, Engine]:
    filters = g.y[3] // g.groups
    times = [e.cycles(g, Panels(g.groups, filters, e.width).total) for e in engines]
    return min(times), engines[times.index(min(times))]


def choose_product(
    site: Site[Conv], engines: Engines, fused_cost: int = 0, *, mergeable: bool = True
) -> Product:
    products = []
    for g, merged, own_cycles in _variants(site, mergeable):
        tuned, scale = g, float(g.y[0])
        if not site.specialised:
            size = (1, _TYPICAL_SIDE**2) if g.pointwise else (_TYPICAL_SIDE, _TYPICAL_SIDE)
            tuned = g._replace(x=(1, *size, g.x[3]), y=(1, *size, g.y[3]))
            scale = math.prod(g.y[:3]) / _TYPICAL_SIDE**2
        cycles, engine = _quickest(
            tuned._replace(fused_cost=fused_cost), list(engines(g.runs, g.run))
        )
        products.append(Product(g, merged, engine, scale * (cycles + own_cycles)))
    return min(products, key=lambda product: product.cycles)
