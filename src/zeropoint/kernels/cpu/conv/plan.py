"""Plan a convolution as a matrix product: choose its shape, its engine and its bands."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.launch import Launch
from zeropoint.kernels.epilogue import Epilogue, in_epilogue
from zeropoint.kernels.filters import choose_dot, has_constant_filters, prepare_filters
from zeropoint.kernels.site import Site
from zeropoint.lang import Value, ceil_div, round_up
from zeropoint.ops.conv import Conv
from zeropoint.quant import Array
from zeropoint.target import Dot
from zeropoint.target.targets import SIGNED_PAIRS

from .bins import crowding
from .byte_pairs import CENTRED_QUADS, ByteEngine
from .dot import DotEngine, PairedEngine
from .engine import FAR, NEAR, Convolution, Engine
from .inputs import Geometry, Input, Pixels, Windows
from .results import Panels, Remainders, Results
from .shapes import Engines, choose_product
from .tiles import TileEngine


def _remainders(site: Site[Conv], g: Geometry, values: Array, rows: int, dot: Dot) -> Remainders:
    """`values` are by panel, and `rows` the most that a band's matrix has."""
    common, step = np.ptp(values) == 0, site.target.vector_bytes // 4 * dot.depth
    ones = np.arange(round_up(g.run, step)) < g.run
    return Remainders(
        site.scratch(rows + site.target.vector_bytes, dot.total),
        site.scalar(values.flat[0] if common else 1, dot.total),
        None if common else site.constant(values.astype(dot.total)),
        site.constant(ones.astype(dot.weight)),
        g.runs,
        len(ones) // step,
    )


def _plan(site: Site[Conv], dot: Dot, engines: Engines) -> Launch:
    filters = prepare_filters(site, dot)
    weights, remainders = filters.operand()
    mergeable = not remainders.any() and dot.total.kind != "f"
    epilogue = Epilogue.of(site)
    fused_cost = sum(stage.cost for stage, _ in epilogue.stages)
    product = choose_product(site, engines, fused_cost, mergeable=mergeable)
    g, count, engine, cycles = product
    panels = Panels(g.groups, g.y[3] // g.groups, engine.width)
    weight_bytes = panels.total * engine.panel_size * dot.weight.itemsize
    near = weight_bytes <= 2 * NEAR
    x, band = _input(site, g, engine, filters.padding, near)
    factors = (panels.cut(np.tile(array, count)) for array in filters.factors.arrays)
    results = Results(
        panels,
        filters.factors.rescaler,
        tuple(map(site.constant, factors)),
        _remainders(site, g, panels.cut(remainders), band, dot) if remainders.any() else None,
        epilogue,
    )
    # While one panel meets the band's blocks, the next arrives. Skipped steps request nothing.
    skipping = isinstance(x, Windows) and x.skipping and not site.target.tiles
    steps = ceil_div(band, engine.height) * panels.total * engine.runs * engine.steps
    lookahead = math.ceil(weight_bytes / steps / (0.85 if skipping else 1))
    loaded, packed = engine.load(site, panels.cut(product.matrix(weights)))
    kernel = Convolution(
        x,
        loaded,
        site.constant(packed).view(dot.weight),
        site.constant(panels.cut(np.tile(filters.bias, count))),
        results,
        site.scratch(2 * engine.height * engine.width, dot.total),
        g.x[3] // g.groups,
        lookahead if site.specialised and not near and band > engine.height else 0,
        near,
        ragged=engine.height > 1 and (not site.specialised or engine.is_ragged(g)),
        resident=_resident(site, g, band, panels.total, weight_bytes),
    )
    return Launch(
        kernel,
        math.prod(g.y[:3] if g.pointwise else g.y[:2]),
        cycles,
        grain=engine.grain(g) if g.pointwise else 1,
        ordered=True,
        columns=panels.total,
        shared_by_rows=weight_bytes,
        shared_by_columns=site.inputs[0].spec.nbytes,
    )


def _resident(
    site: Site[Conv], g: Geometry, band: int, panels: int, weight_bytes: int
) -> Value | None:
    """Weights that outgrow the core's cache go in parts, if inputs are cheaper to read again."""
    bands = math.prod(g.y[:3]) / band if g.pointwise else g.y[0] * ceil_div(g.y[1] * g.y[2], band)
    parts = ceil_div(weight_bytes, 2 * FAR)
    cheaper = (parts - 1) * site.inputs[0].spec.nbytes < (bands - 1) * weight_bytes
    if not (site.specialised and weight_bytes > 3 * FAR and cheaper):
        return None
    return site.scalar(ceil_div(panels, parts))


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
    pixels = NEAR // pixel_bytes if near and copied else FAR // (pixel_bytes + g.y[3])
    pixels = round_up(max(pixels, 8 * engine.height), engine.height)
    if g.pointwise:
        band = min(pixels, round_up(g.y[0] * g.y[2], engine.height))
        return Pixels.of(site, g.x[3], dtype, band, engine.height), band
    # Each band wastes part of a block, and copies some rows again.
    pitch = Windows.windows_per_row(g, engine.together)
    rows = max(ceil_div(pixels, pitch), 2 * g.window[0] * g.dilation[0])
    rows = ceil_div(g.y[1], max(g.y[1] // rows, 1))
    return Windows.of(site, g, padding, dtype, pitch, rows, engine.height), rows * pitch


def _suits_tiles(site: Site[Conv]) -> bool:
    """A tile multiplies 16 pixels however few there are, and takes as long for any depth."""
    pixels = site.output.spec.size // site.output.shape[3]
    return (
        site.target.tiles
        and has_constant_filters(site)
        and (pixels > 2 or not site.specialised)
        and math.prod(site.inputs[1].shape[1:]) > 8
        and choose_dot(site) == site.target.dot
    )


@candidate(Conv, when=_suits_tiles, fuses=in_epilogue)
def conv_tiles(site: Site[Conv]) -> Launch:
    """Byte products on the matrix unit."""
    dot = replace(site.target.dot, activation=site.inputs[0].dtype)
    return _plan(site, dot, partial(TileEngine.choices, dot))


def _byte_engines(site: Site[Conv]) -> Engines:
    weights = site.inputs[1]
    return partial(
        ByteEngine.fitting, site.target, crowding(weights.values, weights.spec.zero_point)
    )


def _suits_bytes(site: Site[Conv]) -> bool:
    """Large weights would need too many extra steps."""
    target, sizes = site.target, {tensor.dtype.itemsize for tensor in site.inputs[:2]}
    possible = target.dot_pairs and site.specialised and sizes == {1} and has_constant_filters(site)
    if not possible or choose_dot(site) != target.dot:
        return False
    rivals = _byte_engines(site), partial(DotEngine.choices, target, target.dot)
    in_bytes, in_words = (choose_product(site, rival).cycles for rival in rivals)
    return in_bytes < in_words


@candidate(Conv, when=_suits_bytes, fuses=in_epilogue)
def conv_bytes(site: Site[Conv]) -> Launch:
    """Byte products in 16-bit sums, ordered so that the weights prove that none saturates."""
    return _plan(site, CENTRED_QUADS, _byte_engines(site))


@candidate(Conv, when=has_constant_filters, fuses=in_epilogue)
def conv_dot(site: Site[Conv]) -> Launch:
    """Dot products into a block of registers."""
    dot = choose_dot(site)
    paired = site.specialised and dot == SIGNED_PAIRS and PairedEngine.suits(site.inputs[1])
    return _plan(site, dot, partial(DotEngine.choices, site.target, dot, paired=paired))
