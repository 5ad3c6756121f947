"""3×3 convolution with a quarter of the products: Winograd's F(4×4, 3×3), in exact integers.

A tile of 4×4 results is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for a filter g and 6×6 inputs d. Summing
over channels before the last transform makes 36 matrix products, one per place in the tile.
They run as one grouped, pointwise convolution of 16-bit words.

The fractions of G are multiplied away, so the result comes out 576 = 9·2⁶ times too large, and
wraps in 32 bits. Nine has an inverse modulo 2³², which leaves the sum itself modulo 2²⁶. That is
enough wherever the weights show that it lies within ±2²⁵.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zeropoint.arith.rescale import Unscaled
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.cpu.launch import BANDWIDTH, Launch
from zeropoint.kernels.epilogue import Epilogue, in_epilogue
from zeropoint.kernels.filters import WORD_PAIRS, choose_dot, has_constant_filters, prepare_filters
from zeropoint.kernels.site import Site
from zeropoint.lang import (
    CpuBuilder,
    CpuKernel,
    Pointer,
    Size,
    Span,
    Value,
    ceil_div,
    i16,
    i32,
    round_up,
)
from zeropoint.ops.conv import Conv
from zeropoint.quant import Array, code_range
from zeropoint.target import Target

from .dot import DotEngine
from .engine import FAR, Convolution, Engine
from .inputs import Band, Geometry, Pixels, Windows
from .results import Panels, Results
from .shapes import geometry_of

#: The side of a tile of results and of its inputs, and the places in the latter.
_TILE, _SIDE, _PLACES = 4, 6, 36
#: 24·G, but for a factor of 4 in the last row: with it, int8 weights would outgrow 16 bits.
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]])
#: Transformed weights are 8 times as large. Beyond this many bytes, that costs too much memory.
_MOST_WEIGHTS = 5 << 20
#: Vector instructions to transform one register's worth of a tile's inputs, and of its results.
_INPUT_COST, _RESULT_COST = 260, 280


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    """Bᵀd. It grows bytes by a factor of at most 10, so after both axes they fit 16 bits."""
    even, odd = d[4] - d[2], d[3] - d[1]
    far_even, far_odd, twice_odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2), odd + odd
    return [
        ((d[0] - d[2]) << 2) + even,
        far_even + far_odd,
        far_even - far_odd,
        even + twice_odd,
        even - twice_odd,
        d[5] - d[3] - (odd << 2),
    ]


def _transform_sums(m: Sequence[Value]) -> list[Value]:
    """Aᵀm, with the factor that `_G` lacks."""
    near_sum, near, far_sum, far = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    far += far
    return [
        m[0] + near_sum + far_sum,
        near + far,
        near_sum + (far_sum << 2),
        near + ((far + m[5]) << 2),
    ]


def _transform_weights(weights: Array) -> Array:
    """From [filter, row, column, channel] to [place, filter, channel]. float32 holds it exactly."""
    taps = weights.transpose(1, 2, 0, 3).astype(np.float32, order="C")
    places = np.kron(_G, _G).astype(np.float32) @ taps.reshape(9, -1)
    return np.asarray(places, i16).reshape(_PLACES, *taps.shape[2:])


@dataclass(frozen=True)
class Winograd(CpuKernel):
    """A launch's rows are those of the result, and its columns are panels of filters."""

    x: Windows
    #: Takes a matrix row per tile, and one panel's weights, to [tile][place][filter] sums.
    products: Convolution
    #: The memory of those rows, [tile][place][channel].
    transformed: Pointer
    bias: Pointer
    results: Results
    #: The most tiles that go through the three stages together.
    batch: int
    #: Of the result.
    width: int

    def emit(self, k: CpuBuilder, rows: Span, columns: Span) -> None:
        products, across = self.products, ceil_div(self.width, _TILE)
        engine, places = products.engine, Span(k.value(0, k.index), k.value(_PLACES, k.index))
        for band in self.x.bands(k, rows):
            height = (band.pixels + self.x.pitch - 1) // self.x.pitch
            tiles = ceil_div(height, _TILE) * across
            with k.loop(0, tiles, self.batch) as first:
                count = k.min(tiles - first, self.batch)
                with k.loop(count) as tile:
                    self._read_tile(k, band, first + tile, tile)
                with k.loop(*columns) as panel:
                    weights = products.weights + panel * (_PLACES * engine.panel_size)
                    matrix = Band(self.transformed, count, 0)
                    engine.sweep(k, replace(products, weights=weights), matrix, places)
                    with k.loop(count) as tile:
                        self._write_tile(k, band, height, first + tile, tile, panel)

    def _corner(self, k: CpuBuilder, tile: Value) -> tuple[Value, Value]:
        """A tile's first result in the band. The last of a row moves back until it is full."""
        across = ceil_div(self.width, _TILE)
        return tile // across * _TILE, k.min(tile % across * _TILE, self.width - _TILE)

    def _read_tile(self, k: CpuBuilder, band: Band, tile: Value, slot: Value) -> None:
        (y, x), lanes, pixel = self._corner(k, tile), k.lanes(i16), self.x.stride
        depth, halfway = self.products.channels, k.local(_PLACES * lanes, i16)
        with k.loop(0, depth, lanes) as channel:
            source = band.elements + ((y * self.x.pitch + x) * pixel + channel)
            with k.loop(_SIDE) as row:
                codes = source + row * (self.x.pitch * pixel)
                words = [codes.load(i * pixel, lanes).cast(i16) for i in range(_SIDE)]
                for i, value in enumerate(_transform_inputs(words)):
                    halfway.store((row * _SIDE + i) * lanes, value)
            with k.loop(_SIDE) as column:
                words = [halfway.load((column + i * _SIDE) * lanes, lanes) for i in range(_SIDE)]
                matrix = self.transformed + (slot * self.products.x.stride + channel)
                for i, value in enumerate(_transform_inputs(words)):
                    matrix.store((column + i * _SIDE) * depth, value)

    def _write_tile(
        self, k: CpuBuilder, band: Band, height: Size, tile: Value, slot: Value, panel: Value
    ) -> None:
        (y, x), width, lanes = self._corner(k, tile), self.products.engine.width, k.lanes(i32)
        sums = self.products.results.y.y + slot * (_PLACES * width)
        with k.loop(0, _SIDE * width, lanes) as column:
            parts = [sums.load(column + i * _SIDE * width, lanes) for i in range(_SIDE)]
            for i, value in enumerate(_transform_sums(parts)):
                sums.store(column + i * _SIDE * width, value)
        with k.loop(k.min(height - y, _TILE)) as row:
            line, registers = sums + row * (_SIDE * width), []
            for lane in range(0, width, lanes):
                bias = self.bias.load(panel * width + lane, lanes)
                parts = [line.load(lane + i * width, lanes) for i in range(_SIDE)]
                registers.append(
                    [(total * pow(9, -1, 2**32) >> 6) + bias for total in _transform_sums(parts)]
                )
            by_pixel = [total for pixel in zip(*registers, strict=True) for total in pixel]
            first = band.first + (y + row) * self.width + x
            self.results.store(k, self.results.column(k, panel), by_pixel, (), first)


class Plan(NamedTuple):
    engine: Engine
    batch: int
    #: For one image, and as a share of the time that plain dot products would take.
    cycles: float
    share: float


@functools.lru_cache(256)
def _plan(target: Target, height: int, width: int, channels: int, filters: int) -> Plan:
    def cycles(engine: Engine, rows: int, pixels: int) -> float:
        shape = 1, rows, pixels, filters
        g = Geometry(shape, shape, (1, 1), (1, 1), (1, 1), (0, 0), 1)
        return engine.cycles(g, ceil_div(filters, engine.width))

    tiles = ceil_div(height, _TILE) * ceil_div(width, _TILE)
    weight_bytes = 2 * _PLACES * channels * filters
    # Weights that stay in the core's cache leave room for few tiles, but need no more.
    cached = weight_bytes <= 1.5 * FAR
    room = FAR // 2 if cached else 2 * FAR
    batches = ceil_div(tiles, max(room // (2 * _PLACES * channels), 4))
    size, lanes = ceil_div(tiles, batches), target.vector_bytes // 4
    engines = DotEngine.choices(target, WORD_PAIRS, 1, channels)
    # A panel's results are transformed in registers.
    engine = min(
        (e for e in engines if e.width in (lanes, 2 * lanes, 3 * lanes, 4 * lanes)),
        key=lambda e: cycles(e, 1, round_up(size, e.height)),
    )
    batch = round_up(size, engine.height)
    products = ceil_div(tiles, batch) * _PLACES * cycles(engine, 1, batch)
    input_registers = ceil_div(channels, 2 * lanes)
    result_registers = round_up(filters, engine.width) / lanes
    transforms = tiles * (_INPUT_COST * input_registers + _RESULT_COST * result_registers) / 2.5
    # A model's transformed weights together tend to outgrow the shared cache too.
    streaming = batches * weight_bytes / BANDWIDTH * (1 if cached else 2)
    total = max(products, streaming) + transforms
    plain = min(
        cycles(e, height, width) for e in DotEngine.choices(target, target.dot, 3, 3 * channels)
    )
    # Without a dot product of bytes, `conv_bytes` is the rival, and a third faster than words.
    return Plan(engine, batch, total, total / plain * (1.35 if target.dot_pairs else 1))


def _plan_for(site: Site[Conv]) -> Plan:
    _, height, width, filters = site.output.shape
    return _plan(site.target, height, width, site.inputs[0].shape[3], filters)


def _pays(site: Site[Conv]) -> bool:
    op, (x, weights) = site.op, site.inputs[:2]
    if not (
        site.specialised
        and not site.target.tiles
        and (weights.shape[1:3], op.stride, op.dilation, op.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and x.dtype.itemsize == weights.dtype.itemsize == 1
        and site.output.shape[2] >= _TILE
        and 8 * weights.spec.size <= _MOST_WEIGHTS
        and has_constant_filters(site)
        and _plan_for(site).share < 0.95
        and choose_dot(site).total == i32
    ):
        return False
    centred, (lowest, highest) = weights.centred(), code_range(x.dtype)
    up, down = (np.maximum(sign * centred, 0).sum((1, 2, 3)) for sign in (1, -1))
    reach = np.maximum(up * highest - down * lowest, down * highest - up * lowest).max()
    return bool(reach < 2**25 and np.abs(centred).max() * np.abs(_G).sum(1).max() ** 2 < 2**15)


@candidate(Conv, when=_pays, fuses=in_epilogue)
def conv_winograd(site: Site[Conv]) -> Launch:
    """A quarter of the products, on 16-bit transforms of the weights and of 6×6 inputs."""
    x, (images, height, width, count) = site.inputs[0], site.output.shape
    filters, (engine, batch, cycles, _) = prepare_filters(site, WORD_PAIRS), _plan_for(site)
    panels = Panels(1, count, engine.width)
    by_panel = panels.cut(_transform_weights(filters.centred()).swapaxes(0, 1))
    weights = engine.pack(by_panel.swapaxes(1, 2).reshape(-1, engine.width, 1, x.shape[3]))
    depth = round_up(x.shape[3], site.target.vector_bytes // 2)
    # One more cache line keeps a block's rows from competing for one set of the cache.
    stride = _PLACES * depth + 32
    transformed = site.scratch(batch * stride, i16)
    sums = Epilogue(site.scratch(batch * _PLACES * engine.width, i32), ())
    products = Convolution(
        Pixels(transformed, None, stride, batch),
        engine,
        site.constant(weights).view(i16),
        site.constant(np.zeros((_PLACES, engine.width), i32)),
        Results(Panels(_PLACES, engine.width, engine.width), Unscaled(i32), (), None, sums),
        sums.y,
        depth,
        ceil_div(2 * engine.step * engine.width, batch // engine.height),
        panels_inside=False,
        ragged=False,
    )
    g = geometry_of(site)
    # Whole batches of tiles, if few rows give that.
    across = ceil_div(width, _TILE)
    band = min(_TILE * max(np.lcm(batch, across) // across, 1), round_up(height, _TILE))
    factors = tuple(site.constant(panels.cut(array)) for array in filters.factors.arrays)
    kernel = Winograd(
        Windows.of(site, g, filters.padding, x.dtype, Windows.windows_per_row(g, 1), int(band), 1),
        products,
        transformed,
        site.constant(panels.cut(filters.bias)),
        Results(panels, filters.factors.rescaler, factors, None, Epilogue.of(site)),
        batch,
        width,
    )
    return Launch(
        kernel,
        images * height,
        images * cycles,
        grain=_TILE if images == 1 or height % _TILE == 0 else height,
        ordered=True,
        columns=panels.total,
        shared_by_rows=weights.nbytes,
        shared_by_columns=x.spec.nbytes,
    )
