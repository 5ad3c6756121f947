"""Plan a convolution as a matrix product: choose its shape, its engine and its bands."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, ceil_div, round_up
from zeropoint.ops.conv import Conv
from zeropoint.quant import Array
from zeropoint.target import Dot

from .conv_dot import DotEngine
from .conv_engine import Engine
from .conv_filters import choose_dot, has_constant_filters, prepare_filters
from .conv_input import Geometry, Input, Pixels, Windows
from .conv_kernel import Convolution, Remainders
from .conv_tiles import TileEngine
from .epilogue import Epilogue, in_epilogue
from .launch import Launch

#: Bytes of activations and results that can share the first-level cache with a panel, and the
#: second-level cache with everything else.
_NEAR, _FAR = 16 << 10, 256 << 10
#: The number of pixels in a row that code for any size is tuned to.
_TYPICAL_ROW = 224
#: Images with fewer pixels than this are not worth keeping apart.
_SMALL_IMAGE = 8

Engines = Callable[[int, int], Iterable[Engine]]


def _geometry(site: Site[Conv]) -> Geometry:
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


def _merge_weights(weights: Array, stride: int, count: int) -> Array:
    if count == 1:
        return weights
    filters, height, width, depth = weights.shape
    merged = np.zeros((count, filters, height, width + (count - 1) * stride, depth), weights.dtype)
    for i in range(count):
        merged[i, :, :, i * stride : i * stride + width] = weights
    return merged.reshape(count * filters, *merged.shape[2:])


def _cycles(site: Site[Conv], g: Geometry, engine: Engine) -> float:
    """An estimate for one image."""
    pixels = (g.y[1] - 1) * Windows.windows_per_row(g, _together(site, engine)) + g.y[2]
    if not site.specialised:
        pixels = _TYPICAL_ROW
    panels = g.groups * ceil_div(g.y[3] // g.groups, engine.width)
    vectors: float = engine.height * engine.width / site.target.vector_bytes
    pieces = engine.height if panels > 1 else vectors
    return ceil_div(pixels, engine.height) * panels * (engine.cycles + 6 * vectors + pieces)


def _plan(site: Site[Conv], dot: Dot, engines: Engines) -> Launch:
    filters = prepare_filters(site, dot)
    weights, remainders = filters.operand()
    plain = _geometry(site)
    mergeable = site.specialised and plain.joined and not remainders.any() and dot.total.kind != "f"
    counts = [
        n
        for n in (1, 2, 4, 8)
        if n == 1 or (mergeable and plain.y[2] % n == 0 and plain.run <= 128)
    ]
    merged = {count: _merge_pixels(plain, count) for count in counts}
    count, engine = min(
        ((count, engine) for count, g in merged.items() for engine in engines(g.runs, g.run)),
        key=lambda choice: _cycles(site, merged[choice[0]], choice[1]),
    )
    g = merged[count]
    per_group = g.y[3] // g.groups

    def per_filter(values: Array) -> Pointer:
        padded = np.zeros((g.groups, round_up(per_group, engine.width)), values.dtype)
        padded[:, :per_group] = np.tile(values, count).reshape(g.groups, per_group)
        return site.constant(padded)

    def pack(matrix: Array) -> Pointer:
        return site.constant(engine.pack(matrix)).view(dot.weight)

    panels = g.groups * ceil_div(per_group, engine.width)
    weight_bytes = panels * engine.panel_size * dot.weight.itemsize
    inside, together = _panels_inside(engine, weight_bytes), _together(site, engine)
    x, band_pixels = _input(site, g, engine, filters.padding, inside)
    blocks = ceil_div(band_pixels, engine.height)
    extra = None
    if remainders.any():
        common = int(remainders[0]) if np.ptp(remainders) == 0 and remainders[0] < 128 else None
        extra = Remainders(
            pack(np.full((1, engine.width, g.runs, g.run), common or 1, dot.weight)),
            site.constant(np.zeros(engine.width, dot.total)),
            None if common else per_filter(remainders.astype(dot.total)),
        )
    weights = _merge_weights(weights, plain.stride[1], count)
    buffers = 2 + (0 if extra is None else 2 if inside else blocks)
    streams = isinstance(engine, TileEngine) and site.specialised and not inside
    kernel = Convolution(
        x,
        engine,
        pack(weights.reshape(g.groups, per_group, g.runs, g.run)),
        per_filter(filters.bias),
        filters.factors.rescaler,
        tuple(map(per_filter, filters.factors.arrays)),
        extra,
        site.scratch(buffers * engine.height * engine.width, dot.total),
        Epilogue.of(site),
        g.groups,
        g.x[3] // g.groups,
        per_group,
        ceil_div(engine.step * engine.width, 64 * blocks) if streams else 0,
        inside,
        together,
        ragged=together > 1 and not (site.specialised and g.y[2] % together == 0),
    )
    pixels = math.prod(g.y[:3])
    cycles = _cycles(site, g, engine) * (g.y[0] if site.specialised else pixels / _TYPICAL_ROW)
    return Launch(
        kernel,
        pixels if g.pointwise else g.y[0] * g.y[1],
        cycles,
        grain=math.gcd(together, g.y[2]) if g.pointwise else 1,
        ordered=True,
        columns=panels,
        shared_by_rows=weight_bytes,
        shared_by_columns=site.inputs[0].spec.nbytes,
    )


def _together(site: Site[Conv], engine: Engine) -> int:
    together: int = max(site.target.vector_bytes // engine.width, 1)
    return math.gcd(together, engine.height)


def _panels_inside(engine: Engine, weight_bytes: int) -> bool:
    return weight_bytes <= 2 * _NEAR


def _input(
    site: Site[Conv], g: Geometry, engine: Engine, padding: int, near: bool
) -> tuple[Input, int]:
    """The input in bands, and the most pixels in one.

    Every band streams all the weights. If they are `near`, a copied band should fit the
    nearest cache too; otherwise it should be long, so that they are streamed seldom.
    """
    dtype, x = engine.dot.activation, site.inputs[0]
    copied = not g.pointwise or x in site.exposed or x.dtype != dtype
    pixel_bytes = g.x[3] * g.stride[0] * g.stride[1] * dtype.itemsize
    pixels = _NEAR // pixel_bytes if near and copied else _FAR // (pixel_bytes + g.y[3])
    pixels = round_up(max(pixels, 8 * engine.height), engine.height)
    if g.pointwise:
        band = min(pixels, round_up(g.y[0] * g.y[2], engine.height))
        return Pixels.of(site, g.x[3], dtype, band, engine.height), band
    # Each band wastes part of a block, and copies some rows again.
    pitch = Windows.windows_per_row(g, _together(site, engine))
    rows = max(ceil_div(pixels, pitch), 2 * g.window[0] * g.dilation[0])
    rows = ceil_div(g.y[1], max(g.y[1] // rows, 1))
    return Windows.of(site, g, padding, dtype, pitch, rows, engine.height), rows * pitch


def _suits_tiles(site: Site[Conv]) -> bool:
    """A tile multiplies 16 pixels however few there are."""
    pixels = site.output.spec.size // site.output.shape[3]
    return (
        site.target.tiles
        and has_constant_filters(site)
        and (pixels > 2 or not site.specialised)
        and choose_dot(site) == site.target.dot
    )


@candidate(Conv, when=_suits_tiles, fuses=in_epilogue)
def conv_tiles(site: Site[Conv]) -> Launch:
    """Byte products on the matrix unit."""
    dot = replace(site.target.dot, activation=site.inputs[0].dtype)
    return _plan(site, dot, lambda runs, run: TileEngine.choices(dot, runs, run))


@candidate(Conv, when=has_constant_filters, fuses=in_epilogue)
def conv_dot(site: Site[Conv]) -> Launch:
    """Dot products into a block of registers."""
    dot = choose_dot(site)
    return _plan(site, dot, lambda runs, run: DotEngine.choices(site.target, dot, runs, run))


CANDIDATES = (conv_tiles, conv_dot)
