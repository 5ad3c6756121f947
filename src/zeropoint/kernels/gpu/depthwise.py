"""Depthwise convolution of bytes, by 4-way dot products down the columns of the window.

Neighbouring threads load neighbouring words of a pixel. Four such words from four rows are
transposed, which gives each channel one word of its own. That word then serves every result of
the thread's tile whose window it meets, with zero weights for the rows that do not belong.
"""

import math
from dataclasses import dataclass
from itertools import chain, islice, product

import numpy as np

from zeropoint.arith.rescale import Rescaler
from zeropoint.kernels.candidate import candidate
from zeropoint.kernels.epilogue import Epilogue, Piece, in_epilogue
from zeropoint.kernels.site import Site
from zeropoint.lang import Pointer, Size, Value, ceil_div, round_up
from zeropoint.lang.gpu import GpuBuilder, GpuKernel, both
from zeropoint.ops.conv import Conv
from zeropoint.ops.window import Pair
from zeropoint.quant import Array

from .conv import byte_filters, multiplies_bytes
from .engines import transpose
from .indexing import Grid, within
from .launch import Launch
from .patches import Padding
from .window import Axis, axes_of

#: The window is unrolled, so it must not be larger than this.
_MOST_TAPS = 81
#: The words of weights that a thread loads before its inputs are ready.
_EARLY_WEIGHTS = 24


def _quads(rows: Axis, height: int) -> list[list[int]]:
    """The input rows of a tile, four at a time."""
    reach = rows.reach(height)
    return [reach[i : i + 4] for i in range(0, len(reach), 4)]


def _meetings(rows: Axis, height: int) -> list[tuple[int, int]]:
    """Each result row of a tile with each quad that its window meets."""
    return [
        (row, i)
        for row, (i, quad) in product(range(height), enumerate(_quads(rows, height)))
        if set(quad) & set(rows.positions(row))
    ]


@dataclass(frozen=True)
class Depthwise(GpuKernel):
    x: Pointer
    padding: Padding
    #: [image, tile row, tile column, vector of channels]
    tiles: Grid
    axes: tuple[Axis, Axis]
    tile: Pair
    channels: int
    lanes: int
    #: [meeting][window column][plane][channel][row of the quad]. The planes add up to a weight.
    weights: Pointer
    planes: int
    bias: Pointer
    factors: tuple[Pointer, ...]
    rescaler: Rescaler
    y: Epilogue

    starts_early = True

    def emit(self, k: GpuBuilder) -> None:
        (rows, columns), (height, width) = self.axes, self.tile
        with self.tiles.item(k) as (image, tile_row, tile_column, vector):
            top, left, channel = tile_row * height, tile_column * width, vector * self.lanes
            factors = [factor.load(channel, self.lanes) for factor in self.factors]
            sums = self._sums(k, image, rows.start(top), columns.start(left), channel)
            corner = ((image * rows.outputs + top) * columns.outputs + left) * self.channels
            pieces = []
            for i, j in sums:
                live = both(_exists(top + i, rows, height), _exists(left + j, columns, width))
                offset = corner + channel + (i * columns.outputs + j) * self.channels
                pieces.append(
                    Piece(
                        offset, self.lanes, None if live is True else k.select(live, self.lanes, 0)
                    )
                )
            results = [self.rescaler(k, total, factors) for total in sums.values()]
            self.y.store(k, k.concat(results), *pieces)

    def _sums(
        self, k: GpuBuilder, image: Value, top: Value, left: Value, channel: Value
    ) -> dict[Pair, Value]:
        (rows, columns), (height, width), lanes = self.axes, self.tile, self.lanes
        x = self.x + (
            ((image * rows.inputs + top) * columns.inputs + left) * self.channels + channel
        )
        fill = self.padding(k, x.dtype, lanes)
        across = {j: within(left + j, columns.inputs) for j in columns.reach(width)}
        down = {i: within(top + i, rows.inputs) for i in rows.reach(height)}
        sums = dict.fromkeys(product(range(height), range(width)), self.bias.load(channel, lanes))
        layout = list(product(_meetings(rows, height), range(columns.taps), range(self.planes)))
        mine = self.weights + channel * 4
        weights = (mine.load(i * self.channels * 4, lanes * 4) for i in range(len(layout)))
        early = list(islice(weights, _EARLY_WEIGHTS // lanes))
        k.await_inputs()
        loaded = {
            (i, j): k.load_if(
                down[i] & across[j], x + (i * columns.inputs + j) * self.channels, fill
            )
            for i, j in product(down, across)
        }
        quads = [
            {j: transpose(k, [loaded[i, j] for i in quad]) for j in across}
            for quad in _quads(rows, height)
        ]
        for ((row, quad), tap, _), words in zip(layout, chain(early, weights), strict=True):
            for column in range(width):
                codes = quads[quad][columns.positions(column)[tap]]
                sums[row, column] = k.dot(sums[row, column], codes, words)
        return sums


def _exists(position: Value, axis: Axis, tile: int) -> Value | bool:
    outputs: Size = axis.outputs
    return True if isinstance(outputs, int) and outputs % tile == 0 else position < outputs


def _planes(centred: Array, least: int) -> list[Array]:
    """int8 arrays that add up to the weights, which need nine bits if they have a zero point."""
    planes: list[Array] = []
    while len(planes) < least or centred.any():
        planes.append(np.clip(centred, -128, 127).astype(np.int8))
        centred = centred - planes[-1]
    return planes


def choose_tile(site: Site[Conv]) -> tuple[int, int, int]:
    """Height, width and channels of a thread's results: as many as leave every core busy."""
    lanes = math.gcd(site.output.shape[3], 4)
    large = math.prod(site.inputs[1].shape[1:3]) > 25 or site.op.dilation != (1, 1)
    # Of the widths that fit the registers, the widest that wastes least of a row.
    width = (
        min((7, 6, 5, 4), key=lambda w: round_up(site.output.shape[2], w))
        if site.specialised
        else 4
    )
    choices = [] if large else [(2 if site.op.stride == (1, 1) else 1, width), (1, 4), (1, 2)]
    threads = site.output.spec.size // lanes if site.specialised else math.inf
    fitting = (t for t in choices if threads >= math.prod(t) * 256 * site.target.cores)
    return *next(fitting, (1, 1)), lanes


def _is_depthwise(site: Site[Conv]) -> bool:
    filters, height, width, depth = site.inputs[1].shape
    simple = depth == 1 and filters == site.op.groups and height * width <= _MOST_TAPS
    return simple and multiplies_bytes(site)


@candidate(Conv, when=_is_depthwise, fuses=in_epilogue)
def depthwise_dot4(site: Site[Conv]) -> Launch:
    """One filter per channel, as 4-way dot products on packed loads."""
    weights, (batch, out_height, out_width, channels) = site.inputs[1], site.output.shape
    axes, (height, width, lanes) = (
        axes_of(site, (weights.shape[1], weights.shape[2])),
        choose_tile(site),
    )
    filters = byte_filters(site)
    symmetric = not filters.operand()[1].any()
    planes = np.array(_planes(filters.centred()[..., 0], 1 if site.specialised or symmetric else 3))

    quads, meetings = _quads(axes[0], height), _meetings(axes[0], height)
    packed = np.zeros((len(meetings), weights.shape[2], len(planes), channels, 4), np.int8)
    for index, (row, quad) in enumerate(meetings):
        for tap, position in enumerate(axes[0].positions(row)):
            if position in quads[quad]:
                packed[index, ..., quads[quad].index(position)] = planes[:, :, tap].transpose(
                    2, 0, 1
                )

    tiles = batch, ceil_div(out_height, height), ceil_div(out_width, width), channels // lanes
    kernel = Depthwise(
        site.read(site.inputs[0]),
        Padding.of(site),
        Grid.of(site, tiles),
        axes,
        (height, width),
        channels,
        lanes,
        site.constant(packed),
        len(planes),
        site.constant(filters.bias),
        tuple(map(site.constant, filters.factors.arrays)),
        filters.factors.rescaler,
        Epilogue.of(site),
    )
    return Launch.over(site, kernel, math.prod(tiles))


CANDIDATES = (depthwise_dot4,)
